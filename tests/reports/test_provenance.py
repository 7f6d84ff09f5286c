"""The versions, providers and hashes with which a report serves as a release record."""

import hashlib
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest

import bnfold
from tests.builder import build_wide_model
from tests.outputs import HtmlPage, parse_strict_json

pytestmark = pytest.mark.usefixtures("work_directory")


def hash_file(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def read_junit_properties(path):
    return {element.get("name"): element.get("value") for element in ElementTree.parse(path).iter("property")}


def test_in_place_fold_records_hashes_before_and_after(cli):
    original_hash = hash_file("yolo.onnx")
    process = cli("fold", "yolo.onnx", "-o", "yolo.onnx", "--json", "--junit", "r.xml", "--html", "r.html")
    provenance = parse_strict_json(process.stdout)["provenance"]
    assert provenance["bnfold_version"] == bnfold.__version__
    assert provenance["onnxruntime_version"] in [metadata.version(name) for name in find_onnxruntime_wheels()]
    assert provenance["providers"] == ["CPUExecutionProvider"]
    assert [(model["role"], model["path"], model["sha256"]) for model in provenance["models"]] == [
        ("original", "yolo.onnx", original_hash),
        ("folded", "yolo.onnx", hash_file("yolo.onnx")),
    ]
    properties = read_junit_properties("r.xml")
    assert properties["original"] == f"yolo.onnx sha256:{original_hash}"
    assert set(properties.values()) <= set(HtmlPage(Path("r.html").read_text()).texts)


def find_onnxruntime_wheels():
    return metadata.packages_distributions()["onnxruntime"]


def test_external_data_files_are_hashed(cli):
    onnx.save(build_wide_model(), "m.onnx", save_as_external_data=True, location="w.bin")
    provenance = parse_strict_json(cli("fold", "m.onnx", "-o", "o.onnx", "--no-verify", "--json").stdout)["provenance"]
    assert (provenance["onnxruntime_version"], provenance["providers"]) == (None, [])
    assert [model["data_files"] for model in provenance["models"]] == [
        {"w.bin": hash_file("w.bin")},
        {"o.onnx.data": hash_file("o.onnx.data")},
    ]


def test_model_in_memory_has_hash_of_its_serialization():
    model = build_wide_model()
    onnx.save(model, "m.onnx")
    bnfold.check(model, model.SerializeToString(), junit="r.xml")
    properties = read_junit_properties("r.xml")
    assert properties["original"] == properties["folded"] == f"(in memory) sha256:{hash_file('m.onnx')}"


def test_unwritten_model_is_not_recorded(cli):
    for arguments in ["tabnet.onnx", "--require-all"], ["yolo.onnx", "--provider", "abacus"]:
        document = parse_strict_json(cli("fold", *arguments, "--json").stdout)
        assert [model["role"] for model in document["provenance"]["models"]] == ["original"]
