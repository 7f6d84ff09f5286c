"""Comparing the declared inputs and outputs of two models."""

import numpy as np
import onnx
import pytest

from bnfold.verify.inputs.sample import Sample
from bnfold.verify.inputs.signature import find_signature_mismatch, merge_input_infos
from bnfold.verify.partition.model import IndexedModel


def parse_identity(type_text, name="x"):
    graph = f"identity ({type_text} {name}) => ({type_text} y) {{ y = Identity({name}) }}"
    return IndexedModel(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> {graph}'))


@pytest.mark.parametrize(
    ("first", "second", "is_equal", "is_equal_with_casts"),
    [
        ("float[n]", "float[m]", True, True),
        ("float[2]", "float16[2]", False, True),
        ("float[2]", "int32[2]", False, False),
        ("float[2]", "float16[3]", False, False),
        ("float[0]", "float[n]", False, False),
        ("seq(float[2])", "seq(float[2])", True, True),
        ("seq(float[2])", "seq(int64[2])", False, False),
        ("optional(seq(float[2]))", "optional(seq(double[2]))", False, False),
        ("map(int64, float[2])", "map(string, float[2])", False, False),
    ],
)
def test_signature_compares_types_and_shapes(first, second, is_equal, is_equal_with_casts):
    models = parse_identity(first), parse_identity(second)
    assert (find_signature_mismatch(*models, by_position=False) is None) == is_equal
    assert (find_signature_mismatch(*models, by_position=False, allow_float_casts=True) is None) == is_equal_with_casts


def test_merged_infos_take_static_sizes_and_keep_dtype():
    (info,) = merge_input_infos(parse_identity("float[]"), parse_identity("float16[2, n]")).values()
    assert onnx.helper.printable_value_info(info) == "%x[FLOAT, 2xn]"


def test_feed_is_renamed_and_cast():
    feed = Sample({"x": np.float32([1, 2])}).create_feed(parse_identity("float16[2]", name="renamed"))
    assert {name: array.dtype for name, array in feed.items()} == {"renamed": np.float16}
