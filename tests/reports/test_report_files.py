"""The JUnit and HTML reports on one model or pair."""

from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import bnfold
from bnfold.reports.junit_report import render_junit
from bnfold.reports.model_report import ModelReport
from bnfold.weight_spread import compute_weight_spreads
from tests.builder import build_model
from tests.outputs import UNSAFE_NAME, HtmlPage, parse_strict_json

pytestmark = pytest.mark.usefixtures("work_directory")


@pytest.mark.parametrize(
    ("arguments", "nonzero_count"),
    [
        ("fold yolo.onnx", None),
        ("check yolo.onnx wrong.onnx", "failures"),
        ("fold tabnet.onnx --require-all", "failures"),
        ("inspect tabnet.onnx --require-all", "failures"),
        ("fold yolo.onnx --provider abacus", "errors"),
    ],
)
def test_reports_are_written_for_every_verdict(cli, work_directory, arguments, nonzero_count):
    cli(*arguments.split(), "--junit", "reports/r.xml", "--html", "reports/r.html")
    suite = ElementTree.parse("reports/r.xml").find("testsuite")
    assert int(suite.get("tests")) == len(suite.findall("testcase")) > 0
    assert [kind for kind in ("failures", "errors") if int(suite.get(kind))] == [nonzero_count] * bool(nonzero_count)
    assert ('<header class="same">' in (work_directory / "reports/r.html").read_text()) == (nonzero_count is None)


def test_html_report_on_signature_mismatch(cli, work_directory):
    onnx.save(build_model(lambda g: g.conv()), "other.onnx")
    assert cli("check", "yolo.onnx", "other.onnx", "--html", "r.html").exit_code == 1
    assert '<header class="different">' in (work_directory / "r.html").read_text()


def test_failure_removes_stale_reports(cli, work_directory):
    for model, exists in ("yolo.onnx", True), ("missing.onnx", False):
        cli("fold", model, "--junit", "r.xml", "--html", "r.html")
        assert [(work_directory / name).exists() for name in ("r.xml", "r.html")] == [exists] * 2


def test_names_are_escaped_in_every_report(cli, work_directory):
    def build_graph(g):
        return g.Tanh(
            g.bn(
                g.Tanh(g.bn(g.conv(name=UNSAFE_NAME + "c"), name=UNSAFE_NAME, out=UNSAFE_NAME)), name=UNSAFE_NAME + "k"
            )
        )

    onnx.save(build_model(build_graph), "m.onnx")
    shown = cli("fold", "m.onnx", "-v", "--junit", "r.xml", "--html", "r.html").output
    assert "<script>alert(1)</script>\\x1b[31m\\x00\\n" in shown
    assert shown.replace("\n", "").isprintable()
    assert parse_strict_json(cli("inspect", "m.onnx", "--json").stdout)["folded"][0]["node"] == UNSAFE_NAME
    assert any(case.get("name").startswith("<script>") for case in ElementTree.parse("r.xml").iter("testcase"))
    page = HtmlPage((work_directory / "r.html").read_text())
    assert page.tags.count("svg") == 2
    assert any(text.startswith("<script>") for text in page.texts)


def test_junit_failure_has_message_as_text(cli):
    cli("check", "yolo.onnx", "wrong.onnx", "--junit", "r.xml")
    failures = list(ElementTree.parse("r.xml").iter("failure"))
    assert failures
    assert all(failure.text == failure.get("message") for failure in failures)


def test_failure_keeps_unrelated_file(cli, work_directory):
    (work_directory / "r.xml").write_text("mine")
    cli("fold", "missing.onnx", "--junit", "r.xml")
    assert (work_directory / "r.xml").read_text() == "mine"


@pytest.mark.parametrize("name", ["loop", "loop/r.html", "r" * 300])
def test_unwritable_report_prevents_output(cli, work_directory, name):
    (work_directory / "loop").symlink_to("loop")
    process = cli("fold", "yolo.onnx", "-o", "out.onnx", "--html", name)
    assert (process.exit_code, process.stderr.count("\n"), (work_directory / "out.onnx").exists()) == (2, 1, False)


def test_weight_spread_before_and_after():
    ones = np.ones(4, np.float32)
    model = build_model(
        lambda g: g.bn(g.Conv(g.input(), np.ones((4, 4, 1, 1), np.float32)), gamma=np.float32([1, 1, 1, 8]), var=ones)
    )
    (spread,) = compute_weight_spreads(model, bnfold.inspect(model).model)
    assert (spread.before, spread.after) == (1, pytest.approx(8))


def test_junit_cases_have_unique_names_and_time():
    kept = [SimpleNamespace(node=name, reason="") for name in ("bn", "bn", "bn (2)", "bn")]
    entry = ModelReport("model", failure=bnfold.UnfoldedError("", SimpleNamespace(kept=kept)))
    root = ElementTree.fromstring(render_junit([entry]))
    assert [case.get("name") for case in root.iter("testcase")] == ["bn", "bn (2)", "bn (2) (2)", "bn (3)", "model"]
    assert {element.get("time") for element in root.iter() if element.tag.startswith("test")} == {"0"}
