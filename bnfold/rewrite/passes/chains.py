"""Matching of BatchNorm in all its forms.

BatchNormalization is an affine map, and so are Mul, Div, Add and Sub with a constant. A sequence of such nodes
without fan-out is a *chain*, and is folded as one map.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

from bnfold.ir.graph import BATCH_NORM, Node
from bnfold.ir.layers import is_matmul_bias
from bnfold.results import Folded, FoldMethod
from bnfold.rewrite import numerics
from bnfold.rewrite.context import RewriteContext
from bnfold.rewrite.patch import Record
from bnfold.rewrite.per_example import follows_per_example_batch_norm
from bnfold.rewrite.propagation.affine import IDENTITY, AffineMap
from bnfold.rewrite.propagation.rules import arithmetic
from bnfold.rewrite.propagation.rules.base import AffineOp
from bnfold.rewrite.propagation.rules.registry import AFFINE_OPS, find_rule
from bnfold.rewrite.rejection import RewriteRejection
from bnfold.rewrite.runtime_constraints import is_raw_input


class AffineChain:
    """Affine nodes that compute `result` from `source`. `neighbors` is the longer chain that they are part of."""

    def __init__(self, ops: Sequence[AffineOp], neighbors: Sequence[Node] = ()) -> None:
        self.ops, self.nodes, self.neighbors = ops, tuple(op.node for op in ops), neighbors
        self.source, self.result = ops[0].source, ops[-1].node.output
        self.affine = functools.reduce(AffineMap.compose, [op.affine for op in ops])

    @functools.cached_property
    def statistics(self) -> numerics.Statistics:
        """Measured by the chain's first BatchNormalization, or estimated if it has none."""
        prefix = IDENTITY
        for op in self.ops:
            if op.parameters:
                mean, sigma = (op.parameters.mean - prefix.shift) / prefix.scale, op.parameters.sigma / prefix.scale
                return numerics.measure_statistics(self.affine, mean, sigma)
            prefix = prefix.compose(op.affine)
        return numerics.estimate_statistics(self.affine)

    @property
    def is_decomposed(self) -> bool:
        """Whether this is a BatchNorm written as Mul and Add: a per-channel scale and shift of a feature map."""
        if len(self.ops) == 1 or any(op.parameters for op in self.ops) or follows_per_example_batch_norm(self.source):
            return False
        per_channel = {op.node.op for op in self.ops if op.affine.axes}
        return bool(per_channel & {"Mul", "Div"} and per_channel & {"Add", "Sub"}) and not is_raw_input(self.source)

    @functools.cached_property
    def batch_norms(self) -> dict[Node, str]:
        """The nodes that count as BatchNorms, with the `op` to report. A lowered one is not counted again."""
        if self.is_decomposed and not any(node.is_inserted for node in self.nodes):
            return {self.nodes[0]: self._format_ops()}
        return {op.node: BATCH_NORM for op in self.ops if op.parameters}

    def make_records(self, how: FoldMethod, layers: Sequence[Node]) -> list[Record]:
        """Return the records for a fold of this chain into `layers`."""
        into, first = tuple(layer.label for layer in layers), self.nodes[0]
        records = [Record(node, Folded(node.label, op, how, into)) for node, op in self.batch_norms.items()]
        if records or first.is_inserted:
            return records
        return [Record(first, Folded(first.label, self._format_ops(), how, into), is_absorbed=True)]

    def _format_ops(self) -> str:
        return "+".join(node.op for node in self.nodes)


def read_affine_op(context: RewriteContext, node: Node) -> AffineOp | None:
    """Return the affine map that `node` computes, if it is one and is editable."""
    rule = find_rule(node)
    if rule is None or rule.read is None or not context.is_editable(node):
        return None
    try:
        return rule.read(context, node, {})
    except RewriteRejection:
        return None


def read_movable_op(context: RewriteContext, node: Node) -> AffineOp | None:
    """The bias of a MatMul is an affine map too, but is already part of its layer."""
    return None if is_matmul_bias(node) else read_affine_op(context, node)


def iter_chains(context: RewriteContext) -> Iterator[AffineChain]:
    """Yield every chain lazily, so that each reflects the folds before it.

    The order is reverse topological. A chain that is propagated backward then stops at the preceding chain, instead
    of crossing everything that the earlier ones have crossed.
    """
    visited: set[Node] = set()
    for last in reversed(context.graph.list_nodes()):
        if last.op in AFFINE_OPS and not last.is_removed:
            ops = _read_ops(context, last, visited, _read_movable_or_fixed_op)
            if any(op.is_fixed for op in ops) and not AffineChain(ops).is_decomposed:
                ops = _read_ops(context, last, visited, read_movable_op)
            if ops:
                visited.update(op.node for op in ops)
                yield AffineChain(ops)


def _read_movable_or_fixed_op(context: RewriteContext, node: Node) -> AffineOp | None:
    """If one node of a decomposed BatchNorm cannot be removed, the whole BatchNorm is kept."""
    return None if is_matmul_bias(node) else read_affine_op(context, node) or arithmetic.read_fixed(context, node)


def _read_ops(
    context: RewriteContext, last: Node, visited: set[Node], read: Callable[[RewriteContext, Node], AffineOp | None]
) -> list[AffineOp]:
    """Return the longest chain that ends at `last` and varies along at most one axis."""
    ops: list[AffineOp] = []
    axes: set[int] = set()
    node: Node | None = last
    while node and node not in visited:
        op = read(context, node)
        if op is None or (ops and len(axes.union(op.affine.axes)) > 1):
            break
        ops.append(op)
        axes.update(op.affine.axes)
        node = op.source.producer if op.source.get_sole_consumer() else None
    return ops[::-1]
