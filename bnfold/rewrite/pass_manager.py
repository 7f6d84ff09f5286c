"""The rewriter's entry point, and the order of its passes."""

import contextlib
import gc
from collections.abc import Iterator

import numpy as np

from bnfold.ir.editor import GraphEditor
from bnfold.ir.graph import Graph, Node
from bnfold.ir.initializer_inputs import InitializerInputs
from bnfold.ir.inliner import Inliner
from bnfold.ir.shape_inference import ShapeInference
from bnfold.ir.validation import require_valid
from bnfold.options import FoldOptions
from bnfold.results import Changes, Kept
from bnfold.rewrite.context import RewriteContext
from bnfold.rewrite.diagnostics import Diagnostics, RejectionAnalyzer, RewriteLog, find_per_example_norms, iter_remarks
from bnfold.rewrite.passes.balance.planner import BalanceChannels
from bnfold.rewrite.passes.base import Match, RejectedMatch, RewritePass
from bnfold.rewrite.passes.fold_affine import FoldAffine
from bnfold.rewrite.passes.fold_constants import FoldConstants
from bnfold.rewrite.passes.lower_batch_norm import LowerBatchNorm
from bnfold.rewrite.passes.merge.planner import MergeBranches
from bnfold.rewrite.patch import Patch
from bnfold.rewrite.rejection import RewriteRejection
from bnfold.storage.model import StoredModel


@contextlib.contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """The graph index is many small objects that all stay alive, so a collection would only cost time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_disable_garbage_collection()
@np.errstate(all="ignore")  # every result is tested for finiteness where it is used
def fold_model(model: StoredModel, options: FoldOptions) -> tuple[Changes, bool]:
    """Rewrite `model` in place. Return the changes, and whether any node was modified."""
    initializer_inputs = InitializerInputs(model.proto, options.freeze_inputs)
    inliner = Inliner(model.proto)
    inliner.inline()
    manager = PassManager(Graph(model), options, initializer_inputs)
    try:
        diagnostics = manager.run()
    except ArithmeticError, AttributeError, LookupError, TypeError, ValueError:
        require_valid(model)  # the edits have not been saved to it yet
        raise
    if manager.editor.has_changed:
        manager.editor.save()
    inliner.outline()
    changes = manager.log.build_changes(diagnostics, frozen_input_count=initializer_inputs.restore())
    manager.context.shapes.release()
    return changes, manager.editor.has_changed


class PassManager:
    """Runs the passes. It is the only caller of `Patch.apply`."""

    def __init__(self, graph: Graph, options: FoldOptions, initializer_inputs: InitializerInputs) -> None:
        self.context = RewriteContext(ShapeInference(graph), options.keep)
        self.editor = GraphEditor(graph)
        self.log = RewriteLog()
        self._options, self._initializer_inputs = options, initializer_inputs
        self._patch_count = 0
        # The rejections since the last patch. Planning their matches again would give the same result.
        self._rejections: dict[tuple[object, tuple[Node, ...]], RejectedMatch] = {}

    def run(self) -> Diagnostics:
        """Run all passes, and return the reasons for what they did not rewrite."""
        self._run_pass(FoldConstants())
        if self._patch_count:
            self.editor.refresh_dependence()
        remarks = list(iter_remarks(self.context))
        kept, unmerged = self._fold_and_merge()
        if self._options.leftovers != "keep":
            self._run_pass(LowerBatchNorm(self._options.leftovers, kept))
            kept, unmerged = self._fold_and_merge()  # a new convolution may merge with a parallel one
        balance_remarks = [f"the channels were not balanced: {match.rejection}" for match in self._balance()]
        return Diagnostics(kept, unmerged, find_per_example_norms(self.context), balance_remarks + remarks)

    def _fold_and_merge(self) -> tuple[dict[Node, Kept], dict[Node, Kept]]:
        """Run both passes to a fixed point, and explain the BatchNorms and the sums that remain.

        Every patch removes a node, so the loop terminates.
        """
        merge = None if self._options.adjacent_only else MergeBranches()
        fold = FoldAffine(self._options.adjacent_only)
        if merge:
            self._run_pass(merge)  # it consumes whole branches, including their BatchNorms
            # Adjacent folds come first, so that no chain is propagated to where another could have folded directly.
            self._run_pass(FoldAffine(adjacent_only=True, splits_chains=False))
        while True:
            patch_count = self._patch_count
            unmerged = self._run_pass(merge) if merge else []
            unfolded = self._run_pass(fold)
            if self._patch_count == patch_count:
                analyzer = RejectionAnalyzer(self.context)
                return analyzer.explain_batch_norms(unfolded), analyzer.explain_sums(unmerged, merge is None)

    def _balance(self) -> list[RejectedMatch]:
        layers = None if self._options.balance == "all" else self.log.get_merged_layers()
        if self._options.balance == "off" or layers == set():
            return []
        self.editor.share_equal_weights()  # balancing skips shared weights
        return self._run_pass(BalanceChannels(layers))

    def _run_pass[Subject](self, rewrite_pass: RewritePass[Subject]) -> list[RejectedMatch]:
        """Apply the patch of each match, and return the matches that were rejected."""
        outcomes = (self._rewrite(rewrite_pass, match) for match in rewrite_pass.find_matches(self.context))
        return list(filter(None, outcomes))

    def _rewrite[Subject](self, rewrite_pass: RewritePass[Subject], match: Match[Subject]) -> RejectedMatch | None:
        key = rewrite_pass, match.nodes
        if key in self._rejections:
            return self._rejections[key]

        def plan(context: RewriteContext) -> Patch:
            return rewrite_pass.plan_patch(context, match.subject)

        try:
            patch = plan(self.context)
        except RewriteRejection as rejection:
            self.log.add_rejection(type(rewrite_pass).__name__, match.nodes, rejection)
            self._rejections[key] = RejectedMatch(match.reported_ops, rejection.copy(), plan)
            return self._rejections[key]
        self.log.add_records(patch.records)
        self._initializer_inputs.record_dependencies(patch.dependencies, self.context.shapes)
        patch.apply(self.editor)
        self._patch_count += 1
        self._rejections.clear()
        return None
