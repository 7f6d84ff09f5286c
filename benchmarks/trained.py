"""Trained models and their input images, since int8 accuracy cannot be measured with random weights.

The photographs are those that scikit-image and scikit-learn include. The digits are scikit-learn's copy of
"Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI Machine Learning Repository, CC BY 4.0).
"""

import itertools
import sys

import numpy as np
import skimage.data
import sklearn.datasets
import timm
import torch
from export import export
from timm.models.byobnet import MobileOneBlock
from torch import nn
from torchvision.transforms import v2

PRETRAINED = {
    "resnet18": "resnet18.a1_in1k",
    "densenet121": "densenet121.ra_in1k",
    "mobilenetv2": "mobilenetv2_100.ra_in1k",
}
NAMES = ["mobileone_digits", *PRETRAINED]
TEST_SAMPLE_COUNT = 400
EPOCH_COUNT = 30
BATCH_SIZE = 32


def prepare_model(name, directory):
    """Return the model's path, calibration images and test images. The model is exported if the file is missing."""
    torch.manual_seed(0)
    path = directory / f"{name}.onnx"
    if name in PRETRAINED:
        images = load_photographs(64)
        calibration, test = images[:16], images[16:]
    else:
        images, labels = load_digits()
        calibration, test = images[-100:], images[:TEST_SAMPLE_COUNT]
    if not path.exists():
        if name in PRETRAINED:
            model = timm.create_model(PRETRAINED[name], pretrained=True)
        else:
            model = fit_mobileone(images, labels)
        export(model.eval(), images.shape[1:], path)
    return path, calibration.numpy(), test.numpy()


def load_photographs(count):
    """Return `count` random crops with ImageNet normalization."""
    names = "astronaut chelsea coffee rocket".split()
    originals = [getattr(skimage.data, name)() for name in names] + sklearn.datasets.load_sample_images().images
    crop = v2.Compose(
        [
            v2.ToImage(),
            v2.RandomResizedCrop(192, scale=(0.2, 1)),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
        ]
    )
    return torch.stack([crop(np.array(photo)) for photo in itertools.islice(itertools.cycle(originals), count)])


def load_digits():
    """Return the 8x8 images and their labels."""
    dataset = sklearn.datasets.load_digits()
    return torch.tensor(dataset.images[:, None] / 8 - 1).float(), torch.tensor(dataset.target)


def build_mobileone():
    """Alternate depthwise and pointwise blocks. Each sums its Conv branches, and its input if the shapes match."""
    layers = [MobileOneBlock(1, 32)]
    for inputs, outputs in itertools.pairwise([32, 64, 64, 64, 64]):
        stride = outputs // inputs
        layers.append(MobileOneBlock(inputs, inputs, 3, stride, group_size=1, num_conv_branches=2))
        layers.append(MobileOneBlock(inputs, outputs, 1, num_conv_branches=2))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def fit_mobileone(images, labels):
    """Train with strong weight decay, which shrinks unused channels as a long training run does."""
    torch.set_num_threads(1)  # Faster for this small network, and reproducible on any number of cores.
    model = build_mobileone()
    examples = torch.utils.data.TensorDataset(images[TEST_SAMPLE_COUNT:], labels[TEST_SAMPLE_COUNT:])
    batches = torch.utils.data.DataLoader(examples, BATCH_SIZE, shuffle=True, drop_last=True)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=4e-3)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, EPOCH_COUNT * len(batches))
    for _ in range(EPOCH_COUNT):
        for batch, batch_labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), batch_labels).backward()
            optimizer.step()
            scheduler.step()
    is_correct = model.eval()(images[:TEST_SAMPLE_COUNT]).argmax(1) == labels[:TEST_SAMPLE_COUNT]
    print(f"Test accuracy of the trained network: {is_correct.float().mean():.1%}", file=sys.stderr)
    return model
