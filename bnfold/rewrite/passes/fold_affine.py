"""The pass that folds a chain: its map is split into forward(backward(x)), and both parts are propagated."""

import math
from collections.abc import Iterator
from typing import Literal

from bnfold.ir.graph import Node
from bnfold.ir.types import Dim, multiply_dims
from bnfold.rewrite import numerics, runtime_constraints
from bnfold.rewrite.context import RewriteContext
from bnfold.rewrite.passes.base import Match
from bnfold.rewrite.passes.chains import AffineChain, iter_chains, read_movable_op
from bnfold.rewrite.patch import Patch, ReplaceAllUses
from bnfold.rewrite.propagation.affine import IDENTITY, AffineMap
from bnfold.rewrite.propagation.pending_edits import PendingEdits, RemovedSpan
from bnfold.rewrite.propagation.propagator import AffinePropagator
from bnfold.rewrite.propagation.rules import arithmetic
from bnfold.rewrite.rejection import Hint, NoRuleRejection, RewriteRejection, SizeMismatchRejection

type Strategy = Literal["backward", "forward", "shift backward", "scale backward"]

# The least specific codes, in ascending order. Every other code is more specific.
_GENERIC_CODES = ("no-layer", "graph-output", "activation", "unequal-scales")


class FoldAffine:
    """With `splits_chains`, the nodes of a rejected chain are also tried one by one."""

    def __init__(self, adjacent_only: bool, splits_chains: bool = True) -> None:
        self._adjacent_only, self._splits_chains = adjacent_only, splits_chains

    def find_matches(self, context: RewriteContext) -> Iterator[Match[AffineChain]]:
        for chain in iter_chains(context):
            yield Match(chain, chain.nodes, chain.batch_norms)
            if self._splits_chains and len(chain.ops) > 1 and not chain.is_decomposed:
                yield from _match_remaining_nodes(context, chain)

    def plan_patch(self, context: RewriteContext, chain: AffineChain) -> Patch:
        """Return the patch of the first strategy that succeeds."""
        for op in chain.ops:
            if op.is_fixed:
                arithmetic.require_movable(context, op)
        if self._adjacent_only:
            return self._plan_strategy(context, chain, "backward")
        strategies: list[Strategy] = ["backward", "forward"]
        if chain.affine.has_scale and chain.affine.has_shift:
            strategies += ["shift backward", "scale backward"]
        rejections = []
        for strategy in strategies:
            try:
                return self._plan_strategy(context, chain, strategy)
            except RewriteRejection as rejection:
                rejections.append(rejection.copy())
        raise _combine_rejections(rejections)

    def _plan_strategy(self, context: RewriteContext, chain: AffineChain, strategy: Strategy) -> Patch:
        span = RemovedSpan((chain.nodes[0], chain.ops[0].slot), chain.result, chain.nodes)
        pending = PendingEdits(context, lambda: chain.statistics, span, chain.neighbors)
        backward, forward = _split_affine(pending, chain, strategy)
        if forward.has_shift:
            numerics.require_cancellable(chain.statistics, chain.source, context.get_dtype(chain.source))

        propagator = AffinePropagator(pending, self._adjacent_only)
        if backward:
            propagator.precheck_forward(list(chain.result.uses), forward)
        propagator.propagate_backward(span.edge, backward)
        propagator.propagate_forward(forward)

        runtime_constraints.require_no_bare_shift(chain.source, chain.result, chain.nodes)
        removal = ReplaceAllUses(chain.nodes[-1], chain.source, keep_name=chain.result not in pending.changed)
        edits = [*pending.build_edits(), removal]
        _require_no_more_work(pending, chain)
        how = strategy if strategy == "backward" or strategy == "forward" else "split"
        records = chain.make_records(how if chain.affine else "identity", pending.list_absorbing_nodes())
        return Patch(edits, [*chain.nodes, *pending.crossed], records)


def _match_remaining_nodes(context: RewriteContext, chain: AffineChain) -> Iterator[Match[AffineChain]]:
    """One node of a rejected chain may still fold, into a layer or into its neighbor. BatchNorms are tried last."""
    for node, *_ in sorted(chain.ops, key=lambda op: op.parameters is not None):
        if not node.is_removed and (op := read_movable_op(context, node)):
            part = AffineChain([op], neighbors=chain.nodes)
            yield Match(part, part.nodes, part.batch_norms)


def _combine_rejections(rejections: list[RewriteRejection]) -> RewriteRejection:
    """Report the cause in each direction, under the more specific of the two codes."""
    backward, forward, *_ = rejections
    primary, secondary = sorted([backward, forward], key=_get_specificity, reverse=True)
    if isinstance(backward, NoRuleRejection) and forward.code == "activation":  # most BatchNorms precede a Relu
        primary, secondary = backward, forward
    # The diagnostics retry the plan in float32 if either direction was rejected for 16-bit precision.
    hint = secondary.hint if secondary.hint is Hint.FOLD_BEFORE_CONVERTING else primary.hint or secondary.hint
    has_size_mismatch = any(isinstance(rejection, SizeMismatchRejection) for rejection in rejections)
    kind = SizeMismatchRejection if has_size_mismatch else RewriteRejection
    return kind(primary.code, f"backward: {backward.message}; forward: {forward.message}", hint)


def _get_specificity(rejection: RewriteRejection) -> int:
    return _GENERIC_CODES.index(rejection.code) if rejection.code in _GENERIC_CODES else len(_GENERIC_CODES)


def _split_affine(pending: PendingEdits, chain: AffineChain, strategy: Strategy) -> tuple[AffineMap, AffineMap]:
    """Return the parts of the chain's map that are propagated backward and forward."""
    affine = chain.affine
    if strategy == "backward":
        return affine, IDENTITY
    if strategy == "forward":
        return IDENTITY, affine
    if strategy == "shift backward":  # s x + t = s (x + t / s)
        return AffineMap(1, -pending.invert(affine, chain.source).shift), AffineMap(affine.scale)
    return AffineMap(affine.scale), AffineMap(1, affine.shift)


def _require_no_more_work(pending: PendingEdits, chain: AffineChain) -> None:
    """A layer without a bias input requires a new Add for a shift, which must not cost more than the chain."""
    layers = [node for node, update in pending.layers.items() if update.requires_add]
    if not layers:
        return
    saved_passes = len(chain.ops)
    is_single_add = saved_passes == 1 and not chain.affine.has_scale and chain.ops[0].parameters is None
    added_passes = sum(_estimate_add_cost(pending.context, layer, chain) for layer in layers)
    if is_single_add or max(len(layers), added_passes) > saved_passes:
        raise RewriteRejection("more-work", f"{layers[0]} would require a new Add that costs more than the fold saves")


def _estimate_add_cost(context: RewriteContext, layer: Node, chain: AffineChain) -> float:
    """Return the cost of an Add after `layer`, in passes over the chain's tensor."""
    layer_shape, chain_shape = context.shapes(layer.output), context.shapes(chain.result)
    if layer_shape and len(layer_shape) == 2:
        return 0  # runtimes fuse a MatMul and an Add of matrices into one Gemm
    if layer.order > chain.nodes[-1].order or not (layer_shape and chain_shape):
        return 1  # the tensor is not known to shrink between the layer and the chain
    return _estimate_size_ratio(multiply_dims(layer_shape), multiply_dims(chain_shape))


def _estimate_size_ratio(size: Dim, other: Dim) -> float:
    """Return size / other: infinite if it is a multiple of a symbolic dimension, and 1 if it is unknown."""
    if isinstance(size, int):
        return size / max(other, 1) if isinstance(other, int) else 1
    factor, unknowns = (other, ()) if isinstance(other, int) else (other.factor, other.unknowns)
    if size.unknowns == unknowns:
        return size.factor / factor
    return math.inf if set(unknowns) < set(size.unknowns) else 1
