"""Evaluate bnfold on a GPU provider: `gpu.py [--provider cuda] [--part NAME]... MODEL_OR_DIRECTORY...`.

\b
  tests       the tests in tests/runtime, on the provider
  verdicts    each model's fold, in float32 and float16, with the errors that the tolerances must cover
  mutants     random networks with injected errors
  check-time  the duration of `bnfold check` on the provider and on the CPU
  speed-up    each folded model against its original, at batch 1 and 32

It needs only onnxruntime with the provider, onnx, click and pytest. The exit code is 1 if a test fails, a correct fold
is "different", or a harmful mutant is "same".
"""

import functools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT_DIRECTORY = Path(__file__).resolve().parent.parent
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
sys.path.insert(0, str(ROOT_DIRECTORY))

import click  # noqa: E402
import onnx  # noqa: E402
from common import format_model_name, list_models, print_header, print_row  # noqa: E402
from mutants import check_with_bnfold, report_failure  # noqa: E402

import bnfold  # noqa: E402
from bnfold.runtime import worker_client  # noqa: E402
from tests.verify.mutants import MUTANTS_PER_NETWORK, MutationCase  # noqa: E402

DTYPES = "float32", "float16"
BATCH_SIZES = 1, 32
DEFAULT_TIMED_MODELS = "mobileone_s0", "repvgg_a0", "fastvit_t8", "resnet50", "densenet121"


class Config(NamedTuple):
    provider: str
    model_paths: list[Path]
    timed_paths: list[Path]
    mutant_count: int
    process_count: int
    output_directory: Path | None


def enable_worker_reuse():
    """Keep the worker between checks. bnfold stops it to release the GPU, which here would dominate the run time."""
    acquire_worker = worker_client.acquire_worker
    worker_client.acquire_worker = lambda job_module, _reusable: acquire_worker(job_module, True)


def map_in_processes(function, arguments, config):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(config.process_count, context, enable_worker_reuse) as executor:
        yield from executor.map(functools.partial(function, config), arguments)


def run_tests(config):
    environment = os.environ | {"BNFOLD_TEST_PROVIDER": config.provider}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/runtime"]
    return subprocess.run(command, cwd=ROOT_DIRECTORY, env=environment).returncode == 0


def convert_to_float16(source_path, target_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    with warnings.catch_warnings(action="ignore"):  # one for each weight that is out of range
        onnx.save(convert_float_to_float16(onnx.load(source_path), keep_io_types=True), target_path)
    return target_path


def check_fold(config, case):
    """Fold one model in one dtype. Return the checks on the provider and on the CPU."""
    path, dtype = case
    with tempfile.TemporaryDirectory() as directory:
        if dtype == "float16":
            path = convert_to_float16(path, Path(directory, "float16.onnx"))
        try:
            folded_path = bnfold.fold(path, Path(directory, "folded.onnx"), verify=False).output
            return [bnfold.check(path, folded_path, providers=provider) for provider in (config.provider, "cpu")]
        except bnfold.BnfoldError as error:
            return [bnfold.Check("unverified", repr(error))] * 2


def summarize_errors(checks):
    """Return the largest site and output errors, each with the largest error/tolerance, and the allowance count."""
    runs = [run for check in checks for run in check.runs]
    sites, outputs = [site for run in runs for site in run.sites], [output for run in runs for output in run.outputs]
    cells = []
    for comparisons in sites, outputs:
        max_error = max((item.error for item in comparisons), default=0)
        max_ratio = max((item.error / item.tolerance for item in comparisons if item.tolerance), default=0)
        cells.append(f"{max_error:.1e} ({max_ratio:.0%})")
    return *cells, sum(bool(item.allowance) for item in sites + outputs)


def report_verdicts(config):
    cases = [(path, dtype) for dtype in DTYPES for path in config.model_paths]
    columns = "Verdict", "Site error (of tolerance)", "Output error (of tolerance)", "Allowances"
    print_header("Model", "dtype", *columns, *(f"CPU: {column}" for column in columns[:3]))
    results = {}
    for (path, dtype), (check, cpu_check) in zip(cases, map_in_processes(check_fold, cases, config), strict=True):
        results[path, dtype] = check, cpu_check
        cells = check.verdict, *summarize_errors([check]), cpu_check.verdict, *summarize_errors([cpu_check])[:2]
        print_row(format_model_name(path), dtype, *cells)
        if config.output_directory:
            with (config.output_directory / "checks.jsonl").open("a") as file:
                print(json.dumps({"model": format_model_name(path), "dtype": dtype} | check.to_dict()), file=file)
    for dtype in DTYPES:
        checks, cpu_checks = ([results[path, dtype][index] for path in config.model_paths] for index in (0, 1))
        cells = count_verdicts(checks), *summarize_errors(checks), count_verdicts(cpu_checks)
        print_row("**all**", dtype, *cells, *summarize_errors(cpu_checks)[:2])
    print()
    for (path, dtype), (check, _) in results.items():
        if not check.ok:
            print(f"- {format_model_name(path)}, {dtype}: {check.verdict}: {check.reason}")
    return all(check.verdict != "different" for check, _ in results.values())


def count_verdicts(checks):
    return ", ".join(f"{count} {verdict}" for verdict, count in Counter(check.verdict for check in checks).items())


def check_mutants(config, seed):
    """Return the kind and verdict of one network's correct fold, and of each of its harmful mutants."""
    case = MutationCase(seed)
    candidates = {str(seed): ("correct folds", case.apply_naming(case.folded), {})}
    for index, mutant in enumerate(map(case.create_mutant, range(MUTANTS_PER_NETWORK))):
        if mutant.is_harmful:
            candidates[f"{seed}.{index}"] = "harmful mutants", mutant.model, mutant.check_options
    outcomes = []
    for name, (kind, model, check_options) in candidates.items():
        verdict, reason = check_with_bnfold(case, model, check_options, config.provider)
        outcomes.append((kind, verdict))
        if verdict == "error" or (verdict == "same") != (kind == "correct folds"):
            message = f"{kind}: {verdict}: {reason} {case.traits}"
            report_failure(name, message, case.original, model, config.output_directory)
    return outcomes


def report_mutants(config):
    seeds = range(config.mutant_count // MUTANTS_PER_NETWORK)
    counts = Counter(outcome for outcomes in map_in_processes(check_mutants, seeds, config) for outcome in outcomes)
    verdicts = "same", "different", "unverified", "error"
    print_header(f"Of {len(seeds)} networks and {len(seeds) * MUTANTS_PER_NETWORK} mutants", *verdicts)
    for kind in "correct folds", "harmful mutants":
        print_row(kind, *(counts[kind, verdict] for verdict in verdicts))
    has_errors = any(verdict == "error" for _, verdict in counts)
    return not (has_errors or counts["correct folds", "different"] or counts["harmful mutants", "same"])


def time_check_command(original_path, folded_path, provider):
    """Return the wall-clock time of the command, including interpreter start-up and device initialization."""
    command = [sys.executable, "-m", "bnfold", "check", original_path.resolve(), folded_path, "--provider", provider]
    start_time = time.perf_counter()
    exit_code = subprocess.run(command, cwd=ROOT_DIRECTORY, capture_output=True).returncode
    return f"{time.perf_counter() - start_time:.1f} s" + (f" (exit code {exit_code})" if exit_code else "")


def report_check_times(config):
    print_header("Model", f"`bnfold check` on {config.provider}", "on the CPU")
    for path in config.timed_paths:
        with tempfile.TemporaryDirectory() as directory:
            folded_path = bnfold.fold(path, Path(directory, "folded.onnx"), verify=False).output
            print_row(
                format_model_name(path),
                *(time_check_command(path, folded_path, name) for name in (config.provider, "cpu")),
            )
    return True


def load_with_dynamic_batch(path):
    model = onnx.load(path)
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    for info in *model.graph.input, *model.graph.output:
        if info.name not in initializer_names and info.type.tensor_type.shape.dim:
            info.type.tensor_type.shape.dim[0].dim_param = "batch"
    del model.graph.value_info[:]
    return model


def report_speed_ups(config):
    """With the provider's default options. Each latency includes the copies to and from the device."""
    print_header("Model", "Batch", "Original", "Folded", "Speed-up (99% interval)", "Nodes on the CPU")
    for path in config.timed_paths:
        try:
            original = load_with_dynamic_batch(path)
            folded, shapes = bnfold.fold(original, verify=False).model, [{"batch": size} for size in BATCH_SIZES]
            timings = bnfold.bench(original, folded, providers=config.provider, shapes=shapes, seconds=1.5).timings
        except bnfold.BnfoldError as error:
            print_row(format_model_name(path), error, "", "", "", "")
            continue
        for batch_size, timing in zip(BATCH_SIZES, timings, strict=True):
            latencies = (f"{1000 * latency.median:.2f} ms" for latency in (timing.original, timing.folded))
            speed_up = "{:.2f}x ({:.2f} to {:.2f})".format(timing.speed_up, *timing.speed_up_interval)
            print_row(format_model_name(path), batch_size, *latencies, speed_up, len(timing.on_cpu[1]))
    return True


PARTS = {
    "tests": run_tests,
    "verdicts": report_verdicts,
    "mutants": report_mutants,
    "check-time": report_check_times,
    "speed-up": report_speed_ups,
}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("paths", metavar="MODEL_OR_DIRECTORY...", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--provider", default="cuda", help="The execution provider.")
@click.option("--part", "part_names", multiple=True, type=click.Choice(list(PARTS)), default=list(PARTS))
@click.option("--time", "timed_names", multiple=True, default=DEFAULT_TIMED_MODELS, help="The stem of a model to time.")
@click.option("--mutants", "mutant_count", default=500, help="The number of mutants.")
@click.option("--processes", "process_count", default=max(1, os.process_cpu_count() // 2), help="Concurrent checks.")
@click.option("--save", "output_directory", type=Path, help="Save each check as JSON, and misjudged mutants, here.")
def main(paths, provider, part_names, timed_names, mutant_count, process_count, output_directory):
    sample_path = ROOT_DIRECTORY / "sample_models" / "yolo.onnx"
    if error := bnfold.check(sample_path, sample_path, providers=provider).to_error(None):
        raise click.ClickException(str(error))
    if output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
    model_paths = list_models(paths or [sample_path.parent])
    timed_paths = [path for path in model_paths if path.stem in timed_names] or model_paths[:1]
    config = Config(provider, model_paths, timed_paths, mutant_count, process_count, output_directory)
    has_passed = True
    for name in part_names:
        print(f"\n## {name}", flush=True)
        start_time = time.perf_counter()
        has_passed &= PARTS[name](config)
        print(f"\n{name} took {time.perf_counter() - start_time:.0f} s", flush=True)
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
