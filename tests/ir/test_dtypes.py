"""Tensors are read with the right values and dtype, including the types that numpy does not define."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from bnfold.ir.constant_evaluator import ConstantEvaluator
from bnfold.ir.graph import Graph
from bnfold.ir.tensors import to_numpy_dtype, to_onnx_dtype
from bnfold.storage.reader import read_model

TENSORS = [  # each holds 1 and -2
    (np.float32, {"data_type": TensorProto.FLOAT, "float_data": [1, -2]}),
    (np.int8, {"data_type": TensorProto.INT8, "int32_data": [1, -2]}),
    (np.float16, {"data_type": TensorProto.FLOAT16, "int32_data": [0x3C00, 0xC000]}),
    (ml_dtypes.bfloat16, {"data_type": TensorProto.BFLOAT16, "int32_data": [0x3F80, 0xC000]}),
    (ml_dtypes.bfloat16, {"data_type": TensorProto.BFLOAT16, "raw_data": b"\x80\x3f\x00\xc0"}),
    (ml_dtypes.float8_e4m3fn, {"data_type": TensorProto.FLOAT8E4M3FN, "int32_data": [0x38, 0xC0]}),
    (ml_dtypes.float8_e5m2, {"data_type": TensorProto.FLOAT8E5M2, "raw_data": b"\x3c\xc0"}),
    (ml_dtypes.int4, {"data_type": TensorProto.INT4, "raw_data": b"\xe1"}),
    (ml_dtypes.int4, {"data_type": TensorProto.INT4, "int32_data": [0xE1]}),
]


@pytest.mark.parametrize(("dtype", "fields"), TENSORS)
def test_evaluator_decodes_values_and_dtype(dtype, fields):
    model = helper.make_model(helper.make_graph([], "g", [], [], [TensorProto(name="t", dims=[2], **fields)]))
    graph = Graph(read_model(model))
    values = ConstantEvaluator(graph)(graph.main.values["t"]).to_numpy()
    assert values.dtype == dtype == to_numpy_dtype(fields["data_type"])
    assert to_onnx_dtype(values.dtype) == fields["data_type"]
    assert values.astype(np.float32).tolist() == [1, -2]
