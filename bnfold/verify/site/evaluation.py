"""Find the correspondence, if there is one, under which a site's probe results agree."""

import itertools
from collections.abc import Iterator

import numpy as np

from bnfold.check_results import Comparison
from bnfold.ir.graph import BATCH_NORM
from bnfold.ir.tensors import Array
from bnfold.verify import metrics, tolerances
from bnfold.verify.partition.axis_maps import get_axis_map
from bnfold.verify.partition.op_properties import ALGEBRAIC_OPS, SINGULAR_OPS, Equivariance, is_discontinuous
from bnfold.verify.partition.plan import Site
from bnfold.verify.site import fitting
from bnfold.verify.site.experiment import Experiment, Hypothesis, InconclusiveError
from bnfold.verify.site.relations import EQUAL, Correspondence, Relation
from bnfold.verify.site.rounding import RoundingEstimator
from bnfold.verify.site.runner import ProbeResults
from bnfold.verify.site.scoring import Criteria, Score, Scorer
from bnfold.verify.tolerances import Precision

CANCELLATION = "values cancel, and rounding moves the original as far"
BIAS_STEP = "an int32 bias is rounded to its quantization step"


def get_softmax_axis(site: Site) -> int | None:
    """Return the axis of the stacked results that the consumer normalizes over, if it is a Softmax."""
    if site.consumer is None or site.consumer.op != "Softmax":
        return None
    axis: int = site.consumer.get_attribute("axis", -1)
    return axis + 1 if axis >= 0 else axis


def is_singular(site: Site) -> bool:
    return site.consumer is not None and site.consumer.op in SINGULAR_OPS


def is_threshold(site: Site) -> bool:
    """Whether the consumer depends on the low digits of a large value."""
    return site.consumer is not None and (is_discontinuous(site.consumer) or site.consumer.op in ("Cos", "Sin", "Tan"))


def _has_weights(experiment: Experiment) -> bool:
    """Whether something may have been folded in the region, so that its constants are rounded differently."""
    region, inputs = experiment.region, experiment.runner.inputs.values()
    has_batch_norm = any(node.op == BATCH_NORM for node in region.original)
    return has_batch_norm or experiment.context.has_layer(region) or any(entry.relation for entry in inputs)


class Evaluation:
    def __init__(self, site: Site, experiment: Experiment, results: list[ProbeResults]) -> None:
        self._site, self._experiment, self._name = site, experiment, site.region.output.original.name
        self._default_precision, precision = experiment.get_precisions()
        if is_threshold(site) and experiment.is_affine and not _has_weights(experiment):
            self._default_precision, precision = map(tolerances.tighten, (self._default_precision, precision))
        self._scorer = Scorer(self._create_criteria(precision, results), results)
        self._plain = self._scorer.score()
        can_scale = results and precision.site and (site.region.inputs or np.isfinite(results[0].expected).all())
        self._equivariance = site.equivariance if can_scale else Equivariance.NONE
        self._rounding = RoundingEstimator(experiment.runner, results, precision.site)

    def run(self) -> tuple[Comparison, Correspondence]:
        """Return the comparison under the simplest correspondence that passes, or else that under equality."""
        scorer, plain = self._scorer, self._plain
        # The linear part decides whether there is a scale. An error in the constant term alone is usually rounding.
        pairs = zip(plain.errors, scorer.results, strict=True)
        has_scale = any(errors.max_ratio > fitting.MAX_IGNORED_RATIO for errors, result in pairs if result.base)
        rescaled = self._iter_rescaled_scores()
        for score in itertools.chain(rescaled, [plain]) if has_scale else itertools.chain([plain], rescaled):
            allowed = self._add_allowance(score, is_bounded=True)
            if allowed.passed:
                return self._create_comparison(allowed), self._create_correspondence(score.relation)
        if self._add_allowance(plain, is_bounded=False).passed:
            raise InconclusiveError("the original's own rounding error is too large there")
        return self._create_comparison(self._add_allowance(plain, is_bounded=True)), EQUAL

    def _create_criteria(self, precision: Precision, results: list[ProbeResults]) -> Criteria:
        site, experiment, context = self._site, self._experiment, self._experiment.context
        has_layer, user = context.has_layer(site.region), context.user_tolerances

        def get_constant_floor(unit_range: Array) -> Array | float:
            if is_singular(site):
                return 0
            floor = has_layer * precision.site * np.minimum(precision.constant_floor * unit_range, 1)
            floor = floor + tolerances.UNDERFLOW_STEP_COUNT * precision.underflow
            widening = precision.site - self._default_precision.site
            return np.asarray(floor + np.minimum(user.atol, widening * unit_range) if user else floor)

        relations = filter(None, (entry.relation for entry in experiment.runner.inputs.values()))
        input_scale = max([1, *(float(np.abs(entry.scale * entry.amplitude).max()) for entry in relations)])
        term_count = tolerances.UNDERFLOW_TERM_COUNT if has_layer else tolerances.UNDERFLOW_STEP_COUNT
        sides = context.get_sides(site.region)
        ops = {node.op for model, nodes in sides for node in model.nonlinear_nodes.intersection(nodes)}
        return Criteria(
            precision=precision,
            channel_axes=experiment.get_channel_axes(results[0]) if results else [],
            linear_floor=term_count * precision.underflow * input_scale,
            constant_floor=get_constant_floor,
            softmax_axis=get_softmax_axis(site),
            is_approximated=not (ops <= ALGEBRAIC_OPS or is_singular(site)),
        )

    def _iter_rescaled_scores(self) -> Iterator[Score]:
        scorer = self._scorer
        if (
            self._equivariance is not Equivariance.NONE
            and len({result.expected.ndim for result in scorer.results}) == 1
        ):
            yield from map(
                scorer.score, fitting.iter_relations(scorer, self._plain, self._list_scale_axes(), self._equivariance)
            )

    def _list_scale_axes(self) -> list[fitting.Axes]:
        """Return the sets of axes along which a relation may vary, the most likely first."""
        axis_map, shapes = self._get_axis_map(), {result.expected.shape for result in self._scorer.results}
        axes = [axis for axis in self._scorer.criteria.channel_axes if axis - 1 in axis_map]
        axes = [axis for axis in axes if len({shape[axis : axis + 1] for shape in shapes}) == 1]
        if self._experiment.hypothesis is Hypothesis.PER_ELEMENT:
            return [tuple(axes)]
        return [(axis,) for axis in sorted(axes, key=lambda axis: (axis != 2, -axis))] or [()]

    def _get_axis_map(self) -> list[int | None]:
        rank, consumer = self._scorer.results[0].expected.ndim - 1, self._site.consumer
        return get_axis_map(self._experiment.context.original, consumer, rank) if consumer else list(range(rank))

    def _add_allowance(self, score: Score, is_bounded: bool) -> Score:
        """Return `score` with the original's rounding error allowed, over as many draws as can make it pass."""
        scorer, failed = self._scorer, [index for index, errors in enumerate(score.errors) if errors.max_ratio > 1]
        if not (failed and scorer.criteria.precision.site):
            return score
        if failed != [0] and not scorer.add_allowance(score, dict.fromkeys(failed, np.inf), is_bounded).passed:
            return score
        for count in range(1, tolerances.MAX_ROUNDING_DRAWS + 1):
            errors = {index: self._rounding.estimate(index, count) for index in failed}
            allowed = scorer.add_allowance(score, errors, is_bounded)
            if allowed.passed:
                break
            grown = {index: tolerances.MAX_ERROR_GROWTH_FACTOR * error for index, error in errors.items()}
            if count >= tolerances.MIN_ROUNDING_DRAWS and not scorer.add_allowance(score, grown, is_bounded).passed:
                break
        return allowed

    def _create_comparison(self, score: Score) -> Comparison:
        comparison, site_tolerance = (
            self._scorer.create_comparison(score, self._name),
            self._scorer.criteria.precision.site,
        )
        if comparison.ok and comparison.error > site_tolerance:
            return comparison._replace(allowance=BIAS_STEP if self._rounding.has_bias_steps else CANCELLATION)
        user = self._experiment.context.user_tolerances
        is_widened = min(comparison.error, site_tolerance) > self._default_precision.site
        return comparison._replace(allowance=str(user)) if user and is_widened else comparison

    def _create_correspondence(self, relation: Relation | None) -> Correspondence:
        scorer, runner = self._scorer, self._experiment.runner
        relation = None if relation is None or relation.is_identity else relation
        unscaled = scorer.create_comparison(self._plain, self._name) if relation and not self._plain.passed else None
        if relation and relation.shift.any():
            relation = relation._replace(uncertainty=self._estimate_shift_uncertainty(relation))
        if self._equivariance is not Equivariance.NONE and fitting.has_small_channels(scorer):
            relation = fitting.restrict_small_channels(scorer, relation, self._list_scale_axes(), self._equivariance)
        is_table = relation is not None and not self._site.region.inputs
        if relation and is_table:
            relation = fitting.restrict_to_range(scorer.results[0].expected[0], relation)
        expected_dtype, actual_dtype = map(metrics.get_dtype, runner.last_results)
        dtype = actual_dtype if actual_dtype != expected_dtype else None
        correspondence = Correspondence(
            relation and relation.map_axes(self._get_axis_map()),
            runner.permutation,
            dtype,
            unscaled,
            is_bounded=is_table,
        )
        return EQUAL if correspondence.is_equality else correspondence

    def _estimate_shift_uncertainty(self, relation: Relation) -> Array:
        """A shift absorbs the rounding error of the constant term, and the shifted tensor rounds as the shift does."""
        precision, others = self._scorer.criteria.precision, (0, *np.flatnonzero(np.equal(relation.scale.shape, 1)) + 1)
        error = self._rounding.estimate(0, 2)
        if self._rounding.has_bias_steps:  # in a few draws, two steps may well cancel
            error = self._rounding.estimate(0, tolerances.MAX_ROUNDING_DRAWS)
        error = error.max(others, keepdims=True)[0]
        magnitude = metrics.compute_magnitude(self._scorer.results[0].expected) + self._scorer.unit_range
        offset = np.abs(relation.shift / np.where(relation.scale, relation.scale, np.inf))
        rounding = np.minimum(precision.site * offset, precision.output * magnitude.max(others, keepdims=True)[0]) / 2
        return np.asarray(np.where(relation.shift, np.maximum(error, rounding), 0))
