"""Check what bnfold and other tools make of each model, and count the verdicts: `false_alarms.py MODEL...`.

The exit code is 1 if any verdict is not "same".
"""

import contextlib
import io
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import click
import onnx
import peers

import bnfold

CONVERTED_OPSET = 21


def fold_with_bnfold(source, target):
    bnfold.fold(source, target, verify=False)


def equalize_with_onnxsim(source, target):
    import onnxsim

    onnx.save(onnxsim.cross_layer_equalize(onnxsim.simplify(source)[0]), target)


def convert_opset(source, target):
    model = onnx.version_converter.convert_version(onnx.load(source), CONVERTED_OPSET)
    onnx.checker.check_model(model)
    onnx.save(model, target)


TOOLS = {
    "bnfold": fold_with_bnfold,
    "onnxruntime": peers.PEERS["onnxruntime"],
    "onnxsim": peers.PEERS["onnxsim"],
    "onnxsim-equalized": equalize_with_onnxsim,
    "onnxslim": peers.PEERS["onnxslim"],
    "version-converter": convert_opset,
}


def convert_to_float16(source, target):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), op_block_list=[]), target)
    return target


def get_verdict(tool, source, target, seed_count, provider):
    """Return the first verdict other than "same" among the seeds, if any, and its reason."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            TOOLS[tool](source, target)
    except Exception as error:  # the tool's own failure, which is no verdict
        return "not converted", repr(error)[:200]
    for seed in range(seed_count):
        try:
            check = bnfold.check(source, target, seed=seed, providers=provider)
        except bnfold.BnfoldError as error:
            return "error", repr(error)
        if not check.ok:
            break
    return check.verdict, check.reason


@click.command(help=__doc__)
@click.argument("model_paths", metavar="MODEL...", nargs=-1, required=True)
@click.option("--tool", "tools", multiple=True, type=click.Choice(list(TOOLS)), default=list(TOOLS))
@click.option("--float16", is_flag=True, help="Convert each model to float16 first.")
@click.option("--seeds", "seed_count", default=1, help="The number of checks of each pair.")
@click.option("--provider", default="cpu", help="The execution provider of the check.")
@click.option("--save", "output_directory", type=Path, help="Save the model pairs that do not pass here.")
def main(model_paths, tools, float16, seed_count, provider, output_directory):
    verdict_counts = Counter()
    for model_path in model_paths:
        name = Path(model_path).stem + ("-float16" if float16 else "")
        with tempfile.TemporaryDirectory() as directory:
            source = convert_to_float16(model_path, f"{directory}/{name}.onnx") if float16 else model_path
            for tool in tools:
                target = f"{directory}/{name}-{tool}.onnx"
                verdict, reason = get_verdict(tool, source, target, seed_count, provider)
                verdict_counts[tool, verdict] += 1
                if verdict != "same":
                    print(f"{model_path}, by {tool}: {verdict}: {reason}", flush=True)
                if output_directory and verdict not in ("same", "not converted"):
                    output_directory.mkdir(parents=True, exist_ok=True)
                    for path in source, target:
                        onnx.save(onnx.load(path), output_directory / Path(path).name)
    for (tool, verdict), count in sorted(verdict_counts.items()):
        print(f"{tool}: {count} {verdict}")
    sys.exit(any(verdict not in ("same", "not converted") for _, verdict in verdict_counts))


if __name__ == "__main__":
    main()
