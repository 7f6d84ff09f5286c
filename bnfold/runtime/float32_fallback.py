"""Convert the tensors of a model to float32, for a dtype that the provider or the check cannot run."""

from collections.abc import Iterator

import numpy as np
from onnx import AttributeProto, ModelProto, TensorProto, TypeProto, numpy_helper

from bnfold.storage.model import StoredModel, iter_graphs, list_tensors


def collect_element_types(proto: ModelProto) -> set[int]:
    """The element types that a model stores, declares or casts to."""
    stored = {tensor.data_type for tensor in list_tensors(proto)}
    declared = {tensor_type.elem_type for tensor_type in _iter_tensor_types(proto)}
    return stored | declared | {attribute.i for attribute in _iter_dtype_attributes(proto)}


def to_float32(model: StoredModel, proto: ModelProto, types: set[int]) -> None:
    """Change each tensor, declaration and cast in `proto` with an element type in `types` to float32."""
    for tensor in list_tensors(proto):
        if tensor.data_type in types:
            if payload := model.get_payload(tensor.raw_data):
                tensor.raw_data = payload.read_bytes()
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for tensor_type in _iter_tensor_types(proto):
        if tensor_type.elem_type in types:
            tensor_type.elem_type = TensorProto.FLOAT
    for attribute in _iter_dtype_attributes(proto):
        if attribute.i in types:
            attribute.i = TensorProto.FLOAT


def _iter_tensor_types(proto: ModelProto) -> Iterator[TypeProto.Tensor]:
    for graph in iter_graphs(proto.graph):
        for info in *graph.input, *graph.output, *graph.value_info:
            yield info.type.tensor_type


def _iter_dtype_attributes(proto: ModelProto) -> Iterator[AttributeProto]:
    nodes = [node for function in proto.functions for node in function.node]
    nodes += [node for graph in iter_graphs(proto.graph) for node in graph.node]
    for node in nodes:
        yield from (attribute for attribute in node.attribute if attribute.name in ("to", "dtype", "output_dtype"))
