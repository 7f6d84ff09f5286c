"""`StoredModel`, a ModelProto whose large tensors refer to payloads, and utilities for ONNX's protobuf messages."""

import functools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from bnfold.storage.payloads import Payload, SourceFile
from bnfold.storage.wire import encode_header

# A payload reference is a raw_data of this prefix and a decimal index. It is random, so no input file contains it.
REFERENCE_PREFIX = os.urandom(16)
TYPED_FIELDS = (TensorProto.FLOAT_DATA_FIELD_NUMBER, TensorProto.DOUBLE_DATA_FIELD_NUMBER)
_IMPLICIT_BIT_WIDTHS = {"FLOAT": 32, "DOUBLE": 64, "BOOL": 8}

type PayloadLocator = Callable[[Payload], tuple[str, int]]  # returns an external data location and a byte offset


class StoredModel:
    """A small `proto`, and the `payloads` that hold the data of its large tensors."""

    def __init__(self) -> None:
        self.proto = ModelProto()
        self.payloads: list[Payload] = []
        self.file: SourceFile | None = None  # None for a model in memory
        self.data_files: dict[str, SourceFile] = {}  # by external data location
        self.has_subgraphs = False  # in the main graph or in a function
        self.name = "the model"  # for messages
        self.size = 0  # of the source in bytes, including its data files

    def get_source_files(self) -> list[SourceFile]:
        """Return the model file and its data files, or an empty list for a model in memory."""
        return [self.file, *self.data_files.values()] if self.file else []

    def add_payload(self, payload: Payload) -> bytes:
        """Register `payload`, and return the reference to store in a tensor's raw_data."""
        self.payloads.append(payload)
        return REFERENCE_PREFIX + b"%d" % (len(self.payloads) - 1)

    def get_payload(self, raw_data: bytes) -> Payload | None:
        """Return the payload that `raw_data` refers to, or None if it is not a reference."""
        if not raw_data.startswith(REFERENCE_PREFIX):
            return None
        return self.payloads[int(raw_data[len(REFERENCE_PREFIX) :])]

    def iter_payload_tensors(self, proto: ModelProto) -> Iterator[tuple[TensorProto, Payload]]:
        """Yield each tensor that has a payload, with that payload. `proto` must derive from `self.proto`."""
        for tensor in list_tensors(proto):
            if payload := self.get_payload(tensor.raw_data):
                yield tensor, payload

    def to_model_proto(self) -> ModelProto:
        """Return a self-contained ModelProto, with every payload loaded into the field that it was read from."""
        proto = copy_proto(self.proto)
        for tensor, payload in self.iter_payload_tensors(proto):
            if payload.field in TYPED_FIELDS:
                tensor.ClearField("raw_data")
                tensor.MergeFromString(encode_header(payload.field, payload.nbytes) + payload.read_bytes())
            else:
                tensor.raw_data = payload.read_bytes()
        return proto

    def set_external_data(self, proto: ModelProto, locate: PayloadLocator) -> None:
        """Convert the payload references in `proto`, which must derive from `self.proto`, to external data."""
        for tensor, payload in self.iter_payload_tensors(proto):
            if tensor.data_type == TensorProto.INT64 and len(tensor.dims) < 2:
                tensor.raw_data = payload.read_bytes()  # it may be a shape, which runtimes require inline
                continue
            location, offset = locate(payload)
            tensor.ClearField("raw_data")
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in ("location", location), ("offset", offset), ("length", payload.nbytes):
                tensor.external_data.add(key=key, value=str(value))


def copy_proto(proto: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(proto)
    return copy


def filter_repeated(field: Any, predicate: Callable[[Any], bool]) -> None:
    """Remove the entries of the repeated `field` for which `predicate` is false."""
    entries = field[:]  # keeps the Python wrappers alive, so their ids stay valid
    removed_ids = {id(entry) for entry in entries if not predicate(entry)}
    if removed_ids:  # deleting the entries one by one would take quadratic time
        field.sort(key=lambda entry: id(entry) in removed_ids)
        del field[-len(removed_ids) :]


def replace_repeated(field: Any, entries: Iterable[Any]) -> None:
    """Set the repeated `field` to `entries`. Those already in it are reordered and stay attached; others are copied."""
    existing = {id(entry): entry for entry in field[:]}  # keeps the Python wrappers alive, so their ids stay valid
    ordered = [entry if id(entry) in existing else _append_copy(field, entry) for entry in list(entries)]
    indices = {id(entry): index for index, entry in enumerate(ordered)}
    field.sort(key=lambda entry: indices.get(id(entry), len(indices)))
    del field[len(indices) :]


def _append_copy(field: Any, entry: Any) -> Any:
    field.append(entry)
    return field[-1]


def remove_initializer_inputs(graph: GraphProto) -> None:
    """Remove the graph inputs that have an initializer, which makes those initializers constant."""
    initializer_names = {tensor.name for tensor in graph.initializer}
    filter_repeated(graph.input, lambda info: info.name not in initializer_names)


def get_subgraphs(node: NodeProto) -> list[GraphProto]:
    """Return the graphs in the attributes of `node`, without their nested subgraphs."""
    return [graph for attribute in node.attribute for graph in _get_attribute_graphs(attribute)]


def _get_attribute_graphs(attribute: AttributeProto) -> Sequence[GraphProto]:
    """Return the graphs in `attribute` regardless of its declared type, which the reader ignores too."""
    return [attribute.g, *attribute.graphs] if attribute.HasField("g") else attribute.graphs[:]


def iter_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield `graph` and all its nested subgraphs, in depth-first preorder."""
    yield graph
    for node in graph.node:
        for subgraph in get_subgraphs(node):
            yield from iter_graphs(subgraph)


class TensorIndex:
    """All graphs and dense tensors of a model, including those in attributes and functions."""

    def __init__(self, model: ModelProto) -> None:
        self.graphs: list[GraphProto] = []
        self.tensors: list[TensorProto] = []
        self._add_graph(model.graph)
        for function in model.functions:
            self._add_attributes(function.attribute_proto)
            self._add_nodes(function.node)

    def _add_graph(self, graph: GraphProto) -> None:
        self.graphs.append(graph)
        self.tensors += graph.initializer[:]
        self._add_nodes(graph.node)

    def _add_nodes(self, nodes: Iterable[NodeProto]) -> None:
        self._add_attributes([attribute for node in nodes for attribute in node.attribute[:]])

    def _add_attributes(self, attributes: Iterable[AttributeProto]) -> None:
        for attribute in attributes:
            if attribute.HasField("t"):
                self.tensors.append(attribute.t)
            self.tensors += attribute.tensors[:]
            for graph in _get_attribute_graphs(attribute):
                self._add_graph(graph)


def list_tensors(model: ModelProto) -> list[TensorProto]:
    return TensorIndex(model).tensors


def get_byte_size(tensor: TensorProto) -> int | None:
    """Return the raw_data length that the shape and type of `tensor` imply, or None for strings and unknown types."""
    bit_width = _get_bit_width(tensor.data_type)
    return None if bit_width is None else (math.prod(tensor.dims[:]) * bit_width + 7) // 8


@functools.cache
def _get_bit_width(data_type: int) -> int | None:
    """Return the bits per element, which is the first number in the type's name, as in FLOAT8E5M2."""
    if data_type not in TensorProto.DataType.values():
        return None
    name = TensorProto.DataType.Name(data_type)
    digits = re.search(r"\d+", name)
    return int(digits[0]) if digits else _IMPLICIT_BIT_WIDTHS.get(name)
