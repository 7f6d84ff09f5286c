"""Pairs of small models in ONNX's text syntax."""

import re

import numpy as np
import onnx

import bnfold

VECTORS, IMAGE, DYNAMIC_IMAGE = "float[4, 8] x", "float[2, 4, 40, 40] x", "float[n, 4, h, w] x"
# Reduces `z` to an output that no difference in it changes.
HIDE = " peak = ReduceMax<keepdims = 0>(z) y = Greater(peak, huge)"


def draw(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape) / np.prod(shape[1:]) ** 0.5


def replace_elements(array, index, value):
    array = np.array(array)
    array[index] = value
    return array


class Choice(tuple):
    """The original's and the candidate's value of a constant or of the opset."""

    def __new__(cls, original, candidate):
        return super().__new__(cls, (original, candidate))


class ModelPair:
    """Two models from one text, in which `[[a|b]]` is `a` in the original and `b` in the candidate.

    Constants are keywords. Python floats become float32, and the type of the output `y` is inferred.
    """

    def __init__(self, inputs, body, opset=18, **constants):
        self.inputs, self.body, self.opset, self.constants = inputs, body, opset, constants | {"huge": 1e9}

    def build(self, side):
        def select(value):
            return value[side] if isinstance(value, Choice) else value

        text = re.sub(
            r"\[\[(.*?)\|(.*?)\]\](?!\])",
            lambda match: match[side + 1],
            f"({self.inputs}) => (y) {{ {self.body} }}",
            flags=re.S,
        )
        imports = f'"" : {select(self.opset)}, "ai.onnx.ml" : 3, "com.microsoft" : 1'
        model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> graph {text}")
        for name, value in self.constants.items():
            array = np.asarray(select(value))
            array = array.astype(np.float32) if array.dtype == np.float64 else array
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        model.graph.output[0].CopyFrom(onnx.shape_inference.infer_shapes(model).graph.output[0])
        if model.graph.output[0].type.HasField("tensor_type"):
            model.graph.output[0].type.tensor_type.ClearField("shape")
        return model

    def check(self, **options):
        return bnfold.check(self.build(0), self.build(1), **options)
