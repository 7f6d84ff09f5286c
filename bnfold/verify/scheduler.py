"""Run a `CheckPlan` on the shapes of one sample. Each site passes, fails or is inconclusive.

Each region is probed on its own, so errors do not accumulate, and a failure names the first tensor that is wrong.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from bnfold.check_results import Comparison
from bnfold.ir.graph import Node
from bnfold.runtime.subgraph_runner import NodeError
from bnfold.verify import metrics, refinement
from bnfold.verify.partition.matching import ValuePair
from bnfold.verify.partition.op_properties import INVARIANT_OPS, Equivariance
from bnfold.verify.partition.plan import CheckPlan, Site, Step
from bnfold.verify.partition.regions import CutPointSet
from bnfold.verify.reference_values import ReferenceValues
from bnfold.verify.site import deployed
from bnfold.verify.site.comparison import SiteCache, SiteResult, Status, check_site
from bnfold.verify.site.experiment import Hypothesis
from bnfold.verify.site.relations import EQUAL, Correspondence
from bnfold.verify.site.runner import SiteContext

_STEPS_PER_REPORT = 16


class PlanResults(NamedTuple):
    sites: list[SiteResult]
    deployed: list[Comparison]
    skipped_count: int  # of the sites after the first failure

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.sites) and all(comparison.ok for comparison in self.deployed)


class SiteScheduler:
    def __init__(self, context: SiteContext, plan: CheckPlan, reference: ReferenceValues, cache: SiteCache) -> None:
        self._context, self._plan, self._reference, self._cache = context, plan, reference, cache
        self._cut_points = CutPointSet(plan.inputs)
        self._correspondences = {pair: self._get_input_correspondence(pair) for pair in plan.inputs}
        self._origins: dict[ValuePair, SiteResult] = {}  # the site at which a cut point's relation was estimated
        self._optional_cut_points: set[ValuePair] = set()  # those that end an affine region
        self._results: list[SiteResult] = []
        self._deployed: list[Comparison] = []
        self._has_failure = self._has_counterexample = False

    def run(self, progress: Callable[[float], None], fail_fast: bool) -> PlanResults:
        steps = self._plan.steps
        for index, step in enumerate(steps):
            if fail_fast and self._has_counterexample:
                return PlanResults(self._results, self._deployed, sum(len(rest.sites) for rest in steps[index:]))
            self._run_step(step)
            if index % _STEPS_PER_REPORT == 0:
                progress(index / len(steps))
        return PlanResults(self._results, self._deployed, 0)

    def _get_input_correspondence(self, pair: ValuePair) -> Correspondence:
        cast, dtypes = self._context.sessions.factory.cast_input, []
        for model, value in zip((self._plan.original, self._plan.candidate), pair, strict=True):
            dtypes.append(cast(np.zeros((), model.get_dtype(value))).dtype if value in model.inputs else None)
        return EQUAL if dtypes[0] == dtypes[1] else Correspondence(dtype=dtypes[1])

    def _run_step(self, step: Step) -> None:
        """Check the sites of `step` and add its cut points. If it is dropped, later regions extend through it."""
        sites = list(map(self._update_region, step.sites))
        results = [self._check(site) if step.is_optional else self._check_with_refinement(site) for site in sites]
        failures = [result for result in results if not result.passed]
        if failures and step.is_optional:
            return
        if failures and not (self._has_failure or step.conflicts):
            permuted = self._check_permuted(step, results)
            if not permuted and refinement.may_unmatch(self._plan, step, failures):
                return
            results = permuted or results
        if step.nodes and step.conflicts:
            self._record(self._create_conflict(step), step)
        for result in results:
            self._record(result, step)
        self._add_cut_points(step, results)

    def _update_region(self, site: Site) -> Site:
        """Return the site as planned, unless a cut point that it starts from was dropped."""
        if all(pair in self._correspondences for pair in site.region.inputs):
            return site
        region, is_identical, *_ = self._plan.create_site(site.region.output, self._cut_points)
        return site._replace(region=region, is_identical=is_identical)

    def _check(
        self, site: Site, hypothesis: Hypothesis = Hypothesis.PER_CHANNEL,
        overrides: Mapping[ValuePair, Correspondence] = {},
    ) -> SiteResult:  # fmt: skip
        inputs = {pair: overrides.get(pair) or self._correspondences[pair] for pair in site.region.inputs}
        return check_site(self._context, site, inputs, self._reference, self._cache, hypothesis)

    def _check_with_refinement(self, site: Site) -> SiteResult:
        result = self._check(site)
        if result.passed or result.status is Status.UNREACHED:
            return result
        if any(self._correspondences[pair].is_assumed for pair in site.region.inputs):
            return SiteResult(site, Status.INCONCLUSIVE, result.strategy, reason="it follows an inconclusive site")
        proposals = refinement.propose_sites(site, self._cut_points, self._optional_cut_points)
        for proposal, hypothesis in () if self._has_failure else proposals:
            other = self._check(proposal._replace(is_identical=False), hypothesis)
            if other.passed:
                return other
            if other.status is Status.INCONCLUSIVE:
                result = result._replace(is_guessed=True)
        return self._localize(result) if result.status is Status.FAILED else result

    def _localize(self, failure: SiteResult) -> SiteResult:
        """If a region fails only because of the scale of an input, the error is at the site where that arose."""
        scaled = [pair for pair in failure.site.region.inputs if self._correspondences[pair].unscaled]
        if not (scaled and self._check(failure.site, overrides=dict.fromkeys(scaled, EQUAL)).passed):
            return failure
        origin = self._origins[scaled[0]]
        comparison = origin.correspondence.unscaled
        return failure._replace(
            site=origin.site,
            comparison=comparison and comparison._replace(method=origin.strategy.replace("rescaled", "affine")),
        )

    def _check_permuted(self, step: Step, results: list[SiteResult]) -> list[SiteResult] | None:
        sites = refinement.list_permutable_sites(self._plan, step, list(map(self._update_region, step.sites)))
        permuted = {
            site.region.output: self._check(site._replace(is_identical=False), Hypothesis.PERMUTED) for site in sites
        }
        results = [permuted.get(site.region.output, result) for site, result in zip(step.sites, results, strict=True)]
        is_consistent = len({result.correspondence.permutation for result in permuted.values()}) == 1
        return results if is_consistent and all(result.passed for result in results) else None

    def _add_cut_points(self, step: Step, results: list[SiteResult]) -> None:
        """The outputs of a node correspond as its first operand does, or as any operand that is permuted or cast."""
        origin = next((result for result in results if result.correspondence is not EQUAL), None)
        correspondence = origin.correspondence if origin else EQUAL
        if results and results[0].site.equivariance is not Equivariance.NONE:  # its relation may be unknown
            inputs = (self._correspondences[pair] for pair in results[0].site.region.inputs)
            if results[0].status in (Status.INCONCLUSIVE, Status.UNREACHED) or any(
                entry.is_assumed for entry in inputs
            ):
                correspondence = correspondence._replace(is_assumed=True)
        self._cut_points.add(step.cut_points)
        for pair in step.cut_points:
            self._correspondences[pair] = correspondence
            self._origins |= {pair: origin} if origin else {}
        if step.is_optional and self._context.is_affine(results[0].site.region):
            self._optional_cut_points.update(step.cut_points)
        if step.nodes and step.nodes[1].proto.op_type == "QuantizeLinear" and step.cut_points and not self._has_failure:
            self._run_deployed(step.cut_points[0])

    def _run_deployed(self, quantized: ValuePair) -> None:
        if region := deployed.find_fused_region(self._plan, self._cut_points, quantized):
            inputs = {pair: self._correspondences[pair] for pair in region.inputs}
            if comparison := deployed.compare_deployed(self._context, region, inputs, self._reference):
                self._deployed.append(comparison)

    def _create_conflict(self, step: Step) -> SiteResult:
        assert step.nodes
        output = step.cut_points[0]
        site = Site(self._cut_points.find_region(output), is_identical=False)
        remark = f"is produced by {step.nodes[0].op} with {', '.join(map(str, step.conflicts))}"
        return SiteResult(
            site, Status.FAILED, "identical", metrics.create_mismatch(output.original.name, "attribute", remark)
        )

    def _record(self, result: SiteResult, step: Step) -> None:
        if result.status is Status.FAILED and result.comparison:
            region = result.site.region
            nodes = [*(step.nodes or ())[:1], *(pair.original.producer for pair in region.inputs)]
            is_guessed = result.is_guessed or not self._plan.matching.ambiguous_nodes.isdisjoint(nodes)
            if step.nodes and step.nodes[0].op in INVARIANT_OPS and not step.conflicts:
                is_guessed |= region.output.original in self._plan.original.data_dependent
            result = result._replace(comparison=self._explain(result.comparison, result.site), is_guessed=is_guessed)
            if any(map(self._is_in_skipped_branch, filter(None, [*(step.nodes or ())[:1], *region.original]))):
                reason = "it differs in a branch that these input shapes do not take; pass a --shape that does"
                result = SiteResult(result.site, Status.UNREACHED, result.strategy, reason=reason)
        self._has_failure |= result.status is Status.FAILED
        self._has_counterexample |= result.status is Status.FAILED and not result.is_guessed
        self._results.append(result)

    def _explain(self, comparison: Comparison, site: Site) -> Comparison:
        """Add the nodes of the region, and the attributes that differ between those of one operator."""
        original, candidate = ([node for node in nodes if node.op != "Constant"] for nodes in site.region.sides)
        differences = []
        for op in dict.fromkeys(node.op for node in original):
            first, second = ([node for node in nodes if node.op == op] for nodes in (original, candidate))
            for a, b in zip(first, second, strict=True) if len(first) == len(second) else ():
                differences += [f"{a} {entry}" for entry in self._plan.comparator.compare_attributes(a, b)]
        nodes = {"original_nodes": tuple(map(str, original)), "candidate_nodes": tuple(map(str, candidate))}
        return comparison._replace(attribute_differences=tuple(differences), **nodes)  # type: ignore[arg-type]

    def _is_in_skipped_branch(self, node: Node) -> bool:
        """Whether the sample's shapes alone keep an enclosing If from executing `node`."""
        model = self._plan.original
        for body in model.get_enclosing_bodies(node):
            condition = model.values.get(body.condition)
            if condition and condition not in model.data_dependent:
                with contextlib.suppress(NodeError):
                    values = self._reference.compute([condition]).values()
                    if any(bool(np.any(value)) != (body.name == "then_branch") for value in values):
                        return True
        return False
