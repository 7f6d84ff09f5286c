"""The warning for onnxruntime and onnxruntime-gpu in one environment."""

import os
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest

from bnfold.runtime import wheels
from tests.builder import SAMPLE_DIRECTORY

YOLO = SAMPLE_DIRECTORY / "yolo.onnx"


def run_with_wheels(distribution_names, directory, *arguments):
    """Run bnfold in an environment that lists `distribution_names`, and return its standard error."""
    (directory / "onnxruntime").symlink_to(Path(onnxruntime.__file__).parent)
    for name in distribution_names:
        (directory / f"{name}-1.32.0.dist-info").mkdir()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(directory), str(SAMPLE_DIRECTORY.parent)])}
    command = [sys.executable, "-m", "bnfold", *arguments]
    return subprocess.run(command, env=environment, cwd=directory, check=True, capture_output=True, text=True).stderr


@pytest.mark.parametrize(
    "arguments",
    [("fold", YOLO, "-o", "folded.onnx"), ("check", YOLO, YOLO), ("bench", YOLO, YOLO, "--seconds", "0.01")],
    ids=lambda arguments: arguments[0],
)
def test_wheel_conflict_is_reported_in_one_line(arguments, tmp_path):
    (line,) = run_with_wheels(["onnxruntime", "onnxruntime_gpu"], tmp_path, *arguments).splitlines()
    assert wheels.CONFLICT_MESSAGE in line


def test_wheel_conflict_is_not_reported_when_no_model_runs(tmp_path):
    assert run_with_wheels(["onnxruntime", "onnxruntime_gpu"], tmp_path, "inspect", YOLO) == ""


def test_wheel_conflict_ignores_plugin_package(tmp_path):
    assert run_with_wheels(["onnxruntime_gpu", "onnxruntime_ep_webgpu"], tmp_path, "check", YOLO, YOLO) == ""
