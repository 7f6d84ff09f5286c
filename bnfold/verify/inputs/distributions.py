"""Distributions of random arrays. White noise alone leaves many channels of a trained network inactive."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bnfold.ir.tensors import Array

_COMPONENT_COUNT = 3
_MAX_CHANNEL_COUNT = 4  # an axis up to this size is taken to hold color channels


def draw_white_noise(rng: np.random.Generator, shape: Sequence[int]) -> Array:
    return np.asarray(rng.standard_normal(shape, np.float32))


def draw_blocks(rng: np.random.Generator, shape: Sequence[int]) -> Array:
    """Return a sum of piecewise constant noises of random block sizes, in which short axes are correlated."""
    total = 0.3 * draw_white_noise(rng, shape)
    for octave in range(_COMPONENT_COUNT):
        block_size = int(2 ** rng.uniform(1 + 2 * octave, 3 + 2 * octave))
        is_correlated = rng.random() < 0.7
        indices = [np.arange(n) // (block_size if n > _MAX_CHANNEL_COUNT or is_correlated else 1) for n in shape]
        total += draw_white_noise(rng, [int(axis.max(initial=0)) + 1 for axis in indices])[np.ix_(*indices)]
    return np.asarray(total / _COMPONENT_COUNT**0.5)


def draw_waves(rng: np.random.Generator, shape: Sequence[int]) -> Array:
    """Return a sum of plane waves of random direction and wavelength."""
    total = 0.03 * draw_white_noise(rng, shape)
    for _ in range(_COMPONENT_COUNT):
        frequencies = 2 ** rng.uniform(-5, 1) * rng.standard_normal(len(shape))
        phases = (frequency * axis for frequency, axis in zip(frequencies, np.indices(shape, sparse=True), strict=True))
        total += np.sin(sum(phases, rng.uniform(0, 2 * np.pi)))
    return np.asarray(total * (2 / _COMPONENT_COUNT) ** 0.5)


class Distribution(NamedTuple):
    draw_pattern: Callable[[np.random.Generator, Sequence[int]], Array] = draw_white_noise  # of unit variance
    amplitude: float = 1
    offset: float = 0  # in units of `amplitude`

    def draw(self, rng: np.random.Generator, shape: Sequence[int]) -> Array:
        values = self.draw_pattern(rng, shape)
        values += self.offset
        values *= self.amplitude
        return values


STANDARD_NORMAL = Distribution()
VARIED_DISTRIBUTIONS = (
    STANDARD_NORMAL,
    Distribution(draw_blocks, 16),
    Distribution(draw_waves, 4),
    Distribution(draw_blocks, 4, offset=1),
    Distribution(draw_waves, 16, offset=-0.5),
    Distribution(draw_white_noise, 1 / 64),  # shows epsilons
    Distribution(draw_blocks, 4, offset=-1),
    Distribution(draw_waves, 1),
    Distribution(draw_blocks, 16, offset=0.5),
    Distribution(draw_waves, 16),
    Distribution(draw_blocks, 1),
    Distribution(draw_waves, 4, offset=1),
)
