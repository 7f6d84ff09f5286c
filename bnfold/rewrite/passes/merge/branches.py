"""Matching of a sum and its terms. Each term is a *branch*: a tensor, a Pad, a layer and an affine map."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from bnfold.ir.graph import Edge, Node, Value
from bnfold.ir.layers import WEIGHT
from bnfold.ir.shape_rules import get_permutation
from bnfold.ir.tensors import Array
from bnfold.rewrite.context import RewriteContext
from bnfold.rewrite.passes.chains import AffineChain, read_affine_op
from bnfold.rewrite.passes.merge.padding import Padding, read_padding
from bnfold.rewrite.propagation.affine import IDENTITY, AffineMap
from bnfold.rewrite.propagation.rules import sums
from bnfold.rewrite.propagation.rules.base import AffineOp

Permutation = tuple[int, ...]  # of a tensor's axes; the identity is ()


class Branch(NamedTuple):
    """The term sign * chain(layer(pad(source))), which enters the sum at `edge`. `padding` has the source's layout.

    A channels-last model has Transposes around its layers. `input_permutation` applies between the source and the
    layer, and `output_permutation`, by `transposes`, between the layer and the sum. The chain has the sum's layout.
    """

    edge: Edge
    sign: int
    chain: AffineChain | None
    layer: Node | None
    source: Value
    input_permutation: Permutation
    output_permutation: Permutation
    transposes: list[Node]
    pad: Node | None
    padding: Padding

    def __str__(self) -> str:
        return str(self.layer or self.source)

    @property
    def label(self) -> str:
        return self.layer.label if self.layer else self.source.name

    @property
    def has_weights(self) -> bool:
        """The identity and an AveragePool have none, so they cannot be the target."""
        return self.layer is not None and self.layer.op != "AveragePool"

    @property
    def chain_nodes(self) -> tuple[Node, ...]:
        return self.chain.nodes if self.chain else ()

    @property
    def affine(self) -> AffineMap:
        return self.chain.affine if self.chain else IDENTITY

    def has_layout_of(self, target: Branch) -> bool:
        own = self.input_permutation, self.output_permutation
        other = target.input_permutation, target.output_permutation
        return own == other if self.layer else _compose(*own) == _compose(*other)


class SumTree(NamedTuple):
    """A tree of Add, Sub and Sum nodes, parents before children, and the branches at its leaves."""

    nodes: list[Node]
    branches: list[Branch]

    @property
    def root(self) -> Node:
        return self.nodes[0]

    def find_parallel_branches(self) -> list[list[Branch]]:
        """Return the candidates for merging: each set of several branches that share a source and have weights."""
        by_source: defaultdict[Value, list[Branch]] = defaultdict(list)
        for branch in self.branches:
            by_source[branch.source].append(branch)
        return [group for group in by_source.values() if group[1:] and any(branch.has_weights for branch in group)]


def iter_sum_trees(context: RewriteContext) -> Iterator[SumTree]:
    """Yield lazily every sum that is not a term of a larger one."""
    for node in context.graph.list_nodes():
        if not node.is_removed and _is_sum(context, node) and not _is_sum(context, node.output.get_sole_consumer()):
            yield _read_sum_tree(context, node)


def _is_sum(context: RewriteContext, node: Node | None) -> bool:
    return node is not None and sums.is_sum(node) and context.is_editable(node)


def _read_sum_tree(context: RewriteContext, root: Node) -> SumTree:
    tree, stack = SumTree([], []), [(root, 1)]
    while stack:
        node, outer_sign = stack.pop()
        tree.nodes.append(node)
        for slot, value in enumerate(node.get_dependencies()):
            sign = outer_sign * sums.get_sign(node, slot)
            producer = _get_exclusive_producer(context, value)
            if producer and sums.is_sum(producer):
                stack.append((producer, sign))
            else:
                tree.branches.append(_read_branch(context, (node, slot), sign))
    return tree


def _read_branch(context: RewriteContext, edge: Edge, sign: int) -> Branch:
    """Walk upstream from the sum, up to a layer or a fan-out."""
    value = edge[0].get_input(edge[1])
    layer, permutation = None, Permutation()
    ops: list[AffineOp] = []
    transposes: list[Node] = []
    axes: set[int] = set()  # along which the ops vary
    while not layer and (node := _get_exclusive_producer(context, value)):
        op = _read_permuted_op(context, node, permutation)
        if op and len(axes.union(op.affine.axes)) <= 1:
            ops.insert(0, op)
            axes.update(op.affine.axes)
            value = op.source
            continue
        if _is_layer(node):
            layer = node
        elif _is_permutation(node):
            permutation = _compose(_get_node_permutation(node), permutation)
            transposes.insert(0, node)
        else:
            break
        value = node.get_input(0)
    source, input_permutation = _skip_transposes(context, value)
    pad, padding = None, Padding({})
    if (node := source.producer) and node.op == "Pad" and context.is_editable(node):
        unpadded, pad_permutation = _skip_transposes(context, node.get_input(0))
        if constant_padding := read_padding(context, node, pad_permutation):
            source, pad, padding = unpadded, node, constant_padding
            input_permutation = _compose(pad_permutation, input_permutation)
    chain, transposes = AffineChain(ops) if ops else None, list(filter(_get_node_permutation, transposes))
    return Branch(edge, sign, chain, layer, source, input_permutation, permutation, transposes, pad, padding)


def _get_exclusive_producer(context: RewriteContext, value: Value) -> Node | None:
    """Return the producer of `value`, if it is editable and `value` has a single consumer."""
    node = value.producer
    return node if node and value.get_sole_consumer() and context.is_editable(node) else None


def _is_layer(node: Node) -> bool:
    is_dense = node.op in ("Gemm", "MatMul") and not node.get_input(WEIGHT).depends_on_data
    return is_dense or node.op in ("Conv", "AveragePool")


def _is_permutation(node: Node) -> bool:
    return node.op == "Identity" or (node.op == "Transpose" and "perm" in node.attributes)


def _get_node_permutation(node: Node) -> Permutation:
    return get_permutation(node, len(node.get_attribute("perm"))) if node.op == "Transpose" else ()


def _compose(first: Permutation, second: Permutation) -> Permutation:
    permutation = tuple(first[axis] for axis in second) if first and second else first or second
    return () if permutation == tuple(range(len(permutation))) else permutation


def _skip_transposes(context: RewriteContext, value: Value) -> tuple[Value, Permutation]:
    """Return the tensor of which `value` is a transposition, and the permutation."""
    permutation = Permutation()
    while value.producer and _is_permutation(value.producer) and context.is_editable(value.producer):
        permutation = _compose(_get_node_permutation(value.producer), permutation)
        value = value.producer.get_input(0)
    return value, permutation


def _read_permuted_op(context: RewriteContext, node: Node, permutation: Permutation) -> AffineOp | None:
    """Return the affine op of `node` as it would be after a Transpose by `permutation`."""
    op = read_affine_op(context, node)
    if not (op and permutation):
        return op

    def permute(array: Array) -> Array:
        return array.reshape((1,) * (len(permutation) - array.ndim) + array.shape).transpose(permutation)

    parameters = op.parameters
    parameters = parameters and parameters._replace(mean=permute(parameters.mean), sigma=permute(parameters.sigma))
    return op._replace(affine=op.affine.map_arrays(permute), parameters=parameters)
