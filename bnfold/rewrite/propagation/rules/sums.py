"""Add, Sub and Sum of dynamic tensors: s(a + b) + t = (s a + t) + s b."""

from collections.abc import Callable

from bnfold.ir.graph import Node, Value
from bnfold.ir.traversal import MAX_PATTERN_DEPTH, iter_upstream
from bnfold.rewrite.propagation.affine import IDENTITY, AffineMap
from bnfold.rewrite.propagation.pending_edits import PendingEdits
from bnfold.rewrite.propagation.rules.base import PropagationRule, SlotAffines
from bnfold.rewrite.rejection import RewriteRejection


def is_sum(node: Node) -> bool:
    return node.op in ("Add", "Sub", "Sum") and all(value and value.is_dynamic for value in node.inputs)


def get_sign(node: Node, slot: int) -> int:
    return -1 if (node.op, slot) == ("Sub", 1) else 1


class SumRule:
    """A sum selects among its operands by the rules of their producers, which `find_rule` returns."""

    def __init__(self, find_rule: Callable[[Node], PropagationRule | None]) -> None:
        self._find_rule = find_rule

    def build(self) -> PropagationRule:
        return PropagationRule(
            self._transfer_backward, self._transfer_forward, precheck=self._precheck, passes_shift=True,
            requires_equal_scales=True, input_may_exceed_output=True, output_may_exceed_input=True,
        )  # fmt: skip

    def _transfer_backward(self, pending: PendingEdits, node: Node, affines: SlotAffines) -> SlotAffines:
        """Every operand gets the scale, and the one that is nearest to a bias gets the shift."""
        affine, slots = affines[0].compact(), range(len(node.inputs))
        required = dict.fromkeys(slots, AffineMap(affine.scale)) if affine.has_scale else {}
        if affine.has_shift:
            shifted_slot = min(slots, key=lambda slot: self._estimate_bias_distance(node.get_input(slot)))
            required[shifted_slot] = AffineMap(affine.scale, get_sign(node, shifted_slot) * affine.shift)
        for slot in required:
            _require_no_broadcast(pending, node, node.get_input(slot), affine)
        return required

    def _transfer_forward(self, pending: PendingEdits, node: Node, affines: SlotAffines) -> SlotAffines:
        """All operands must have the same scale. A pure shift ends here if another operand's bias can absorb it."""
        first = next(iter(affines.values()))
        if not all(first.has_same_scale(affines.get(slot, IDENTITY)) for slot in range(len(node.inputs))):
            raise _make_unequal_scales_rejection(node)
        total = AffineMap(first.scale, sum(get_sign(node, slot) * affine.shift for slot, affine in affines.items()))
        if total.has_shift and not total.has_scale:
            other_slots = (slot for slot in range(len(node.inputs)) if slot not in affines)
            if any(self._try_absorb_shift(pending, node, slot, total) for slot in other_slots):
                return {}
        return {0: total}

    def _precheck(self, pending: PendingEdits, node: Node, affine: AffineMap) -> list[Value]:
        if affine.has_scale and any(self._is_never_scaled(pending, value) for value in node.get_dependencies()):
            raise _make_unequal_scales_rejection(node)
        return []

    def _find_producer_rule(self, value: Value) -> PropagationRule | None:
        return self._find_rule(value.producer) if value.producer else None

    def _has_bias(self, value: Value) -> bool:
        rule = self._find_producer_rule(value)
        return rule is not None and rule.has_bias

    def _try_absorb_shift(self, pending: PendingEdits, node: Node, slot: int, affine: AffineMap) -> bool:
        """Add the shift of `affine` to the sum through the bias of operand `slot`. Return whether that succeeded."""
        value = node.get_input(slot)
        producer, rule = value.producer, self._find_producer_rule(value)
        if not (producer and rule and rule.has_bias and value.get_sole_consumer()) or producer in pending.removed_nodes:
            return False
        try:
            pending.context.require_editable(producer)
            _require_no_broadcast(pending, node, value, affine)
            rule.backward(pending, producer, {0: AffineMap(1, get_sign(node, slot) * affine.shift)})
        except RewriteRejection:
            return False
        pending.crossed.append(producer)
        pending.changed[value] = None
        return True

    def _is_never_scaled(self, pending: PendingEdits, value: Value) -> bool:
        """Whether the forward sweep can never queue a scale on the only edge that reads `value`."""
        if len(value.uses) > 1 or value.producer in pending.removed_nodes:
            return False
        rule = self._find_producer_rule(value)
        return value.producer is None or (rule is not None and rule.absorbs)

    def _estimate_bias_distance(self, value: Value) -> int:
        """Estimate the cost of propagating a shift from `value` to a bias. Each fan-out adds a penalty."""
        distance = 0
        for source in iter_upstream(value, self._select_shifted_input, MAX_PATTERN_DEPTH - 1):
            distance += 1 if source.get_sole_consumer() else MAX_PATTERN_DEPTH
            rule = self._find_producer_rule(source)
            if rule and (rule.has_bias or rule.absorbs):
                return distance
        return 2 * MAX_PATTERN_DEPTH**2 - distance  # above any distance to a bias, and lower for a longer path

    def _select_shifted_input(self, node: Node) -> Value | None:
        rule, sources = self._find_rule(node), node.get_dynamic_inputs()
        return next(filter(self._has_bias, sources), sources[0]) if sources and rule and rule.passes_shift else None


def _make_unequal_scales_rejection(node: Node) -> RewriteRejection:
    return RewriteRejection("unequal-scales", f"the operands of {node} would have different scales")


def _require_no_broadcast(pending: PendingEdits, node: Node, operand: Value, affine: AffineMap) -> None:
    if affine.axes:
        shape = pending.context.require_shape(operand)
        if any(len(shape) < -axis or shape[axis] != affine.get_size(axis) for axis in affine.axes):
            raise RewriteRejection("wrong-axis", f"{node} may broadcast {operand} along the channel axis")
