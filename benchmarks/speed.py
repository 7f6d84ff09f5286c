"""Time bnfold against the fastest peer, on model files and directories. Linux only.

Without verification the peer is onnxruntime's optimizer, and with verification it is onnxslim with its model check. A
command is timed as a whole process. A call is timed in a process that has already made one. The tools alternate on
each model, and each writes a new file, which only bnfold and the floor sync to disk. Memory is the peak resident set
size of a command, summed over its processes. Means are geometric, over the models on which every tool of the table
succeeds.
"""

import compileall
import contextlib
import functools
import math
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import click
import onnx
import peers
from common import create_quiet_executor, format_model_name, list_models, print_header, print_row, time_call

import bnfold


class Measurement(NamedTuple):
    seconds: float
    megabytes: float = math.nan


class Command:
    """A Python command line, in which SOURCE and TARGET are placeholders for the two paths."""

    def __init__(self, *arguments):
        self.arguments = arguments

    def measure(self, source, target):
        paths = {"SOURCE": source, "TARGET": target}
        command = [sys.executable, *(paths.get(argument, argument) for argument in self.arguments)]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            monitor = MemoryMonitor(process.pid)
        seconds = time.perf_counter() - start
        megabytes = monitor.stop()
        return Measurement(math.nan if process.returncode else seconds, megabytes)


class MemoryMonitor:
    """Polls the peak resident set size of a process and its descendants."""

    def __init__(self, pid):
        self.peak_kib = {str(pid): 0}
        self.seen_pids = {path.name for path in Path("/proc").iterdir()}
        self.stopped = threading.Event()
        self.thread = threading.Thread(target=self.poll)
        self.thread.start()

    def poll(self):
        while not self.stopped.wait(0.01):
            new_pids = {path.name for path in Path("/proc").iterdir()} - self.seen_pids
            self.seen_pids |= new_pids
            for pid in [*self.peak_kib, *new_pids]:
                with contextlib.suppress(OSError, KeyError):  # The process has exited.
                    status = dict(re.findall(r"(PPid|VmHWM):\s*(\d+)", Path(f"/proc/{pid}/status").read_text()))
                    if pid in self.peak_kib or status["PPid"] in self.peak_kib:
                        self.peak_kib[pid] = int(status["VmHWM"])

    def stop(self):
        """Stop polling, and return the sum of the peaks in MB."""
        self.stopped.set()
        self.thread.join()
        return sum(self.peak_kib.values()) * 1024 / 1e6


class Call:
    """A call of `function(load(source), target, **options)` in a dedicated process. `load` is not timed."""

    def __init__(self, function, load=str, **options):
        self.timed_call = functools.partial(load_and_time, functools.partial(function, **options), load)
        self.executor = create_quiet_executor()

    def measure(self, source, target):
        try:
            return Measurement(self.executor.submit(self.timed_call, source, target).result())
        except Exception:
            return Measurement(math.nan)


def load_and_time(function, load, source, target):
    return time_call(function, load(source), target)


def fold_in_memory(model, _target, verify=False):
    return bnfold.fold(model, verify=verify).model


def create_tables():
    """Return the tools of each table by name. The first tool of a table is its baseline."""
    fold = "-m", "bnfold", "fold", "SOURCE", "-o", "TARGET"
    return {
        "unverified command": {
            "onnxruntime's optimizer": Command(peers.__file__, "onnxruntime", "SOURCE", "TARGET"),
            "`bnfold fold --no-verify`": Command(*fold, "--no-verify"),
            "a script with `onnx.load` and `fold(proto, out)`": Command(
                peers.__file__, "bnfold-proto", "SOURCE", "TARGET"
            ),
            "the floor: import onnx, copy and sync": Command(peers.__file__, "copy", "SOURCE", "TARGET"),
        },
        "unverified call": {
            "onnxruntime's optimizer": Call(peers.run_onnxruntime),
            "`fold(path, out, verify=False)`": Call(peers.run_bnfold),
            "`fold(proto, verify=False).model`": Call(fold_in_memory, onnx.load),
            "the floor: copy and sync": Call(peers.copy_and_sync),
        },
        "verified command": {
            "`onnxslim --model-check`": Command("-m", "onnxslim", "SOURCE", "TARGET", "--model-check"),
            "`bnfold fold`": Command(*fold),
        },
        "verified call": {
            "`onnxslim.slim(model_check=True)`": Call(peers.run_onnxslim, check=True),
            "`fold(path, out)`": Call(peers.run_bnfold, verify=True),
            "`fold(proto).model`": Call(fold_in_memory, onnx.load, verify=True),
        },
    }


def measure_medians(tools, model_path, round_count):
    """Return each tool's median `Measurement` on one model, or None if any tool fails."""
    measurements = {name: [] for name in tools}
    for _ in range(round_count):
        for name, tool in tools.items():
            with tempfile.TemporaryDirectory() as directory:
                measurement = tool.measure(str(model_path), f"{directory}/out.onnx")
            if math.isnan(measurement.seconds):
                print(f"{name} failed on {format_model_name(model_path)}", file=sys.stderr)
                return None
            measurements[name].append(measurement)
    return {
        name: Measurement(*map(statistics.median, zip(*rounds, strict=True))) for name, rounds in measurements.items()
    }


def print_summary(title, tools, results):
    """`results` maps each model path to the return value of `measure_medians`."""
    baseline = next(iter(tools))
    print_header(
        f"{title}, {len(results)} models", "mean time", "speed-up", "min speed-up", "mean memory", "max memory"
    )
    for name, tool in tools.items():
        speed_ups = {path: medians[baseline].seconds / medians[name].seconds for path, medians in results.items()}
        worst_path = min(speed_ups, key=speed_ups.get)
        seconds, megabytes = zip(*(medians[name] for medians in results.values()), strict=True)
        speed_cells = [
            f"{statistics.geometric_mean(speed_ups.values()):.2f}x",
            f"{speed_ups[worst_path]:.2f}x, {format_model_name(worst_path)}",
        ]
        memory_cells = [f"{statistics.geometric_mean(megabytes):.0f} MB", f"{max(megabytes):.0f} MB"]
        print_row(
            name,
            f"{statistics.geometric_mean(seconds):.3f} s",
            *(["", ""] if name == baseline else speed_cells),
            *(memory_cells if isinstance(tool, Command) else ["", ""]),
        )


def print_per_model(title, tools, results):
    print_header(f"{title}, in seconds", *tools)
    for path, medians in results.items():
        print_row(format_model_name(path), *(f"{median.seconds:.3f}" for median in medians.values()))


def load_into_page_cache(path):
    """Read the file, so that the first tool's time does not include the disk reads."""
    with path.open("rb") as file:
        while file.read(1 << 22):
            pass


@click.command(help=__doc__)
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--rounds", default=1, help="Take the median of this many runs on each model.")
@click.option("--only", default="", help="A regular expression for the tables to run, such as '^verified' or 'call'.")
@click.option("--each", is_flag=True, help="Also print the times of each model.")
def main(paths, rounds, only, each):
    compileall.compile_dir(Path(bnfold.__file__).parent, quiet=1)  # as pip has done for the peers
    model_paths = list_models(paths)
    for title, tools in create_tables().items():
        if not re.search(only, title):
            continue
        measure_medians(tools, model_paths[0], 1)  # warm-up
        results = {}
        for model_path in model_paths:
            load_into_page_cache(model_path)
            if medians := measure_medians(tools, model_path, rounds):
                results[model_path] = medians
        if each:
            print_per_model(title, tools, results)
        if results:
            print_summary(title, tools, results)


if __name__ == "__main__":
    main()
