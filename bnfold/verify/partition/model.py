"""A model prepared for the check: functions inlined, bodies hoisted, and each node classified."""

import functools
from collections.abc import Hashable, Iterator

from onnx import NodeProto

from bnfold.errors import ModelError
from bnfold.ir.graph import RANDOM_OPS, Graph, Node, Value, reads_values
from bnfold.ir.inliner import Inliner
from bnfold.ir.shape_inference import ShapeInference
from bnfold.ir.tensors import DType, LazyTensor, to_numpy_dtype, to_onnx_dtype
from bnfold.ir.types import UNKNOWN_TYPE, TensorType
from bnfold.storage.model import copy_proto, remove_initializer_inputs
from bnfold.storage.payloads import SMALL_TENSOR_BYTES
from bnfold.storage.reader import ModelSource, read_model
from bnfold.verify.partition.hoisting import Body, Hoister
from bnfold.verify.partition.op_properties import FLOAT_DTYPES, LOOKUP_OPS, SIZE_INPUT_SLOTS, is_affine


class IndexedModel:
    """The original or the candidate.

    A value is `data_dependent` if it depends on the elements of the model's inputs, and not only on their shapes.
    A node that produces such a value is either affine or one of `nonlinear_nodes`.
    """

    def __init__(self, source: ModelSource) -> None:
        self.stored = read_model(source)
        proto = self.stored.proto
        self.unmodified_proto = copy_proto(proto)
        remove_initializer_inputs(proto.graph)
        Inliner(proto).inline()
        self._hoister = Hoister(proto.graph)
        self._build_index()
        while branches := self._find_static_branches():
            for node, condition in branches.items():
                self._hoister.select_branch(int(node.file_index), condition)
            self._build_index()
        self.opsets = {entry.domain: entry.version for entry in proto.opset_import} | {"": self.graph.opset}

    def get_constant(self, value: Value | None) -> LazyTensor | None:
        """Return the tensor that `value` holds for all inputs, if it is known."""
        return None if value is None or value in self.data_dependent else self.constants(value)

    def get_type(self, value: Value, shapes: ShapeInference | None = None) -> TensorType:
        """Return what `shapes` infers, by default for all input sizes. A branch that cannot execute may be invalid."""
        try:
            return (shapes or self.shapes).get_type(value)
        except ModelError, LookupError:
            return UNKNOWN_TYPE

    def get_dtype(self, value: Value) -> DType | None:
        if value.producer and value.producer.op == "Cast":
            return to_numpy_dtype(value.producer.get_attribute("to"))
        return self.get_type(value).dtype

    def get_operands(self, node: Node) -> list[Value | None]:
        """Return the values that determine the outputs of `node`. See hoisting.py."""
        names = self._hoister.operands.get(_get_key(node)) if self._hoister.operands else None
        if names is not None:
            return [self.values.get(name) for name in names]
        return node.inputs[:1] if node.op == "CastLike" else [*node.inputs, *node.captures]

    def get_body_inputs(self, node: Node) -> list[Value] | None:
        """Return None unless `node` has bodies and they were hoisted."""
        names = self._hoister.body_inputs.get(_get_key(node)) if node.bodies else None
        return None if names is None else [self.values[name] for name in names]

    def get_enclosing_bodies(self, node: Node) -> tuple[Body, ...]:
        return self._hoister.enclosing_bodies.get(int(node.file_index), ())

    def is_data_dependent(self, node: Node) -> bool:
        return not self.data_dependent.isdisjoint(node.outputs)

    def is_random(self, node: Node) -> bool:
        if node.op == "Dropout" and (training_mode := node.get_optional_input(2)):
            flag = self.get_constant(training_mode)
            return flag is None or bool(flag.to_numpy().any())
        return node.op in RANDOM_OPS or any(self.is_random(inner) for body in node.bodies for inner in body.nodes)

    @functools.cached_property
    def float_dtypes(self) -> set[DType]:
        """The floating-point dtypes of the inputs, the constants and the casts."""
        types = {info.type.tensor_type.elem_type for info in self.stored.proto.graph.input}
        types.update(value.initializer.data_type for value in self.values.values() if value.initializer)
        for node in self.nodes:
            if node.op == "Cast":
                types.add(node.get_attribute("to"))
            elif node.op == "Constant":
                types.update(attribute.t.data_type for attribute in node.proto.attribute)
        return {dtype for dtype in FLOAT_DTYPES if to_onnx_dtype(dtype) in types}

    def merge_duplicate_nodes(self) -> None:
        """Replace each nonlinear node that repeats an earlier computation by an Identity, as optimizers do."""
        keys: dict[Value | None, Hashable] = {}
        first_nodes: dict[Hashable, Node] = {}

        def get_key(value: Value | None) -> Hashable:
            tensor = self.get_constant(value) if value and value not in keys and not value.is_dynamic else None
            if tensor and tensor.nbytes <= SMALL_TENSOR_BYTES:
                keys[value] = tensor.dtype, tensor.shape, tensor.to_numpy().tobytes()
            return keys.get(value, value)

        for node in self.graph.main.nodes:
            is_opaque = _get_key(node) in self._hoister.operands or node.bodies or self.is_random(node)
            if is_opaque or len(node.outputs) != 1 or not node.inputs or node.outputs[0] in self._body_inputs:
                continue
            attributes = frozenset(attribute.SerializeToString() for attribute in node.proto.attribute)
            key = node.op, attributes, self.get_enclosing_bodies(node), *map(get_key, node.inputs)
            first = first_nodes.setdefault(key, node)
            if node.op == "Identity" or node is not first:
                keys[node.output] = get_key(node.inputs[0] if node.op == "Identity" else first.output)
            if node is not first and {node, first} <= self.nonlinear_nodes:
                node.proto.CopyFrom(
                    type(node.proto)(op_type="Identity", input=first.proto.output, output=node.proto.output)
                )
        self._build_index()

    def insert_nodes(self, insertions: dict[Node, list[NodeProto]]) -> None:
        """Add the nodes of each list to the body that contains its key."""
        nodes = self.stored.proto.graph.node
        for node, protos in insertions.items():
            indices = range(len(nodes), len(nodes) + len(protos))
            self._hoister.enclosing_bodies |= dict.fromkeys(indices, self.get_enclosing_bodies(node))
            nodes.extend(protos)
        self._build_index()

    def _build_index(self) -> None:
        graph_proto = self.stored.proto.graph
        self.graph = Graph(self.stored)
        self.values = self.graph.main.values
        self.shapes = ShapeInference(self.graph)
        self.constants = self.shapes.constants
        self.inputs = [self.values[info.name] for info in graph_proto.input]
        self.outputs = [self.values[info.name] for info in graph_proto.output]
        self.has_dynamic_inputs = any(self.shapes.get_static_shape(value) is None for value in self.inputs)
        self._body_inputs = {self.values[name] for names in self._hoister.body_inputs.values() for name in names}
        self.data_dependent = {*self.inputs, *self._body_inputs}
        self.data_dependent_sizes: set[Value] = set()  # the values whose shape may depend on input elements
        self.nonlinear_nodes: set[Node] = set()
        self.nodes = self._sort_canonically()
        for node in self.nodes:
            self._classify(node)
        self.growing_values = self._find_growing_values()
        self.data_dependent_sizes |= self.growing_values

    def _classify(self, node: Node) -> None:
        dependencies = node.get_dependencies()
        slots = [slot for slot, value in enumerate([*node.inputs, *node.captures]) if value in self.data_dependent]
        sets_size = bool(slots) and slots[-1] >= SIZE_INPUT_SLOTS.get(node.op, len(node.inputs) + len(node.captures))
        if sets_size or not self.data_dependent_sizes.isdisjoint(dependencies):
            self.data_dependent_sizes.update(node.get_outputs())
        is_source = self.is_random(node) or self._is_size_dependent_lookup(node)
        if is_source or any(reads_values(node, slot) for slot in slots):
            self.data_dependent.update(node.get_outputs())
            if is_source or not is_affine(node, self.data_dependent, self.get_dtype):
                self.nonlinear_nodes.add(node)

    def _find_growing_values(self) -> set[Value]:
        """Return the values that depend on a Loop state whose shape changes from one iteration to the next."""
        values = set()
        for node in (node for node in self.nodes if node.op == "Loop") if self._body_inputs else ():
            results = self.get_operands(node)[len(node.inputs) + 1 :]
            for state, result in zip((self.get_body_inputs(node) or [])[2:], filter(None, results), strict=False):
                dims = zip(self.get_type(state).shape or (), self.get_type(result).shape or (), strict=False)
                if any(isinstance(after, int) and before != after for before, after in dims):
                    values.add(state)
        for node in self.nodes if values else ():
            values.update(() if values.isdisjoint(node.inputs) else node.get_outputs())
        return values

    def _is_size_dependent_lookup(self, node: Node) -> bool:
        """No probe reads all of a table that is indexed by a size. As a nonlinear node's operand, all is compared."""
        if node.op not in LOOKUP_OPS or node.get_input(0).is_dynamic:
            return False
        indices = [value for value in node.inputs[1:] if value and value.is_dynamic]
        is_varying = self.has_dynamic_inputs or node.output in self.data_dependent_sizes
        return is_varying and not all(map(self.get_constant, indices))

    def _find_static_branches(self) -> dict[Node, bool]:
        """Return each If whose condition is a constant. Within a loop, inferred shapes hold for one iteration only."""
        conditions = {}
        for node in self.nodes if self._hoister.body_inputs else ():
            is_in_loop = not all(body.condition for body in self.get_enclosing_bodies(node))
            if node.op == "If" and self.get_body_inputs(node) is not None and not is_in_loop:
                condition = node.get_input(0)
                tensor = None if self.get_type(condition) is UNKNOWN_TYPE else self.get_constant(condition)
                if tensor and tensor.size == 1:
                    conditions[node] = bool(tensor.to_numpy().any())
        return conditions

    def _sort_canonically(self) -> list[Node]:
        """Return the nodes that the outputs need, in a depth-first order that ignores names and file order."""
        order: list[Node] = []
        visited: set[Node] = set()
        stack: list[tuple[Node | None, Iterator[Value | None]]] = [(None, iter(self.outputs))]
        while stack:
            node, sources = stack[-1]
            for value in sources:
                if value and value.producer and value.producer not in visited:
                    producer = value.producer
                    visited.add(producer)
                    hoisted = self.get_operands(producer) if self._hoister.operands else ()
                    stack.append((producer, iter([*producer.get_dependencies(), *hoisted])))
                    break
            else:
                stack.pop()
                order += [node] if node else []
        return order


def _get_key(node: Node) -> str:
    return next((value.name for value in node.outputs if value), "")
