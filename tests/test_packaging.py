"""bnfold-gpu is the same distribution as bnfold, except for its name and its onnxruntime wheel."""

import tomllib
from pathlib import Path

import bnfold

ROOT_DIRECTORY = Path(__file__).parent.parent
GPU_DIRECTORY = ROOT_DIRECTORY / "packaging" / "gpu"


def read_metadata(directory):
    """Return the [project] table without the extras, which differ by design."""
    project = tomllib.loads((directory / "pyproject.toml").read_text())["project"]
    del project["optional-dependencies"]
    return project


def test_gpu_metadata_matches_main_metadata():
    main = read_metadata(ROOT_DIRECTORY)
    dependencies = [item.replace("onnxruntime>=", "onnxruntime-gpu>=") for item in main["dependencies"]]
    assert dependencies != main["dependencies"]
    assert read_metadata(GPU_DIRECTORY) == main | {"name": "bnfold-gpu", "dependencies": dependencies}


def test_gpu_license_matches_main_license():
    assert (GPU_DIRECTORY / "LICENSE").read_text() == (ROOT_DIRECTORY / "LICENSE").read_text()


def test_metadata_version_matches_package_version():
    assert read_metadata(ROOT_DIRECTORY)["version"] == bnfold.__version__
