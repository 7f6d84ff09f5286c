"""Further input shapes for a region whose sizes can vary: beyond each changed bound, and for data-dependent sizes."""

import math
from collections.abc import Iterator

import numpy as np

from bnfold.ir.graph import Node, Value
from bnfold.verify.partition.matching import ValuePair
from bnfold.verify.partition.model import IndexedModel
from bnfold.verify.partition.op_properties import COMPARISON_OPS
from bnfold.verify.partition.regions import Region
from bnfold.verify.site.cropping import ReceptiveField, extend_field, resize_example
from bnfold.verify.site.runner import Probe, SiteContext

type DynamicAxes = dict[ValuePair, list[int]]  # negative indices

_MAX_ELEMENTS, _MAX_SIZES = 1 << 24, 64
_UNBOUNDED = 2**31 - 1  # exporters write this or more for "to the end"
_SIZE_BOUNDING_OPS = COMPARISON_OPS | {"Add", "Clip", "Div", "Max", "Min", "Mod", "Sub"}


def find_dynamic_axes(model: IndexedModel, examples: Probe) -> DynamicAxes:
    """Return the axes of each region input on which other model inputs can give other sizes."""
    axes = {}
    for pair, example in examples.items():
        if isinstance(example, np.ndarray) and (
            model.has_dynamic_inputs or pair.original in model.data_dependent_sizes
        ):
            shape = model.get_type(pair.original).shape or ()
            is_known = len(shape) == example.ndim and pair.original not in model.growing_values
            axes[pair] = [axis for axis in range(-example.ndim, 0) if not (is_known and isinstance(shape[axis], int))]
    return {pair: found for pair, found in axes.items() if found}


def propose_sizes(
    context: SiteContext, region: Region, examples: Probe, axes: DynamicAxes, is_cropped: bool
) -> tuple[list[int], int]:
    """Return the other sizes at which the two sides could differ, and the largest bound that only one side has."""
    sides = context.get_sides(region)
    current = [examples[pair].shape[axis] for pair in axes for axis in axes[pair]]
    windows = [[_get_window(node) for node in nodes if _has_window(node)] for nodes in region.sides]
    stride = max(math.prod(window[0] for window in side) for side in windows)

    # Around each bound, and far beyond the largest, since it may apply after a stride or an offset.
    first, second = ({abs(bound) for bound in _iter_bounds(*side) if 1 < abs(bound) < _UNBOUNDED - 1} for side in sides)
    sizes = {bound + step for bound in first ^ second for step in (-1, 0, 1)}
    sizes.update(bound + step for bound in first & second for step in (0, 1) if bound >= min(current))
    if (far_size := 2 * stride * max(first | second, default=0)) > min(current):
        sizes.add(far_size + 1)

    # Every residue, if the sides pad or round strided windows differently.
    period = math.lcm(*(window[0] for window in set(windows[0]) ^ set(windows[1])))
    sizes.update(range(max(current) + 1, max(current) + period))

    # A size at which every tap reads the input, and every reduction two elements. A crop grows to that by itself.
    if not is_cropped:
        min_size = stride * max([2, *(_get_extent(model, node) for model, nodes in sides for node in nodes)])
        non_batch = (examples[pair].shape[axis] for pair in axes for axis in axes[pair] if axis > -examples[pair].ndim)
        if min(non_batch, default=min_size) < min_size:
            sizes.add(min_size)

    if any(pair.original in context.original.data_dependent_sizes for pair in axes):
        sizes.add(2 * min(current) + 1)
    if len({sum(map(_squeezes_all_axes, nodes)) for nodes in region.sides}) > 1:
        sizes.add(1)
    return sorted(sizes)[-_MAX_SIZES:], max(first ^ second, default=0)


def _has_window(node: Node) -> bool:
    return node.op == "Conv" or "kernel_shape" in node.attributes


def _get_window(node: Node) -> tuple[int, str]:
    stride = math.lcm(*node.get_attribute("strides") or [1])
    return stride, str([node.get_attribute(name) for name in ("auto_pad", "ceil_mode", "count_include_pad", "pads")])


def _get_extent(model: IndexedModel, node: Node) -> int:
    field = extend_field(model, node, ReceptiveField())
    return field.extent if field else 1


def _squeezes_all_axes(node: Node) -> bool:
    return node.op == "Squeeze" and not node.get_argument("axes", 1, bool)


def iter_resized_examples(examples: Probe, axes: DynamicAxes, size: int) -> Iterator[Probe]:
    """Yield `examples` with each group of dynamic axes set to `size`. Axes of equal size may have to stay equal."""
    for old_size in sorted({examples[pair].shape[axis] for pair in axes for axis in axes[pair]} - {size}):
        shapes = {pair: list(examples[pair].shape) for pair in axes}
        for pair, shape in shapes.items():
            for axis in axes[pair]:
                shape[axis] = size if shape[axis] == old_size else shape[axis]
        if sum(map(math.prod, shapes.values())) <= _MAX_ELEMENTS:
            yield {**examples, **{pair: resize_example(examples[pair], shape) for pair, shape in shapes.items()}}


def _iter_bounds(model: IndexedModel, nodes: list[Node]) -> Iterator[int]:
    def read_integers(value: Value | None) -> list[int]:
        tensor = model.get_constant(value)
        values = tensor.to_numpy().ravel().tolist() if tensor and tensor.dtype.kind in "if" and tensor.size <= 8 else []
        return [int(value) for value in values if math.isfinite(value)]

    for node in nodes:
        if node.op == "Slice" and node.get_input(0) in model.data_dependent:
            shape, axes = model.get_type(node.get_input(0)).shape or (), node.get_argument("axes", 3, read_integers)
            if not (axes and all(-len(shape) <= axis < len(shape) and isinstance(shape[axis], int) for axis in axes)):
                for name, slot in ("starts", 1), ("ends", 2), ("steps", 4):
                    yield from node.get_argument(name, slot, read_integers, ())
        elif node.op in ("SplitToSequence", "Trilu"):
            yield from read_integers(node.get_optional_input(1))
        elif node.op in _SIZE_BOUNDING_OPS and not (model.is_data_dependent(node) or model.get_constant(node.output)):
            yield from (bound for value in node.inputs for bound in read_integers(value))
