"""Unique names, and deduplication of the weights that the editor adds."""

import pytest

import bnfold
from bnfold.ir.names import NameGenerator
from tests import oracle
from tests.builder import CHANNEL_COUNT, GraphBuilder, get_weights


@pytest.mark.parametrize(("separator", "expected"), [("", ["w3", "w4", "b", "b2"]), ("_", ["w_2", "w_4", "b", "b_2"])])
def test_name_generator_skips_used_names(separator, expected):
    generator = NameGenerator(["w", "w2", "w_3"], separator)
    assert [generator.make_unique(base) for base in ("w", "w", "b", "b")] == expected


@pytest.mark.parametrize(("statistics_count", "weight_count"), [(1, 2), (2, 4)])
def test_editor_keeps_shared_weight_shared_if_results_are_equal(statistics_count, weight_count):
    g = GraphBuilder()
    y, weight = g.input((2, 96)), g.weight(g.signed(96, 96))
    statistics = [
        {name: g.weight(values) for name, values in g.statistics(96).items()} for _ in range(statistics_count)
    ]
    for index in range(10):
        y = g.Tanh(g.bn(g.Gemm(y, g.Transpose(weight)), 96, **statistics[index % statistics_count]))
    assert len(get_weights(oracle.assert_remaining_ops(g.model(y), "Gemm " * 10).model)) == weight_count


def test_editor_does_not_share_equal_weights_of_different_origins():
    g = GraphBuilder()
    weight, statistics = g.signed(CHANNEL_COUNT, CHANNEL_COUNT, 1, 1), g.statistics()
    model = g.model(*(g.bn(g.Conv(g.input(), weight), **statistics) for _ in range(2)))
    assert len(get_weights(bnfold.inspect(model).model)) == 4
