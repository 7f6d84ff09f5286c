"""Count the harmful errors that a check against a torch module misses: `function_check.py --count 100`.

Each error multiplies one `running_var` entry of a trained ResNet-18 by 1.5. It is harmful if it moves the logits of a
photograph by over 1e-3 of their range.
"""

import tempfile
from collections import Counter
from pathlib import Path

import click
import numpy as np
import timm
import torch
import trained
from export import export

import bnfold

HARM_THRESHOLD = 1e-3
PHOTOGRAPH_COUNT = 6


@click.command(help=__doc__)
@click.option("--count", "error_count", default=100, help="The number of errors.")
@click.option("--seed", default=0, help="The seed that selects them.")
@torch.no_grad()
def main(error_count, seed):
    torch.manual_seed(seed)
    module = timm.create_model(trained.PRETRAINED["resnet18"], pretrained=True).eval()
    photographs = trained.load_photographs(PHOTOGRAPH_COUNT)
    expected = module(photographs)
    batch_norms = [layer for layer in module.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    entries = [entry for layer in batch_norms for entry in layer.running_var]
    counts = Counter()
    with tempfile.TemporaryDirectory() as directory:
        export(module, photographs.shape[1:], path := Path(directory, "resnet18.onnx"))
        bnfold.assert_equivalent(module, path)
        for index in np.random.default_rng(seed).permutation(len(entries))[:error_count]:
            variance = entries[index].item()
            entries[index].fill_(1.5 * variance)
            errors = (module(photographs) - expected).abs().amax(1) / expected.abs().amax(1)
            if errors.max() > HARM_THRESHOLD:
                counts["harmful"] += 1
                counts["passed with samples=1"] += bnfold.check(module, path, samples=1).ok
                counts["passed by default"] += bnfold.check(module, path).ok
            entries[index].fill_(variance)
    print(", ".join(f"{count} {label}" for label, count in counts.items()))


if __name__ == "__main__":
    main()
