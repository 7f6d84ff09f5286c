"""Shared by the benchmarks: listing models, printing Markdown tables, and running a tool in a separate process."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor


def list_models(paths):
    """Return the files among `paths`, and the .onnx files in each directory among them."""
    model_paths = []
    for path in paths:
        model_paths += sorted(path.glob("*.onnx")) if path.is_dir() else [path]
    return model_paths


def format_model_name(model_path):
    return f"{model_path.parent.name}/{model_path.stem}"


def print_header(*titles):
    """Begin a Markdown table."""
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def time_call(function, *arguments):
    """Return the duration of `function(*arguments)` in seconds."""
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def create_quiet_executor():
    """Return an executor with one new process whose output is discarded. A crash terminates only that process."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _discard_output)


def _discard_output():
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null_descriptor, 1)
    os.dup2(null_descriptor, 2)
