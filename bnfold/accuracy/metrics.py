"""Error statistics that are summed batch by batch, so that no tensor outlives its batch."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from bnfold.accuracy_results import OutputAccuracy
from bnfold.ir.tensors import Array
from bnfold.verify.inputs.sample import Sample

_MIN_FLOAT32_ENERGY = 1e-20  # below it, squares may have underflowed


def remove_padding(array: Any, sample: Sample) -> Any:
    """Drop the rows of `array` that only fill a static batch size, if its axis 0 is the batch."""
    is_padded = sample.padding and getattr(array, "shape", ())[:1] == (sample.example_count + sample.padding,)
    return array[: sample.example_count] if is_padded else array


def compute_sqnr_db(signal: float, noise: float) -> float:
    """Never NaN: +inf without noise, and -inf if the noise is not finite or there is no signal."""
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if signal / noise > 0 else -math.inf


def measure_error(expected: Array, actual: Array) -> tuple[float, float, int]:
    """Return the sums of squares of `expected` and of the error, and the number of non-finite errors.

    Elements at which `expected` is not finite, such as those of an attention mask, are ignored.
    """
    if expected.shape != actual.shape:
        return 0, math.inf, 0
    if expected.dtype == np.float32:
        error = actual - expected
        signal, noise = float(np.vdot(expected, expected)), float(np.vdot(error, error))
        if signal > _MIN_FLOAT32_ENERGY and math.isfinite(signal + noise):
            return signal, noise, 0
    is_finite = np.isfinite(expected)
    expected = expected[is_finite].astype(np.float64)
    error = actual[is_finite] - expected
    return float(expected @ expected), float(error @ error), int(np.count_nonzero(~np.isfinite(error)))


class OutputAccumulator:
    """The running sums of the output `name`. A sum is NaN if its metric does not apply to some batch."""

    def __init__(self, name: str) -> None:
        self.name, self._max_error = name, 0.0
        self._sums: dict[str, float] = defaultdict(float)

    @np.errstate(all="ignore")
    def add_batch(self, expected: Array, actual: Array, labels: Array | None) -> None:
        for key, value in _iter_top1_counts(expected, actual, labels):
            self._sums[key] += float(value)
        if expected.shape != actual.shape:
            self._sums["noise"] = math.inf
            return
        first, second = expected.astype(np.float64).ravel(), actual.astype(np.float64).ravel()
        error = second - first
        terms = {"signal": first @ first, "noise": error @ error, "energy": second @ second, "dot": first @ second}
        for key, value in (*terms.items(), ("non_finite", np.count_nonzero(~np.isfinite(error)))):
            self._sums[key] += float(value)
        self._max_error = max(self._max_error, float(np.abs(error).max(initial=0)))

    def get_accuracy(self) -> OutputAccuracy:
        sums, cosine, max_error = self._sums, math.nan, math.inf
        if math.isfinite(sums["noise"]):
            norm_product, max_error = math.sqrt(sums["signal"]) * math.sqrt(sums["energy"]), self._max_error
            cosine = sums["dot"] / norm_product if sums["noise"] and norm_product else float(not sums["noise"])
        # The drop is computed from counts, since 0.99 - 0.98 exceeds a threshold of 0.01.
        counts = sums["agreement"], sums["reference"], sums["candidate"], sums["reference"] - sums["candidate"]
        fractions = [count / sums["rows"] if sums["rows"] and not math.isnan(count) else None for count in counts]
        sqnr_db = compute_sqnr_db(sums["signal"], sums["noise"])
        return OutputAccuracy(self.name, sqnr_db, cosine, max_error, int(sums["non_finite"]), *fractions)


def _iter_top1_counts(expected: Array, actual: Array, labels: Array | None) -> Iterator[tuple[str, Any]]:
    """An output has classes if it is a float tensor of shape [batch, classes], apart from further axes of size 1."""
    class_count = max(expected.shape[1:], default=0)
    has_classes = expected.dtype.kind == "f" and 1 < class_count == math.prod(expected.shape[1:])
    if not has_classes or expected.shape != actual.shape:
        yield from dict.fromkeys(["agreement", "reference", "candidate"], math.nan).items()
        return
    first, second = (array.reshape(-1, class_count).argmax(axis=1) for array in (expected, actual))
    indices = None if labels is None else _to_class_indices(labels, len(first), class_count)
    yield "rows", len(first)
    yield "agreement", np.count_nonzero(first == second)
    yield "reference", math.nan if indices is None else np.count_nonzero(first == indices)
    yield "candidate", math.nan if indices is None else np.count_nonzero(second == indices)


def _to_class_indices(labels: Array, row_count: int, class_count: int) -> Array | None:
    """Return one class index for each row, or None if `labels` are neither such indices nor one-hot rows."""
    if labels.dtype.kind not in "biuf":
        return None
    if labels.shape == (row_count, class_count) and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        return np.asarray(labels.argmax(axis=1))
    are_indices = labels.size == row_count and ((labels >= 0) & (labels < class_count) & (labels % 1 == 0)).all()
    return labels.ravel() if are_indices else None
