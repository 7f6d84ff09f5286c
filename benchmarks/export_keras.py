"""Export a Keras MobileNetV2 to DIRECTORY/keras, with Keras's own exporter on its PyTorch backend.

Keras exports channels-last tensors, and each BatchNorm as Sub, Mul and Add. Nothing is downloaded: the weights are
random, and each BatchNorm has the statistics of its input on a random batch. An existing file is not overwritten.
"""

import os
import warnings
from pathlib import Path

os.environ["KERAS_BACKEND"] = "torch"

import click
import keras
import numpy as np
import torch

IMAGE_SHAPE = (224, 224, 3)


def build_calibrated_model():
    """Newly initialized BatchNorms are identity functions, which exporters and optimizers would remove."""
    keras.utils.set_random_seed(0)
    rng, model = np.random.default_rng(0), keras.applications.MobileNetV2(weights=None)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.gamma.assign(rng.uniform(0.5, 1.5, layer.gamma.shape))
            layer.beta.assign(rng.normal(0, 0.2, layer.beta.shape))
            layer.momentum = 0.0  # The next batch replaces the running statistics.
    with torch.no_grad():
        model(rng.standard_normal((8, *IMAGE_SHAPE), np.float32), training=True)
    return model


@click.command(help=__doc__)
@click.argument("directory", type=Path)
def main(directory):
    path = directory / "keras" / "mobilenet_v2.onnx"
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    signature = [keras.InputSpec(shape=(1, *IMAGE_SHAPE), dtype="float32", name="input")]
    with warnings.catch_warnings(action="ignore"):
        build_calibrated_model().export(str(path), format="onnx", input_signature=signature, verbose=False)
    print(path)


if __name__ == "__main__":
    main()
