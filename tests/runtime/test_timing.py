"""The statistics that `bench` reports."""

import numpy as np

from bnfold.runtime.timing import summarize_timings


def test_summarize_timings_separates_speed_up_from_noise():
    jitter = np.random.default_rng(0).lognormal(0, 0.2, (200, 2))
    assert summarize_timings("cpu", jitter.tolist()).within_noise
    timing = summarize_timings("cpu", (jitter * [1.5, 1]).tolist())
    assert not timing.within_noise
    assert timing.speed_up_interval[0] < 1.5 < timing.speed_up_interval[1]


def test_summarize_timings_treats_small_systematic_difference_as_noise():
    assert summarize_timings("cpu", [[1.01, 1]] * 50).within_noise
    assert not summarize_timings("cpu", [[1.03, 1]] * 50).within_noise
