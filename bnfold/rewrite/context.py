"""Read-only access to the model, for rules and passes."""

import fnmatch
import functools
from collections.abc import Callable, Sequence
from typing import cast

from bnfold import limits
from bnfold.ir.graph import Graph, Node, Value, is_dequantizer
from bnfold.ir.shape_inference import ShapeInference
from bnfold.ir.tensors import DType, LazyTensor
from bnfold.ir.traversal import MAX_PATTERN_DEPTH, find_source
from bnfold.ir.types import Shape, make_unknown_shape
from bnfold.ir.windows import SlidingWindow, get_sliding_windows
from bnfold.rewrite.rejection import Hint, ReasonCode, RewriteRejection, make_quantization_rejection

MIN_OPSET = 7


class RewriteContext:
    """A graph with its shapes and constants. Each `require_` method raises a RewriteRejection if it cannot answer."""

    def __init__(self, shapes: ShapeInference, keep: Sequence[str]) -> None:
        self.graph, self.shapes, self.constants = shapes.graph, shapes, shapes.constants
        self.kept_by_glob = {glob: _match_nodes(self.graph, glob) for glob in keep}
        self.load_cached = functools.lru_cache(maxsize=1)(lambda tensor: tensor.to_numpy())
        self._kept_nodes = {node for nodes in self.kept_by_glob.values() for node in nodes}
        self._memo: dict[tuple[object, Node], tuple[object, object]] = {}
        self._is_read_only = self.graph.opset < MIN_OPSET or len(self.graph.model.proto.training_info) > 0

    def is_editable(self, node: Node) -> bool:
        return not self._is_read_only and node not in self._kept_nodes

    def require_editable(self, node: Node) -> None:
        if self.is_editable(node):
            return
        if node in self._kept_nodes:
            raise RewriteRejection("kept", f"{node} matches --keep")
        if self.graph.opset < MIN_OPSET:
            message = f"the opset is {self.graph.opset}, and the minimum is {MIN_OPSET}"
            raise RewriteRejection("old-opset", message, Hint.UPGRADE_OPSET)
        raise RewriteRejection("training-mode", "the model has training_info, which may update its weights")

    def memoize[T](self, function: Callable[[RewriteContext, Node], T], node: Node, *dependencies: object) -> T:
        """Return function(self, node), which is computed again only if `dependencies` have changed."""
        entry = self._memo.get((function, node))
        if entry is None or entry[0] != dependencies:
            entry = self._memo[function, node] = dependencies, function(self, node)
        return cast(T, entry[1])

    def get_dtype(self, value: Value) -> DType | None:
        return self.shapes.get_dtype(value)

    def require_shape(self, value: Value) -> Shape:
        """Return the shape of `value`, whose rank must be known. Its dimensions may be symbolic."""
        shape = self.shapes(value)
        if shape is None:
            raise make_unknown_shape_rejection(value)
        return shape

    def get_spatial_dims(self, node: Node, kernel_shape: Sequence[int]) -> Shape:
        """Return the spatial dimensions of the input of a convolution or a pool."""
        shape = self.shapes(node.get_input(0))
        return shape[2:] if shape else make_unknown_shape(len(kernel_shape))

    def get_windows(self, node: Node, kernel_shape: Sequence[int]) -> list[SlidingWindow] | None:
        """Return None if the padding depends on a dimension that is known only at run time."""
        return get_sliding_windows(node, kernel_shape, self.get_spatial_dims(node, kernel_shape))

    def require_constant(self, node: Node, slot: int, code: ReasonCode = "runtime-weights") -> LazyTensor:
        """Return the constant input `slot` of `node`. If it is computed at run time, reject with `code`."""
        value = node.get_input(slot)
        tensor = self.constants(value)
        if tensor is not None:
            return tensor
        subject = f"input {value} of {node}"
        if self.constants.is_too_large(value):
            limit = limits.MAX_CONSTANT_ELEMENTS
            raise RewriteRejection("too-large", f"{subject} requires a constant of more than {limit:,} elements")
        if value in self.graph.ambiguous:
            message = f"{subject} names two tensors, inside a subgraph and outside it"
            raise RewriteRejection(code, message, Hint.RENAME_TENSOR)
        source = find_source(value, lambda _: True, MAX_PATTERN_DEPTH)
        if source.is_dynamic and source.initializer is not None:
            message = f"{subject} comes from an initializer that is also a graph input"
            raise RewriteRejection("overridable", message, Hint.FREEZE_INPUTS)
        if not value.is_dynamic and value.producer and is_dequantizer(value.producer):
            raise make_quantization_rejection(f"{subject} is quantized")
        raise RewriteRejection(code, f"{subject} is computed at run time")


def make_unknown_shape_rejection(value: Value) -> RewriteRejection:
    return RewriteRejection("unknown-shape", f"the shape of {value} is known only at run time")


def _match_nodes(graph: Graph, glob: str) -> list[Node]:
    """The nodes of an inlined function are prefixed with the name of its call, which therefore matches them all."""
    globs = [glob, f"{glob}/*"] if graph.model.proto.functions else [glob]
    return [
        node
        for node in graph.list_nodes()
        if node.label == glob or any(fnmatch.fnmatchcase(node.label, pattern) for pattern in globs)
    ]
