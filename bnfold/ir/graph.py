"""The def-use index of a model: the producer and the consumers of every tensor, across all subgraphs.

Names are resolved once, by ONNX's scoping rules. After that a tensor is identified by its `Value`, which is unaffected
by shadowing and renaming.
"""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from typing import Any

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, helper

from bnfold import limits
from bnfold.errors import ModelError
from bnfold.ir.tensors import LazyTensor
from bnfold.storage.model import StoredModel, filter_repeated, get_subgraphs

_FLOAT, _INT, _INTS = AttributeProto.FLOAT, AttributeProto.INT, AttributeProto.INTS

BATCH_NORM = "BatchNormalization"
RANDOM_OPS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


class Value:
    """A tensor: a graph input, an initializer, or the output of a node."""

    def __init__(self, name: str, scope: Scope) -> None:
        self.name, self.scope = name, scope
        self.original_name = name  # the name in the source model
        self.producer: Node | None = None
        self.initializer: TensorProto | None = None
        self.tensor: LazyTensor | None = None  # set only for a constant that the editor added
        self.uses: dict[Edge, None] = {}  # an ordered set
        self.is_graph_output = False  # of the main graph or of a subgraph
        self.is_captured = False  # used by a subgraph in the source model
        self.is_dynamic = False  # depends on the data or the shapes of the model's inputs
        self.depends_on_data = False  # depends on their data

    def __str__(self) -> str:
        return f"'{self.original_name}'"

    @property
    def is_used(self) -> bool:
        return bool(self.uses) or self.is_graph_output

    @property
    def is_exposed(self) -> bool:
        """Whether this value is a graph output or is used by a subgraph."""
        if self.is_graph_output:
            return True
        return self.is_captured and any(consumer.scope is not self.scope for consumer, _ in self.uses)

    def get_sole_consumer(self) -> Node | None:
        """Return the consumer of this value if it has exactly one use and is not exposed, else None."""
        if self.is_graph_output or len(self.uses) != 1:
            return None
        ((consumer, _),) = self.uses
        return consumer if consumer.scope is self.scope else None


class Node:
    """An operator with its inputs and outputs. An omitted optional input or output is None."""

    def __init__(self, proto: NodeProto, scope: Scope, file_index: float) -> None:
        self.proto, self.scope = proto, scope
        op, domain = proto.op_type, proto.domain
        if not isinstance(op, str):
            raise ModelError(f"the model is corrupt: the op_type {op!r} is not UTF-8")
        self.op = op if domain in ("", "ai.onnx") else f"{domain}.{op}"
        self.file_index = self.order = file_index  # `order` is the index in topological order
        self.inputs: list[Value | None] = []
        self.outputs: list[Value | None] = []
        self.bodies: Sequence[Scope] = ()  # its subgraphs
        self.captures: dict[Value, None] = {}  # the outer-scope values that its subgraphs use
        self.is_edited = self.is_removed = self.is_inserted = False
        self._attributes: dict[str, Any] | None = None

    def __str__(self) -> str:
        return f"{self.op} '{self.label}'"

    @property
    def label(self) -> str:
        return str(self.proto.name or next(iter(self.proto.output), ""))

    @property
    def position(self) -> tuple[int, float]:
        """A sort key for topological order, in which the nodes of a graph precede those of its subgraphs."""
        return self.scope.index, self.order

    @property
    def output(self) -> Value:
        if not (self.outputs and self.outputs[0]):
            raise ModelError(f"the model is invalid: {self} has no output")
        return self.outputs[0]

    def get_input(self, slot: int) -> Value:
        if slot < len(self.inputs) and (value := self.inputs[slot]):
            return value
        raise ModelError(f"the model is invalid: input {slot} of {self} is missing")

    def get_optional_input(self, slot: int) -> Value | None:
        return self.inputs[slot] if slot < len(self.inputs) else None

    def get_dynamic_inputs(self) -> list[Value]:
        return [value for value in self.inputs if value and value.is_dynamic]

    def get_dependencies(self) -> list[Value]:
        """Return the inputs that are present, followed by the captured values."""
        return [*filter(None, self.inputs), *self.captures]

    def get_outputs(self) -> list[Value]:
        return [*filter(None, self.outputs)]

    @property
    def depends_on_data(self) -> bool:
        first = next(filter(None, self.outputs), None)
        return first is not None and first.depends_on_data

    @property
    def attributes(self) -> dict[str, Any]:
        if self._attributes is None:
            self._attributes = {attribute.name: _decode_attribute(attribute) for attribute in self.proto.attribute[:]}
        return self._attributes

    def get_attribute(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def get_argument(self, name: str, slot: int, read_input: Callable[[Value], Any], default: Any = None) -> Any:
        """Return an argument that older opsets pass as the attribute `name`, and newer ones as input `slot`.

        `read_input` converts the input, and so decides what happens if it is not a constant.
        """
        value = self.get_optional_input(slot)
        return read_input(value) if value else self.get_attribute(name, default)

    def redefine(self, op: str, removed_attributes: Collection[str]) -> None:
        """Set the operator and remove attributes, in a copy of the proto so that the model is unchanged until saved."""
        proto = NodeProto()
        proto.CopyFrom(self.proto)
        proto.op_type = op
        filter_repeated(proto.attribute, lambda attribute: attribute.name not in removed_attributes)
        self.proto, self.op, self._attributes = proto, op, None


def _decode_attribute(attribute: AttributeProto) -> Any:
    kind = attribute.type  # the common types bypass helper.get_attribute_value, which is slower
    if kind == _INTS:
        return tuple(attribute.ints[:])
    if kind == _INT:
        return attribute.i
    if kind == _FLOAT:
        return attribute.f
    value = helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def is_quantizer(node: Node) -> bool:
    """Return whether `node` is a QuantizeLinear or a DynamicQuantizeLinear of any domain."""
    return node.op.endswith("QuantizeLinear")


def is_dequantizer(node: Node) -> bool:
    return node.op.endswith("DequantizeLinear")


def reads_values(node: Node, slot: int) -> bool:
    """Return False if `node` uses only the shape or the dtype of input `slot`."""
    return node.op not in ("Shape", "Size") and (node.op, slot) != ("CastLike", 1)


type Edge = tuple[Node, int]  # a node and one of its input slots


class Scope:
    """The main graph, or one subgraph."""

    def __init__(self, proto: GraphProto, index: int, owner: Node | None) -> None:
        self.proto, self.index, self.owner = proto, index, owner
        self.values: dict[str, Value] = {}
        self.nodes: list[Node] = []  # in topological order
        self.outputs: list[Value] = []

    def get_enclosing_nodes(self) -> list[Node]:
        """Return the nodes that contain this scope, innermost first."""
        return [self.owner, *self.owner.scope.get_enclosing_nodes()] if self.owner else []

    def define(self, name: str) -> Value:
        if not isinstance(name, str):
            raise ModelError(f"the model is corrupt: the tensor name {name!r} is not UTF-8")
        if name in self.values:
            raise ModelError(f"the model is invalid: tensor '{name}' is defined twice")
        value = self.values[name] = Value(name, self)
        return value

    def resolve(self, name: str) -> Value:
        if name in self.values:
            return self.values[name]
        if self.owner is None:
            raise ModelError(f"the model is invalid: tensor '{name}' is used but not defined")
        value = self.owner.scope.resolve(name)
        self.owner.captures[value], value.is_captured = None, True
        return value


class Graph:
    """The index of a model. The constructor raises ModelError for a cycle, or an undefined or redefined tensor."""

    def __init__(self, model: StoredModel) -> None:
        self.model = model
        imports = model.proto.opset_import
        self.opset: int = max((i.version for i in imports if i.domain in ("", "ai.onnx")), default=1)
        self.scopes: list[Scope] = []  # in depth-first preorder
        self.main = self._build_scope(model.proto.graph, None)
        for node in self.list_nodes():
            propagate_dependence(node)
        self.ambiguous = set(self._iter_ambiguous_values())

    def list_nodes(self) -> list[Node]:
        """Return the nodes that are not removed. Those of a graph precede those of its subgraphs."""
        return [node for scope in self.scopes for node in scope.nodes if not node.is_removed]

    def list_inputs(self) -> list[Value]:
        """Return the graph inputs that a caller must supply or may override."""
        values = (self.main.values[info.name] for info in self.model.proto.graph.input)
        return [value for value in values if value.is_dynamic]

    def release(self) -> None:
        """Break the reference cycles, three times faster than the garbage collector. The graph is then unusable."""
        for scope in self.scopes:
            for node in scope.nodes:
                node.inputs.clear()
                node.outputs.clear()
            scope.nodes.clear()
            scope.values.clear()
            scope.outputs.clear()

    def _iter_ambiguous_values(self) -> Iterator[Value]:
        """Yield the pairs of a subgraph value and a captured outer value that have the same name.

        The ONNX specification resolves that name to the inner value, and onnxruntime to the outer one.
        """
        for scope in self.scopes:
            for owner in scope.get_enclosing_nodes():
                for outer in owner.captures:
                    if inner := scope.values.get(outer.name):
                        yield from (inner, outer)

    def _build_scope(self, proto: GraphProto, owner: Node | None) -> Scope:
        scope = Scope(proto, len(self.scopes), owner)
        self.scopes.append(scope)
        if len(scope.get_enclosing_nodes()) > limits.MAX_NESTING_DEPTH:
            raise ModelError(f"{self.model.name} {limits.NESTING_ERROR_MESSAGE}", code="limit")
        self._define_sources(scope)
        nodes = [Node(node, scope, index) for index, node in enumerate(proto.node[:])]
        for node in nodes:
            _define_outputs(node)
        for node in nodes:
            _resolve_inputs(node)
            if self.model.has_subgraphs:
                node.bodies = [self._build_scope(body, node) for body in get_subgraphs(node.proto)]
        scope.outputs = [scope.resolve(info.name) for info in proto.output]
        for value in scope.outputs:
            value.is_graph_output = True
        scope.nodes = _sort_topologically(nodes)
        return scope

    def _define_sources(self, scope: Scope) -> None:
        """Define the initializers and the inputs of `scope`. A name may be both."""
        for tensor in scope.proto.initializer[:]:
            value = scope.values.get(tensor.name) or scope.define(tensor.name)
            value.initializer = tensor
        for sparse in scope.proto.sparse_initializer:
            scope.define(sparse.values.name)
        has_defaults = self.model.proto.ir_version >= 4  # a caller may override an initializer that is an input
        for info in scope.proto.input:
            value = scope.values.get(info.name) or scope.define(info.name)
            value.is_dynamic = value.depends_on_data = value.initializer is None or has_defaults


def _define_outputs(node: Node) -> None:
    for name in node.proto.output[:]:
        value = node.scope.define(name) if name else None
        node.outputs.append(value)
        if value:
            value.producer = node


def _resolve_inputs(node: Node) -> None:
    for slot, name in enumerate(node.proto.input[:]):
        value = node.scope.resolve(name) if name else None
        node.inputs.append(value)
        if value:
            value.uses[node, slot] = None


def propagate_dependence(node: Node) -> None:
    """Set `is_dynamic` and `depends_on_data` on the outputs of `node`, from those of its inputs."""
    is_dynamic = depends_on_data = bool(node.bodies) or node.op in RANDOM_OPS
    for slot, value in enumerate(node.inputs):
        if value and value.is_dynamic and not depends_on_data and (node.op, slot) != ("CastLike", 1):
            is_dynamic = True
            depends_on_data = value.depends_on_data and reads_values(node, slot)
    for value in node.outputs:
        if value:
            value.is_dynamic, value.depends_on_data = is_dynamic, depends_on_data


def _get_local_producers(node: Node) -> list[Node]:
    """Return the producers of the dependencies of `node` that are in its scope."""
    return [value.producer for value in node.get_dependencies() if value.producer and value.scope is node.scope]


def _sort_topologically(nodes: list[Node]) -> list[Node]:
    """Return `nodes` in topological order, which keeps their order in the file where that is valid."""
    if all(producer.file_index < node.file_index for node in nodes for producer in _get_local_producers(node)):
        return nodes
    finished: dict[Node, None] = {}
    in_progress: set[Node] = set()
    stack = nodes[::-1]
    while stack:
        node = stack[-1]
        pending = [producer for producer in _get_local_producers(node) if producer not in finished]
        if not pending:
            finished[stack.pop()] = None
        elif node in in_progress:
            raise ModelError(f"the model is invalid: its graph has a cycle through {node}")
        else:
            in_progress.add(node)
            stack += pending
    for order, node in enumerate(finished):
        node.order = order
    return list(finished)


def find_ancestors(values: Iterable[Value], known: Container[Value] = ()) -> list[Node]:
    """Return the nodes that compute `values` from the `known` values, in topological order."""
    ancestors: set[Node] = set()
    stack = list(values)
    while stack:
        value = stack.pop()
        if value not in known and value.producer and value.producer not in ancestors:
            ancestors.add(value.producer)
            stack += value.producer.get_dependencies()
    return sorted(ancestors, key=lambda node: node.position)
