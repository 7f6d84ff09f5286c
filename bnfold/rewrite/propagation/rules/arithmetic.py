"""Arithmetic with a constant, which is itself an affine map.

Mul and Div absorb a scale and commute with a shift. Add and Sub absorb a shift and commute with a scale.
"""

from collections.abc import Mapping

import numpy as np

from bnfold import limits
from bnfold.ir.graph import Node, Value
from bnfold.ir.layers import WEIGHT, is_matmul_bias
from bnfold.ir.tensors import FLOAT_DTYPES, Array, ArrayTensor, LazyTensor
from bnfold.rewrite import numerics
from bnfold.rewrite.context import RewriteContext, make_unknown_shape_rejection
from bnfold.rewrite.propagation.affine import AffineMap
from bnfold.rewrite.propagation.pending_edits import PendingEdits
from bnfold.rewrite.propagation.quantized_weights import read_quantized
from bnfold.rewrite.propagation.rules.base import AffineOp, PropagationRule, SlotAffines, make_blocked_rejection
from bnfold.rewrite.rejection import RewriteRejection
from bnfold.rewrite.runtime_constraints import is_in_fused_pattern


def read(context: RewriteContext, node: Node, new_constants: Mapping[int, LazyTensor]) -> AffineOp | None:
    """Return None for a node of a fused pattern, which must not be removed."""
    op = _read_op(context, node, new_constants)
    return None if op is None or _is_fused(op) else op


def _read_op(context: RewriteContext, node: Node, new_constants: Mapping[int, LazyTensor]) -> AffineOp | None:
    sources = node.get_dynamic_inputs()
    if len(sources) != 1 or len(node.inputs) != 2:
        return None
    slot = node.inputs.index(sources[0])
    constant = new_constants.get(1 - slot) or context.constants(node.get_input(1 - slot))
    if constant and _is_affine(node, slot, constant) and _is_shape_preserved(context, sources[0], constant):
        return _make_op(node, slot, constant)
    return None


def read_fixed(context: RewriteContext, node: Node) -> AffineOp | None:
    """Read arithmetic that is an affine map but cannot be moved. `require_movable` raises the reason."""
    if node.op not in RULES or len(node.inputs) != 2:
        return None
    for slot in 0, 1:
        source, operand = node.get_input(slot), node.get_input(1 - slot)
        constant = source.depends_on_data and (context.constants(operand) or context.constants.get_default(operand))
        if constant and _is_affine(node, slot, constant):
            is_broadcast = _is_shape_preserved(context, source, constant) is False
            op = None if is_broadcast else _make_op(node, slot, constant, is_fixed=True)
            return None if op is None or _is_fused(op) else op
    return None


def require_movable(context: RewriteContext, op: AffineOp) -> None:
    context.require_editable(op.node)
    constant = context.require_constant(op.node, 1 - op.slot, "runtime-parameters")
    if not _is_shape_preserved(context, op.source, constant):
        raise make_unknown_shape_rejection(op.source)


def _is_affine(node: Node, slot: int, constant: LazyTensor) -> bool:
    is_vector = sum(size != 1 for size in constant.shape) <= 1 and 0 < constant.size <= limits.MAX_CHANNELS
    return is_vector and constant.dtype in FLOAT_DTYPES and (node.op, slot) != ("Div", 1)


def _is_fused(op: AffineOp) -> bool:
    return is_in_fused_pattern(op.node, op.source, is_scalar=not op.affine.axes)


def _make_op(node: Node, slot: int, constant: LazyTensor, is_fixed: bool = False) -> AffineOp | None:
    values = constant.to_numpy().astype(np.float64)
    match node.op, slot:
        case "Mul", _:
            affine = AffineMap(values)
        case "Div", _:
            affine = AffineMap(1 / values)
        case "Sub", 0:
            affine = AffineMap(1, -values)
        case _:
            affine = AffineMap(-1 if node.op == "Sub" else 1, values)
    is_finite = np.isfinite(values + affine.scale).all()
    return AffineOp(node, slot, node.get_input(slot), affine, is_fixed=is_fixed) if is_finite else None


def _is_shape_preserved(context: RewriteContext, source: Value, constant: LazyTensor) -> bool | None:
    """Whether broadcasting `source` against `constant` leaves its shape unchanged. None if that is unknown."""
    if not constant.shape:
        return True
    shape = context.shapes(source)
    if shape is None:
        return None
    mismatches = [dim for size, dim in zip(constant.shape[::-1], shape[::-1], strict=False) if size not in (1, dim)]
    if len(shape) < len(constant.shape) or any(isinstance(dim, int) for dim in mismatches):
        return False
    return None if mismatches else True


def _transfer_product_backward(pending: PendingEdits, node: Node, affines: SlotAffines) -> SlotAffines:
    """s (a x) + t = s a (x + t / s a)"""
    op, affine = _read_pending_op(pending, node, affines[0]), affines[0]
    total = op.affine.compose(affine)
    if affine.has_scale:
        _set_factor(pending, op, total.scale)
    return {op.slot: AffineMap(1, -pending.invert(total, op.source).shift)} if affine.has_shift else {}


def _transfer_product_forward(pending: PendingEdits, node: Node, affines: SlotAffines) -> SlotAffines:
    """a (s x + t) = (a s) x + a t"""
    op, affine = _read_forward_operands(pending, node, affines)
    total = affine.compose(op.affine)
    if affine.has_scale:
        _set_factor(pending, op, total.scale)
    return {0: AffineMap(1, total.shift)}


def _transfer_sum_backward(pending: PendingEdits, node: Node, affines: SlotAffines) -> SlotAffines:
    """s (x + b) + t = (s x) + (s b + t)"""
    op, affine = _read_pending_op(pending, node, affines[0]), affines[0]
    term = op.affine.compose(affine).shift
    if affine.has_scale:
        dtype = pending.context.require_constant(node, 1 - op.slot).dtype
        numerics.require_moderate_bias(term, 1, pending.get_statistics(), dtype, node)
    _set_term(pending, op, term)
    return {op.slot: AffineMap(affine.scale)}


def _transfer_sum_forward(pending: PendingEdits, node: Node, affines: SlotAffines) -> SlotAffines:
    """(s x + t) + b = s (x + (t + b) / s)"""
    op, affine = _read_forward_operands(pending, node, affines)
    _set_term(pending, op, affine.compose(op.affine).shift / affine.scale)
    return {0: AffineMap(affine.scale)}


def _read_forward_operands(pending: PendingEdits, node: Node, affines: SlotAffines) -> tuple[AffineOp, AffineMap]:
    affine = next(iter(affines.values()))
    op = _read_pending_op(pending, node, affine)
    if set(affines) != {op.slot}:
        raise RewriteRejection("no-layer", f"{node} consumes the tensor as its constant")
    return op, affine


def _read_pending_op(pending: PendingEdits, node: Node, affine: AffineMap) -> AffineOp:
    """Read `node` with its pending constants, and require that it can absorb `affine`.

    The scale and the bias of a decomposed normalization can. They keep their shapes, so runtimes still fuse them.
    """
    op = _read_op(pending.context, node, pending.get_new_constants(node))
    if op is None or (not op.affine.axes and _is_fused(op)):
        raise make_blocked_rejection(node)
    if len({*op.affine.axes, *affine.axes}) > 1:
        raise RewriteRejection("wrong-axis", f"the constant of {node} varies along a different axis")
    if not (op.affine.axes or node in pending.neighbors or is_matmul_bias(node)):
        raise RewriteRejection("no-layer", f"{node} has a scalar constant, which runtimes may match in a fusion")
    return op


def _set_factor(pending: PendingEdits, op: AffineOp, factor: Array) -> None:
    node, slot = op.node, 1 - op.slot
    values = 1 / factor if node.op == "Div" else factor
    old = pending.context.require_constant(node, slot)
    numerics.require_factors(values, old.dtype, node)
    pending.constants[node, slot] = _make_replacement(old, values)


def _set_term(pending: PendingEdits, op: AffineOp, term: Array) -> None:
    node, slot = op.node, 1 - op.slot
    values = -term if (node.op, op.slot) == ("Sub", 0) else term
    old = pending.context.require_constant(node, slot)
    numerics.require_representable(values, old.dtype, node)
    pending.constants[node, slot] = _make_replacement(old, values)
    matmul = op.source.producer
    if matmul and is_matmul_bias(node) and read_quantized(pending.context, matmul.get_input(WEIGHT)):
        pending.context.require_editable(matmul)
        pending.get_layer_update(matmul)  # its edits test this bias against the layer's quantization step


def _make_replacement(old: LazyTensor, values: Array) -> LazyTensor:
    """A vector keeps its rank, which a fusion may require."""
    return ArrayTensor(np.reshape(values, old.shape if old.size == values.size else values.shape), old.dtype)


_PRODUCT = PropagationRule(_transfer_product_backward, _transfer_product_forward, read, output_may_exceed_input=True)
_SUM = _PRODUCT._replace(backward=_transfer_sum_backward, forward=_transfer_sum_forward, passes_shift=True)
BIAS_RULE = _SUM._replace(has_bias=True, is_adjacent=True)
RULES = {"Mul": _PRODUCT, "Div": _PRODUCT, "Add": _SUM, "Sub": _SUM}
