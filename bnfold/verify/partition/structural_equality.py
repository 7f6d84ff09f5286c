"""Compare nodes and constants of two models exactly. A region that is identical in both needs no run."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import onnx
from onnx import AttributeProto, GraphProto, ModelProto, TensorProto, helper, numpy_helper

from bnfold.ir.graph import Node, Value
from bnfold.storage.model import StoredModel, list_tensors
from bnfold.verify.partition.matching import ValuePair
from bnfold.verify.partition.model import IndexedModel

VERSION = "operator version"  # compared like an attribute

_PLAIN_TYPES = (
    AttributeProto.FLOAT, AttributeProto.FLOATS, AttributeProto.INT, AttributeProto.INTS, AttributeProto.STRING,
    AttributeProto.STRINGS,
)  # fmt: skip
# The opsets in which an operator computes something else from the same inputs and attributes. Other new versions only
# add dtypes or change the signature, which shows in the node. Every version after the last reviewed one counts.
_SEMANTIC_CHANGES = {
    "Attention": (24, 25), "AveragePool": (22,), "BitShift": (28,), "Cast": (24,), "DFT": (20,), "Dropout": (7, 12),
    "GridSample": (20,), "GroupNormalization": (21,), "Hardmax": (13,), "LogSoftmax": (13,), "LpPool": (22,),
    "MaxPool": (22,), "Mod": (28,), "OneHot": (11,), "Resize": (11,), "RoiAlign": (16,), "Scan": (9,), "Softmax": (13,),
}  # fmt: skip
_LAST_REVIEWED_OPSET = 28
# The lists whose default the specification gives only in prose, with the default of each entry.
_IMPLICIT_DEFAULTS = {"dilations": 1, "strides": 1} | dict.fromkeys(
    "output_padding pads scan_input_axes scan_input_directions scan_output_axes scan_output_directions".split(), 0
)

type CutPointTest = Callable[[ValuePair], bool | None]  # see `CutPointSet.are_equal`


class AttributeDifference(NamedTuple):
    """A value of None means that the attribute is absent and has no default."""

    name: str
    original: Any
    candidate: Any

    def __str__(self) -> str:
        return f"{self.name}: {_format_attribute(self.original)} -> {_format_attribute(self.candidate)}"


class StructuralComparator:
    """Large tensors are streamed, and each pair of them only once."""

    def __init__(self, original: IndexedModel, candidate: IndexedModel) -> None:
        self._original, self._candidate = original, candidate
        self._are_constants_equal = functools.cache(self._compare_constants)

    def is_identical(self, site: ValuePair, are_equal: CutPointTest) -> bool:
        """Whether both values are computed by the same nodes from equal constants and corresponding cut points."""
        stack, visited, constants = [site], {site}, []
        while stack:
            pair = _skip_unmatched_identities(stack.pop(), are_equal)
            is_equal = are_equal(pair)
            if is_equal is None and _is_stored(pair.original) and _is_stored(pair.candidate):
                constants.append(pair)
            elif not is_equal:
                operands = self._match_operands(pair) if is_equal is None else None
                if operands is None:
                    return False
                stack += [operand for operand in operands if operand not in visited]
                visited.update(operands)
        return all(map(self._are_constants_equal, constants))  # last, since it reads the files

    def compare_attributes(self, original: Node, candidate: Node, bodies: bool = True) -> list[AttributeDifference]:
        """Return the differences between two nodes of one operator, after applying the defaults."""
        first, first_defaults = _get_attributes(self._original, original)
        second, second_defaults = _get_attributes(self._candidate, candidate)
        differences = []
        for name in sorted(first.keys() | second.keys()):
            # An attribute that only one version of the operator has is equivalent to its default.
            a, b = first.get(name, second_defaults.get(name)), second.get(name, first_defaults.get(name))
            if isinstance(a, AttributeProto) and isinstance(b, AttributeProto):
                is_equal = (a.HasField("g") and not bodies) or self._are_attributes_equal(a, b)
            else:
                is_equal = repr(a) == repr(b)  # NaN equals NaN
            if not is_equal:
                differences.append(AttributeDifference(name, first.get(name), second.get(name)))
        return differences

    def _match_operands(self, pair: ValuePair) -> list[ValuePair] | None:
        """Return the pairs of inputs of the two producers, if those apply the same operation."""
        a, b = pair.original.producer, pair.candidate.producer
        if not (a and b and _get_signature(a, pair.original) == _get_signature(b, pair.candidate)):
            return None
        if self._original.is_random(a) or self.compare_attributes(a, b):
            return None
        return list(map(ValuePair, a.get_dependencies(), b.get_dependencies(), strict=True))

    def _compare_constants(self, pair: ValuePair) -> bool:
        a, b = map(_get_stored_tensor, pair)
        if a and b:
            return self._are_tensors_equal(a, b)
        return _find_sparse(self._original, pair.original) == _find_sparse(self._candidate, pair.candidate)

    def _are_attributes_equal(self, first: AttributeProto, second: AttributeProto) -> bool:
        """Payload references differ between models, so compare the tensors first, and then the rest without them."""
        a, b = (ModelProto(graph=GraphProto(node=[{"attribute": [attribute]}])) for attribute in (first, second))
        for x, y in itertools.zip_longest(list_tensors(a), list_tensors(b)):
            if x is None or y is None or x.name != y.name or not self._are_tensors_equal(x, y):
                return False
            x.Clear()
            y.Clear()
        return a == b

    def _are_tensors_equal(self, first: TensorProto, second: TensorProto) -> bool:
        if first.data_type != second.data_type or first.dims != second.dims:
            return False
        if first.data_type == TensorProto.STRING:
            return first.string_data == second.string_data
        a, b = self._original.stored.get_payload(first.raw_data), self._candidate.stored.get_payload(second.raw_data)
        if a and b:
            return all(x == y for x, y in zip(a.iter_chunks(), b.iter_chunks(), strict=True))
        return _read_bytes(self._original.stored, first) == _read_bytes(self._candidate.stored, second)


def _skip_unmatched_identities(pair: ValuePair, are_equal: CutPointTest) -> ValuePair:
    while are_equal(pair) is None:
        a, b = (
            value.producer.inputs[0] if value.producer and value.producer.op == "Identity" else None for value in pair
        )
        if (a is None) == (b is None):
            break
        pair = ValuePair(a or pair.original, b or pair.candidate)
    return pair


def _get_signature(node: Node, output: Value) -> tuple[object, ...]:
    present_slots = [slot for slot, value in enumerate(node.inputs) if value]
    return node.op, node.outputs.index(output), len(node.outputs), present_slots, len(node.captures)


def _is_stored(value: Value) -> bool:
    return _get_stored_tensor(value) is not None or (value.producer is None and not value.is_dynamic)


def _get_stored_tensor(value: Value) -> TensorProto | None:
    node = value.producer
    if node and node.op == "Constant":
        return next((attribute.t for attribute in node.proto.attribute if attribute.name == "value"), None)
    return value.initializer


def _find_sparse(model: IndexedModel, value: Value) -> list[object]:
    return [tensor for tensor in model.stored.proto.graph.sparse_initializer if tensor.values.name == value.name]


def _read_bytes(model: StoredModel, tensor: TensorProto) -> bytes:
    payload = model.get_payload(tensor.raw_data)
    return payload.read_bytes() if payload else tensor.raw_data or numpy_helper.to_array(tensor).tobytes()


def _get_attributes(model: IndexedModel, node: Node) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the attributes of `node` including the defaults, and the defaults alone."""
    domain = "" if node.proto.domain == "ai.onnx" else node.proto.domain
    defaults = _get_defaults(node.proto.op_type, domain, model.opsets.get(domain, 0))
    attributes = dict(defaults)
    for attribute in node.proto.attribute:
        if domain or not attribute.ints or set(attribute.ints) != {_IMPLICIT_DEFAULTS.get(attribute.name)}:
            attributes[attribute.name] = _get_value(attribute)
    if node.op == "CastLike":
        attributes["to"] = model.get_dtype(node.output) or object()
    return attributes, defaults


def _get_value(attribute: AttributeProto) -> Any:
    return helper.get_attribute_value(attribute) if attribute.type in _PLAIN_TYPES else attribute


@functools.cache
def _get_defaults(op_type: str, domain: str, opset: int) -> dict[str, Any]:
    try:
        schema = onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return {VERSION: opset}
    version = schema.since_version
    if not domain and version <= _LAST_REVIEWED_OPSET:
        version = max((change for change in _SEMANTIC_CHANGES.get(op_type, ()) if change <= version), default=1)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    return {VERSION: version} | {default.name: _get_value(default) for default in defaults if default.name}


def _format_attribute(value: Any) -> str:
    if isinstance(value, AttributeProto):
        return AttributeProto.AttributeType.Name(value.type).lower()
    text = f"{value:g}" if isinstance(value, float) else "absent" if value is None else repr(value).removeprefix("b")
    return text if len(text) <= 40 else f"{text[:37]}..."
