"""Estimate the relation between the two results of a region. The estimates are hypotheses, which are then scored."""

from collections.abc import Iterator

import numpy as np

from bnfold.ir.tensors import Array
from bnfold.verify import metrics
from bnfold.verify.partition.op_properties import Equivariance
from bnfold.verify.site.relations import Relation
from bnfold.verify.site.runner import ProbeKind
from bnfold.verify.site.scoring import Score, Scorer
from bnfold.verify.tolerances import UNDERFLOW_TERM_COUNT

type Axes = tuple[int, ...]  # of the stacked results

# A channel that is off by more than this fraction of its tolerance is rescaled. If it passed as equal, the region that
# undoes its scale could fail.
MAX_IGNORED_RATIO = 1 / 4

_SHIFTING = Equivariance.POSITIVE_AFFINE, Equivariance.AFFINE
_NEGATING = Equivariance.SCALE, Equivariance.AFFINE


def iter_relations(scorer: Scorer, plain: Score, choices: list[Axes], equivariance: Equivariance) -> Iterator[Relation]:
    """Yield relations that vary along each of `choices`, first without a shift, which would absorb rounding errors."""
    shape = scorer.results[0].expected.shape
    is_different = np.zeros(shape[1:], bool)
    for errors in plain.errors:
        if errors.difference.shape[1:] == shape[1:]:
            is_different |= (errors.difference > MAX_IGNORED_RATIO / 2 * errors.allowed).any(0)
    for has_shift in (False, True) if equivariance in _SHIFTING else (False,):
        for axes in choices:
            others = tuple(axis for axis in range(len(shape)) if axis not in axes)
            scale, shift, is_free = _fit(scorer, others, has_shift, equivariance in _NEGATING)
            is_fitted = is_different[None].any(others, keepdims=True)
            yield Relation.create(np.where(is_fitted, scale, 1)[0], (is_fitted * shift)[0], (is_fitted & is_free)[0])


def _fit(scorer: Scorer, others: Axes, has_shift: bool, has_sign: bool) -> tuple[Array, Array, Array]:
    """Return the scale, the shift and `is_free`. The scale is a ratio of norms, so rounding noise cannot flip it."""

    def average(array: Array) -> Array:
        is_finite = np.isfinite(array)
        return np.asarray(
            array.sum(others, keepdims=True, where=is_finite) / is_finite.sum(others, keepdims=True).clip(1)
        )

    first = scorer.results[0]
    x0, y0 = first.expected.astype(np.float64), first.actual.astype(np.float64)
    linear = [(result, result.base) for result in scorer.primary if result.base]
    if linear:
        x = np.concatenate(
            [(result.expected - base.expected) / np.float64(result.amplitude) for result, base in linear]
        )
        y = np.concatenate([(result.actual - base.actual) / np.float64(result.amplitude) for result, base in linear])
    else:
        x, y = (array - has_shift * average(array) for array in (x0, y0))
    xx, xy, yy = average(x * x), average(x * y), average(y * y)
    is_free = (xx == 0) & (yy > 0) & bool(linear)
    if linear and not has_shift:
        # Where the weights underflow in the candidate or vanish beside the constant term, that term has the scale.
        is_resolved = (np.sqrt(yy) > _get_underflow_threshold(scorer)) & (xx > average(x0 * x0) * 2.0**-120)
        is_resolved |= average(x0 * x0) <= xx
        is_free &= average(x0 * x0) == 0
        xx, xy, yy = (np.where(is_resolved, a, average(b)) for a, b in ((xx, x0 * x0), (xy, x0 * y0), (yy, y0 * y0)))
    scale = np.sqrt(np.divide(yy, xx, out=np.ones(xx.shape), where=xx > 0))
    scale = np.copysign(scale, xy) if has_sign else scale
    if is_free.any():
        is_free &= np.ptp(x0, others, keepdims=True) == 0
    return scale, has_shift * average(y0 - scale * x0), is_free


def has_small_channels(scorer: Scorer) -> bool:
    is_affine = scorer.results[0].kind is ProbeKind.CONSTANT
    return is_affine and bool(scorer.unit_range.min() < _get_underflow_threshold(scorer))


def restrict_small_channels(
    scorer: Scorer, relation: Relation | None, choices: list[Axes], equivariance: Equivariance
) -> Relation | None:
    """Limit the amplitude of the channels that an affine region leaves constant or close to underflow.

    Their scale cannot be estimated, so the next region must not be probed with values that they never take.
    """
    threshold, constant = _get_underflow_threshold(scorer), scorer.results[0]
    if not np.isfinite(constant.expected).all():
        return relation
    if relation:
        choices = [tuple(axis + 1 for axis, size in enumerate(relation.scale.shape) if size > 1)]
    for axes in choices:
        others = tuple(axis for axis in range(constant.expected.ndim) if axis not in axes)
        high, low = constant.expected.max(others, keepdims=True), constant.expected.min(others, keepdims=True)
        center = (high + low) / 2 if equivariance in _SHIFTING else np.zeros(high.shape)
        magnitude = np.maximum(high - center, center - low).astype(np.float64)
        for result in scorer.primary:
            if result.kind is ProbeKind.LINEAR and result.base:
                change = metrics.compute_distance(result.expected, result.base.expected).max(others, keepdims=True)
                magnitude = magnitude + change / np.float64(result.amplitude)
        is_small = magnitude[0] < threshold
        if is_small.any():
            relation = relation or Relation.create(np.ones(is_small.shape))
            amplitude = np.minimum(magnitude[0] / threshold, np.maximum(magnitude[0], 1 / np.abs(relation.scale)))
            return relation._replace(center=is_small * center[0], amplitude=np.where(is_small, amplitude, 1))
    return relation


def restrict_to_range(table: Array, relation: Relation) -> Relation:
    """Limit each channel to the range of `table`. Its values are rounded, so they cannot fix a scale beyond that."""
    others = tuple(axis for axis, size in enumerate(relation.scale.shape) if size == 1)
    high, low = table.max(others, keepdims=True), table.min(others, keepdims=True)
    return relation._replace(center=np.median(table, others, keepdims=True), amplitude=high - low)


def _get_underflow_threshold(scorer: Scorer) -> float:
    """Return the magnitude below which underflow of the weights exceeds the tolerance."""
    precision = scorer.criteria.precision
    return UNDERFLOW_TERM_COUNT * precision.underflow / precision.site
