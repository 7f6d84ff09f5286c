"""A small classifier, its data, and its conversions by onnxruntime's tools."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.transformers.float16 import convert_float_to_float16

from tests.builder import GraphBuilder, copy_model

IMAGES = np.random.default_rng(0).normal(size=(24, 4, 8, 8)).astype(np.float32)
CLASS_COUNT = 5
STATIC_FORMATS = {
    "qdq": {"activation_type": QuantType.QUInt8},
    "qdq-symmetric": {"extra_options": {"ActivationSymmetric": True}},  # which keeps Relu and Clip
    "qdq-dedicated": {"extra_options": {"DedicatedQDQPair": True}},
    "qoperator": {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8},
}


@functools.cache
def build_classifier(batch_size="batch"):
    g = GraphBuilder()
    x = g.Relu(g.conv(g.input((batch_size, 4, 8, 8), name="x"), 3, bias=False, name="conv1"), name="relu1", out="stem")
    x = g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], name="pool", out="pooled")
    branch = g.Clip(g.conv(x, 3, bias=False, name="conv2"), 0.0, 6.0, name="clip2", out="hidden")
    x = g.Add(x, g.conv(branch, bias=False, name="conv3", out="branch"), name="add", out="sum")
    x = g.Flatten(x, name="flatten", out="features")
    return g.model(g.Gemm(x, g.signed(CLASS_COUNT, 64), g.signed(CLASS_COUNT), transB=1, name="fc", out="logits"))


class CalibrationData(quantization.CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([{"x": IMAGES}])

    def get_next(self):
        return next(self.feeds, None)


def convert_model(model, format_name, excluded=()):
    if format_name.startswith("float16"):
        keep_io_types = format_name == "float16-inside"
        return convert_float_to_float16(copy_model(model), keep_io_types=keep_io_types, node_block_list=list(excluded))
    with tempfile.TemporaryDirectory() as directory:
        source, target = Path(directory, "float.onnx"), Path(directory, "int8.onnx")
        onnx.save(model, source)
        if format_name == "dynamic":
            quantization.quantize_dynamic(source, target, weight_type=QuantType.QUInt8, nodes_to_exclude=list(excluded))
        else:
            options = STATIC_FORMATS[format_name]
            quantization.quantize_static(source, target, CalibrationData(), nodes_to_exclude=list(excluded), **options)
        return onnx.load(target)


@functools.cache
def convert_classifier(format_name):
    return convert_model(build_classifier(), format_name)


def edit_initializer(model, name, function):
    model = copy_model(model)
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(function(onnx.numpy_helper.to_array(tensor))), name))
    return model


def get_node(model, name):
    return next(node for node in model.graph.node if node.name == name)


def compute_logits(model):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    return ort.InferenceSession(model.SerializeToString(), options).run(None, {"x": IMAGES})[0].astype(np.float64)


def build_unary_model(function, shape=("batch", 3)):
    """Return the model y = function(g, x)."""
    g = GraphBuilder()
    return g.model(g.Identity(function(g, g.input(shape, name="x")), out="y"))


def build_offset_model(offset, shape=("batch", 3)):
    return build_unary_model(lambda g, x: g.Add(x, offset), shape)
