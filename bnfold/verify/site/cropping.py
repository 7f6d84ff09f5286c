"""Shrink a region's inputs along the axes on which both sides are translation invariant.

Each input axis is labeled with its negative index, and the labels are traced through the nodes. A *pointwise* axis is
one along which every slice is treated separately and alike, and perhaps averaged, so any size represents all.
A *windowed* axis is one that convolutions or pools slide along. A crop of it meets every case of the full size if it
exceeds the receptive field and what is removed is a multiple of the stride. Every other axis is *fixed*.
"""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bnfold.ir.graph import BATCH_NORM, Node, Value, reads_values
from bnfold.verify.partition.axis_maps import get_axis_map
from bnfold.verify.partition.matching import ValuePair
from bnfold.verify.partition.model import IndexedModel
from bnfold.verify.partition.op_properties import ELEMENTWISE_OPS
from bnfold.verify.partition.regions import Region
from bnfold.verify.site.relations import Correspondence, list_relation_axes
from bnfold.verify.site.runner import Probe, SiteContext

type Labels = tuple[int | None, ...]  # for each axis of a value, the label of the input axis that it follows

_CONVOLUTIONS = ("Conv", "ConvTranspose", "com.microsoft.FusedConv")

_MAX_GROWN_ELEMENTS = 2**18  # a batch of large inputs is not grown past it to get more output positions


class ReceptiveField(NamedTuple):
    """In elements of the region's inputs, and at its largest over the windowed axes."""

    stride: int = 1
    extent: int = 1
    padding: int = 0  # on both sides together


class Crop(NamedTuple):
    pointwise: set[int]
    windowed: set[int]
    output_labels: Labels  # None for a fixed axis
    field: ReceptiveField

    def apply(self, examples: Probe, min_positions: int, dynamic_axes: Mapping[ValuePair, list[int]]) -> Probe:
        """Return `examples` resized so that each output channel has about `min_positions` elements.

        A dynamic axis may also grow, since at a small size some taps of a kernel read nothing but padding.
        """
        shapes = [list(example.shape) for example in examples.values()]
        dynamic = [dynamic_axes.get(pair, []) for pair in examples]
        positions = 1
        for label in self.windowed:
            count = math.ceil(min_positions ** (1 / len(self.windowed)))
            # Enough outputs along the axis, of which at least one reads no padding.
            min_size = self.field.extent + max(self.field.stride, self.field.stride * (count - 1) - self.field.padding)
            resizable = [
                (shape, label in axes)
                for shape, axes in zip(shapes, dynamic, strict=True)
                if len(shape) >= -label and (shape[label] > 1 or label in axes)
            ]
            coarsest = min((shape[label] for shape, _ in resizable), default=1)
            removed = (coarsest - min_size) // self.field.stride * self.field.stride
            removed = removed if resizable and all(is_dynamic for _, is_dynamic in resizable) else max(0, removed)
            positions *= count if removed else max(1, coarsest // self.field.stride)
            for shape, _ in resizable:
                shape[label] -= removed * round(shape[label] / coarsest)  # an input twice as fine loses twice as much
        for label in sorted(self.pointwise):
            largest = max(shape[label] for shape in shapes if len(shape) >= -label)
            size = math.ceil(min_positions / positions) if label in self.output_labels else 2
            slice_elements = sum(map(math.prod, shapes)) // max(1, largest)
            size = min(size, max(2, _MAX_GROWN_ELEMENTS // max(1, slice_elements)))
            positions *= size if label in self.output_labels else 1
            for shape in shapes:
                if len(shape) >= -label and shape[label] == largest:
                    shape[label] = size
        return {
            pair: resize_example(example, shape)
            for (pair, example), shape in zip(examples.items(), shapes, strict=True)
        }


def resize_example(example: Any, shape: Sequence[int]) -> Any:
    """Repeat or truncate the elements of `example`. A placeholder stays one."""
    return (
        np.resize(example, shape) if any(example.strides) else np.broadcast_to(np.resize(example.flat[:1], ()), shape)
    )


def find_crop(
    context: SiteContext, region: Region, inputs: Mapping[ValuePair, Correspondence], examples: Probe
) -> Crop | None:
    """Return None if no axis can be cropped."""
    if not all(isinstance(examples[pair], np.ndarray) and examples[pair].size for pair in inputs):
        return None
    if any(correspondence.permutation for correspondence in inputs.values()):
        return None
    tracer = _AxisTracer()
    tracer.fixed.update(list_relation_axes(inputs.values()))
    results = []
    for side, (model, nodes) in enumerate(context.get_sides(region)):
        labels: dict[Value, Labels] = {pair[side]: tuple(range(-examples[pair].ndim, 0)) for pair in inputs}
        results.append(tracer.trace(model, nodes, labels, region.output[side]))
    if results[0] is None or results[1] is None:
        return None
    tracer.fixed.update(tracer.averaged & {*tracer.windowed, *results[0], *results[1]})
    output_labels, other_labels = (
        tuple([None if label in tracer.fixed else label for label in side or ()]) for side in results
    )
    if output_labels != other_labels:
        return None
    free = {label for label in (*output_labels, *tracer.averaged - tracer.fixed) if label is not None}
    return Crop(free - tracer.windowed, free & tracer.windowed, output_labels, _join(tracer.fields)) if free else None


class _AxisTracer:
    def __init__(self) -> None:
        self.fixed: set[int | None] = set()
        self.windowed: set[int] = set()
        self.averaged: set[int | None] = set()
        self.fields: list[ReceptiveField] = []

    def trace(
        self, model: IndexedModel, nodes: list[Node], labels: dict[Value, Labels], output: Value
    ) -> Labels | None:
        """Return the labels of `output`, or None if a node is not understood or reads a shape."""
        fields: dict[Value, ReceptiveField] = {}
        for node in nodes:
            slots = [slot for slot, value in enumerate(node.inputs) if value in labels]
            if not slots:
                continue
            result = self._trace_node(model, node, labels, slots) if reads_values(node, slots[0]) else None
            field = extend_field(model, node, _join([fields[value] for value in node.inputs if value in fields]))
            if result is None or field is None:
                return None
            labels.update(dict.fromkeys(node.get_outputs(), result))
            fields.update(dict.fromkeys(node.get_outputs(), field))
        self.fields.append(fields.get(output, ReceptiveField()))
        return labels.get(output)

    def _trace_node(
        self, model: IndexedModel, node: Node, labels: dict[Value, Labels], slots: list[int]
    ) -> Labels | None:
        if node.op in ELEMENTWISE_OPS or node.op == "Concat":
            result = self._broadcast(model, node.get_dependencies(), labels)
            return self._fix(result, [node.get_attribute("axis", 1)]) if result and node.op == "Concat" else result
        source = labels[node.get_input(slots[0])]
        if slots != [0] or not source or (len(node.outputs) > 1 and node.op != "Split"):
            return None
        if node.op in (*_CONVOLUTIONS, "AveragePool", "MaxPool"):
            self.windowed.update(filter(None, source[2:]))
            return self._fix(source, [1] if node.op in _CONVOLUTIONS else [])
        if node.op in (BATCH_NORM, "DequantizeLinear", "QuantizeLinear"):
            is_scalar = node.op != BATCH_NORM and model.get_type(node.get_input(1)).shape == ()
            is_per_channel = node.get_attribute("spatial", 1) and not node.get_attribute("block_size")
            return self._fix(source, [] if is_scalar else [node.get_attribute("axis", 1)]) if is_per_channel else None
        if node.op in ("Gemm", "MatMul"):
            if node.get_attribute("transA") or len(model.get_type(node.get_input(1)).shape or ()) != 2:
                return None
            return self._broadcast(model, node.get_dependencies()[2:], labels, self._fix(source, [-1]))
        if node.op == "Transpose":
            order = node.get_attribute("perm") or range(len(source))[::-1]
            return tuple([source[axis] for axis in order]) if len(order) == len(source) else None
        axis_map = []
        if node.op == "Flatten" and node.get_attribute("axis", 1) == 1:
            axis_map = [0, None]
        elif node.op in ("Gather", "GlobalAveragePool", "ReduceMean", "ReduceSum", "Slice", "Split"):
            axis_map = get_axis_map(model, node, len(source))
        is_mean = axis_map and node.op in ("GlobalAveragePool", "ReduceMean")
        (self.averaged if is_mean else self.fixed).update(
            label for axis, label in enumerate(source) if axis not in axis_map
        )
        return tuple([None if axis is None else source[axis] for axis in axis_map]) or None

    def _broadcast(
        self, model: IndexedModel, operands: list[Value], labels: dict[Value, Labels], *initial: Labels
    ) -> Labels | None:
        """An axis is fixed where the operands' labels disagree, or where a constant has more than one element."""
        columns: list[list[set[int | None]]] = [[{label} for label in entry] for entry in initial]
        for value in operands:
            shape = () if value in labels else model.get_type(value).shape
            if shape is None:
                return None
            constant_columns: list[set[int | None]] = [set() if size == 1 else {None} for size in shape]
            columns.append([{label} for label in labels[value]] if value in labels else constant_columns)
        result = []
        for entries in itertools.zip_longest(*map(reversed, columns), fillvalue=set()):
            merged = set().union(*entries)
            self.fixed.update(merged if len(merged) > 1 else ())
            result.append(merged.pop() if len(merged) == 1 else None)
        return tuple(reversed(result))

    def _fix(self, labels: Labels, axes: Iterable[int]) -> Labels:
        indices = {axis % len(labels) for axis in axes}
        self.fixed.update(labels[index] for index in indices)
        return tuple([None if index in indices else label for index, label in enumerate(labels)])


def extend_field(model: IndexedModel, node: Node, field: ReceptiveField) -> ReceptiveField | None:
    """Return the field of the output of `node`, given that of its inputs, or None if its window is unknown."""
    if node.op not in (*_CONVOLUTIONS, "AveragePool", "MaxPool"):
        return field
    kernel = node.get_attribute("kernel_shape")
    if not kernel and node.op in _CONVOLUTIONS:
        kernel = (model.get_type(node.get_input(1)).shape or ())[2:]
    if not kernel or node.get_attribute("output_shape") or not all(isinstance(size, int) for size in kernel):
        return None
    extent = field.extent + field.stride * (max(kernel) - 1) * max(node.get_attribute("dilations") or [1])
    if node.op == "ConvTranspose":
        return field._replace(extent=extent)
    padding = field.padding + field.stride * 2 * min(node.get_attribute("pads") or [0])
    return ReceptiveField(field.stride * math.lcm(*node.get_attribute("strides") or [1]), extent, padding)


def _join(fields: list[ReceptiveField]) -> ReceptiveField:
    """Return a field that requires as large a crop as any of `fields`."""
    if len(fields) < 2:
        return fields[0] if fields else ReceptiveField()
    strides, extents, _ = zip(*fields, strict=True)
    unpadded_extent = max(field.extent - field.padding for field in fields)
    return ReceptiveField(math.lcm(*strides), max(extents), max(extents) - unpadded_extent)
