"""Write a model of a given topology and size: `synthetic.py pairs 10000 pairs.onnx`."""

import sys
from pathlib import Path

import click
import numpy as np
import onnx

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.builder import GraphBuilder
from tests.long_graphs import GRAPHS

CHANNEL_COUNT = 1024  # A 3x3 Conv with this many channels has 37.7 MB of weights.


def build_heavy_model(layer_count):
    g = GraphBuilder()
    x = g.input((1, CHANNEL_COUNT, 4, 4))
    kernel = g.signed(CHANNEL_COUNT, CHANNEL_COUNT, 3, 3)
    for index in range(layer_count):
        x = g.Relu(g.bn(g.Conv(x, np.roll(kernel, index), pads=[1] * 4), CHANNEL_COUNT))
    weights, g.weights = g.weights, []  # onnx.shape_inference is limited to 2 GB
    model = g.model(g.info(x, (1, CHANNEL_COUNT, 4, 4)))
    for tensor in weights:
        model.graph.initializer.add().CopyFrom(tensor)
    return model


@click.command(help=__doc__)
@click.argument("kind", type=click.Choice([*GRAPHS, "heavy"]))
@click.argument("count", type=int)
@click.argument("path", type=Path)
@click.option("--weights", type=click.Choice(["inline", "external", "constants"]), default="inline")
def main(kind, count, path, weights):
    model = (GRAPHS | {"heavy": build_heavy_model})[kind](count)
    if weights == "constants":
        graph = model.graph
        nodes = [onnx.helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in graph.initializer]
        nodes += graph.node
        del graph.initializer[:], graph.node[:]
        graph.node.extend(nodes)
    path.with_name(f"{path.name}.data").unlink(missing_ok=True)  # onnx would append to it
    onnx.save(model, path, save_as_external_data=weights == "external", location=f"{path.name}.data")


if __name__ == "__main__":
    main()
