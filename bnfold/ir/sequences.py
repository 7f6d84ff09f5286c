"""Resolve a SequenceAt of a SplitToSequence to a slice of a tensor. Exporters emit this for `chunk` and `unbind`."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from bnfold import limits
from bnfold.ir.constant_evaluator import ConstantEvaluator
from bnfold.ir.graph import Node, Value
from bnfold.ir.types import Dim, SymbolicDim, TensorType, as_static_shape


class SequenceSlice(NamedTuple):
    """The `indices` (None if unknown) along the negative `axis` of a tensor of type `whole`."""

    whole: TensorType
    axis: int
    indices: range | None
    keeps_axis: bool

    def get_type(self) -> TensorType:
        shape = list(self.whole.shape or ())
        shape[self.axis] = SymbolicDim() if self.indices is None else len(self.indices)
        if not self.keeps_axis:
            del shape[self.axis]
        return self.whole._replace(shape=tuple(shape))


def resolve_sequence_slice(
    sequence_at: Node, get_type: Callable[[Value], TensorType], constants: ConstantEvaluator
) -> SequenceSlice | None:
    """Return None unless a SplitToSequence produces the sequence, and the ranks of its input and items are known."""
    split = sequence_at.get_input(0).producer
    if split is None or split.op != "SplitToSequence":
        return None
    input_type = get_type(split.get_input(0))
    if not input_type.shape:
        return None
    lengths, keepdims = split.get_optional_input(1), split.get_attribute("keepdims", 1)
    if lengths and not keepdims and not get_type(lengths).shape:
        return None  # with a scalar `split`, onnxruntime drops the axis, but the schema ignores `keepdims`
    axis = split.get_attribute("axis", 0) % len(input_type.shape) - len(input_type.shape)
    offsets = _compute_split_offsets(split, input_type.shape[axis], constants)
    position = as_static_shape(constants.get_dims(sequence_at.get_input(1)))
    indices = None
    if offsets and position and -len(offsets) < position[0] < len(offsets) - 1:
        index = position[0] % (len(offsets) - 1)
        indices = range(offsets[index], offsets[index + 1])
    return SequenceSlice(input_type, axis, indices, keeps_axis=bool(lengths or keepdims))


def _compute_split_offsets(split: Node, axis_size: Dim, constants: ConstantEvaluator) -> list[int] | None:
    """Return the start index of every item followed by the end index of the last, or None if they are unknown."""
    item_length = 1
    if lengths_input := split.get_optional_input(1):
        lengths = constants(lengths_input)
        if lengths is None:
            return None
        if lengths.shape:
            return [0, *itertools.accumulate(lengths.to_numpy().tolist())]
        item_length = int(lengths.to_numpy())  # a scalar is the length of every item
    if not isinstance(axis_size, int) or item_length < 1 or axis_size > limits.MAX_CHANNELS:
        return None
    return [*range(0, axis_size, item_length), axis_size]
