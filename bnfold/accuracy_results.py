"""The records that `compare` returns."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from bnfold.display import render_html, to_json_value
from bnfold.errors import ThresholdError


class OutputAccuracy(NamedTuple):
    """One output over all samples. The top-1 fields are fractions, or None without classes or without labels."""

    name: str
    sqnr_db: float
    cosine_similarity: float
    max_absolute_error: float
    non_finite_count: int  # elements that are NaN or infinite in either model
    top1_agreement: float | None
    reference_top1: float | None
    candidate_top1: float | None
    top1_drop: float | None

    def apply_thresholds(self, limits: Mapping[str, float], overflows: bool) -> Iterator[ThresholdResult]:
        """Each limit is named "min_" or "max_" and a field. An output that is not finite misses every one."""
        for name, limit in limits.items():
            value = math.nan if self.non_finite_count or overflows else getattr(self, name.partition("_")[2])
            if value is not None:
                is_met = value >= limit if name.startswith("min_") else value <= limit
                yield ThresholdResult(self.name, name, limit, value, is_met)


class LayerAccuracy(NamedTuple):
    """The candidate's error in `tensor`. `nodes` are the reference's nodes that compute it, and those that read it."""

    tensor: str
    nodes: tuple[str, ...]
    local_sqnr_db: float  # with the reference's activations as the layer's inputs
    sqnr_db: float  # including the error of all earlier layers
    non_finite_count: int  # elements that the layer makes NaN or infinite from the reference's activations
    position: int  # in execution order


class ThresholdResult(NamedTuple):
    """One threshold, such as "min_sqnr_db", applied to one output."""

    output: str
    name: str
    limit: float
    value: float  # NaN if the output is not finite
    ok: bool

    def format_message(self) -> str:
        return f"{self.name} is {self.limit:g}, and output '{self.output}' has {self.value:.6g}"


class AccuracyReport(NamedTuple):
    """The measurements of `compare`. `layers` starts with the lowest `local_sqnr_db`."""

    outputs: tuple[OutputAccuracy, ...]
    layers: tuple[LayerAccuracy, ...]
    thresholds: tuple[ThresholdResult, ...]
    sample_count: int
    provider: str
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return all(threshold.ok for threshold in self.thresholds)

    def __bool__(self) -> bool:
        return self.ok

    def to_error(self) -> ThresholdError | None:
        """Return the exception for the first missed threshold, if there is one."""
        missed = (threshold.format_message() for threshold in self.thresholds if not threshold.ok)
        return None if self.ok else ThresholdError(f"a threshold was missed: {next(missed)}", self)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-serializable data that `--json` prints."""
        return dict(to_json_value({"ok": self.ok, **self._asdict()}))

    def __repr__(self) -> str:
        min_sqnr_db = min(output.sqnr_db for output in self.outputs)
        status = "ok" if self.ok else "threshold missed"
        return f"<bnfold.AccuracyReport: SQNR {min_sqnr_db:.1f} dB, sample count {self.sample_count}, {status}>"

    def _repr_html_(self) -> str | None:
        return render_html(self)
