"""Models and arrays that the tests of inputs share."""

import numpy as np

from tests.builder import CHANNEL_COUNT, build_model

IMAGE_DIMS = ("n", CHANNEL_COUNT, "h", "w")
IMAGES = np.ones((3, CHANNEL_COUNT, 5, 5), np.float32)
MASK = np.ones((3, 1, 1, 1), np.float32)
ONE_INPUT = build_model(lambda g: g.bn(g.conv(g.input(IMAGE_DIMS, name="x"))))
TWO_INPUTS = build_model(
    lambda g: g.bn(g.conv(g.Mul(g.input(IMAGE_DIMS, name="x"), g.input(("n", 1, 1, 1), name="m"))))
)
