"""Imports run one way, including those inside functions and under TYPE_CHECKING."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import bnfold
from tests.builder import SAMPLE_DIRECTORY

ROOT = Path(bnfold.__file__).parent
MODULES = {".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path for path in ROOT.rglob("*.py")}
# The subpackages that each one may import. docs/architecture.md draws the same layers.
ALLOWED_DEPENDENCIES = {
    "storage": set(),
    "ir": {"storage"},
    "rewrite": {"ir", "storage"},
    "runtime": {"ir", "storage"},
    "verify": {"runtime", "ir", "storage"},
    "accuracy": {"verify", "runtime", "ir", "storage"},
    "reports": {"storage"},
    "cli": {"reports", "runtime", "storage"},
}


def find_imports(path):
    """Yield the bnfold modules that the file imports."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.split(".")[0] == "bnfold")
        elif isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "bnfold":
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_modules_have_no_import_cycle():
    graph = {name.removesuffix(".__init__"): set(find_imports(path)) for name, path in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize(("package", "allowed"), ALLOWED_DEPENDENCIES.items())
def test_package_imports_only_lower_layers(package, allowed):
    imported = {name.split(".")[1] for path in (ROOT / package).rglob("*.py") for name in find_imports(path)}
    assert {name for name in imported if (ROOT / name).is_dir()} <= {package, *allowed}


def test_unverified_fold_skips_slow_imports(tmp_path):
    source = next(SAMPLE_DIRECTORY.glob("*.onnx"))
    command = ["-X", "importtime", "-m", "bnfold", "fold", source, "-o", tmp_path / "out.onnx", "--no-verify"]
    log = subprocess.run([sys.executable, *command], cwd=ROOT.parent, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "bnfold.pipeline" in imported
    assert imported.isdisjoint({"bnfold.verify", "concurrent.futures", "logging", "onnx.reference", "onnxruntime"})
