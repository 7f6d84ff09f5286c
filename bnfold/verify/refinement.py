"""Other ways to partition the models around a site that fails. They only propose: `check_site` decides each."""

import math
from collections.abc import Container, Iterator

from bnfold.verify.partition.matching import ValuePair
from bnfold.verify.partition.op_properties import (
    CLAMPING_OPS,
    ELEMENTWISE_OPS,
    FLOAT_DTYPES,
    Equivariance,
    is_discontinuous,
)
from bnfold.verify.partition.plan import CheckPlan, Site, Step
from bnfold.verify.partition.regions import CutPointSet
from bnfold.verify.site.comparison import SiteResult
from bnfold.verify.site.experiment import Hypothesis
from bnfold.verify.tolerances import MAX_SAMPLED_NODES


def propose_sites(
    site: Site, cut_points: CutPointSet, optional_cut_points: Container[ValuePair]
) -> Iterator[tuple[Site, Hypothesis]]:
    """Probes treat a region's inputs as independent, which they may not be. So start from earlier cut points."""
    region = site.region
    if region.one_sided_inputs:
        yield site._replace(region=cut_points.find_two_sided_region(region.output)), Hypothesis.PER_CHANNEL
    # Probes for ties reach a discontinuous node only from the nearest cut points.
    has_jump = any(is_discontinuous(node) for node in (*region.original, *region.candidate) if node.depends_on_data)
    if not has_jump and any(pair in optional_cut_points for pair in region.inputs):
        yield site._replace(region=cut_points.find_region(region.output, optional_cut_points)), Hypothesis.PER_CHANNEL
    if site.equivariance is not Equivariance.NONE:
        yield site, Hypothesis.PER_ELEMENT


def list_permutable_sites(plan: CheckPlan, step: Step, sites: list[Site]) -> list[Site]:
    """A tool may move a Transpose across an elementwise node, if it moves it on every operand that is no scalar."""
    if not (step.nodes and step.cut_points and step.nodes[0].op in ELEMENTWISE_OPS):
        return []

    def is_scalar(pair: ValuePair) -> bool:
        tensors = plan.original.get_constant(pair.original), plan.candidate.get_constant(pair.candidate)
        return all(tensor is not None and math.prod(tensor.shape) == 1 and len(tensor.shape) < 2 for tensor in tensors)

    return [site for site in sites if not is_scalar(site.region.output)]


def may_unmatch(plan: CheckPlan, step: Step, failures: list[SiteResult]) -> bool:
    """Whether the nodes of a failed step may be equivalent on other operands. They then join a sampled region."""
    regions = [result.site.region for result in failures]
    counts = (len(plan.original.nonlinear_nodes.intersection(region.original)) for region in regions)
    if step.nodes is None or max(counts) > MAX_SAMPLED_NODES:
        return False
    # A tool may have moved a Pad, a Reshape or an integer Cast across the node.
    # No sample tests each element of a reduction, though.
    is_float = any(plan.original.get_dtype(region.output.original) in FLOAT_DTYPES for region in regions)
    kinds = ("shape",) if is_float else ("shape", "dtype")
    if all(result.comparison and result.comparison.mismatch in kinds for result in failures):
        return not step.nodes[0].op.startswith(("Arg", "Global", "Reduce", "TopK"))
    # It may have fused a clamp with the one before it, or swapped the two.
    producers = (value.producer for region in regions for value in region.output)
    follows_clamp = any(producer and producer.op in CLAMPING_OPS for producer in producers)
    return bool(step.cut_points) and step.nodes[0].op in CLAMPING_OPS and follows_clamp
