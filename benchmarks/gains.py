"""Measure the benefit of folding: the BatchNorms that remain, and the latency of the folded model."""

import math
import statistics
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import onnx
import peers
import runtimes
from common import create_quiet_executor, format_model_name, list_models, print_header, print_row, time_call

import bnfold

PATHS_ARGUMENT = click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
# As a fraction of the output's range. Integer kernels differ by a few steps, and an incorrect result by much more.
MAX_RELATIVE_ERROR = 0.05
MIN_TIMING_PAIRS = 5


@click.group(help=__doc__)
def main():
    pass


def count_batch_norms(path):
    """Count the BatchNormalization nodes, and each Mul by a constant vector that an Add of one follows."""
    graph = onnx.load(path, load_external_data=False).graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    vector_names = {name for name, tensor in constants.items() if 1 < math.prod(tensor.dims) == max(tensor.dims)}
    vector_nodes = [node for node in graph.node if len(vector_names.intersection(node.input)) == 1]
    products = {node.output[0] for node in vector_nodes if node.op_type == "Mul"}
    decomposed_count = sum(node.op_type == "Add" and not products.isdisjoint(node.input) for node in vector_nodes)
    return decomposed_count + sum(node.op_type == "BatchNormalization" for node in graph.node)


def count_after_tool(tool, model_path):
    with tempfile.TemporaryDirectory() as directory:
        tool(str(model_path), f"{directory}/out.onnx")
        return count_batch_norms(f"{directory}/out.onnx")


def count_remaining(executor, tool_name, model_path):
    """Return the BatchNorm count after the tool has run, or the original count if the tool fails."""
    future = executor.submit(count_after_tool, peers.TOOLS[tool_name], model_path)
    if future.exception():
        print(f"{tool_name} failed on {format_model_name(model_path)}", file=sys.stderr)
        return count_batch_norms(model_path)
    return future.result()


@main.command("left")
@PATHS_ARGUMENT
@click.option("--peer", "peer_names", multiple=True, default=list(peers.PEERS), type=click.Choice(list(peers.PEERS)))
def print_remaining_counts(paths, peer_names):
    """Count the BatchNorms that remain after each tool, including those that are decomposed into Mul and Add.

    A model has a row only if some tool leaves a BatchNorm in it.
    """
    tool_names = ["bnfold", *peer_names]
    with create_quiet_executor() as executor:
        for path in paths:
            print_header(path.name, "exported", *tool_names, "best peer")
            rows = []
            for model_path in list_models([path]):
                exported_count = count_batch_norms(model_path)
                counts = [count_remaining(executor, name, model_path) if exported_count else 0 for name in tool_names]
                rows.append([exported_count, *counts, min(counts[1:])])
                if any(counts):
                    print_row(model_path.stem, *rows[-1])
            nonzero_count = sum(exported_count > 0 for exported_count, *_ in rows)
            print_row(f"total of {len(rows)} models ({nonzero_count} with BatchNorms)", *np.sum(rows, axis=0))


def generate_input(path):
    """Return random values for the model's first input, with every dynamic dimension set to 1."""
    dims = onnx.load(path, load_external_data=False).graph.input[0].type.tensor_type.shape.dim
    return np.random.default_rng(0).standard_normal([max(1, dim.dim_value) for dim in dims], np.float32)


def compare_latencies(runtime_name, original_path, folded_path, duration):
    """Run the two models alternately for `duration` seconds, and return a table cell with the median speed-up."""
    sample = generate_input(original_path)
    expected = runtimes.load_onnxruntime(original_path, sample)().ravel()
    runners = [runtimes.INSTALLED_LOADERS[runtime_name](path, sample) for path in (original_path, folded_path)]
    for name, run in zip(["original", "folded"], runners, strict=True):
        if not np.abs(run().ravel() - expected).max() <= MAX_RELATIVE_ERROR * np.ptp(expected):
            return f"{name} is incorrect"
    pairs, deadline = [], time.perf_counter() + duration
    while len(pairs) < MIN_TIMING_PAIRS or time.perf_counter() < deadline:
        pairs.append([time_call(run) for run in runners])
    speed_up = statistics.median(original / folded for original, folded in pairs)
    return f"{speed_up:.2f}x, {1000 * statistics.median(folded for _, folded in pairs):.3g} ms"


@main.command("latency")
@PATHS_ARGUMENT
@click.option("--seconds", default=0.5, help="How long to time each model in each runtime.")
def print_latencies(paths, seconds):
    """Measure the speed-up and the latency of the folded model in each installed runtime.

    Each runtime uses one thread and its default optimizations. Its outputs must match those of the original model
    in onnxruntime.
    """
    print_header("", *runtimes.INSTALLED_LOADERS)
    for model_path in list_models(paths):
        cells = []
        with tempfile.TemporaryDirectory() as directory:
            folded_path = bnfold.fold(model_path, f"{directory}/folded.onnx", verify=False).output
            for runtime_name in runtimes.INSTALLED_LOADERS:
                with create_quiet_executor() as executor:
                    future = executor.submit(
                        compare_latencies, runtime_name, str(model_path), str(folded_path), seconds
                    )
                    cells.append("does not run" if future.exception() else future.result())
        print_row(format_model_name(model_path), *cells)


if __name__ == "__main__":
    main()
