"""Measure the latency of two sessions in interleaved runs."""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from bnfold.results import Latency, Timing

_MIN_PAIR_COUNT = 15
_WARM_UP_PAIR_COUNT, _WARM_UP_FRACTION = 2, 0.1
_PROGRESS_INTERVAL_SECONDS = 0.2
_MEMORY_LAYOUT_NOISE = 0.02  # the systematic difference between two sessions of one model, from their memory addresses
_Z_99 = 2.58  # the standard normal quantile for a two-sided 99% confidence interval

Inference = Callable[[], object]


def time_sessions(
    provider_name: str, inferences: Sequence[Inference], seconds: float, progress: Callable[[float], None]
) -> Timing:
    """Time the original's and the candidate's inference for `seconds`, after a warm-up."""
    _measure_pairs(inferences, _WARM_UP_FRACTION * seconds, _WARM_UP_PAIR_COUNT, lambda fraction: None)
    return summarize_timings(provider_name, _measure_pairs(inferences, seconds, _MIN_PAIR_COUNT, progress))


def _measure_pairs(
    inferences: Sequence[Inference], seconds: float, min_pair_count: int, progress: Callable[[float], None]
) -> list[list[float]]:
    """Return pairs of latencies. Strict alternation exposes both sessions to the same drift and cache eviction."""
    pairs: list[list[float]] = []
    start_time = now = last_progress_time = time.perf_counter()
    while now < start_time + seconds or len(pairs) < min_pair_count:
        if now > last_progress_time + _PROGRESS_INTERVAL_SECONDS:
            last_progress_time = now
            progress(min(1.0, (now - start_time) / seconds))
        pairs.append([_measure_latency(inference) for inference in inferences])
        now = time.perf_counter()
    return pairs


def _measure_latency(inference: Inference) -> float:
    start_time = time.perf_counter()
    inference()
    return time.perf_counter() - start_time


def summarize_timings(provider_name: str, pairs: list[list[float]]) -> Timing:
    """Return each session's latency quartiles, and the median ratio of `pairs` with its 99% confidence interval."""
    latencies = np.array(pairs)
    original, folded = (Latency(*np.percentile(column, [50, 25, 75]).tolist()) for column in latencies.T)
    ratios = np.sort(latencies[:, 0] / latencies[:, 1])
    # The number of ratios below the true median is binomial, with mean n / 2 and standard deviation sqrt(n) / 2.
    tail_count = max(0, int((len(ratios) - _Z_99 * math.sqrt(len(ratios))) / 2))
    low, high = float(ratios[tail_count]), float(ratios[-1 - tail_count])
    within_noise = low <= 1 + _MEMORY_LAYOUT_NOISE and high >= 1 - _MEMORY_LAYOUT_NOISE
    return Timing(provider_name, original, folded, float(np.median(ratios)), (low, high), within_noise, len(ratios))
