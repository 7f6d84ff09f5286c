"""The pass that evaluates a BatchNorm whose input is constant. NFNet standardizes its weights that way."""

from collections.abc import Iterator

from bnfold.ir.editor import NewConstant
from bnfold.ir.graph import BATCH_NORM, Node
from bnfold.results import Folded
from bnfold.rewrite import numerics
from bnfold.rewrite.context import RewriteContext
from bnfold.rewrite.passes.base import Match
from bnfold.rewrite.patch import Patch, Record, ReplaceAllUses
from bnfold.rewrite.rejection import RewriteRejection


class FoldConstants:
    """A node that this pass rejects is matched, and explained, by FoldAffine."""

    def find_matches(self, context: RewriteContext) -> Iterator[Match[Node]]:
        for node in context.graph.list_nodes():
            if node.op == BATCH_NORM and not node.depends_on_data:
                yield Match(node, (node,))

    def plan_patch(self, context: RewriteContext, node: Node) -> Patch:
        context.require_editable(node)
        tensor = context.constants(node.output)
        if tensor is None:
            raise RewriteRejection("runtime-parameters", f"{node} cannot be evaluated from constants")
        if node.output.is_exposed or any(value.is_used for value in node.get_outputs()[1:]):
            raise RewriteRejection("graph-output", f"an output of {node} is referenced by name")
        numerics.require_tensor(tensor, node)
        edit = ReplaceAllUses(node, NewConstant(tensor, node.output), keep_name=False)
        return Patch([edit], [node], [Record(node, Folded(node.label, node.op, "constant", ()))])
