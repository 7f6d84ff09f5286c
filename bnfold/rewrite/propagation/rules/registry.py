"""The table of propagation rules, by operator. An operator without a rule blocks every affine map."""

from bnfold.ir.graph import Node, is_dequantizer, is_quantizer
from bnfold.ir.layers import is_matmul_bias
from bnfold.rewrite.propagation.rules import (
    arithmetic,
    batch_norm,
    concat,
    elementwise,
    indexing,
    layout,
    linear,
    output_layers,
    pools,
    sums,
)
from bnfold.rewrite.propagation.rules.base import PropagationRule, make_blocked_rejection
from bnfold.rewrite.rejection import RewriteRejection

RULES: dict[str, PropagationRule] = {
    **linear.RULES,
    **output_layers.RULES,
    **batch_norm.RULES,
    **arithmetic.RULES,
    **elementwise.RULES,
    **pools.RULES,
    **layout.RULES,
    **indexing.RULES,
    **concat.RULES,
}
AFFINE_OPS = frozenset(op for op, rule in RULES.items() if rule.read)


def find_rule(node: Node) -> PropagationRule | None:
    """A sum of dynamic tensors, the bias of a MatMul and an embedding have other rules than their operators."""
    if sums.is_sum(node):
        return _SUM_RULE
    if output_layers.is_embedding(node):
        return output_layers.EMBEDDING_RULE
    return arithmetic.BIAS_RULE if is_matmul_bias(node) else RULES.get(node.op)


def require_rule(node: Node) -> PropagationRule:
    if rule := find_rule(node):
        return rule
    if is_quantizer(node) or is_dequantizer(node):
        raise RewriteRejection("quantised", f"{node} fixes the range of an activation, so no fold may cross it")
    raise make_blocked_rejection(node)


_SUM_RULE = sums.SumRule(find_rule).build()
