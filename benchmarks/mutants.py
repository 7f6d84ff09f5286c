"""Count the harmful mutants that each tool's check passes: `mutants.py --count 600 --peers`.

Each seed is one random network of tests/verify/networks.py, its correct fold, and 5 mutants of that fold. A mutant is
harmful if plain onnxruntime runs on the CPU show an output error well above its dtype's rounding. A false alarm is a
correct fold that does not pass. The exit code is 1 if bnfold passes a harmful mutant or raises a false alarm.
"""

import contextlib
import functools
import io
import os
import sys
from collections import Counter, defaultdict
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
sys.path.insert(0, str(Path(__file__).parent.parent))

import click
import numpy as np
import onnx

import bnfold
from tests.verify.mutants import MUTANTS_PER_NETWORK, MutationCase


def check_with_bnfold(case, candidate, check_options, provider):
    """Return the verdict and its reason."""
    try:
        check = bnfold.check(case.original, candidate, providers=provider, **check_options)
    except bnfold.BnfoldError as error:
        return "error", repr(error)
    return check.verdict, check.reason


def check_with_onnxsim(original, candidate, feed):
    from onnxsim.model_checking import compare

    return compare(candidate, original, input_shapes={name: list(feed[name].shape) for name in feed}, verbose=False)


def check_with_onnxslim(original, candidate, feed):
    from onnxslim.utils import check_onnx, check_result, onnxruntime_inference

    inputs, expected, _ = check_onnx(original, [f"{name}:{','.join(map(str, feed[name].shape))}" for name in feed])
    return check_result(expected, onnxruntime_inference(candidate, inputs)[0])


def check_with_peer(peer_check, case, candidate, _check_options):
    """Run a peer with its default tolerances. It must be told the dynamic sizes. An exception is not a pass."""
    np.random.seed(0)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(Exception):
        if peer_check(case.original, candidate, case.oracle.samples[-1][0]):
            return "same", ""
    return "different", ""


def report_failure(name, message, original, candidate, output_directory):
    print(f"{name}: {message}", file=sys.stderr, flush=True)
    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
        onnx.save(original, output_directory / f"{name}-original.onnx")
        onnx.save(candidate, output_directory / f"{name}-candidate.onnx")


def run_case(seed, checks, output_directory):
    """Yield the traits and the counts of the correct fold, then of each mutant."""
    case = MutationCase(seed)
    folded, counts = case.apply_naming(case.folded), Counter({"correct folds": 1})
    for tool, check in checks.items():
        verdict, reason = check(case, folded, {})
        counts[f"{tool} false alarms"] = int(verdict != "same")
        if tool == "bnfold" and verdict != "same":
            message = f"correct fold is {verdict}: {reason} {case.traits}"
            report_failure(str(seed), message, case.original, folded, output_directory)
    yield case.traits, counts

    for index, mutant in enumerate(case.create_mutants()):
        counts = Counter(mutants=1, harmful=int(mutant.is_harmful))
        for tool, check in checks.items() if mutant.is_harmful else ():
            verdict, reason = check(case, mutant.model, mutant.check_options)
            counts[f"{tool} {verdict}"] = 1
            if tool == "bnfold" and verdict in ("same", "error"):
                message = f"{verdict}: {mutant.description}, error {mutant.output_error:.1e} {mutant.traits} {reason}"
                report_failure(f"{seed}.{index}", message, case.original, mutant.model, output_directory)
        yield mutant.traits, counts


def print_table(rows, columns):
    print("| |", " | ".join(columns), "|\n" + "|---" * (1 + len(columns)) + "|")
    for label, counts in sorted(rows.items()):
        print(f"| {label} |", " | ".join(str(counts[column]) for column in columns), "|")


@click.command(help=__doc__)
@click.option("--first", "first_seed", default=0, help="The first seed.")
@click.option("--count", "seed_count", default=600, help=f"The number of seeds, of {MUTANTS_PER_NETWORK} mutants each.")
@click.option("--provider", default="cpu", help="The execution provider of bnfold's check.")
@click.option("--peers", is_flag=True, help="Also run the checks of onnxsim and onnxslim.")
@click.option("--save", "output_directory", type=Path, help="Save the model pairs that bnfold gets wrong here.")
def main(first_seed, seed_count, provider, peers, output_directory):
    checks = {"bnfold": functools.partial(check_with_bnfold, provider=provider)}
    if peers:
        checks["onnxsim"] = functools.partial(check_with_peer, check_with_onnxsim)
        checks["onnxslim"] = functools.partial(check_with_peer, check_with_onnxslim)
    rows = defaultdict(Counter)
    for seed in range(first_seed, first_seed + seed_count):
        for traits, counts in run_case(seed, checks, output_directory):
            for label in "all", *(f"{trait}: {value}" for trait, value in traits.items()):
                rows[label].update(counts)
    columns = ["mutants", "harmful", *(f"{tool} same" for tool in checks), "bnfold unverified", "bnfold error"]
    print_table(rows, [*columns, "correct folds", *(f"{tool} false alarms" for tool in checks)])
    sys.exit(any(rows["all"][f"bnfold {outcome}"] for outcome in ("same", "error", "false alarms")))


if __name__ == "__main__":
    main()
