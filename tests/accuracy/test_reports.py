"""The command `compare`, and its reports."""

import hashlib
import pickle
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import bnfold
from tests.accuracy.models import IMAGES, build_classifier, build_offset_model, convert_classifier
from tests.builder import GraphBuilder
from tests.outputs import UNSAFE_NAME, HtmlPage, parse_strict_json

REPORT_OPTIONS = "--junit", "report.xml", "--html", "report.html"


@pytest.fixture
def run_compare(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(build_classifier(), "float.onnx")
    onnx.save(convert_classifier("qdq"), "int8.onnx")
    onnx.save(convert_classifier("float16"), "half.onnx")
    np.save("images.npy", IMAGES)
    np.save("labels.npy", np.zeros(len(IMAGES), int))
    return lambda *arguments: cli("compare", "float.onnx", *arguments, "--data", "images.npy")


@pytest.mark.parametrize(("limit", "exit_code"), [(20, 0), (50, 1)])
def test_threshold_sets_exit_code_in_every_report(run_compare, limit, exit_code):
    arguments = "int8.onnx", "--labels", "labels.npy", "--per-layer", "--min-sqnr-db", limit
    result = run_compare(*arguments, "--json", *REPORT_OPTIONS)
    document = parse_strict_json(result.stdout)
    expected = bnfold.compare(
        "float.onnx", "int8.onnx", data="images.npy", labels="labels.npy", per_layer=True, min_sqnr_db=limit
    )
    assert result.exit_code == document["exit_code"] == exit_code
    assert document["compare"] == expected.to_dict()
    assert document["provenance"]["providers"] == ["CPUExecutionProvider"]
    assert document["provenance"]["models"][1]["sha256"] == hashlib.sha256(Path("int8.onnx").read_bytes()).hexdigest()
    failed_cases = ElementTree.parse("report.xml").findall(".//testcase[failure]")
    assert [case.get("name") for case in failed_cases][1:] == ["logits"] * exit_code
    assert HtmlPage(Path("report.html").read_text()).tags.count("circle") == len(expected.layers)
    assert '["conv2", "clip2", "conv3"]' in run_compare(*arguments, "-v").stdout


def test_several_candidates_share_one_report(run_compare):
    arguments = "int8.onnx", "half.onnx", "--min-sqnr-db", 50
    result = run_compare(*arguments, *REPORT_OPTIONS)
    rows = [line.split() for line in result.stdout.splitlines()[1:3]]
    assert result.exit_code == 1
    assert [(*row[:2], row[-1]) for row in rows] == [("int8.onnx", "logits", "missed"), ("half.onnx", "logits", "met")]
    assert [suite.get("failures") for suite in ElementTree.parse("report.xml").getroot()] == ["2", "0"]
    assert {f"{row[2]} dB" for row in rows} <= set(HtmlPage(Path("report.html").read_text()).texts)
    document = parse_strict_json(run_compare(*arguments, "missing.onnx", "--json").stdout)
    assert [model["exit_code"] for model in document["models"]] == [1, 0, 2]


def test_invalid_labels_are_one_error_for_all_candidates(run_compare):
    np.save("labels.npy", [0])
    result = run_compare("int8.onnx", "half.onnx", "--labels", "labels.npy")
    assert (result.exit_code, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)


@pytest.mark.parametrize("candidates", [["int8.onnx"], ["half.onnx", "int8.onnx"]])
@pytest.mark.parametrize("filename", ["images.npy", "labels.npy", "int8.onnx"])
def test_report_never_overwrites_input(run_compare, candidates, filename):
    content = Path(filename).read_bytes()
    assert run_compare(*candidates, "--labels", "labels.npy", "--html", filename).exit_code == 2
    assert Path(filename).read_bytes() == content


def test_names_and_non_finite_metrics_stay_text(run_compare):
    name = UNSAFE_NAME.replace("\0", "")
    for path, offset in ("float.onnx", 0.0), ("int8.onnx", np.nan):
        g = GraphBuilder()
        onnx.save(g.model(g.Add(g.input(IMAGES.shape), offset, name=name, out=name)), path)
    for candidates in ["int8.onnx"], ["int8.onnx", "float.onnx"]:
        result = run_compare(*candidates, "--per-layer", "--min-sqnr-db", 0, *REPORT_OPTIONS)
        assert result.exit_code == 1
        assert "\\x1b" in result.stdout
        assert "svg" in HtmlPage(Path("report.html").read_text()).tags
        assert ElementTree.parse("report.xml").find(".//failure") is not None
    document = parse_strict_json(run_compare("int8.onnx", "--per-layer", "--json").stdout)
    assert document["compare"]["layers"][0]["nodes"] == [name]


def test_report_has_protocols_of_other_results():
    models = build_offset_model(0.0), build_offset_model(0.5)
    report = bnfold.compare(*models, data=np.eye(3, dtype=np.float32), per_layer=True, min_sqnr_db=10)
    assert pickle.loads(pickle.dumps(report)) == report
    assert not report
    assert report.to_dict()["ok"] is False
    assert "\n" not in repr(report)
    assert "table" in HtmlPage(report._repr_html_()).tags
