"""Fold and test random graphs: `python -m tests.fuzz KIND FIRST_SEED COUNT [--no-verify]`.

Each function in `FUZZERS` takes a seed and options for `bnfold.fold`. It returns the `Result`, or None if the original
graph provides no valid reference. The test suite runs a few seeds of each.
"""

import os
import sys
from collections import Counter

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np

import bnfold
from tests import oracle
from tests.random_graphs import (
    OUTPUT_STEP,
    build_calibrated_graph,
    build_quantized_graph,
    build_random_graph,
    build_resized_graph,
)


def fold_float32_graph(seed, **options):
    return oracle.fold_and_assert_invariants(build_random_graph(seed), **options)


def fold_calibrated_graph(seed, **options):
    model = build_calibrated_graph(seed)
    result = bnfold.fold(model, **options)
    oracle.assert_within_weight_sensitivity(model, result.model, oracle.generate_inputs(model))
    return result


def fold_float16_graph(seed, **options):
    """Return None if the original graph overflows or is inaccurate in float16."""
    model = (build_calibrated_graph if seed % 4 else build_random_graph)(seed, np.float16)
    result = bnfold.fold(model, **options)
    is_fully_compared = oracle.assert_float16_accuracy(model, result.model, oracle.generate_inputs(model))
    return result if is_fully_compared else None


def fold_quantized_graph(seed, **options):
    model = build_quantized_graph(seed)
    result = bnfold.fold(model, **options)
    output_step = OUTPUT_STEP if model.graph.node[-1].op_type == "DequantizeLinear" else 0
    oracle.assert_quantized_outputs_close(model, result.model, oracle.generate_inputs(model), output_step)
    return result


def fold_resized_graph(seed, **options):
    """Return None if the original graph cannot run at its new input size."""
    model = build_resized_graph(seed)
    feed = oracle.generate_inputs(model)
    try:
        (expected,) = oracle.run_model(model, feed)
    except Exception:  # onnxruntime's exceptions have no narrower base class
        return None
    result = bnfold.fold(model, **options)
    oracle.assert_close(expected, oracle.run_model(result.model, feed)[0], model.graph.output[0].name)
    return result


FUZZERS = {
    "float32": fold_float32_graph,
    "dead_channels": fold_calibrated_graph,
    "float16": fold_float16_graph,
    "qdq": fold_quantized_graph,
    "stale_shapes": fold_resized_graph,
}


def main(kind, first_seed, seed_count, *flags):
    counts = Counter()
    for seed in range(int(first_seed), int(first_seed) + int(seed_count)):
        try:
            result = FUZZERS[kind](seed, verify="--no-verify" not in flags)
        except (AssertionError, bnfold.BnfoldError) as error:
            outcome = "rejected" if isinstance(error, bnfold.BnfoldError) else "wrong"
            print(f"seed {seed} {outcome}: {str(error)[:200]}", flush=True)
            counts[outcome] += 1
            continue
        if result is None:
            counts["skipped"] += 1
        else:
            counts.update(graphs=1, folded=len(result.folded), kept=len(result.kept))
    print(kind, dict(counts))
    return bool(counts["wrong"] or counts["rejected"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
