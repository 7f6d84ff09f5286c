"""Initializers that are also graph inputs.

From IR version 4 on, such an initializer is a default value that a caller may override. Old exporters list every
initializer as an input. In those models all are treated as constants, and the ones that a rewrite depends on are
removed from the inputs.
"""

from collections.abc import Iterable

import numpy as np
from onnx import ModelProto

from bnfold.ir.graph import Node, Value
from bnfold.ir.shape_inference import ShapeInference
from bnfold.storage.model import remove_initializer_inputs, replace_repeated

_SHAPE_DTYPES = (np.dtype(np.int64), np.dtype(np.int32))


class InitializerInputs:
    """Removes initializers from the graph inputs, so that they are constants.

    `freeze=True` removes all of them permanently. `freeze=None` removes them until `restore`, and only if every
    initializer is an input.
    """

    def __init__(self, model: ModelProto, freeze: bool | None) -> None:
        self._graph, self._original_inputs = model.graph, list(model.graph.input)
        names = {tensor.name for tensor in model.graph.initializer}
        are_all_inputs = names <= {info.name for info in self._original_inputs}
        self._restorable_names = names if model.ir_version >= 4 and freeze is None and are_all_inputs else set()
        self._value_dependencies: set[Value] = set()  # a rewrite depends on their contents
        self._shape_dependencies: set[Value] = set()  # a rewrite may depend on their shapes
        if self._restorable_names or (freeze and model.ir_version >= 4):
            remove_initializer_inputs(model.graph)

    def record_dependencies(self, nodes: Iterable[Node], shapes: ShapeInference) -> None:
        """Record that a rewrite, not yet applied, depends on the constant inputs and the input shapes of `nodes`."""
        stack = [value for node in nodes for value in node.get_dependencies()] if self._restorable_names else []
        while stack:
            value = stack.pop()
            visited = self._shape_dependencies if value.depends_on_data else self._value_dependencies
            if value not in visited:
                visited.add(value)
                stack += _get_sources(value, shapes)

    def restore(self) -> int:
        """Restore the inputs that no rewrite depended on or deleted. Return the number that stay removed."""
        if not self._restorable_names:
            return 0
        frozen = {value.original_name for value in self._value_dependencies if value.scope.owner is None}
        unfrozen = {tensor.name for tensor in self._graph.initializer} - frozen
        removed = self._restorable_names - unfrozen
        replace_repeated(self._graph.input, [info for info in self._original_inputs if info.name not in removed])
        return len(removed)


def _get_sources(value: Value, shapes: ShapeInference) -> list[Value]:
    """Return the values that determine the contents of `value`, or its shape if it is data-dependent."""
    node = value.producer
    if node is None:
        return []
    sources = node.get_dependencies()
    if not value.depends_on_data or node.op in ("Resize", "Upsample"):
        return sources
    return [source for source in sources if source.depends_on_data or shapes.get_dtype(source) in _SHAPE_DTYPES]
