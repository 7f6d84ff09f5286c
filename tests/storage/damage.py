"""Differential fuzzing of the reader and the writer against protobuf: `python -m tests.storage.damage SECONDS`."""

import functools
import itertools
import random
import sys
import time
from collections import Counter

import onnx
from onnx import helper, numpy_helper

from bnfold.errors import ModelError
from bnfold.storage.reader import read_model
from bnfold.storage.wire import join_segments
from bnfold.storage.writer import FileLayout
from tests.builder import GraphBuilder, to_int64
from tests.random_graphs import build_random_graph


@functools.cache
def build_large_tensor_models():
    """Return one model for each location in which a large tensor can be stored."""
    models = []
    for location in "initializer", "float_data", "constant", "subgraph":
        g = GraphBuilder()
        x = g.input((1, 20, 4, 4))
        inner = GraphBuilder(parent=g) if location == "subgraph" else g
        weight = inner.signed(20, 20, 4, 4)
        if location == "constant":
            weight = g.Constant(value=numpy_helper.from_array(weight))
        y = inner.Reshape(inner.bn(inner.Conv(x, weight), 20), to_int64(1, -1))
        if location == "subgraph":
            y = g.If(g.input((), bool), then_branch=inner.graph(y), else_branch=inner.graph(y))
        models.append(g.model(y))
        if location == "float_data":
            tensor = models[-1].graph.initializer[0]
            tensor.CopyFrom(helper.make_tensor(tensor.name, tensor.data_type, tensor.dims, weight.ravel().tolist()))
    return models


@functools.cache
def build_seed_corpus():
    return [
        model.SerializeToString() for model in (*build_large_tensor_models() * 5, *map(build_random_graph, range(20)))
    ]


def generate_mutated_encoding(seed):
    rng = random.Random(seed)
    data = bytearray(rng.choice(build_seed_corpus()))
    for _ in range(rng.choice([1, 1, 2, 4])):
        distance = rng.randrange(min(len(data), 900) + 1)  # prefer both ends, because the middle is mostly weight data
        offset = rng.choice([distance // 2, len(data) - distance, rng.randrange(len(data) + 1)])
        other = rng.choice(build_seed_corpus())
        start = rng.randrange(len(other))
        data[offset : offset + rng.choice([0, 1, 1, 1, 1, 9, len(data)])] = rng.choice(
            [
                rng.randbytes(1),
                bytes([rng.randrange(8)]),
                bytes([rng.randrange(8)]),
                b"",
                b"\xff" * 9,
                other[start : start + 40],
            ]
        )
    return bytes(data + rng.choice([b""] * 9 + build_seed_corpus()[:1]))  # protobuf merges concatenated messages


def check_against_protobuf(data):
    """Return False if the reader rejects `data`. Otherwise assert that reading and writing it match protobuf."""
    try:
        stored_model = read_model(data)
    except ModelError:
        return False
    written = join_segments(FileLayout(stored_model, "model.onnx").main)
    expected = onnx.ModelProto.FromString(data).SerializeToString()
    assert stored_model.to_model_proto().SerializeToString() == expected
    assert onnx.ModelProto.FromString(written).SerializeToString() == expected
    return True


if __name__ == "__main__":
    deadline = time.monotonic() + float(sys.argv[1])
    seeds = itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count())
    print(Counter("equal" if check_against_protobuf(generate_mutated_encoding(seed)) else "rejected" for seed in seeds))
