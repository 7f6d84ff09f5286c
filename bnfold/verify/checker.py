"""The equivalence check of two models: same, different or unverified."""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np
from onnx import TensorProto

from bnfold.check_results import Check
from bnfold.errors import UnverifiedError
from bnfold.ir.graph import Value, is_quantizer
from bnfold.ir.tensors import BFLOAT16
from bnfold.options import CheckConfig
from bnfold.runtime.providers import ExecutionProvider, RunError
from bnfold.runtime.session_cache import SessionCache
from bnfold.runtime.sessions import SessionFactory, retry_with_float32_fallback
from bnfold.verify import tolerances
from bnfold.verify.accumulator import ResultAccumulator, combine_checks
from bnfold.verify.end_to_end import OutputResults, PairRunner
from bnfold.verify.inputs import signature
from bnfold.verify.inputs.generator import InputGenerator
from bnfold.verify.inputs.sample import Sample
from bnfold.verify.inputs.shapes import InputShapes
from bnfold.verify.output_check import OutputComparator
from bnfold.verify.partition.decomposition import split_changed_parameters
from bnfold.verify.partition.matching import iter_matchings, merge_duplicates
from bnfold.verify.partition.model import IndexedModel
from bnfold.verify.partition.plan import CheckPlan
from bnfold.verify.reference_values import ReferenceValues
from bnfold.verify.scheduler import PlanResults, SiteScheduler
from bnfold.verify.site.comparison import SiteCache, Status
from bnfold.verify.site.runner import SiteContext
from bnfold.verify.tolerances import FLOAT16, UserTolerances

type Progress = Callable[[float], None]
type Log = Callable[[str], None]

_MAX_SITE_BATCH_SIZE = 2
_MAX_DATA_SHAPES = 4  # the distinct shapes of the user's data on which the sites are checked
_INTEGER_OP_MARKERS = "QLinear", "Integer", "MatMulNBits", "QGemm"


@np.errstate(all="ignore")  # non-finite values are compared on purpose
def check_models(first: str, second: str, config: CheckConfig, progress: Progress, log: Log | None = None) -> Check:
    """Compare the models in two files. `log` gets one line for each site."""
    original, candidate = IndexedModel(first), IndexedModel(second)
    user = get_user_tolerances(config)
    new_dtypes = [dtype for dtype in candidate.float_dtypes - original.float_dtypes if dtype.itemsize == 2]
    allow_float_casts = user is not None and all(tolerances.is_dtype_accepted(dtype, user) for dtype in new_dtypes)
    conversion = _describe_lossy_conversion(original, candidate)
    if mismatch := signature.find_signature_mismatch(original, candidate, config.by_position, allow_float_casts):
        check = Check("different", mismatch)
    else:
        merge_duplicates(original, candidate)
        split_changed_parameters(original, candidate)
        config = config._replace(fail_fast=config.fail_fast or bool(conversion and not user))
        create_checker = functools.partial(EquivalenceChecker, original, candidate, config, progress, log)
        check = check_on_each_provider(lambda factory: create_checker(factory).run(), [original, candidate], config)
    if conversion and not check.ok:
        advice = "so it is not equivalent; `bnfold compare` measures what that costs"
        return check._replace(reason=f"the second model {conversion}, {advice} ({check.reason})", conversion=conversion)
    return check


def get_user_tolerances(config: CheckConfig) -> UserTolerances | None:
    return UserTolerances(*config.tolerances) if config.tolerances else None


def check_on_each_provider(
    run_check: Callable[[SessionFactory], Check], models: list[IndexedModel], config: CheckConfig
) -> Check:
    has_bfloat16 = any(BFLOAT16 in model.float_dtypes for model in models)  # onnxruntime cannot return it to numpy
    checks = []
    for name in config.providers:
        try:
            provider = ExecutionProvider(name, config.custom_ops, config.timeout, exact=True)
            factory = SessionFactory(provider, [TensorProto.BFLOAT16] * has_bfloat16)
            checks.append(retry_with_float32_fallback(run_check, factory))
        except UnverifiedError as error:
            checks.append(Check("unverified", str(error)))
        except RunError as error:
            advice = "try a newer onnxruntime, or fold with --no-verify"
            checks.append(Check("unverified", f"onnxruntime cannot run the original: {error}; {advice}"))
    return combine_checks(checks)


def _describe_lossy_conversion(original: IndexedModel, candidate: IndexedModel) -> str:
    def is_quantized(model: IndexedModel) -> bool:
        return any(
            is_quantizer(node)
            or "quantizeLinear" in node.op
            or any(marker in node.op for marker in _INTEGER_OP_MARKERS)
            for node in model.nodes
        )

    if is_quantized(candidate) and not is_quantized(original):
        return "is quantized"
    widest = max((dtype.itemsize for dtype in original.float_dtypes), default=0)
    new_dtypes = (dtype for dtype in candidate.float_dtypes - original.float_dtypes if dtype.itemsize < max(widest, 4))
    return next((f"is converted to {dtype}" for dtype in sorted(new_dtypes, key=lambda dtype: dtype.itemsize)), "")


class EquivalenceChecker:
    """The check on one provider. The sites are checked once per shape, while both models run end to end."""

    def __init__(
        self, original: IndexedModel, candidate: IndexedModel, config: CheckConfig, progress: Progress, log: Log | None,
        factory: SessionFactory,
    ) -> None:  # fmt: skip
        self._original, self._candidate, self._config = original, candidate, config
        self._progress, self._log = progress, log
        self._user = get_user_tolerances(config)
        self._input_infos = signature.merge_input_infos(original, candidate)
        self._generator = InputGenerator(original, self._input_infos, config)
        self._runner = PairRunner(factory, original, candidate)
        self._comparator = OutputComparator(factory, original, self._user)
        self._accumulator = ResultAccumulator(factory)
        # Probes at high amplitudes would overflow in float16.
        is_accepted = FLOAT16 in candidate.float_dtypes and tolerances.is_dtype_accepted(FLOAT16, self._user)
        widened = [TensorProto.FLOAT16] * (is_accepted or FLOAT16 in original.float_dtypes)
        sessions = SessionCache(SessionFactory(factory.provider, [*factory.as_float32, *widened]))
        self._context = SiteContext(original, candidate, sessions, np.random.default_rng(config.seed), self._user)
        self._plans = self._iter_plans()
        self._site_cache: SiteCache = {}
        self._site_shapes: list[InputShapes] = []

    def run(self) -> Check:
        generator, accumulator = self._generator, self._accumulator
        with self._runner.threads:
            for request in generator.iterate_requests():
                samples = generator.generate_samples(request)
                sites, outputs = self._run_first_valid(next(samples), samples)
                if outputs.is_invalid and (request.shapes or request.sizes):
                    raise UnverifiedError(outputs.original_error)
                self._accumulate(sites, outputs)
                accumulator.sample_count += 1
                self._report_progress(0)
                if accumulator.is_different and self._config.fail_fast:
                    break
            if len(accumulator.shapes) == 1 and accumulator.depends_on_sizes and not accumulator.is_different:
                self._add_second_shape(generator.generate_second_shapes(accumulator.shapes[0]))
        accumulator.add_note(*generator.notes)
        return accumulator.create_check(generator.input_source)

    def _add_second_shape(self, samples: Iterator[Sample]) -> None:
        if first := next(samples, None):
            sites, outputs = self._run_first_valid(first, samples)
            if outputs.is_invalid:
                self._accumulator.add_note(
                    "the original ran on no second shape, so others are untested; --shape adds one"
                )
            else:
                self._accumulate(sites, outputs)

    def _run_first_valid(self, first: Sample, others: Iterator[Sample]) -> tuple[PlanResults | None, OutputResults]:
        """Return the results on the first sample that the original runs on, or else on `first`."""
        sites, outputs = self._run_sample(first)
        valid = self._runner.original.find_valid_sample(others) if outputs.is_invalid else None
        return self._run_sample(valid) if valid else (sites, outputs)

    def _run_sample(self, sample: Sample) -> tuple[PlanResults | None, OutputResults]:
        """Return no site results if those of an earlier sample hold for this one."""
        get_outputs = self._runner.start(sample)
        sites = None
        if self._needs_sites(sample.shapes):
            smaller = self._reduce_batch(sample)
            sites = self._check_sites(smaller) if smaller else None
            if not sites or any(result.status is Status.UNREACHED for result in sites.sites):
                sites = self._check_sites(sample)
        return sites, get_outputs(bool(sites and any(result.comparison for result in sites.sites)))

    def _accumulate(self, sites: PlanResults | None, results: OutputResults) -> None:
        accumulator, sample = self._accumulator, results.sample
        if sites:
            self._site_shapes.append(sample.shapes)
            accumulator.add_sites(sites)
        if results.candidate_error:
            accumulator.failure_reason = f"the second model does not run: {results.candidate_error}"
        changed = None if accumulator.has_failed_site else accumulator.changed
        # The sites have decided, so the costly estimate of the outputs' rounding error is skipped.
        comparisons = self._comparator.compare(
            sample, results.expected, results.actual, changed, not accumulator.is_different
        )
        accumulator.add_outputs(
            sample.shapes, comparisons + self._comparator.compare_with_expected(sample, results.actual)
        )
        if results.original_error:
            accumulator.add_note(
                f"{'not all outputs were' if comparisons else 'no output was'} compared: {results.original_error}"
            )
        elif not (comparisons or results.candidate_error):
            accumulator.add_note("no output was compared: each is empty or has no finite value; pass --data")

    def _reduce_batch(self, sample: Sample) -> Sample | None:
        """A region that cannot be cropped need not be probed on all of a large dynamic batch."""
        inputs = dict(sample.inputs)
        for name, array in sample.inputs.items():
            dims = signature.get_declared_dims(self._input_infos[name])
            if dims and isinstance(dims[0], str) and len(array) > _MAX_SITE_BATCH_SIZE + 1:
                inputs[name] = array[:_MAX_SITE_BATCH_SIZE]
        smaller = sample._replace(inputs=inputs)
        return (
            smaller
            if self._generator.shape_selector.is_only_batch_dynamic and smaller.shapes != sample.shapes
            else None
        )

    def _needs_sites(self, shapes: InputShapes) -> bool:
        if not self._site_shapes:
            return True
        is_new = self._accumulator.depends_on_sizes and shapes not in self._site_shapes
        return is_new and not (self._config.data.items and len(self._site_shapes) >= _MAX_DATA_SHAPES)

    def _check_sites(self, sample: Sample) -> PlanResults:
        """Any matching that passes is a proof. If none does, the most likely one gives the reason."""
        self._plans, plans = itertools.tee(self._plans)
        failures: list[PlanResults] = []
        for plan in plans:
            reference = ReferenceValues(
                self._context.sessions.factory, self._original, sample, functools.partial(_list_cut_points, plan)
            )
            scheduler = SiteScheduler(self._context, plan, reference, self._site_cache)
            results = scheduler.run(self._report_progress, self._config.fail_fast or bool(failures))
            if self._log:
                for result in results.sites:
                    self._log(str(result))
            if results.passed:
                return results
            failures.append(results)
        return failures[0]

    def _iter_plans(self) -> Iterator[CheckPlan]:
        tolerance = max(tolerances.SINGLE.site, tolerances.get_relative_tolerance(self._user))
        for matching in iter_matchings(self._original, self._candidate):
            yield CheckPlan(self._original, self._candidate, matching, tolerance)

    def _report_progress(self, fraction: float) -> None:
        self._progress(min(1.0, (self._accumulator.sample_count + fraction) / self._generator.estimate_request_count()))


def _list_cut_points(plan: CheckPlan) -> list[Value]:
    """Return the original's inputs of the regions that differ."""
    sites = (site for step in plan.steps for site in step.sites if not site.is_identical)
    return list(dict.fromkeys(pair.original for site in sites for pair in site.region.inputs))
