import os
import shutil

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import pytest
from click.testing import CliRunner

pytest.register_assert_rewrite("tests.oracle")


@pytest.fixture
def cli():
    """Run the command line in this process. An exception other than an exit fails the test."""
    from bnfold.cli.main import main

    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def work_directory(tmp_path, monkeypatch):
    """Change to a directory that holds the sample models and an incorrect fold of yolo.onnx."""
    import onnx

    from tests.builder import SAMPLE_DIRECTORY
    from tests.error_injection import inject_weight_error

    monkeypatch.chdir(tmp_path)
    for name in "yolo", "tabnet", "repvgg":
        shutil.copy(SAMPLE_DIRECTORY / f"{name}.onnx", tmp_path)
    onnx.save(inject_weight_error(onnx.load("yolo.onnx")), "wrong.onnx")
    return tmp_path
