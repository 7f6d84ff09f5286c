"""The interface of an operator's propagation rule. registry.py maps operators to rules."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from bnfold import limits
from bnfold.ir.graph import Node, Value
from bnfold.ir.tensors import Array, LazyTensor
from bnfold.ir.types import Dim
from bnfold.rewrite.context import RewriteContext, make_unknown_shape_rejection
from bnfold.rewrite.propagation.affine import AffineMap
from bnfold.rewrite.propagation.pending_edits import PendingEdits
from bnfold.rewrite.rejection import NoRuleRejection, RewriteRejection, make_quantization_rejection
from bnfold.rewrite.runtime_constraints import find_integer_layer

type SlotAffines = dict[int, AffineMap]  # by input or output slot; an absent slot has the identity
type TransferFunction = Callable[[PendingEdits, Node, SlotAffines], SlotAffines]


class BatchNormParameters(NamedTuple):
    """The parameters, shaped to broadcast against the input. `sigma` is sqrt(var + eps)."""

    gamma: Array
    beta: Array
    mean: Array
    sigma: Array
    is_untrained: bool


class AffineOp(NamedTuple):
    """A node that computes affine(source), where `source` is its input `slot`."""

    node: Node
    slot: int
    source: Value
    affine: AffineMap
    parameters: BatchNormParameters | None = None
    is_fixed: bool = False  # it is not editable, or its constant may be overridden or may broadcast the source


class PropagationRule(NamedTuple):
    """How an operator absorbs an affine map or commutes with it. Either direction may raise a RewriteRejection.

    backward: Given the maps to apply to the node's outputs, return the maps to apply to its inputs.
    forward: Given the maps that restore the node's modified inputs, return the maps that restore its outputs.
    read: For an operator that is itself an affine map, return that map, given any new constants by slot.
    precheck: Cheaply raise what `forward` certainly would, and return the outputs whose consumers to check next.
    """

    backward: TransferFunction
    forward: TransferFunction
    read: Callable[[RewriteContext, Node, Mapping[int, LazyTensor]], AffineOp | None] | None = None
    precheck: Callable[[PendingEdits, Node, AffineMap], list[Value]] | None = None

    absorbs: bool = False  # every map ends at this node
    has_bias: bool = False  # it absorbs a shift of its output without a new node
    passes_shift: bool = False
    is_adjacent: bool = False  # --adjacent-only may modify it
    requires_equal_scales: bool = False  # on all its operands
    input_may_exceed_output: bool = False  # in magnitude, as for an average
    output_may_exceed_input: bool = False  # in magnitude, as for a sum


class TransferContext(NamedTuple):
    """An affine map that is about to cross a node with one data input and one output."""

    pending: PendingEdits
    node: Node
    affine: AffineMap
    is_backward: bool

    @property
    def context(self) -> RewriteContext:
        return self.pending.context

    @property
    def source(self) -> Value:
        """The tensor that the map is moved from."""
        return self.node.output if self.is_backward else self.node.get_input(0)

    @property
    def destination(self) -> Value:
        """The tensor that the map is moved to."""
        return self.node.get_input(0) if self.is_backward else self.node.output

    def get_source_shape(self) -> list[Dim]:
        """Return the inferred shape, with the sizes of the map on the axes along which it varies."""
        shape = list(self.context.require_shape(self.source))
        for axis in self.affine.axes:
            shape[axis] = self.affine.get_size(axis)
        return shape

    def require_destination_size(self, axis: int) -> int:
        size = self.context.require_shape(self.destination)[axis]
        if not isinstance(size, int):
            raise make_unknown_shape_rejection(self.destination)
        return size

    def get_input_rank(self) -> int:
        return len(self.context.require_shape(self.node.get_input(0)))

    def get_argument(self, name: str, slot: int) -> Any:
        """Return the constant input `slot`, or else the attribute `name` of older opsets, or else None."""
        return self.node.get_argument(name, slot, lambda _: self.require_array(slot).tolist())

    def require_array(self, slot: int) -> Array:
        """Return the constant input `slot`, which holds sizes or indices."""
        return self.context.require_constant(self.node, slot, "unknown-shape").to_numpy()

    def normalize_axes(self, axes: Sequence[int] | None = None) -> list[int]:
        """Return `axes` of the input as negative indices. The default is all axes."""
        rank = self.get_input_rank()
        return [axis % rank - rank for axis in axes or range(rank)]

    def require_constant_along(self, axes: Sequence[int]) -> None:
        if set(axes) & set(self.affine.axes):
            raise RewriteRejection("wrong-axis", f"{self.node} combines elements that have different scales or shifts")

    def require_nonnegative_scale(self) -> None:
        if (self.affine.scale < 0).any():
            message = f"a negative scale ({self.affine.scale.min():.3g}) cannot be moved across {self.node}"
            raise RewriteRejection("scale-sign", message)


def make_unary_rule(function: Callable[[TransferContext], AffineMap], **properties: Any) -> PropagationRule:
    """Return the rule of an operator that commutes with a map between its first input and its first output.

    `function` returns the map on the destination, and `properties` are further fields of the rule.
    """

    def transfer(is_backward: bool, pending: PendingEdits, node: Node, affines: SlotAffines) -> SlotAffines:
        if set(affines) != {0} or any(value.is_used for value in node.get_outputs()[1:]):
            raise make_blocked_rejection(node)
        return {0: function(TransferContext(pending, node, affines[0].compact(), is_backward))}

    return PropagationRule(functools.partial(transfer, True), functools.partial(transfer, False), **properties)


def make_reindexing_rule(function: Callable[[TransferContext], AffineMap], **properties: Any) -> PropagationRule:
    """Return the rule of an operator that moves or copies elements. A scalar map crosses it without `function`."""
    return make_unary_rule(
        lambda transfer: function(transfer) if transfer.affine.axes else transfer.affine,
        passes_shift=True,
        **properties,
    )


def make_blocked_rejection(node: Node) -> RewriteRejection:
    if layer := find_integer_layer(node):
        return make_quantization_rejection(f"{layer} has integer weights, which cannot absorb a scale and shift")
    return NoRuleRejection("no-layer", f"neither a scale nor a shift can be moved across {node}")


def make_too_large_rejection(node: Node) -> RewriteRejection:
    return RewriteRejection("too-large", f"the scale across {node} would exceed {limits.MAX_CHANNELS:,} elements")
