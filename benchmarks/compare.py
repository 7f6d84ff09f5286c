"""`bnfold compare` on pretrained models, which are kept in DIRECTORY with their int8 conversions.

localization: Each trial multiplies one activation or weight scale by a random factor, log-uniform from 1/50 to 50. It
counts if that lowers the output's SQNR by 3 dB or more, and is a hit if the layer that owns the scale is ranked first.

cost: Each tool runs in a new process, in alternation with the others, and the fastest repeat counts. "By hand" runs
both models in onnxruntime. Memory is the peak resident size of the largest process.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import click
import numpy as np
import onnx
from common import create_quiet_executor, print_header, print_row

import bnfold

MODEL_NAMES = ["resnet18", "mobilenetv2", "densenet121"]
SAMPLE_COUNT = 32
BY_HAND = """
import sys, numpy as np, onnxruntime as ort
*paths, data = sys.argv[1:]
options = ort.SessionOptions()
options.log_severity_level = 3
options.add_session_config_entry("session.x64quantprecision", "1")
for path in paths:
    session = ort.InferenceSession(path, options)
    outputs = [session.run(None, {"input": image[None]})[0] for image in np.load(data)]
"""
QDQ_LOSS_DEBUG = """
import sys, tempfile, numpy as np, onnxruntime as ort
from onnxruntime.quantization import qdq_loss_debug as debug
*paths, data = sys.argv[1:]
ort.set_default_logger_severity(3)
activations = []
for path in paths:
    with tempfile.TemporaryDirectory() as directory:
        debug.modify_model_output_intermediate_tensors(path, directory + "/model.onnx")
        feeds = ({"input": image[None]} for image in np.load(data))
        activations.append(debug.collect_activations(directory + "/model.onnx", feeds))
debug.compute_activation_error(debug.create_activation_matching(activations[1], activations[0]))
"""


def create_files(name, directory, reference, candidate, data):
    import int8
    import trained

    model, calibration_images, test_images = trained.prepare_model(name, directory)
    bnfold.fold(model, reference, verify=False, balance="all", leftovers="conv")
    int8.quantize_model(reference, candidate, calibration_images, per_channel=True)
    np.save(data, test_images[:SAMPLE_COUNT])


def prepare_files(name, directory):
    """Return the paths of the folded model, its int8 conversion and the test images, creating them if necessary."""
    paths = [directory / f"{name}.{suffix}" for suffix in ("folded.onnx", "int8.onnx", "npy")]
    if not all(map(Path.exists, paths)):
        with create_quiet_executor() as executor:  # a child would inherit the peak memory of this process
            executor.submit(create_files, name, directory, *paths).result()
    return paths


def map_scales_to_tensors(model):
    """Map each activation and weight scale of a QDQ model to the output of the layer that owns it."""
    initializers = {tensor.name for tensor in model.graph.initializer}
    producers = {node.output[0]: node for node in model.graph.node}
    owners = {}
    for node in model.graph.node:
        if node.op_type == "QuantizeLinear":
            owners.setdefault(node.input[1], node.input[1].removesuffix("_scale"))
        elif node.op_type in ("Conv", "Gemm") and producers[node.input[1]].input[0] in initializers:
            owners[producers[node.input[1]].input[1]] = node.output[0].removesuffix("_QuantizeLinear_Input")
    return owners


def scale_initializer(model, name, factor):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * np.float32(factor), name))
    return model


def measure_process(*arguments):
    """Return the wall-clock seconds, the CPU seconds and the peak MB of a Python process and its children."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"the process ended with wait status {status}")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


@click.group(help=__doc__)
def main():
    pass


directory_argument = click.argument("directory", type=Path)
names_argument = click.argument("names", nargs=-1, type=click.Choice(MODEL_NAMES), metavar="[MODEL]...")


@main.command("localization")
@directory_argument
@names_argument
@click.option("--trials", default=34, help="The number of counted trials for each model.")
@click.option("--samples", default=2, help="The number of images in each trial.")
@click.option("--seed", default=0)
def measure_localization(directory, names, trials, samples, seed):
    print_header("model", "trials drawn", "with a loss of 3 dB or more", "ranked first")
    for name in names or MODEL_NAMES:
        reference, candidate, data = prepare_files(name, directory)
        model, images, rng = onnx.load(candidate), np.load(data)[:samples], np.random.default_rng(seed)
        owners = list(map_scales_to_tensors(model).items())
        min_sqnr_db = bnfold.compare(reference, candidate, data=images).outputs[0].sqnr_db - 3
        hits, draw_count = [], 0
        while len(hits) < trials:
            (scale_name, tensor), factor = owners[rng.integers(len(owners))], 50 ** rng.uniform(-1, 1)
            damaged, draw_count = scale_initializer(model, scale_name, factor), draw_count + 1
            if not bnfold.compare(reference, damaged, data=images, min_sqnr_db=min_sqnr_db):
                layers = bnfold.compare(reference, damaged, data=images, per_layer=True).layers
                hits.append(layers[0].tensor == tensor)
                if not hits[-1]:
                    rank = [layer.tensor for layer in layers].index(tensor) + 1
                    print(f"{scale_name} x {factor:.3g}: rank {rank}, first is {layers[0].tensor}", file=sys.stderr)
        print_row(name, draw_count, trials, sum(hits))


@main.command("cost")
@directory_argument
@names_argument
@click.option("--repeats", default=3)
def measure_cost(directory, names, repeats):
    print_header("model", "tool", "wall s", "CPU s", "peak MB")
    for name in names or MODEL_NAMES:
        reference, candidate, data = paths = prepare_files(name, directory)
        compare = "-m", "bnfold", "compare", reference, candidate, "-q", "--data", data
        commands = {
            "by hand": ("-c", BY_HAND, *paths),
            "`compare`": compare,
            "qdq_loss_debug": ("-c", QDQ_LOSS_DEBUG, *paths),
            "`compare --per-layer`": (*compare, "--per-layer"),
        }
        runs = np.min([[measure_process(*command) for command in commands.values()] for _ in range(repeats)], axis=0)
        repeated = measure_process(*compare, "--per-layer", *["--data", data] * 3)
        for tool, (wall, cpu, peak) in zip([*commands, "the same, on 4x the samples"], [*runs, repeated], strict=True):
            print_row(name, tool, f"{wall:.2f}", f"{cpu:.2f}", f"{peak:.0f}")


if __name__ == "__main__":
    main()
