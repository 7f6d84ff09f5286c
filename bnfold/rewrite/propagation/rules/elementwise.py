"""Elementwise operators that commute with some affine maps."""

from collections.abc import Mapping

from bnfold.ir.graph import Node, Value
from bnfold.ir.tensors import FLOAT_DTYPES, DType, LazyTensor
from bnfold.rewrite.context import RewriteContext
from bnfold.rewrite.propagation.affine import AffineMap
from bnfold.rewrite.propagation.pending_edits import PendingEdits
from bnfold.rewrite.propagation.rules.base import AffineOp, TransferContext, make_blocked_rejection, make_unary_rule
from bnfold.rewrite.rejection import Hint, RewriteRejection


def _transfer_negation(transfer: TransferContext) -> AffineMap:
    """-(s x + t) = s (-x) - t"""
    return AffineMap(transfer.affine.scale, -transfer.affine.shift)


def _read_negation(context: RewriteContext, node: Node, new_constants: Mapping[int, LazyTensor]) -> AffineOp | None:
    source = node.get_input(0)
    is_float_activation = source.is_dynamic and context.get_dtype(source) in FLOAT_DTYPES
    return AffineOp(node, 0, source, AffineMap(-1)) if is_float_activation else None


def _transfer_dropout(transfer: TransferContext) -> AffineMap:
    if transfer.get_argument("training_mode", 2):
        raise RewriteRejection("training-mode", f"{transfer.node} is in training mode", Hint.EXPORT_IN_EVAL_MODE)
    return transfer.affine


def _transfer_cast(transfer: TransferContext) -> AffineMap:
    """No value may move into a narrower type than it had, where it would be rounded or overflow."""
    node = transfer.node
    source, target = transfer.context.get_dtype(node.get_input(0)), transfer.context.get_dtype(node.output)
    if source is None or target is None or source not in FLOAT_DTYPES or target not in FLOAT_DTYPES:
        raise make_blocked_rejection(node)
    if source == target:
        return transfer.affine
    if source.itemsize >= target.itemsize:
        raise RewriteRejection("no-layer", f"{node} rounds {source} to {target}")
    if transfer.is_backward and not _is_cast_back(transfer.pending, source):
        raise RewriteRejection("overflow", f"the result might overflow {source}, the input type of {node}")
    return transfer.affine


def _is_cast_back(pending: PendingEdits, dtype: DType) -> bool:
    """Mixed precision widens the input of a BatchNorm, and immediately casts its output back to `dtype`."""
    consumer = pending.span.result.get_sole_consumer() if pending.span else None
    return consumer is not None and consumer.op == "Cast" and pending.context.get_dtype(consumer.output) == dtype


def _transfer_relu(transfer: TransferContext) -> AffineMap:
    """relu(s x) = s relu(x) for s >= 0"""
    if transfer.affine.has_shift:
        raise RewriteRejection("activation", f"a shift cannot be moved across {transfer.node}")
    transfer.require_nonnegative_scale()
    return transfer.affine


def _precheck_relu(pending: PendingEdits, node: Node, affine: AffineMap) -> list[Value]:
    _transfer_relu(TransferContext(pending, node, affine, is_backward=False))
    return []


_RELU = make_unary_rule(_transfer_relu, precheck=_precheck_relu, input_may_exceed_output=True)
RULES = {
    "Identity": make_unary_rule(lambda transfer: transfer.affine, passes_shift=True, is_adjacent=True),
    "Neg": make_unary_rule(_transfer_negation, read=_read_negation, passes_shift=True),
    "Dropout": make_unary_rule(_transfer_dropout, passes_shift=True),
    "Cast": make_unary_rule(_transfer_cast, passes_shift=True),
    "Relu": _RELU,
    **dict.fromkeys(("LeakyRelu", "PRelu"), _RELU._replace(output_may_exceed_input=True)),
}
