"""The error of each element of a region's results, relative to what it is allowed."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bnfold.check_results import Comparison
from bnfold.ir.tensors import Array
from bnfold.verify import metrics
from bnfold.verify.site.relations import Relation
from bnfold.verify.site.runner import ProbeKind, ProbeResults
from bnfold.verify.tolerances import MIN_RELATIVE_GAIN, Precision


class Criteria(NamedTuple):
    precision: Precision
    channel_axes: Sequence[int]  # of the stacked results; each slice along one of them has a range of its own
    linear_floor: float  # an absolute tolerance, per unit of input amplitude
    constant_floor: Callable[[Array], Array | float]  # the same for the constant term, given `Scorer.unit_range`
    softmax_axis: int | None = None  # of the Softmax that reads the result
    is_approximated: bool = False  # by kernels such as Tanh's, whose error does not shrink with the input


class _Errors(NamedTuple):
    """For one ProbeResults. The arrays broadcast against each other."""

    difference: Array
    range: Array
    allowed: Array
    max_ratio: float  # of `difference` to `allowed`


class Score(NamedTuple):
    relation: Relation | None
    errors: list[_Errors]

    @property
    def max_ratio(self) -> float:
        return max([errors.max_ratio for errors in self.errors], default=0)

    @property
    def passed(self) -> bool:
        return self.max_ratio <= 1


class Scorer:
    """Scores the candidate's `results` against the original's, or against their image under a relation."""

    def __init__(self, criteria: Criteria, results: list[ProbeResults]) -> None:
        self.criteria, self.results = criteria, results
        self.primary = [result for result in results if result.expected.shape[1:] == results[0].expected.shape[1:]]
        self._ranges: list[Array] = []
        unit_ranges = []
        for result in results:
            magnitude = metrics.compute_magnitude(
                result.expected - result.base.expected if result.base else result.expected
            )
            if result.kind is not ProbeKind.CONSTANT:
                magnitude = metrics.compute_envelope(magnitude, self.get_axes(result))
            if result.base:
                unit_ranges += [magnitude / result.amplitude] * self._is_primary(result)
                base_weight = 1 + result.amplitude * MIN_RELATIVE_GAIN / criteria.precision.site
                magnitude = magnitude + metrics.compute_magnitude(result.base.expected) * np.float64(base_weight)
            elif criteria.is_approximated and result.kind is not ProbeKind.TYPICAL and self._ranges:
                magnitude = np.maximum(
                    magnitude, self._ranges[0] if self._is_primary(result) else self._ranges[0].max()
                )
            self._ranges.append(magnitude)
        # The response of an affine region to inputs of magnitude 1.
        self.unit_range: Array = functools.reduce(np.maximum, unit_ranges) if unit_ranges else np.zeros(())

    def get_axes(self, result: ProbeResults) -> Sequence[int]:
        return self.criteria.channel_axes if self._is_primary(result) else ()

    def score(self, relation: Relation | None = None) -> Score:
        return Score(
            relation, [self._measure(*entry, relation) for entry in zip(self.results, self._ranges, strict=True)]
        )

    def add_allowance(self, score: Score, rounding_errors: Mapping[int, Array | float], is_bounded: bool) -> Score:
        """Return `score` with the original's rounding error allowed, for the results at some indices."""
        errors = list(score.errors)
        scale = np.abs(score.relation.scale) if score.relation else 1
        for index, rounding_error in rounding_errors.items():
            result, allowance = self.results[index], np.asarray(rounding_error)
            if allowance.ndim and result.kind is not ProbeKind.CONSTANT:
                allowance = metrics.compute_envelope(allowance, self.get_axes(result))
            if allowance.ndim and result.kind is ProbeKind.EXTREME:  # a saturated element may flip in any channel
                ranges = self._ranges[index]
                allowance = np.maximum(allowance, ranges * np.nan_to_num(allowance / ranges, posinf=0).max())
            allowance = np.nan_to_num(allowance * scale, posinf=np.inf)
            if is_bounded and result.kind is not ProbeKind.EXTREME:
                allowance = np.minimum(allowance, self._get_max_allowance(result, errors[index], scale))
            errors[index] = _create_errors(*errors[index][:2], np.maximum(errors[index].allowed, allowance))
        return Score(score.relation, errors)

    def create_comparison(self, score: Score, tensor: str) -> Comparison:
        """Describe the first result that fails, or else the largest error."""
        comparisons = [Comparison(tensor, None, 0, self.criteria.precision.site, 0, True)]
        for result, errors in zip(self.results, score.errors, strict=True):
            if errors.max_ratio > 1:
                return self._describe(tensor, result, errors, score.relation)
            if errors.max_ratio and score.passed:
                comparisons.append(self._describe(tensor, result, errors, score.relation))
        return max(comparisons, key=lambda comparison: comparison.error)

    def _is_primary(self, result: ProbeResults) -> bool:
        return result.expected.shape[1:] == self.results[0].expected.shape[1:]

    def _measure(self, result: ProbeResults, ranges: Array, relation: Relation | None) -> _Errors:
        criteria, expected = self.criteria, result.expected
        if relation:
            expected = relation.apply(expected)
            ranges = ranges * np.abs(relation.scale) + np.abs(relation.shift)
        difference = metrics.compute_distance(expected, result.actual)
        if relation and relation.is_free.any():
            difference = np.where(relation.is_free & np.isfinite(result.actual), 0, difference)
        if result.kind is ProbeKind.EXTREME and result.amplitude > 1 and metrics.is_float(expected):
            difference = np.where(np.isfinite(expected), difference, 0)
        if criteria.softmax_axis is not None and -expected.ndim < criteria.softmax_axis < expected.ndim:
            base = result.base or result
            is_masked = np.maximum(base.expected, base.actual) <= criteria.precision.mask_value
            difference = np.where(is_masked & ~is_masked.all(criteria.softmax_axis, keepdims=True), 0, difference)
        floor: Array | float = criteria.linear_floor * max(1, result.amplitude)
        if result.kind is ProbeKind.CONSTANT:
            floor = criteria.constant_floor(self.unit_range if self._is_primary(result) else self.unit_range.min())
        return _create_errors(difference, ranges, criteria.precision.site * ranges + floor)

    def _get_max_allowance(self, result: ProbeResults, errors: _Errors, scale: Array | float) -> float:
        """Where everything cancels, the range is itself only the rounding error of the inputs."""
        precision = self.criteria.precision
        tensor_range = float(errors.range.max()) + (0 if result.base else float(self.unit_range.max() * np.max(scale)))
        return max(precision.max_allowance * tensor_range, precision.site * max(1, result.amplitude))

    def _describe(self, tensor: str, result: ProbeResults, errors: _Errors, relation: Relation | None) -> Comparison:
        """A constant term that passes is reported relative to the response to unit inputs, as it is not rare near 0."""
        passed, ranges, site_tolerance = errors.max_ratio <= 1, errors.range, self.criteria.precision.site
        if not passed:
            ranges = np.where(ranges > 0, ranges, metrics.compute_magnitude(result.actual))
        elif result.kind is ProbeKind.CONSTANT and self._is_primary(result):
            ranges = ranges + self.unit_range * (np.abs(relation.scale) if relation else 1)
        relative = errors.difference / np.maximum(ranges, 1e-37)
        relative = relative if passed else np.where(errors.difference > errors.allowed, relative, 0)
        index = np.unravel_index(np.argmax(relative), relative.shape)
        difference, size, allowed = (
            _get_element(array, index) for array in (errors.difference, ranges, errors.allowed)
        )
        axes = list(self.get_axes(result))
        if len(axes) > 1:  # the axis on which the fewest slices are nearly as bad
            axes.sort(key=lambda axis: metrics.compute_slice_max(relative >= relative[index] / 16, axis).mean())
        channel, tolerance = int(index[axes[0]]) if axes else None, max(site_tolerance, allowed / max(size, 1e-37))
        comparison = Comparison(
            tensor, channel, float(relative[index]), tolerance, difference / result.amplitude, passed
        )
        if passed:
            return comparison if comparison.error > site_tolerance else comparison._replace(tolerance=site_tolerance)
        if difference == np.inf:
            return comparison._replace(mismatch="non-finite", remark="has NaN or infinity at other indices")
        return comparison._replace(mismatch="values", probe=result.kind.value)


def _create_errors(difference: Array, ranges: Array, allowed: Array) -> _Errors:
    ratios = np.divide(difference, allowed, out=np.zeros(difference.shape, difference.dtype), where=difference > 0)
    max_ratio = float(ratios.max())
    return _Errors(difference, ranges, allowed, max_ratio if max_ratio <= np.inf else np.inf)  # NaN is a failure


def _get_element(array: Array, index: tuple[np.intp, ...]) -> float:
    return float(array[tuple([i if size > 1 else 0 for i, size in zip(index, array.shape, strict=True)])])
