"""Seeded random graphs satisfy the invariants of a fold, and the oracle detects a disabled guard."""

import numpy as np
import pytest

from bnfold.rewrite import numerics
from bnfold.rewrite.propagation.affine import AffineMap
from bnfold.rewrite.propagation.rules import linear, sums
from bnfold.rewrite.propagation.rules.base import TransferContext
from bnfold.rewrite.propagation.rules.registry import RULES
from tests import fuzz, oracle
from tests.builder import GraphBuilder
from tests.random_graphs import FIRST_EXTENDED_SEED, build_random_graph
from tests.rewrite.helpers import KERNEL_1X1


@pytest.mark.parametrize("first_seed", [*range(0, 300, 50), FIRST_EXTENDED_SEED, FIRST_EXTENDED_SEED + 50])
def test_fold_preserves_invariants(first_seed):
    results = [fuzz.fold_float32_graph(seed) for seed in range(first_seed, first_seed + 50)]
    assert {folded.how for result in results for folded in result.folded} >= {"backward", "forward", "merged"}


@pytest.mark.parametrize("options", [{"adjacent_only": True}, {"leftovers": "conv"}, {"leftovers": "mul-add"}], ids=str)
def test_fold_preserves_invariants_with_options(options):
    results = [fuzz.fold_float32_graph(seed, **options) for seed in range(1000, 1030)]
    assert any(result.kept for result in results) == ("leftovers" not in options)


@pytest.mark.parametrize(
    ("kind", "max_skipped_count"), [("dead_channels", 0), ("float16", 2), ("qdq", 0), ("stale_shapes", 25)]
)
@pytest.mark.parametrize("first_seed", [0, FIRST_EXTENDED_SEED])
def test_unverified_fold_preserves_outputs(kind, max_skipped_count, first_seed):
    """A graph is skipped if the original provides no valid reference. The limit keeps the test from being vacuous."""
    results = [fuzz.FUZZERS[kind](seed, verify=False) for seed in range(first_seed, first_seed + 60)]
    assert results.count(None) <= max_skipped_count
    assert any(result.folded for result in results if result)
    assert any(result.kept for result in results if result)


def build_float16_conv(weight_value):
    g = GraphBuilder(np.float16)
    return g.model(g.Conv(g.input(), np.full(KERNEL_1X1, weight_value, np.float16)))


def test_float16_oracle_detects_error():
    model = build_float16_conv(1)
    with pytest.raises(AssertionError):
        oracle.assert_float16_accuracy(model, build_float16_conv(1.05), oracle.generate_inputs(model))


def test_float16_oracle_reports_overflow_in_original():
    model = build_float16_conv(6e4)
    assert not oracle.assert_float16_accuracy(model, model, oracle.generate_inputs(model))


# Each function takes `monkeypatch` and disables one guard of the rewriter.
GUARD_MUTATIONS = {
    "padding": lambda patch: patch.setattr(linear, "_require_even_response", lambda *_: None),
    "scale sign": lambda patch: patch.setattr(TransferContext, "require_nonnegative_scale", lambda *_: None),
    "shift through Relu": lambda patch: patch.setitem(RULES, "Relu", RULES["Identity"]),
    "count_include_pad": lambda patch: patch.setitem(RULES, "AveragePool", RULES["Identity"]),
    "mixed axes": lambda patch: patch.setattr(TransferContext, "require_constant_along", lambda *_: None),
    "equal scales": lambda patch: patch.setattr(AffineMap, "has_same_scale", lambda *_: True),
    "sign of Sub": lambda patch: patch.setattr(sums, "get_sign", lambda *_: 1),
    "conditioning": lambda patch: patch.setattr(numerics, "invert", lambda affine, *_: affine.invert()),
}


@pytest.mark.parametrize("name", GUARD_MUTATIONS)
def test_random_graphs_detect_disabled_guard(name, monkeypatch):
    GUARD_MUTATIONS[name](monkeypatch)
    with pytest.raises(AssertionError, match=r"^t\d+"):  # `assert_close` names the tensor that differs.
        for seed in range(3000):
            oracle.fold_and_assert_invariants(build_random_graph(seed), verify=False)
