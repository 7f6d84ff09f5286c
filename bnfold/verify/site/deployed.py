"""Run a changed quantized layer as it is deployed: with graph optimizations, onnxruntime uses integer kernels."""

from collections.abc import Mapping

import numpy as np

from bnfold.check_results import Comparison
from bnfold.ir.graph import Value, is_dequantizer
from bnfold.ir.layers import LAYER_OPS
from bnfold.runtime.subgraph_runner import Feed, NodeError, SubgraphRunner
from bnfold.verify import metrics
from bnfold.verify.partition.matching import ValuePair
from bnfold.verify.partition.model import IndexedModel
from bnfold.verify.partition.plan import CheckPlan
from bnfold.verify.partition.regions import CutPointSet, Region
from bnfold.verify.reference_values import ReferenceValues
from bnfold.verify.site.cropping import find_crop
from bnfold.verify.site.probes import draw_noise
from bnfold.verify.site.relations import Correspondence
from bnfold.verify.site.runner import RegionRunner, SiteContext
from bnfold.verify.tolerances import MAX_DEPLOYED_STEPS

_FUSED_OPS = ("Clip", "DequantizeLinear", "Identity", "Relu")
_MIN_POSITIONS, _INPUT_STEPS = 25, 16  # inputs near the zero point keep the outputs from saturating


def find_fused_region(plan: CheckPlan, cut_points: CutPointSet, quantized: ValuePair) -> Region | None:
    """Return the region of a changed int8 layer with its dequantizers, activation and the quantizer of `quantized`."""
    ignored = {quantized}
    region = cut_points.find_region(quantized, ignored)
    for _ in _FUSED_OPS:
        producers = ((pair, pair.candidate.producer) for pair in region.inputs)
        ignored.update(pair for pair, producer in producers if producer and producer.proto.op_type in _FUSED_OPS)
        region = cut_points.find_region(quantized, ignored)
    model = plan.candidate
    nodes = list(filter(model.is_data_dependent, region.candidate))
    dtypes = {model.get_dtype(node.get_input(0)) for node in nodes if is_dequantizer(node)}
    if not (
        dtypes and dtypes <= {np.dtype(np.int8), np.dtype(np.uint8)} and any(node.op in LAYER_OPS for node in nodes)
    ):
        return None
    is_identical = plan.comparator.is_identical(
        quantized, lambda pair: None if pair in ignored else cut_points.are_equal(pair)
    )
    return None if is_identical else region


def compare_deployed(
    context: SiteContext, region: Region, inputs: Mapping[ValuePair, Correspondence], reference: ReferenceValues
) -> Comparison | None:
    """Fusion may move the candidate by one step more than it moves the original. None if the original does not run."""
    examples = {pair: reference.get_example(pair.original) for pair in region.inputs}
    if any(example is None for example in examples.values()):
        return None
    crop = find_crop(context, region, inputs, examples)
    cropped = crop.apply(examples, _MIN_POSITIONS, {}) if crop else examples
    probe = {pair: _draw_input(context, pair.original, example) for pair, example in cropped.items()}
    original_feed, candidate_feed = RegionRunner(context, region, inputs).create_feeds(probe)
    remark, allowed = "", 1.0
    try:
        steps = _measure_fusion_error(context, context.candidate, region.output.candidate, candidate_feed)
    except NodeError as error:
        steps, remark = np.inf, f"does not run with onnxruntime's optimizations ({error})"
    if steps > allowed:
        try:
            own_steps = _measure_fusion_error(context, context.original, region.output.original, original_feed)
        except NodeError:
            return None
        allowed += min(own_steps, MAX_DEPLOYED_STEPS)
    allowance = "the original's own integer kernels deviate as well" if allowed > 1 else ""
    passed, name = steps <= allowed, region.output.original.name
    comparison = Comparison(name, None, steps / 255, allowed / 255, steps, passed, remark, "deployed", allowance)
    return comparison if passed else comparison._replace(mismatch="values")


def _draw_input(context: SiteContext, value: Value, example: np.ndarray) -> np.ndarray:
    if example.dtype.kind not in "iu":
        return np.asarray(draw_noise(context.rng, context.sessions.factory.cast_input(example)))
    zero_points = (context.original.get_constant(node.get_optional_input(2)) for node, _ in value.uses)
    center = next((float(tensor.to_numpy().mean()) for tensor in zero_points if tensor), 0)
    limits = np.iinfo(example.dtype)
    return context.rng.normal(center, _INPUT_STEPS, example.shape).clip(limits.min, limits.max).astype(example.dtype)


def _measure_fusion_error(context: SiteContext, model: IndexedModel, output: Value, feed: Feed) -> float:
    """Return the largest change, in quantization steps, that graph optimizations cause in `output`."""
    (plain,) = context.sessions.create_runner(model.graph, model.constants, [output], feed).run(feed)
    (fused,) = SubgraphRunner(context.sessions.factory, model.graph, [output], feed, optimized=True).run(feed)
    return float(metrics.compute_distance(plain, fused).max(initial=0)) if plain.dtype.kind in "iu" else 0
