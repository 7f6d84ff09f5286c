"""The reasons for sums of branches that `branches.py` does not match, and that therefore have no rejection.

The search here is more permissive. It follows each term across every operator that has a propagation rule for a
shift, and reports the sum if two terms lead to the same tensor.
"""

import itertools
from collections import Counter
from collections.abc import Iterator

from bnfold.ir.graph import BATCH_NORM, Node, Value, is_dequantizer, is_quantizer
from bnfold.ir.layers import LAYER_OPS
from bnfold.ir.traversal import MAX_PATTERN_DEPTH, find_source, iter_upstream
from bnfold.rewrite.context import RewriteContext
from bnfold.rewrite.propagation.rules import batch_norm
from bnfold.rewrite.propagation.rules.registry import find_rule, require_rule
from bnfold.rewrite.propagation.rules.sums import is_sum
from bnfold.rewrite.rejection import ReasonCode, RewriteRejection


def iter_branch_sums(context: RewriteContext) -> Iterator[tuple[list[Node], list[list[Node]]]]:
    """Yield the nodes of each sum of branches, root first, and the nodes of each branch, nearest to the sum first."""
    for root in filter(is_sum, context.graph.list_nodes()):
        if (consumer := root.output.get_sole_consumer()) and is_sum(consumer):
            continue
        sum_nodes, paths = [root], []
        for value in (value for node in sum_nodes for value in node.get_dependencies()):  # `sum_nodes` grows
            if value.producer and is_sum(value.producer) and value.get_sole_consumer():
                sum_nodes.append(value.producer)
            else:
                paths.append(list(iter_upstream(value, _select_source, MAX_PATTERN_DEPTH)))
        branches = list(filter(_is_branch, _iter_converging_paths(paths)))
        if any(node.op in LAYER_OPS for branch in branches for node in branch):
            yield sum_nodes, branches


def _select_source(node: Node) -> Value | None:
    rule, sources = find_rule(node), {value for value in node.get_dependencies() if value.depends_on_data}
    if node.op in ("Pad", BATCH_NORM):  # their other inputs may be computed at run time
        return node.get_input(0)
    if node.op == "Concat":  # circular padding is exported as a Concat of a tensor and slices of it
        sources = {find_source(value, lambda producer: producer.op == "Slice", max_depth=1) for value in sources}
    is_crossed = node.op in LAYER_OPS or _is_qdq(node) or (rule and (rule.passes_shift or rule.read))
    return sources.pop() if is_crossed and len(sources) == 1 else None


def _iter_converging_paths(paths: list[list[Value]]) -> Iterator[list[Node]]:
    """For each path that meets another, yield its nodes between the sum and the common tensor."""
    counts = Counter(itertools.chain(*paths))
    for path in paths:
        exclusive_values = list(itertools.takewhile(lambda value: counts[value] == 1, path))
        if len(exclusive_values) < len(path):
            yield [value.producer for value in exclusive_values if value.producer]


def _is_branch(nodes: list[Node]) -> bool:
    """A quantizer between two layers may have replaced the Relu of a residual block."""
    return not any(map(_is_qdq, nodes)) or sum(node.op in LAYER_OPS for node in nodes) < 2


def _is_qdq(node: Node) -> bool:
    return is_quantizer(node) or is_dequantizer(node)


def reject_branch_sum(
    sum_nodes: list[Node], branches: list[list[Node]], adjacent_only: bool, context: RewriteContext
) -> None:
    """Raise the reason why a sum from `iter_branch_sums` was not matched."""
    if adjacent_only:
        raise RewriteRejection("not-adjacent", "--adjacent-only disables merging")
    for node in itertools.chain(sum_nodes, *branches):
        context.require_editable(node)
        require_rule(node)
        if node.op == BATCH_NORM:
            batch_norm.read(context, node, {})
    for node in itertools.chain(*branches):
        if node.op != "Concat" and not node.output.get_sole_consumer():  # circular padding reads a Concat twice
            code: ReasonCode = "graph-output" if node.output.is_graph_output else "other-reader"
            raise RewriteRejection(code, f"{node.output} is also used outside its branch")
    listing = "; ".join(", ".join(node.op for node in reversed(branch)) or "the identity" for branch in branches)
    message = f"a branch is not a single Conv, Gemm, MatMul or AveragePool with constant padding ({listing})"
    raise RewriteRejection("unsupported-branch", message)
