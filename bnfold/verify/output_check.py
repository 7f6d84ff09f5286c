"""Compare the outputs of whole runs, each relative to its range."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bnfold.check_results import Comparison
from bnfold.ir.graph import Value, find_ancestors
from bnfold.ir.tensors import Array
from bnfold.runtime.sessions import SessionFactory
from bnfold.runtime.subgraph_runner import NodeError, SubgraphRunner
from bnfold.verify import metrics, tolerances
from bnfold.verify.inputs.sample import Sample
from bnfold.verify.partition.model import IndexedModel
from bnfold.verify.partition.op_properties import CAST_OPS, is_discontinuous
from bnfold.verify.site import rounding
from bnfold.verify.tolerances import Precision, UserTolerances

type Outputs = Mapping[Value, Any]  # by the outputs of the reference model

AMPLIFIED = "the original amplifies its own rounding error as far"
DISCONTINUOUS = "it is random or follows a discontinuity such as ArgMax, so the sites before it decide"
ILL_CONDITIONED = "the original's own rounding error exceeds any bound, so the sites before it decide"


class OutputComparator:
    """Takes its tolerances from the dtypes and the rounding behavior of `model`."""

    def __init__(self, factory: SessionFactory, model: IndexedModel, user_tolerances: UserTolerances | None) -> None:
        self._factory, self._model, self._user_tolerances = factory, model, user_tolerances
        has_casts = factory.as_float32 or any(node.op in CAST_OPS for node in model.nodes)
        self._inner_dtypes = model.float_dtypes if has_casts else set()

    def compare(
        self, sample: Sample, expected: Outputs, actual: Outputs, changed: Iterable[Value] | None = None,
        has_allowances: bool = True,
    ) -> list[Comparison]:  # fmt: skip
        """Return a comparison for each output in both, unless it is empty or has no finite value in either.

        `changed` holds the tensors of the sites that were run, if all of them passed. Only then can an output that
        fits no bounded tolerance be left to the sites.
        """
        # The user's tolerances are for the user's samples. On any other, the default ones suffice too.
        allows_default = self._user_tolerances is None or sample.is_extra
        pairs = (
            (value, self._compare(value, expected[value], actual[value], allows_default))
            for value in expected
            if value in actual
        )
        comparisons = {value: comparison for value, comparison in pairs if comparison}
        failures = {value: comparison for value, comparison in comparisons.items() if not comparison.ok}
        if failures and allows_default and has_allowances:
            comparisons |= self._apply_allowances(sample, failures, expected, changed)
        return list(comparisons.values())

    def compare_with_expected(
        self, sample: Sample, actual: Outputs, changed: Iterable[Value] | None = None
    ) -> list[Comparison]:
        """Compare with the outputs that came with `sample`."""
        expected = {self._model.values[name]: array for name, array in sample.expected.items()}
        for value, array in expected.items():  # a function may return integers of another width, or for floats
            if (
                isinstance(array, np.ndarray)
                and isinstance(actual.get(value), np.ndarray)
                and array.dtype.kind in "iubf"
            ):
                common_dtype = (
                    np.result_type(array, actual[value]) if actual[value].dtype.kind in "iubf" else array.dtype
                )
                is_exact = actual[value].dtype.kind in "iub"
                expected[value] = array.astype(common_dtype)
                actual = {**actual, value: actual[value].astype(common_dtype)} if is_exact else actual
        return [
            comparison._replace(method="expected") for comparison in self.compare(sample, expected, actual, changed)
        ]

    def _compare(self, value: Value, expected: Any, actual: Any, allows_default: bool) -> Comparison | None:
        if mismatch := metrics.find_type_mismatch(value.name, expected, actual):
            return mismatch
        first, second = metrics.to_array(expected), metrics.to_array(actual)
        if not first.size or (metrics.is_float(first) and not (np.isfinite(first).any() or np.isfinite(second).any())):
            return None
        distance, magnitude = metrics.compute_distance(first, second), metrics.compute_magnitude(first)
        size = max(float(magnitude.max()), 1e-30)
        if self._user_tolerances and first.dtype.kind in "fiu":
            comparison = _compare_allclose(value.name, distance, magnitude, size, self._user_tolerances)
            if comparison.ok or not allows_default:
                return comparison
        precision = self._get_precision(value, actual)
        size = max(size, tolerances.UNDERFLOW_TERM_COUNT * precision.underflow / (precision.site or 1))
        return _create_comparison(value.name, float(distance.max()), precision.output * size, size)

    def _get_precision(self, value: Value, result: Any) -> Precision:
        """Return that of the coarsest dtype in the model. An output that is no float must be exact."""
        dtype = self._model.get_dtype(value) if isinstance(result, np.ndarray) else None
        if not metrics.is_float(result) or (dtype is not None and dtype.kind in "iub"):
            return tolerances.EXACT
        is_converted = bool(self._factory.as_float32) or dtype is None
        dtypes = [dtype, *self._inner_dtypes, metrics.get_dtype(result) if is_converted else None]
        return tolerances.get_precision(dtypes, self._factory.provider.is_cpu)

    def _apply_allowances(
        self, sample: Sample, failures: Mapping[Value, Comparison], expected: Outputs, changed: Iterable[Value] | None
    ) -> dict[Value, Comparison]:
        """Return new comparisons for those of `failures` that the original's rounding explains."""
        discontinuous = set() if changed is None else _find_discontinuous(self._model, changed)
        allowed = {value: _defer_to_sites(failures[value], DISCONTINUOUS) for value in failures.keys() & discontinuous}
        pending = {value: failure for value, failure in failures.items() if value not in allowed and not failure.remark}
        precisions = {value: self._get_precision(value, expected[value]) for value in pending}
        pending = {value: failure for value, failure in pending.items() if precisions[value].site}
        site_tolerance = max((precision.site for precision in precisions.values()), default=0)
        for value, error in self._estimate_rounding_errors(sample, pending, site_tolerance).items():
            failure = failures[value]
            tolerance = error * failure.error / failure.difference
            if failure.error <= min(tolerance, precisions[value].max_allowance):
                tolerance = min(tolerance, precisions[value].max_allowance)
                allowed[value] = failure._replace(ok=True, mismatch="", tolerance=tolerance, allowance=AMPLIFIED)
            elif failure.error <= tolerance and changed is not None:
                allowed[value] = _defer_to_sites(failure, ILL_CONDITIONED)
        return allowed

    def _estimate_rounding_errors(
        self, sample: Sample, failures: Mapping[Value, Comparison], site_tolerance: float
    ) -> dict[Value, float]:
        """Return how far perturbations move each output, over as many draws as it takes to explain all `failures`."""
        errors, outputs, model = dict.fromkeys(failures, 0.0), list(failures), self._model
        if not failures:
            return errors
        cast, margin = self._factory.cast_input, tolerances.OUTPUT_ROUNDING_MARGIN
        perturbation = rounding.Perturbation(model, find_ancestors(outputs), site_tolerance / margin, cast, True)
        feed = {model.values[name]: cast(array) for name, array in sample.inputs.items()}
        try:
            runner = SubgraphRunner(self._factory, model.graph, outputs, feed | perturbation.constants)
            unperturbed = list(map(metrics.to_array, runner.run(feed | perturbation.constants)))
            for _ in range(tolerances.MAX_ROUNDING_DRAWS):
                results = runner.run(perturbation.perturb_inputs(feed, {}) | perturbation.draw_constants())
                for value, before, after in zip(outputs, unperturbed, results, strict=True):
                    errors[value] = max(errors[value], margin * float(rounding.measure_change(before, after).max()))
                if all(errors[value] >= failure.difference for value, failure in failures.items()):
                    break
        except NodeError:  # the perturbation changed a computed size
            pass
        return errors


def _compare_allclose(name: str, distance: Array, magnitude: Array, size: float, user: UserTolerances) -> Comparison:
    """Decide as numpy.allclose(actual, expected, rtol, atol, equal_nan=True), and report the worst element."""
    allowed = np.ravel(user.atol + user.rtol * magnitude.astype(np.float64))
    index = np.argmax(distance.ravel() / np.maximum(allowed, 1e-300))
    comparison = _create_comparison(name, float(distance.ravel()[index]), float(allowed[index]), size)
    return comparison._replace(allowance=str(user))


def _create_comparison(name: str, difference: float, allowed: float, size: float) -> Comparison:
    if difference == math.inf:
        return metrics.create_mismatch(name, "non-finite", "has NaN or infinity at other indices")
    passed = difference <= allowed
    return Comparison(
        name, None, difference / size, allowed / size, difference, passed, mismatch="" if passed else "values"
    )


def _defer_to_sites(failure: Comparison, reason: str) -> Comparison:
    return failure._replace(tolerance=math.inf, ok=True, mismatch="", allowance=reason)


def _find_discontinuous(model: IndexedModel, changed: Iterable[Value]) -> set[Value]:
    """Return the values that are random, or follow a discontinuous node that the rounding of `changed` reaches."""
    rounded, discontinuous = set(changed), set[Value]()
    for node in model.nodes:
        sources = [*node.get_dependencies(), *filter(None, model.get_operands(node))]
        if model.is_random(node) or not discontinuous.isdisjoint(sources):
            discontinuous.update(node.get_outputs())
        elif not rounded.isdisjoint(sources) and model.is_data_dependent(node):
            (discontinuous if is_discontinuous(node) else rounded).update(node.get_outputs())
    return discontinuous
