"""Train and export the sample models: `python sample_models/make.py`. Requires `pip install ".[export]"`.

All three are trained on scikit-learn's digits (E. Alpaydin and C. Kaynak, UCI Machine Learning Repository,
CC BY 4.0). digits.npz contains the held-out test images and their labels.
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

OUTPUT_DIRECTORY = Path(__file__).parent
TEST_SAMPLE_COUNT = 200


def build_conv_norm(inputs: int, outputs: int, kernel_size: int = 1, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel_size, stride, kernel_size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


def build_conv_silu(inputs: int, outputs: int, kernel_size: int = 1, stride: int = 1) -> nn.Sequential:
    return build_conv_norm(inputs, outputs, kernel_size, stride).append(nn.SiLU())


def build_classifier(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10)]


class CrossStage(nn.Module):
    """YOLO's CSP block. Exporters do not fold its BatchNorm after the Concat."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        half = channels // 2
        self.enter, self.skip = build_conv_silu(channels, half), nn.Conv2d(channels, half, 1, bias=False)
        self.bottleneck = nn.Sequential(build_conv_silu(half, half), build_conv_silu(half, half, 3))
        self.leave = nn.Conv2d(half, half, 1, bias=False)
        self.join = nn.Sequential(nn.BatchNorm2d(channels), nn.SiLU(), build_conv_silu(channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        y = self.enter(x)
        return self.join(torch.cat([self.leave(y + self.bottleneck(y)), self.skip(x)], 1))


class RepBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.branches = nn.ModuleList(build_conv_norm(inputs, outputs, kernel_size, stride) for kernel_size in (3, 1))
        if inputs == outputs and stride == 1:
            self.branches.append(nn.BatchNorm2d(inputs))

    def forward(self, x: Tensor) -> Tensor:
        first, *others = (branch(x) for branch in self.branches)
        return sum(others, first).relu()


class TabNet(nn.Module):
    """Two decision steps that share their first dense layer, but not its BatchNorm."""

    def __init__(self, features: int = 64, width: int = 32) -> None:
        super().__init__()
        shared = nn.Linear(features, 2 * width, bias=False)
        self.norm, self.head = nn.BatchNorm1d(features), nn.Linear(width, 10)
        self.transform = nn.ModuleList(nn.Sequential(shared, nn.BatchNorm1d(2 * width), nn.GLU()) for _ in range(3))
        self.attend = nn.ModuleList(
            nn.Sequential(nn.Linear(width, features, bias=False), nn.BatchNorm1d(features), nn.Softmax(1))
            for _ in range(2)
        )

    def forward(self, images: Tensor) -> Tensor:
        x = self.norm(images.flatten(1))
        states = [self.transform[0](x)]
        for attend, transform in zip(self.attend, self.transform[1:], strict=True):
            states.append(transform(attend(states[-1]) * x))
        return self.head(states[1].relu() + states[2].relu())


MODELS = {
    "yolo": lambda: nn.Sequential(
        build_conv_silu(1, 16, 3),
        build_conv_silu(16, 32, 3, 2),
        CrossStage(32),
        build_conv_silu(32, 48, 3),
        *build_classifier(48),
    ),
    "repvgg": lambda: nn.Sequential(
        RepBlock(1, 24), RepBlock(24, 24), RepBlock(24, 48, 2), RepBlock(48, 48), *build_classifier(48)
    ),
    "tabnet": TabNet,
}


def fit(model: nn.Module, images: Tensor, labels: Tensor) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(20):
        for batch in torch.randperm(len(images)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()


def main() -> None:
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    np.savez_compressed(
        OUTPUT_DIRECTORY / "digits.npz",
        images=images[:TEST_SAMPLE_COUNT].numpy(),
        labels=labels[:TEST_SAMPLE_COUNT].numpy(),
    )
    for name, build in MODELS.items():
        torch.manual_seed(0)
        model = build()
        fit(model, images[TEST_SAMPLE_COUNT:], labels[TEST_SAMPLE_COUNT:])
        is_correct = model.eval()(images[:TEST_SAMPLE_COUNT]).argmax(1) == labels[:TEST_SAMPLE_COUNT]
        print(f"{name}: test accuracy {is_correct.float().mean():.1%}")
        torch.onnx.export(
            model,
            (images[:2],),
            OUTPUT_DIRECTORY / f"{name}.onnx",
            input_names=["images"],
            output_names=["logits"],
            dynamic_axes={"images": {0: "batch"}, "logits": {0: "batch"}},
            opset_version=17,
            dynamo=False,
            do_constant_folding=False,  # Otherwise the exporter folds each Conv and BatchNorm pair.
        )


if __name__ == "__main__":
    main()
