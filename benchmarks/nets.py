"""Small PyTorch networks, one for each use of BatchNorm that timm and torchvision do not cover."""

import itertools

import torch
from torch import nn


def build_mlp():
    """Linear, then BatchNorm, as in tabular models and projection heads."""
    layers = []
    for inputs, outputs in itertools.pairwise([256, 1024, 512, 256]):
        layers += [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()]
    return nn.Sequential(nn.BatchNorm1d(256), *layers, nn.Linear(256, 10))


def build_generator():
    """Transposed convolutions, which generate a 64x64 image from a latent vector."""
    layers = [nn.Linear(128, 256 * 4 * 4), nn.Unflatten(1, (256, 4, 4)), nn.BatchNorm2d(256), nn.ReLU()]
    for inputs, outputs in itertools.pairwise([256, 128, 64, 32]):
        layers += [nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.ConvTranspose2d(32, 3, 4, 2, 1), nn.Tanh())


class XVector(nn.Module):
    """A speaker embedding network. As in Kaldi, each BatchNorm follows its Relu."""

    def __init__(self):
        super().__init__()
        self.frames = nn.Sequential()
        widths = itertools.pairwise([40, 512, 512, 512, 512, 1500])
        for (inputs, outputs), kernel_size, dilation in zip(widths, (5, 3, 3, 1, 1), (1, 2, 3, 1, 1), strict=True):
            self.frames.extend([nn.Conv1d(inputs, outputs, kernel_size, dilation=dilation), nn.ReLU()])
            self.frames.append(nn.BatchNorm1d(outputs))
        self.segment = nn.Sequential(nn.Linear(1500, 512), nn.ReLU(), nn.BatchNorm1d(512), nn.Linear(512, 192))

    def forward(self, features):
        return self.segment(self.frames(features).mean(2))


class UNet(nn.Module):
    """A segmentation network in the layer order that is common in Keras: padded Conv, Relu, BatchNorm."""

    def __init__(self, widths=(16, 32, 64, 128)):
        super().__init__()
        self.down = nn.ModuleList(self.build_stage(*pair) for pair in itertools.pairwise([3, *widths]))
        self.up = nn.ModuleList(self.build_stage(deep + skip, skip) for deep, skip in itertools.pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def build_stage(inputs, outputs):
        layers = nn.Sequential()
        for width in inputs, outputs:
            layers.extend([nn.Conv2d(width, outputs, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(outputs)])
        return layers

    def forward(self, image):
        skips = [self.down[0](image)]
        for stage in self.down[1:]:
            skips.append(stage(nn.functional.max_pool2d(skips[-1], 2)))
        features = skips.pop()
        for stage in self.up:
            features = stage(torch.cat([nn.functional.interpolate(features, scale_factor=2), skips.pop()], 1))
        return self.head(features)


class PillarEncoder(nn.Module):
    """A lidar encoder. Its points are channels-last, so each BatchNorm is between two transposes."""

    def __init__(self, widths=(10, 32, 64)):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*pair, bias=False) for pair in itertools.pairwise(widths))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for width in widths[1:])

    def forward(self, pillars):
        points = pillars.flatten(0, 1)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            points = norm(layer(points).transpose(1, 2)).transpose(1, 2).relu()
        return points.amax(1)


class Transcriber(nn.Module):
    """A speech recognizer with a BatchNorm before each recurrent layer."""

    def __init__(self, width=256):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(80, width, 11, 2, 5), nn.BatchNorm1d(width), nn.Hardtanh(0, 20))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(2))
        self.cells = nn.ModuleList([nn.LSTM(width, width), nn.GRU(width, width)])
        self.head = nn.Linear(width, 29)

    def forward(self, spectrogram):
        steps = self.front(spectrogram).permute(2, 0, 1)
        for norm, cell in zip(self.norms, self.cells, strict=True):
            steps, _ = cell(norm(steps.transpose(1, 2)).transpose(1, 2))
        return self.head(steps)


class FakeQuantizedBlock(nn.Module):
    """Conv, BatchNorm and Relu after quantization-aware training, with fake-quantized weights and inputs."""

    INPUT_SCALE = 1 / 32

    def __init__(self, inputs, outputs, stride, zero_point):
        super().__init__()
        self.zero_point = zero_point
        self.conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        self.register_buffer("steps", self.conv.weight.detach().abs().amax((1, 2, 3)) / 127)
        self.register_buffer("zeros", torch.zeros(outputs, dtype=torch.int32))

    def forward(self, features):
        features = torch.fake_quantize_per_tensor_affine(features, self.INPUT_SCALE, self.zero_point, 0, 255)
        weight = torch.fake_quantize_per_channel_affine(self.conv.weight, self.steps, self.zeros, 0, -128, 127)
        return self.norm(nn.functional.conv2d(features, weight, None, self.conv.stride, 1)).relu()


def build_qat_net():
    blocks = [FakeQuantizedBlock(3, 32, stride=2, zero_point=128)]
    for inputs, outputs in itertools.pairwise([32, 64, 64, 128, 128, 256, 256, 512]):
        blocks.append(FakeQuantizedBlock(inputs, outputs, stride=outputs // inputs, zero_point=0))
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10))
