"""The pass that merges parallel branches: a sum of convolutions or dense layers over one tensor is one layer."""

import itertools
from collections.abc import Iterator

from bnfold.ir.editor import NewConstant
from bnfold.ir.graph import Edge, Node, Value
from bnfold.ir.layers import BIAS, WEIGHT, LayerLayout
from bnfold.ir.tensors import ArrayTensor
from bnfold.results import Merged
from bnfold.rewrite import numerics, runtime_constraints
from bnfold.rewrite.context import RewriteContext
from bnfold.rewrite.passes.base import Match
from bnfold.rewrite.passes.merge import kernels
from bnfold.rewrite.passes.merge.branches import Branch, SumTree, iter_sum_trees
from bnfold.rewrite.passes.merge.kernels import Kernel, KernelTerm
from bnfold.rewrite.patch import (
    Edit,
    Patch,
    Record,
    RemoveAttribute,
    RenameValue,
    ReplaceAllUses,
    ReplaceInput,
    ReplaceOperator,
)
from bnfold.rewrite.propagation.affine import AffineMap
from bnfold.rewrite.propagation.layer_update import LayerUpdate, build_layer_edits
from bnfold.rewrite.propagation.rules import sums
from bnfold.rewrite.rejection import RewriteRejection

# The new operand for each modified edge of a sum tree. None removes the operand.
type OperandReplacements = dict[Edge, Value | None]


class MergeBranches:
    def find_matches(self, context: RewriteContext) -> Iterator[Match[SumTree]]:
        for tree in iter_sum_trees(context):
            if tree.find_parallel_branches():
                yield Match(tree, (tree.root,), {tree.root: tree.root.op})

    def plan_patch(self, context: RewriteContext, tree: SumTree) -> Patch:
        """Merge as many branches as possible. If that is none, raise the first rejection."""
        planner = _MergePlanner(context, tree)
        for branches in tree.find_parallel_branches():
            planner.merge(branches)
        if not planner.records:
            raise planner.rejections[0]
        return Patch([*planner.edits, *_prune_tree(tree, planner.replacements)], planner.dependencies, planner.records)


class _MergePlanner:
    """Accumulates the patch for one sum tree."""

    def __init__(self, context: RewriteContext, tree: SumTree) -> None:
        self.context, self.tree = context, tree
        self.edits: list[Edit] = []
        self.dependencies: list[Node] = []
        self.records: list[Record] = []
        self.replacements: OperandReplacements = {}
        self.rejections: list[RewriteRejection] = []
        self._kernels: dict[Edge, Kernel] = {}
        self._layouts: dict[Edge, LayerLayout] = {}

    def merge(self, branches: list[Branch]) -> None:
        """Try each layer as the target, in descending order of fan-in."""
        remaining = {branch.edge: branch for branch in branches if self._try_read(branch)}
        targets = [branch for branch in remaining.values() if branch.has_weights]
        for target in sorted(targets, key=lambda branch: -self._kernels[branch.edge].fan_in):
            if remaining.pop(target.edge, None):
                try:
                    for branch in self._merge_into(target, list(remaining.values())):
                        del remaining[branch.edge]
                except RewriteRejection as rejection:
                    self.rejections.append(rejection.copy())

    def _try_read(self, branch: Branch) -> bool:
        """Read the kernel of `branch`, and return whether the branch is eligible."""
        try:
            if branch.layer and branch.has_weights:
                layer = LayerUpdate(self.context, branch.layer)
                self._kernels[branch.edge], self._layouts[branch.edge] = kernels.read_kernel(layer), layer.layout
            elif branch.chain:  # without weights, the original subtracts the mean of the source exactly
                dtype = self.context.get_dtype(branch.source)
                numerics.require_cancellable(branch.chain.statistics, branch.source, dtype)
        except RewriteRejection as rejection:
            self.rejections.append(rejection.copy())
            return False
        return True

    def _merge_into(self, target: Branch, candidates: list[Branch]) -> list[Branch]:
        """Return the `candidates` that were merged."""
        layer = self._layouts[target.edge].node
        merged, terms = [], [self._make_term(target, target)]
        for branch in candidates:
            try:
                terms.append(self._make_term(branch, target))
                merged.append(branch)
            except RewriteRejection as rejection:
                self.rejections.append(rejection.copy(prefix=f"{branch} cannot be merged into {target}: "))
        if not merged:
            return []
        if len(terms) == len(self.tree.branches):  # the layer replaces the whole sum
            removed = [*self.tree.nodes, *target.chain_nodes]
            runtime_constraints.require_no_bare_shift(layer.output, self.tree.root.output, removed)
            runtime_constraints.require_no_implicit_quantization(layer, removed)
        self.edits += _build_target_edits(self._layouts[target.edge], target.transposes, terms)
        self._record_merge(layer, target, merged)
        return merged

    def _record_merge(self, layer: Node, target: Branch, merged: list[Branch]) -> None:
        self.records.append(Record(layer, Merged(layer.label, tuple(branch.label for branch in merged))))
        for branch in target, *merged:
            self.replacements[branch.edge] = [layer, *target.transposes][-1].output if branch is target else None
            self.dependencies += filter(None, [branch.pad, branch.layer, *branch.chain_nodes])
            if branch.chain:
                self.records += branch.chain.make_records("merged", [layer])

    def _make_term(self, branch: Branch, target: Branch) -> KernelTerm:
        if not branch.has_layout_of(target):
            raise RewriteRejection("wrong-axis", "its axes are in a different order")
        target_kernel = self._kernels[target.edge]
        kernel = self._kernels.get(branch.edge)
        if kernel is None:
            pool_windows = kernels.read_pool_windows(self.context, branch.layer) if branch.layer else None
            kernel = target_kernel.make_average(pool_windows)
        if branch.padding != target.padding:
            kernel = _convert_padding(branch, kernel, target, target_kernel)
        positions = kernels.align_kernel(self.context, self._layouts[target.edge].node, target_kernel, kernel)
        signed_affine = branch.affine if branch.sign == target.sign else branch.affine.compose(AffineMap(-1))
        affine = signed_affine.to_vectors(_get_channel_axis(target, target_kernel), target_kernel.weight.rows)
        if affine is None:
            raise RewriteRejection("wrong-axis", f"the scale and shift after {branch} are not along its channel axis")
        if branch.layer and branch.chain and numerics.is_half(kernel.weight.dtype):
            bias, statistics = affine.scale * kernel.bias + affine.shift, branch.chain.statistics
            numerics.require_moderate_bias(bias, kernel.groups, statistics, kernel.weight.dtype, branch.layer)
        return KernelTerm(kernel, affine, positions)


def _convert_padding(branch: Branch, kernel: Kernel, target: Branch, target_kernel: Kernel) -> Kernel:
    """Return `kernel` with its windows relative to the padded input of the target."""
    fills = branch.padding.list_fills(kernel.windows)
    if fills and len({*fills, *target.padding.list_fills(target_kernel.windows)}) > 1:
        raise RewriteRejection("padding", "the two branches pad their input with different values")
    permutation = target.input_permutation
    axes = [permutation[axis] - len(permutation) if permutation else axis for axis in range(-len(kernel.windows), 0)]
    windows = branch.padding.extend_windows(kernel.windows, axes)
    return kernel._replace(windows=target.padding.extend_windows(windows, axes, sign=-1))


def _get_channel_axis(target: Branch, kernel: Kernel) -> int:
    """Return the channel axis in the sum's layout, as a negative index."""
    axis, permutation = 1 - len(kernel.weight.shape), target.output_permutation
    return permutation.index(axis + len(permutation)) - len(permutation) if permutation else axis


def _build_target_edits(layout: LayerLayout, transposes: list[Node], terms: list[KernelTerm]) -> list[Edit]:
    """Give the target layer the summed weights, and disconnect all that follows it except its `transposes`."""
    layer, old_weight = layout.node, layout.node.get_input(WEIGHT)
    weight, bias = kernels.sum_terms(terms)
    numerics.require_weight(weight, layer)
    numerics.require_representable(bias, weight.dtype, layer)
    operands = {WEIGHT: NewConstant(kernels.convert_weight_layout(weight, layout), old_weight)}
    if layout.has_bias_input or bias.any():
        operands[BIAS] = NewConstant(ArrayTensor(bias, weight.dtype), old_weight, "bias")
    edits = build_layer_edits(layout, operands)
    if layer.get_attribute("alpha", 1) != 1:
        edits.append(RemoveAttribute(layer, "alpha"))
    path = [layer, *transposes]
    edits += (ReplaceInput(node, 0, previous.output) for previous, node in itertools.pairwise(path))
    return edits + [RenameValue(node.output) for node in path]


def _prune_tree(tree: SumTree, replacements: OperandReplacements) -> Iterator[Edit]:
    """Remove the merged branches from `tree`, children before parents."""
    for node in reversed(tree.nodes):
        if all((node, slot) not in replacements for slot in range(len(node.inputs))):
            continue
        result, edits = _prune_node(node, replacements)
        yield from edits
        if node is not tree.root:
            yield RenameValue(node.output)
            replacements[next(iter(node.output.uses))] = result
        elif result is not None and result is not node.output:
            yield ReplaceAllUses(node, result, keep_name=True)


def _prune_node(node: Node, replacements: OperandReplacements) -> tuple[Value | None, list[Edit]]:
    """Return the tensor that holds the sum of the remaining operands of `node`, and the edits that compute it."""
    values = [replacements.get((node, slot), value) for slot, value in enumerate(node.inputs)]
    operands = {slot: value for slot, value in enumerate(values) if value}
    if not operands:
        return None, []
    if len(operands) > 1:
        return node.output, [ReplaceOperator(node, node.op, list(operands.values()))]
    ((slot, operand),) = operands.items()
    if sums.get_sign(node, slot) < 0:
        return node.output, [ReplaceOperator(node, "Neg", [operand])]
    return operand, []
