"""Measure int8 accuracy after each fold method.

The models are three pretrained timm models, and a small MobileOne-style network that is trained on scikit-learn's
digits. They are cached in DIRECTORY. Each is folded, quantized with onnxruntime's quantize_static (QDQ, uint8
activations, int8 weights, min-max calibration), and run on test images. A cell has the SQNR of the logits, where 6 dB
is one bit, and the top-1 agreement with the float model, as `bnfold.compare` measures them.
"""

import functools
import logging
import tempfile
from pathlib import Path

import click
import onnx
import peers  # before onnxruntime, because it disables telemetry
from common import print_header, print_row

import bnfold

# isort: split
import onnxsim
import trained
from onnxruntime import quantization


def equalize_with_onnxsim(source, target):
    onnx.save(onnxsim.cross_layer_equalize(onnxsim.simplify(source)[0]), target)


FOLD_METHODS = {
    "onnxruntime's fold": peers.run_onnxruntime,
    "onnxsim's equalization": equalize_with_onnxsim,
    "`--balance off`": functools.partial(bnfold.fold, verify=False, balance="off"),
    "`--balance merged`": functools.partial(bnfold.fold, verify=False, balance="merged"),
    "`--balance all --leftovers conv`": functools.partial(bnfold.fold, verify=False, balance="all", leftovers="conv"),
}


class CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, images):
        self.images = list(images[:, None])

    def get_next(self):
        return {"input": self.images.pop()} if self.images else None


def quantize_model(source, target, calibration_images, per_channel):
    reader, activation_type = CalibrationReader(calibration_images), quantization.QuantType.QUInt8
    quantization.quantize_static(source, target, reader, per_channel=per_channel, activation_type=activation_type)


def print_rows(model_path, calibration_images, test_images):
    rows = {"channel": [], "tensor": []}
    for fold in FOLD_METHODS.values():
        with tempfile.TemporaryDirectory() as directory:
            folded_path, quantized_path = f"{directory}/folded.onnx", f"{directory}/int8.onnx"
            fold(str(model_path), folded_path)
            for granularity, cells in rows.items():
                quantize_model(folded_path, quantized_path, calibration_images, granularity == "channel")
                (logits,) = bnfold.compare(model_path, quantized_path, data=test_images).outputs
                cells.append(f"{logits.sqnr_db:.1f} dB, {logits.top1_agreement:.0%}")
    for granularity, cells in rows.items():
        print_row(model_path.stem, granularity, *cells)


@click.command(help=__doc__)
@click.argument("directory", type=Path)
@click.argument("names", nargs=-1, type=click.Choice(trained.NAMES), metavar="[MODEL]...")
def main(directory, names):
    logging.disable(logging.WARNING)
    cases = [trained.prepare_model(name, directory) for name in names or trained.NAMES]
    print_header("model", "scale per", *FOLD_METHODS)
    for case in cases:
        print_rows(*case)


if __name__ == "__main__":
    main()
