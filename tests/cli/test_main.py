"""The command line, on one model or pair."""

import onnx
import pytest
from click.shell_completion import ShellComplete

from bnfold.cli.main import main
from tests.builder import build_model
from tests.outputs import parse_strict_json

pytestmark = pytest.mark.usefixtures("work_directory")


def test_fold_prints_summary_rows(cli, work_directory):
    process = cli("fold", "tabnet.onnx")
    assert [line.split()[0] for line in process.stdout.splitlines()] == [
        "Folded",
        "Kept",
        "Size",
        "Same",
        "Compared",
        "Inputs",
        "Wrote",
    ]
    assert "5 of 6 BatchNorms" in process.stdout
    assert "CPUExecutionProvider" in process.stdout
    assert (process.exit_code, process.stderr, (work_directory / "tabnet.folded.onnx").exists()) == (0, "", True)


def test_verbose_and_quiet(cli):
    assert cli("fold", "tabnet.onnx", "-v").stdout.count("backward into") == 5
    assert cli("fold", "tabnet.onnx", "-q").output == ""


@pytest.mark.parametrize(
    ("code", "arguments"),
    [
        (0, "inspect repvgg.onnx --require-all"),
        (0, "check yolo.onnx yolo.onnx --shape images=3,1,8,8 --samples 2"),
        (0, "bench yolo.onnx wrong.onnx --seconds 0.05"),
        (1, "inspect tabnet.onnx --require-all"),
        (1, "fold tabnet.onnx --require-all"),
        (1, "check yolo.onnx wrong.onnx"),
        (2, "fold missing.onnx"),
        (2, "fold yolo.onnx -o ."),
        (2, "fold yolo.onnx --html directory/"),
        (2, "fold yolo.onnx --balance some"),
        (2, "fold yolo.onnx -o wrong.onnx --data wrong.onnx"),
        (3, "fold yolo.onnx -o new/directory/out.onnx --provider abacus"),
        (2, "fold yolo.onnx --shape images=1,2,3"),
        (2, "fold yolo.onnx --shape images=wide"),
        (2, "fold yolo.onnx --no-verify --provider cuda"),
        (2, "fold yolo.onnx --no-such-option"),
        (3, "fold yolo.onnx --provider abacus"),
        (3, "check yolo.onnx yolo.onnx --provider abacus"),
        (3, "bench yolo.onnx yolo.onnx --provider abacus"),
    ],
)
def test_exit_codes_and_json(cli, work_directory, code, arguments):
    before = sorted(work_directory.iterdir())
    process, plain = cli(*arguments.split(), "--json"), cli(*arguments.split())
    document = parse_strict_json(process.stdout)
    assert process.exit_code == plain.exit_code == document["exit_code"] == code
    assert document["ok"] == (document["error"] is None) == (code == 0) == (plain.stderr == "")
    assert sorted(work_directory.iterdir()) == before


def test_fold_json_keys(cli):
    document = parse_strict_json(cli("fold", "repvgg.onnx", "-o", "out.onnx", "--json").stdout)
    assert (len(document["folded"]), len(document["merged"]), document["output"]) == (10, 4, "out.onnx")
    assert document["check"]["inputs"] == {"images": [3, 1, 8, 8]}
    assert set(document["check"]["runs"][0]["sites"][0]) == {
        "tensor",
        "channel",
        "error",
        "tolerance",
        "difference",
        "ok",
        "mismatch",
        "probe",
        "original_nodes",
        "candidate_nodes",
        "attribute_differences",
        "remark",
        "method",
        "allowance",
    }


def test_double_verbose_shows_debug_log(cli):
    assert "BatchNormalization" in cli("inspect", "tabnet.onnx", "-vv").stderr
    assert cli("inspect", "tabnet.onnx", "-v").stderr == ""


@pytest.mark.parametrize("output", ["new/", "old"])
def test_single_model_output_directory(cli, work_directory, output):
    (work_directory / "old").mkdir()
    assert cli("fold", "yolo.onnx", "-o", output).stdout.split()[0] == "Folded"
    assert (work_directory / output / "yolo.onnx").is_file()


@pytest.mark.parametrize("command", sorted(main.commands))
def test_help_shows_defaults_and_example(cli, command):
    help_text = cli(command, "--help").stdout
    assert "[default:" in help_text
    assert f"Example: bnfold {command} " in help_text


@pytest.mark.parametrize("arguments", ["fold", "fold a.onnx -o", "check a.onnx", "check a.onnx b.onnx --data"])
def test_shell_completion_completes_paths(arguments):
    completions = ShellComplete(main, {}, "bnfold", "_BNFOLD_COMPLETE").get_completions(arguments.split(), "y")
    assert [completion.type for completion in completions] == ["file"]


def test_check_without_comparisons_prints_only_error(cli):
    onnx.save(build_model(lambda g: g.conv()), "other.onnx")
    process = cli("check", "yolo.onnx", "other.onnx")
    assert (process.exit_code, process.stdout) == (1, "")
