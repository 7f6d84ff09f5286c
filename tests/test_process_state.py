"""The settings of the caller's process neither change a fold nor are changed by it."""

import gc

import numpy as np
import pytest

import bnfold
from tests.builder import CHANNEL_COUNT, SAMPLE_DIRECTORY, build_model


@pytest.mark.parametrize("is_gc_enabled", [True, False])
def test_fold_restores_gc_and_numpy_state(is_gc_enabled, tmp_path):
    previous_size = np.setbufsize(4096)
    if not is_gc_enabled:
        gc.disable()
    try:
        with np.errstate(all="warn"):
            bnfold.fold(SAMPLE_DIRECTORY / "repvgg.onnx", tmp_path / "folded.onnx", verify=False)
            assert set(np.geterr().values()) == {"warn"}
            assert np.getbufsize() == 4096
        assert gc.isenabled() == is_gc_enabled
    finally:
        gc.enable()
        np.setbufsize(previous_size)


@pytest.mark.parametrize(("dtype", "small_weight"), [(np.float16, 1e-4), (np.float32, 1e-37), (np.float64, 1e-307)])
def test_fold_allows_underflow_under_numpy_raise(dtype, small_weight):
    def build_graph(g):
        weight = np.ones((CHANNEL_COUNT, CHANNEL_COUNT, 32, 32), dtype)
        weight[:, 0] = small_weight
        return g.bn(g.Conv(g.input((1, CHANNEL_COUNT, 32, 32)), weight), gamma=np.full(CHANNEL_COUNT, 0.01, dtype))

    model = build_model(build_graph, dtype=dtype)
    expected = bnfold.fold(model, verify=False)
    assert expected.folded
    with np.errstate(all="raise"):
        assert bnfold.fold(model, verify=False).model == expected.model
