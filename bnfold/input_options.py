"""Parse the keywords `data`, `labels`, `shapes` and `input_ranges`, and their command-line forms.

The results hold only numpy arrays and paths, so the worker process never imports the caller's libraries.
"""

import itertools
import math
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from bnfold.errors import UsageError
from bnfold.storage.paths import make_absolute

DEFAULT_MAX_ITEMS = 32  # of an iterable that is not a list, such as a DataLoader, unless `samples` is given
LABEL_KEYS = ("labels", "label", "targets", "target", "y")

type DataItem = Any  # a DataFile, an array, a tuple of arrays in input order, or a dict of arrays by input name
type ShapeOverrides = Mapping[str, tuple[int, ...]]  # input shapes and single dynamic sizes, by name
type InputRanges = Mapping[str, tuple[float, float]]  # inclusive bounds, by input name


class DataFile(NamedTuple):
    path: Path
    input_name: str | None  # from NAME=path


class SuppliedData(NamedTuple):
    items: tuple[DataItem, ...] = ()
    has_tensors: bool = False  # torch tensors, which a reference function is then called with too
    is_truncated: bool = False  # after DEFAULT_MAX_ITEMS


def parse_data(data: Any, sample_count: int | None) -> SuppliedData:
    """Read all items of a list into memory, or the first `sample_count` of another iterable."""
    if data is None:
        return SuppliedData()
    items, is_truncated = _get_raw_items(data), False
    if not isinstance(items, list):
        items = list(itertools.islice(items, sample_count or DEFAULT_MAX_ITEMS + 1))
        if is_truncated := not sample_count and len(items) > DEFAULT_MAX_ITEMS:
            items.pop()
    if not items:
        raise UsageError("data has no sample")
    return SuppliedData(tuple(map(_parse_item, items)), any(map(_contains_tensor, items)), is_truncated)


def stream_data(data: Any) -> Iterable[DataItem]:
    """Return all items of `data`. An iterable that is not a list is read on demand, and only once."""
    items = _get_raw_items(data)
    return tuple(map(_parse_item, items)) if isinstance(items, list) else _parse_items_lazily(items)


def parse_labels(labels: Any) -> DataItem:
    """Return None, a DataFile or an array."""
    if isinstance(labels, str | os.PathLike):
        return DataFile(make_absolute(labels), None)
    array = to_array(labels)
    if labels is not None and (array is None or not array.ndim):
        raise UsageError(f"labels must be a path or an array with one row per example, got {type(labels).__name__}")
    return array


def parse_shapes(shapes: Any) -> tuple[ShapeOverrides, ...]:
    """Parse a dict of shapes and sizes by name, or a list with one such dict per run."""
    runs = shapes if isinstance(shapes, list | tuple) else [shapes or {}]
    if not all(isinstance(run, Mapping) for run in runs):
        raise UsageError(f"shapes must be a dict of input names to shapes, or a list of such dicts, got {shapes!r}")
    return tuple({name: _parse_shape(shape) for name, shape in run.items()} for run in runs if run)


def parse_shape_options(options: Iterable[str]) -> list[ShapeOverrides]:
    """Parse "x=1,3,8,8" or "batch=5". A repeated name starts the next run, which inherits the other entries."""
    runs: list[dict[str, tuple[int, ...]]] = [{}]
    for option in options:
        name, _, sizes = option.rpartition("=")
        try:
            shape = tuple(int(size) for size in sizes.replace("x", ",").split(",") if sizes)
        except ValueError:
            raise UsageError(f"--shape must be like NAME=1,3,224,224 or batch=5, got '{option}'") from None
        if all(name in run for run in runs):
            runs.append({})
        next(run for run in runs if name not in run)[name] = shape
    return list(itertools.accumulate(runs, lambda earlier, later: earlier | later))


def parse_input_ranges(ranges: Any) -> InputRanges:
    try:
        parsed = {name: (float(low), float(high)) for name, (low, high) in dict(ranges or {}).items()}
    except TypeError, ValueError:
        raise UsageError(f"input_ranges must be a dict of input names to (low, high), got {ranges!r}") from None
    for name, (low, high) in parsed.items():
        if not -math.inf < low <= high < math.inf:
            subject = f"the range of input '{name}'" if name else "the input range"
            raise UsageError(f"{subject} must be finite with low <= high, got {low:g},{high:g}")
    return parsed


def parse_input_range_options(options: Iterable[str]) -> InputRanges:
    ranges = {}
    for option in options:
        name, _, bounds = option.rpartition("=")
        try:
            low, high = map(float, bounds.split(","))
        except ValueError:
            raise UsageError(f"--input-range must be like NAME=0,255, got '{option}'") from None
        ranges[name] = low, high
    return ranges


def to_array(value: Any) -> Any:
    """Convert an array-like of numbers or strings to a numpy array. Return None for anything else."""
    import numpy as np

    if _is_tensor(value):
        value = value.detach().cpu()
        value = (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    try:
        array = np.asarray(value)
    except ValueError, TypeError, RuntimeError:
        return None
    is_supported = array.dtype.kind != "O" or all(isinstance(element, str) for element in array.flat)
    return array if is_supported else None


def _parse_shape(shape: Any) -> tuple[int, ...]:
    sizes = list(shape) if isinstance(shape, Iterable) else [shape]
    if not all(isinstance(size, numbers.Integral) and int(size) >= 1 for size in sizes):
        raise UsageError(f"each size in shapes must be an integer >= 1, got {shape!r}")
    return tuple(map(int, sizes))


def _get_raw_items(data: Any) -> Iterable[Any]:
    """Return a list, unless `data` produces its items on demand."""
    if isinstance(data, list | tuple):
        return [data] if isinstance(data, tuple) and data and _is_array(data[0]) else list(data)
    is_single_item = isinstance(data, str | os.PathLike | Mapping) or _is_array(data)
    is_iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    return data if is_iterable and not is_single_item else [data]


def _parse_items_lazily(items: Iterable[Any]) -> Iterator[DataItem]:
    try:
        yield from map(_parse_item, items)
    except UsageError:
        raise
    except Exception as error:  # from the caller's iterable, so it is not an internal error
        raise UsageError(f"iterating over data raised {type(error).__name__}: {error}") from error


def _parse_item(item: Any) -> DataItem:
    match item:
        case str() | os.PathLike():
            return _parse_path(str(os.fspath(item)))
        case Mapping():
            return {str(name): to_array(value) for name, value in item.items()}
        case list([Mapping() as inputs, labels]) | tuple([Mapping() as inputs, labels]):
            return _parse_item({LABEL_KEYS[0]: labels, **inputs})
        case list() | tuple() if item and _is_array(item[0]):
            return tuple(map(to_array, item))
    array = to_array(item) if _is_array(item) else None
    if array is None:
        raise UsageError(f"a sample must be a path, an array, or a tuple or dict of arrays, got {type(item).__name__}")
    return array


def _parse_path(path: str) -> DataFile:
    """Split NAME=path, unless a file with that whole name exists."""
    input_name, _, remainder = path.partition("=")
    if remainder and not os.path.exists(path):  # noqa: PTH110 - pathlib raises on a name that is too long
        return DataFile(make_absolute(remainder), input_name)
    return DataFile(make_absolute(path), None)


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__")


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "detach") and hasattr(value, "cpu")


def _contains_tensor(item: Any) -> bool:
    if isinstance(item, Mapping | list | tuple):
        return any(map(_contains_tensor, item.values() if isinstance(item, Mapping) else item))
    return _is_tensor(item)
