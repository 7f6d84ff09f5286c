"""Graphs that grow with `count`, in topologies where a naive planner takes quadratic time or recurses deeply."""

import functools

import numpy as np

from tests.builder import CHANNEL_COUNT, GraphBuilder

INPUT_SHAPE = (1, CHANNEL_COUNT, 4, 4)


def build_conv_batch_norm_pairs(count):
    g = GraphBuilder()
    x = g.input(INPUT_SHAPE)
    for _ in range(count):
        x = g.Tanh(g.bn(g.conv(x, 3)))
    return g.model(x)


def build_residual_stream(count):
    """One stage of a pre-activation ResNet."""
    g = GraphBuilder()
    x = g.conv(g.input(INPUT_SHAPE))
    for _ in range(count):
        x = g.Add(x, g.conv(g.Tanh(g.conv(g.Relu(g.bn(x)), 3))))
    return g.model(g.conv(g.bn(x)))


def build_wide_concat(count):
    """Every BatchNorm folds across the same Concat into the same Conv."""
    g = GraphBuilder()
    x = g.input(INPUT_SHAPE)
    return g.model(g.conv(g.Concat(*(g.bn(g.Tanh(x)) for _ in range(count)), axis=1), c=CHANNEL_COUNT * count))


def build_deep_sum(count):
    """One BatchNorm follows a sum of convolutions of different tensors."""
    g = GraphBuilder()
    x = g.input(INPUT_SHAPE)
    return g.model(g.bn(functools.reduce(g.Add, (g.conv(g.Tanh(x)) for _ in range(count)))))


def build_blocked_sum(count):
    """Every shift can propagate through the whole sum, and is then blocked by the graph output."""
    g = GraphBuilder()
    x = g.input(INPUT_SHAPE)
    return g.model(functools.reduce(g.Add, (g.bn(g.Relu(g.conv(x))) for _ in range(count))))


def build_parallel_branches(count):
    g = GraphBuilder()
    x = g.add_opaque_input(INPUT_SHAPE)
    return g.model(functools.reduce(g.Add, (g.bn(g.conv(x, 3)) for _ in range(count))))


def build_parallel_heads(count):
    """Every BatchNorm consumes the same tensor."""
    g = GraphBuilder()
    x = g.Relu(g.conv(g.input(INPUT_SHAPE)))
    return g.model(g.Concat(*(g.Tanh(g.conv(g.bn(x))) for _ in range(count)), axis=1))


def build_batch_norm_chain(count):
    """Every scale is close to 1, so that their product stays finite."""
    g = GraphBuilder()
    x = g.conv(g.input(INPUT_SHAPE))
    for _ in range(count):
        variance = g.positive(CHANNEL_COUNT)
        x = g.Identity(g.bn(x, gamma=np.sqrt(variance), var=variance))
    return g.model(x)


def build_float16_concat(count, width=32):
    """Every BatchNorm of `width` float16 features folds into the same Gemm."""
    g = GraphBuilder(np.float16)
    x = g.input((2, width))
    features = g.Concat(*(g.bn(g.Tanh(x), width) for _ in range(count)), axis=1)
    return g.model(g.Gemm(features, g.signed(256, width * count), transB=1))


GRAPHS = {
    "pairs": build_conv_batch_norm_pairs,
    "stream": build_residual_stream,
    "concat": build_wide_concat,
    "deep_sum": build_deep_sum,
    "blocked_sum": build_blocked_sum,
    "branches": build_parallel_branches,
    "heads": build_parallel_heads,
    "chain": build_batch_norm_chain,
    "float16_concat": build_float16_concat,
}
