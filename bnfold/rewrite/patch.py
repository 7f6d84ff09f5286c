"""The result of planning a rewrite: a list of edits, complete before the first one is applied."""

from collections.abc import Sequence
from typing import NamedTuple

from bnfold.ir.editor import GraphEditor, Operand
from bnfold.ir.graph import Node, Value
from bnfold.results import Balanced, Folded, Merged, Respelled


class RenameValue(NamedTuple):
    """Give a new name to a tensor whose values change."""

    value: Value


class ReplaceInput(NamedTuple):
    node: Node
    slot: int
    operand: Operand


class ReplaceOperator(NamedTuple):
    """Replace the operator and the inputs of `node`. It keeps its name and its outputs."""

    node: Node
    op: str
    inputs: Sequence[Operand]


class RemoveAttribute(NamedTuple):
    node: Node
    name: str


class InsertAfter(NamedTuple):
    """Replace the output of `node` with op(output, operand), which takes over its name."""

    node: Node
    op: str
    operand: Operand


class ReplaceAllUses(NamedTuple):
    """Remove `node` and connect its consumers to `source`. With `keep_name`, that takes over the output's name."""

    node: Node
    source: Operand
    keep_name: bool


type Edit = RenameValue | ReplaceInput | ReplaceOperator | RemoveAttribute | InsertAfter | ReplaceAllUses


class Record(NamedTuple):
    """An entry of the `Result`, with the node that it describes. `is_absorbed` marks a fold of no BatchNorm."""

    node: Node
    entry: Folded | Merged | Respelled | Balanced
    is_absorbed: bool = False


class Patch(NamedTuple):
    """`dependencies` are the nodes whose constants and shapes the edits rely on. Unused nodes are removed too."""

    edits: Sequence[Edit]
    dependencies: Sequence[Node]
    records: Sequence[Record]

    def apply(self, editor: GraphEditor) -> None:
        for edit in self.edits:
            match edit:
                case RenameValue(value):
                    editor.rename(value)
                case ReplaceInput(node, slot, operand):
                    editor.connect(node, slot, editor.build(operand))
                case ReplaceOperator(node, op, inputs):
                    editor.redefine(node, op, list(map(editor.build, inputs)))
                case RemoveAttribute(node, name):
                    editor.drop_attribute(node, name)
                case InsertAfter(node, op, operand):
                    editor.append(node, op, editor.build(operand))
                case ReplaceAllUses(node, source, keep_name):
                    editor.bypass(node, editor.build(source), keep_name)
