"""A seeded subset of benchmarks/mutants.py, and tests of its oracle."""

import numpy as np
import pytest

import bnfold
from tests.verify.mutants import MutationCase, compute_relative_error
from tests.verify.networks import ConvolutionalNetwork


@pytest.mark.parametrize("seed", range(14))
def test_check_passes_correct_fold_and_no_harmful_mutant(seed):
    case = MutationCase(seed)
    assert bnfold.check(case.original, case.apply_naming(case.folded)).verdict == "same"
    harmful = [mutant for mutant in case.create_mutants() if mutant.is_harmful]
    assert harmful
    for mutant in harmful:
        assert bnfold.check(case.original, mutant.model, **mutant.check_options).verdict != "same", mutant.description


def test_check_passes_residual_sums_of_rounded_int32_biases():
    original = ConvolutionalNetwork(1661, "int8", is_dynamic=False).build_model()
    assert bnfold.check(original, bnfold.fold(original, verify=False).model).verdict == "same"


@pytest.mark.parametrize(
    ("expected", "actual", "error"),
    [
        ([4.0, 0.0], [4.0, 1.0], 0.25),
        ([4.0, np.nan], [4.0, 1.0], 0),
        ([4.0, 0.0], [4.0, np.nan], np.inf),
        ([4.0, 0.0], [4.0], np.inf),
        ([2**60], [2**60 + 1], np.inf),
    ],
)
def test_oracle_computes_error_relative_to_range(expected, actual, error):
    assert compute_relative_error(np.array(expected), np.array(actual)) == error
