"""The models that `bench` accepts."""

import numpy as np
import pytest

import bnfold
from tests.builder import add_conv_batch_norm, build_model


@pytest.mark.parametrize("dtypes", [(np.float32, np.float16), (np.float16, np.float32)])
def test_bench_casts_inputs_between_float_dtypes(dtypes):
    original, candidate = (build_model(add_conv_batch_norm, dtype=dtype) for dtype in dtypes)
    (timing,) = bnfold.bench(original, candidate, seconds=0.01).timings
    assert timing.pairs > 0


def test_bench_rejects_integer_input_for_float_input():
    original, candidate = (build_model(lambda g: g.Neg(g.input()), dtype=dtype) for dtype in (np.float32, np.int32))
    with pytest.raises(bnfold.MismatchError):
        bnfold.bench(original, candidate, seconds=0.01)
