"""Export the PyTorch corpus: 24 architectures, with each of PyTorch's two exporters in two configurations.

\b
    DIRECTORY/torchscript, DIRECTORY/dynamo                  with the exporter's constant folding disabled
    DIRECTORY/torchscript-default, DIRECTORY/dynamo-default  with its default options

Nothing is downloaded: the weights are random, and each BatchNorm has the statistics of its input on a random batch.
Existing files are not overwritten.
"""

import functools
import logging
import warnings
from pathlib import Path

import click
import nets
import timm
import torch
import torchvision

IMAGE_SHAPE = (3, 224, 224)
TIMM_NAMES = (
    "resnet18 resnet50 resnetv2_50 densenet121 regnety_008 inception_v3 mobilenetv2_100 mobilenetv3_large_100 "
    "efficientnet_b0 ghostnet_100 repvgg_a0 mobileone_s0 fastvit_t8 repvit_m0_9 levit_128s"
).split()
MODELS = {  # The constructor, and the input shape without the batch axis.
    **{name: (functools.partial(timm.create_model, name), IMAGE_SHAPE) for name in TIMM_NAMES},
    "shufflenet_v2": (torchvision.models.shufflenet_v2_x1_0, IMAGE_SHAPE),
    "mc3_18": (torchvision.models.video.mc3_18, (3, 4, 56, 56)),
    "mlp": (nets.build_mlp, (256,)),
    "generator": (nets.build_generator, (128,)),
    "xvector": (nets.XVector, (40, 200)),
    "unet": (nets.UNet, (3, 128, 128)),
    "pillars": (nets.PillarEncoder, (2000, 32, 10)),
    "transcriber": (nets.Transcriber, (80, 100)),
    "qat": (nets.build_qat_net, IMAGE_SHAPE),
}
EXPORTERS = {
    "torchscript": {"dynamo": False, "do_constant_folding": False},
    "dynamo": {"dynamo": True, "optimize": False, "external_data": False},
    "torchscript-default": {"dynamo": False},
    "dynamo-default": {"dynamo": True},
}


@torch.no_grad()
def calibrate_batch_norms(model, shape):
    """Newly initialized BatchNorms are identity functions, which exporters and optimizers would remove."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.2)
        elif parameter.squeeze().ndim == 1:
            parameter.uniform_(0.5, 1.5)
    model.eval()
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.train().momentum = 1.0
    model(torch.randn(16, *shape))
    return model.train().eval()  # train() clears the caches that timm fills in eval mode


def export(model, shape, path, exporter="torchscript"):
    """Export `model` with a batch size of 1 and one input, named "input"."""
    path.parent.mkdir(parents=True, exist_ok=True)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        example = torch.randn(1, *shape)
        torch.onnx.export(model, (example,), path, input_names=["input"], verbose=False, **EXPORTERS[exporter])


@click.command(help=__doc__)
@click.argument("directory", type=Path)
@click.argument("names", nargs=-1, type=click.Choice(list(MODELS)), metavar="[MODEL]...")
@click.option("--exporter", "exporters", multiple=True, default=list(EXPORTERS), type=click.Choice(list(EXPORTERS)))
def main(directory, names, exporters):
    for name in names or MODELS:
        paths = {exporter: directory / exporter / f"{name}.onnx" for exporter in exporters}
        missing_paths = {exporter: path for exporter, path in paths.items() if not path.exists()}
        if not missing_paths:
            continue
        torch.manual_seed(0)
        build, shape = MODELS[name]
        model = calibrate_batch_norms(build(), shape)
        for exporter, path in missing_paths.items():
            export(model, shape, path, exporter)
            print(path, flush=True)


if __name__ == "__main__":
    main()
