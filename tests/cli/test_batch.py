"""Several models in one command."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest

import bnfold
from bnfold.cli.batch import run_batch
from bnfold.cli.console import Console
from bnfold.cli.tasks import FoldTask
from bnfold.options import CheckConfig, FoldOptions, ReportOptions, Request
from bnfold.reports.model_report import ModelReport, get_exit_code
from bnfold.runtime.worker_client import WorkerClient
from tests.builder import build_wide_model
from tests.outputs import HtmlPage, parse_strict_json

pytestmark = pytest.mark.usefixtures("work_directory")


def copy_sample(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy("tabnet.onnx", name)


def read_files(root="."):
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def test_batch_reports_all_models_despite_invalid_file(cli):
    Path("bad.onnx").write_text("hello")
    process = cli("fold", "repvgg.onnx", "bad.onnx", "tabnet.onnx", "-o", "out", "--junit", "r.xml", "--html", "r.html")
    _, repvgg, bad, tabnet, totals, _, wrote = map(str.split, process.stdout.splitlines())
    assert repvgg[:5] + repvgg[-1:] == ["repvgg.onnx", "10", "10", "0", "4", "same"]
    assert (bad, tabnet[3]) == (["bad.onnx", "error"], "1")
    assert totals[:5] + totals[-2:] == ["3", "models", "16", "15", "1", "1", "failed"]
    assert wrote == ["Wrote", "2", "models", "into", "out"]
    assert process.exit_code == 2
    (error_line,) = process.stderr.splitlines()
    assert "bad.onnx" in error_line
    assert read_files("out")["tabnet.onnx"] == bnfold.inspect("tabnet.onnx").model.SerializeToString()
    assert [suite.get("errors") for suite in ElementTree.parse("r.xml").iter("testsuite")] == ["0", "1", "0"]
    assert {"1 of 3 models failed", error_line.removeprefix("error: ")} <= set(
        HtmlPage(Path("r.html").read_text()).texts
    )


def test_batch_json_matches_single_model_json(cli):
    names = ["tabnet.onnx", "missing.onnx", "yolo.onnx"]
    document = parse_strict_json(cli("inspect", *names, "--require-all", "--json").stdout)
    assert (document["ok"], document["exit_code"], document["error"]) == (False, 2, "2 of 3 models failed")
    for name, entry in zip(names, document["models"], strict=True):
        single_document = parse_strict_json(cli("inspect", name, "--require-all", "--json").stdout)
        assert entry | {"command": "inspect"} == single_document | {"model": name}


def test_batch_error_names_its_model(cli):
    process = cli("fold", "tabnet.onnx", "yolo.onnx", "--require-all", "-q")
    assert (process.exit_code, process.stdout) == (1, "")
    assert process.stderr.startswith("error: tabnet.onnx: ")
    assert [path.name for path in Path().glob("*.folded.onnx")] == ["yolo.folded.onnx"]


def test_batch_verbose_prints_each_summary(cli):
    assert cli("inspect", "tabnet.onnx", "yolo.onnx", "-v").stdout.count("Would fold") == 2


@pytest.mark.parametrize(
    ("severe_error", "minor_error"),
    [
        (bnfold.InternalError, bnfold.ModelError),
        (bnfold.ModelError, bnfold.MismatchError),
        (bnfold.MismatchError, bnfold.UnverifiedError),
    ],
)
def test_exit_code_is_most_severe(severe_error, minor_error):
    reports = [ModelReport("a", failure=minor_error("")), ModelReport("b", failure=severe_error("")), ModelReport("c")]
    assert get_exit_code(reports) == severe_error.exit_code


def test_batch_junit_cases_are_unique(cli):
    copy_sample("a.onnx")
    cli("fold", "a.onnx", "tabnet.onnx", "--junit", "r.xml")
    cases = [(case.get("classname"), case.get("name")) for case in ElementTree.parse("r.xml").iter("testcase")]
    assert len(set(cases)) == len(cases)


def test_directory_search_skips_hidden_and_folded_files(cli):
    copy_sample("in/a.onnx", "in/deep/b.ONNX", "in/.hidden/c.onnx", "in/._a.onnx", "in/notes.txt")
    for _ in range(2):
        assert cli("fold", "in", "--no-verify").exit_code == 0
    assert sorted(name for name in read_files("in") if "folded" in name) == ["a.folded.onnx", "deep/b.folded.onnx"]
    for _ in range(2):
        assert cli("fold", "in", "in/a.onnx", "-o", "in/out", "--no-verify").exit_code == 0
    assert sorted(read_files("in/out")) == ["a.onnx", "deep/b.ONNX"]


def test_directory_with_one_model_uses_batch_format(cli):
    copy_sample("in/a.onnx")
    assert len(parse_strict_json(cli("inspect", "in", "--json").stdout)["models"]) == 1


@pytest.mark.parametrize("second", ["model.onnx", "Model.onnx"])
def test_equal_filenames_keep_their_directories(cli, second):
    copy_sample("x/a/model.onnx", f"x/b/{second}")
    assert cli("fold", "x/a/model.onnx", "x/b", "-o", "out", "--no-verify").exit_code == 0
    assert sorted(read_files("out")) == ["a/model.onnx", f"b/{second}"]


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("tabnet.onnx tabnet.pb", bnfold.OutputError),
        ("tabnet.onnx yolo.onnx -o .", bnfold.OutputError),
        ("yolo.onnx link/tabnet.onnx -o .", bnfold.OutputError),
        ("tabnet.onnx out/external.onnx -o out/../out/new --html out/tabnet.onnx.data", bnfold.OutputError),
        ("tabnet.onnx other/external.onnx -o out", bnfold.OutputError),
        ("tabnet.onnx yolo.onnx -o wrong.onnx", bnfold.OutputError),
        ("tabnet.onnx yolo.onnx -o out --data out/yolo.onnx", bnfold.OutputError),
        ("tabnet.onnx yolo.onnx --junit yolo.onnx", bnfold.OutputError),
        ("tabnet.onnx yolo.onnx --samples 0", bnfold.UsageError),
        ("tabnet.onnx empty", bnfold.UsageError),
    ],
)
def test_batch_rejects_conflict_before_writing(cli, work_directory, arguments, expected_error, monkeypatch):
    copy_sample("tabnet.pb")
    for name in "out", "other", "empty", "link":
        (work_directory / name).mkdir()
    onnx.save(build_wide_model(), "out/external.onnx", save_as_external_data=True, location="tabnet.onnx.data")
    if "other" in arguments:  # as in a download cache, whose blobs are in out
        Path("out/external.onnx").rename("out/blob")
        Path("other/external.onnx").symlink_to("../out/blob")
        Path("other/tabnet.onnx.data").symlink_to("../out/tabnet.onnx.data")
    Path("link/tabnet.onnx").symlink_to("../tabnet.onnx")
    before = read_files()
    errors = []
    monkeypatch.setattr(Console, "print_error", lambda console, error: errors.append(type(error)))
    process = cli("fold", *arguments.split())
    assert (process.exit_code, process.stdout, errors) == (2, "", [expected_error])
    assert read_files() == before


def test_worker_crash_does_not_affect_next_model(cli, monkeypatch):
    call = WorkerClient.call

    def kill_worker_once(worker, *arguments):
        monkeypatch.setattr(WorkerClient, "call", call)
        worker.process.kill()
        return call(worker, *arguments)

    monkeypatch.setattr(WorkerClient, "call", kill_worker_once)
    document = parse_strict_json(cli("fold", "yolo.onnx", "tabnet.onnx", "--json").stdout)
    assert [model["exit_code"] for model in document["models"]] == [3, 0]


def test_batch_results_release_graph_and_rebuild_model():
    phases = []
    request = Request(CheckConfig(), ReportOptions(), lambda *phase: phases.append(phase), runs_models=False)
    options = FoldOptions(keep=(), adjacent_only=False, freeze_inputs=None, leftovers="keep", require_all=False)
    reports, _ = run_batch(request, [FoldTask(Path("yolo.onnx")), FoldTask(Path("tabnet.onnx"))], options)
    assert phases == [("Folding 1 of 2", 0), ("Folding 2 of 2", 0.5)]
    assert reports[0].outcome._load_model._model is None
    assert reports[0].outcome.model == bnfold.inspect("yolo.onnx").model


def test_batch_prints_table_if_report_is_unwritable(cli):
    arguments = "fold", "tabnet.onnx", "yolo.onnx", "-o", "out", "--no-verify", "--junit", "yolo.onnx/report.xml"
    process = cli(*arguments)
    assert (process.exit_code, process.stdout.splitlines()[-1]) == (2, "Wrote 2 models into out")
    assert "yolo.onnx/report.xml" in process.stderr
    document = parse_strict_json(cli(*arguments, "--json").stdout)
    assert (document["ok"], document["exit_code"], len(document["models"])) == (False, 2, 2)
    assert "yolo.onnx/report.xml" in document["error"]
