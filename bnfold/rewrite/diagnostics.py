"""The log of the applied rewrites, and the reasons for the rejected ones."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from bnfold.ir.graph import BATCH_NORM, Node, Value
from bnfold.ir.shape_inference import ShapeInference
from bnfold.ir.tensors import DType
from bnfold.results import Balanced, Changes, Folded, Kept, Merged, Respelled
from bnfold.rewrite import numerics
from bnfold.rewrite.context import RewriteContext
from bnfold.rewrite.passes.base import RejectedMatch
from bnfold.rewrite.passes.chains import read_affine_op
from bnfold.rewrite.passes.merge.obstacles import iter_branch_sums, reject_branch_sum
from bnfold.rewrite.patch import Record
from bnfold.rewrite.per_example import PER_EXAMPLE_OPS, PER_EXAMPLE_REASON, is_per_example_batch_norm
from bnfold.rewrite.propagation.rules import batch_norm
from bnfold.rewrite.rejection import Hint, RewriteRejection, SizeMismatchRejection

# The sizes that replace dynamic input dimensions when a plan is retried with static shapes.
_ASSUMED_BATCH_SIZE, _ASSUMED_DIM_SIZE = 2, 64


class Diagnostics(NamedTuple):
    """What was not rewritten, and why."""

    kept: dict[Node, Kept]
    unmerged: dict[Node, Kept]
    per_example: list[Kept]
    remarks: list[str]


class RewriteLog:
    """Collects the records of the applied patches, and writes them and the rejections to the logger."""

    def __init__(self) -> None:
        self._records: list[Record] = []
        # No handler exists unless the process has imported logging, which is too slow to import for nothing.
        self._logger = sys.modules["logging"].getLogger("bnfold.rewrite") if "logging" in sys.modules else None

    def add_records(self, records: Sequence[Record]) -> None:
        self._records += records
        if self._logger:
            for record in records:
                self._logger.info("%r", record.entry)

    def add_rejection(self, pass_name: str, nodes: Sequence[Node], rejection: RewriteRejection) -> None:
        if self._logger:
            labels = [node.label for node in nodes]
            self._logger.debug("%s rejected %r [%s]: %r", pass_name, labels, rejection.code, str(rejection))

    def get_merged_layers(self) -> set[Node]:
        return {record.node for record in self._records if isinstance(record.entry, Merged)}

    def build_changes(self, diagnostics: Diagnostics, frozen_input_count: int) -> Changes:
        """`frozen_input_count` is the number of initializers that are no longer listed as graph inputs."""
        in_graph_order = sorted(self._records, key=lambda record: record.node.position)
        lowered_nodes = {record.node for record in self._records if isinstance(record.entry, Respelled)}
        remaining = [kept for node, kept in diagnostics.kept.items() if node not in lowered_nodes]
        frozen_input_remark = (
            f"the model lists all its initializers as inputs; the {frozen_input_count} that were used as constants "
            "are no longer listed (see --no-freeze-inputs)"
        )
        return Changes(
            folded=_select_entries(in_graph_order, Folded),
            absorbed=_select_entries(in_graph_order, Folded, is_absorbed=True),
            merged=_select_entries(self._records, Merged),
            respelled=_select_entries(self._records, Respelled),
            balanced=_select_entries(self._records, Balanced),
            kept=[kept for kept in remaining if kept.code != "per-example"],
            unmerged=list(diagnostics.unmerged.values()),
            per_example=diagnostics.per_example + [kept for kept in remaining if kept.code == "per-example"],
            remarks=[*diagnostics.remarks, frozen_input_remark] if frozen_input_count else diagnostics.remarks,
        )


def _select_entries[Entry](records: list[Record], kind: type[Entry], is_absorbed: bool = False) -> list[Entry]:
    return [record.entry for record in records if isinstance(record.entry, kind) and record.is_absorbed == is_absorbed]


def iter_remarks(context: RewriteContext) -> Iterator[str]:
    """Yield warnings about the options and the model. Call it before the BatchNorms are folded."""
    for glob, nodes in context.kept_by_glob.items():
        if not nodes:
            yield f"--keep '{glob}' matches no node"
    ops = (read_affine_op(context, node) for node in context.graph.list_nodes() if node.op == BATCH_NORM)
    labels = [op.node.label for op in ops if op and op.parameters and op.parameters.is_untrained]
    if labels:
        subject = f"'{labels[0]}' and {len(labels) - 1} more" if labels[1:] else f"'{labels[0]}'"
        yield (
            f"the running statistics of {subject} are exactly 0 and 1: "
            "the model was probably never trained or calibrated"
        )


def find_per_example_norms(context: RewriteContext) -> list[Kept]:
    nodes = (node for node in context.graph.list_nodes() if node.op in PER_EXAMPLE_OPS)
    return [Kept(node.label, node.op, "per-example", PER_EXAMPLE_REASON) for node in nodes]


class _Float32Context(RewriteContext):
    """Reports 16-bit activations as float32."""

    def get_dtype(self, value: Value) -> DType | None:
        dtype = super().get_dtype(value)
        return np.dtype(np.float32) if numerics.is_half(dtype) else dtype


class RejectionAnalyzer:
    """Turns rejections into reasons, and tests their hints.

    A plan that was rejected for 16-bit precision is retried in float32, and one that was rejected for an unknown
    shape is retried with static input shapes. If the retry is rejected too, that rejection is the reason.
    """

    def __init__(self, context: RewriteContext) -> None:
        self._context = context

    def explain_matches(self, matches: Iterable[RejectedMatch]) -> dict[Node, Kept]:
        """A node's first match gives its reason, which is that of its whole chain and not of the node alone."""
        reasons: dict[Node, Kept] = {}
        for reported_ops, rejection, plan in matches:
            if nodes := reported_ops.keys() - reasons.keys():
                cause = self._find_cause(rejection, plan)
                if cause.code == "runtime-shape" and (source := self._shape_blockers.get(next(iter(reported_ops)))):
                    cause = RewriteRejection("no-layer", f"{source} has no rule, and its output shape is unknown")
                reasons |= {node: Kept(node.label, reported_ops[node], cause.code, str(cause)) for node in nodes}
        return reasons

    def explain_batch_norms(self, matches: Iterable[RejectedMatch]) -> dict[Node, Kept]:
        """Return the reason of every remaining BatchNorm, in graph order. One that is no affine map has no match."""
        nodes, reasons = self._context.graph.list_nodes(), self.explain_matches(matches)
        unmatched_nodes = [node for node in nodes if node.op == BATCH_NORM and node not in reasons]
        reasons |= self.explain_matches(map(self._reject_unmatched, unmatched_nodes))
        return {node: reasons[node] for node in nodes if node in reasons}

    def explain_sums(self, matches: Iterable[RejectedMatch], adjacent_only: bool) -> dict[Node, Kept]:
        """Return the reason of every remaining sum of branches, including those that have no match."""
        reasons = self.explain_matches(matches)
        for nodes, branches in iter_branch_sums(self._context):
            if reasons.keys().isdisjoint(nodes):
                plan = functools.partial(reject_branch_sum, nodes, branches, adjacent_only)
                reasons |= self.explain_matches([self._reject(nodes[0], plan)])
        return reasons

    def _reject_unmatched(self, node: Node) -> RejectedMatch:
        def read(context: RewriteContext) -> None:
            if is_per_example_batch_norm(context, node):
                raise RewriteRejection("per-example", PER_EXAMPLE_REASON)
            context.require_editable(node)
            batch_norm.read(context, node, {})

        return self._reject(node, read)

    def _reject(self, node: Node, plan: Callable[[RewriteContext], object]) -> RejectedMatch:
        rejection = _try_plan(plan, self._context)
        assert rejection, f"{node} was never matched"
        return RejectedMatch({node: node.op}, rejection, plan)

    def _find_cause(self, rejection: RewriteRejection, plan: Callable[[RewriteContext], object]) -> RewriteRejection:
        if rejection.hint is Hint.FOLD_BEFORE_CONVERTING:
            rejection = _try_plan(plan, self._float32_context) or rejection
        if rejection.code != "unknown-shape":
            return rejection
        if self._static_context is None:
            return rejection.copy("runtime-shape")
        retry = _try_plan(plan, self._static_context)
        # A size mismatch means only that the model does not run at the assumed sizes.
        if retry and not isinstance(retry, SizeMismatchRejection):
            if retry.code != "unknown-shape":
                return retry
            if all(self._context.shapes(value) is not None for value in self._context.graph.list_inputs()):
                return retry.copy("runtime-shape")
        return RewriteRejection("unknown-shape", rejection.message, Hint.FIX_INPUT_SHAPES)

    @functools.cached_property
    def _shape_blockers(self) -> dict[Node | None, Node]:
        """For each node whose shape is unknown because of an operator outside the ONNX standard, that operator."""
        context = self._static_context or self._context
        blockers: dict[Node | None, Node] = {}
        for node in sorted(context.graph.list_nodes(), key=lambda node: node.position):
            inherited = (blockers[value.producer] for value in node.get_dependencies() if value.producer in blockers)
            blocker = next(inherited, None) if onnx.defs.has(node.op) else node
            if blocker and None in map(context.shapes.get_static_shape, node.get_outputs()):
                blockers[node] = blocker
        return blockers

    @functools.cached_property
    def _float32_context(self) -> RewriteContext:
        return _Float32Context(self._context.shapes, list(self._context.kept_by_glob))

    @functools.cached_property
    def _static_context(self) -> RewriteContext | None:
        """A context with static input shapes, or None if they are static already."""
        graph, shapes = self._context.graph, self._context.shapes
        if all(shapes.get_static_shape(value) is not None for value in graph.list_inputs()):
            return None
        input_shapes = {
            value.name: [
                size if isinstance(size, int) else _ASSUMED_DIM_SIZE if axis else _ASSUMED_BATCH_SIZE
                for axis, size in enumerate(shape)
            ]
            for value in graph.list_inputs()
            if (shape := shapes(value))
        }
        return RewriteContext(ShapeInference(graph, input_shapes), list(self._context.kept_by_glob))


def _try_plan(plan: Callable[[RewriteContext], object], context: RewriteContext) -> RewriteRejection | None:
    try:
        plan(context)
    except RewriteRejection as rejection:
        return rejection.copy()
    return None
