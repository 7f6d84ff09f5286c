"""The JSON and HTML representations of results and errors, without a dependency on either or on `reports`."""

import functools
import math
from pathlib import Path
from typing import Any


@functools.singledispatch
def render_html(value: object) -> str | None:
    """Return the HTML that a notebook shows for `value`. `reports/notebook.py` registers the implementations."""
    return None


def to_json_value(value: Any) -> Any:
    """Convert records to dicts, tuples to lists, paths to strings and non-finite floats to None, recursively."""
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if hasattr(value, "_asdict"):
        value = value._asdict()
    match value:
        case dict():
            return {name: to_json_value(field) for name, field in value.items()}
        case list() | tuple():
            return list(map(to_json_value, value))
        case float():
            return float(value) if math.isfinite(value) else None
        case Path():
            return str(value)
    return value
