"""Real exports: the trained sample models, and the Caffe2 models that the onnx package includes."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import bnfold
from tests import oracle
from tests.builder import SAMPLE_DIRECTORY
from tests.rewrite.helpers import list_op_types


@pytest.mark.parametrize(("name", "kept_count", "merged_count"), [("yolo", 0, 0), ("repvgg", 0, 4), ("tabnet", 1, 0)])
def test_fold_preserves_predictions(name, kept_count, merged_count):
    model, digits = onnx.load(SAMPLE_DIRECTORY / f"{name}.onnx"), np.load(SAMPLE_DIRECTORY / "digits.npz")
    feed = {"images": digits["images"]}
    result = oracle.fold_and_assert_invariants(model, data=feed)
    assert len(result.kept) == kept_count
    assert len(result.merged) == merged_count
    expected, actual = (oracle.run_model(variant, feed)[0].argmax(1) for variant in (model, result.model))
    np.testing.assert_array_equal(actual, expected)
    assert (actual == digits["labels"]).mean() > 0.9


@pytest.mark.parametrize("name", ["resnet50", "inception_v2", "shufflenet"])
def test_fold_removes_every_batch_norm_of_caffe2_export(name, tmp_path):
    path = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light" / f"light_{name}.onnx"
    result = bnfold.fold(path, tmp_path / "out.onnx", require_all=True)
    onnx.checker.check_model(result.output)
    assert "BatchNormalization" not in list_op_types(result.model)
