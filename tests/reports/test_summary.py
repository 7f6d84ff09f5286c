"""The rows of the summary."""

import dataclasses

import pytest

from bnfold import Balanced, Folded, Kept, Merged, Respelled, Result
from bnfold.reports import formatting, html_report, summary
from bnfold.reports.model_report import ModelReport
from bnfold.results import Changes
from tests.outputs import UNSAFE_NAME, HtmlPage

NORM = "BatchNormalization"


def make_result(**changes):
    records = {field.name: changes.get(field.name, []) for field in dataclasses.fields(Changes)}
    return Result(**records, size_before=2000, size_after=1000, output=None, check=None, _load_model=None)


def render_lines(verbose=False, **changes):
    return [f"{label} {line}".strip() for label, line in summary.iter_rows(make_result(**changes), verbose)]


def make_folded(op=NORM, how="backward", into=("conv",)):
    return Folded("norm", op, how, into)


@pytest.mark.parametrize(
    ("changes", "line"),
    [
        ({}, "Folded nothing: the model has no BatchNorm"),
        ({"merged": [Merged("a", ("b",))]}, "Folded no BatchNorm: the model has none"),
        ({"absorbed": [make_folded("Mul")]}, "Folded no BatchNorm: the model has none"),
        ({"folded": [make_folded()]}, "Folded 1 of 1 BatchNorm"),
        ({"respelled": [Respelled("n", "conv", "c", "r")]}, "Folded 0 of 1 BatchNorm"),
        ({"folded": [make_folded("Mul+Add")] * 2}, "Folded 2 of 2 BatchNorms, written as Mul and Add"),
        (
            {"folded": [make_folded()], "kept": [Kept("n", "Mul+Add", "c", "r")]},
            "Folded 1 of 2 BatchNorms, of which the model has 1 written as Mul and Add",
        ),
    ],
)
def test_folded_row_counts_batch_norms(changes, line):
    assert render_lines(**changes)[0] == line


def test_reasons_are_grouped_if_only_names_and_numbers_differ():
    reasons = [
        "the shift at Relu 'a' is 41.5",
        "the shift at Tanh 'b' is 41.5",
        "the shift at Relu 'c/it's' is 1e+03",
        "it uses each batch's mean, and the model's own is not known",
        "it uses each batch's variance, and the model's own is not known",
    ]
    kept = [Kept(f"n{index}", NORM, "blocked", reason) for index, reason in enumerate(reasons)]
    kept.append(Kept("n5", NORM, "other", reasons[0]))
    lines = render_lines(kept=kept)[1:-1]
    assert lines[0] == "Kept n0 [blocked]: the shift at Relu 'a' is 41.5 (and 1 more like it; see -v)"
    assert [line.split()[0] for line in lines[1:]] == ["n1", "n3", "n4", "n5"]
    assert len(render_lines(verbose=True, kept=kept)[1:-1]) == len(kept)


@pytest.mark.parametrize(
    "changes",
    [
        {"folded": [Folded(UNSAFE_NAME, NORM, "constant", ())]},
        {"absorbed": [Folded(UNSAFE_NAME, "Mul", "forward", ("conv",))]},
        {"kept": [Kept(UNSAFE_NAME, NORM, "code", "reason")]},
        {"respelled": [Respelled(UNSAFE_NAME, "mul-add", "code", "reason")]},
        {"merged": [Merged(UNSAFE_NAME, ("branch",))]},
        {"unmerged": [Kept(UNSAFE_NAME, "Add", "code", "reason")]},
        {"balanced": [Balanced(UNSAFE_NAME, 30.0, 2.0)]},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_every_record_appears_in_every_report(changes):
    (name,) = changes
    assert any(UNSAFE_NAME in line for line in render_lines(verbose=True, **changes))
    assert (
        formatting.escape_control_characters(UNSAFE_NAME)
        in HtmlPage(html_report.render_page(ModelReport("model", make_result(**changes)))).texts
    )
    assert UNSAFE_NAME in make_result(**changes).to_dict()[name][0].values()


def test_balanced_row_shows_maximum_ratios():
    balanced = [Balanced("a", 30.0, 2.0), Balanced("b", 4.0, 2.5)]
    assert "30.0 -> 2.5" in render_lines(balanced=balanced)[1]
    assert (
        "a: 30.0 to 2.0"
        in HtmlPage(html_report.render_page(ModelReport("model", make_result(balanced=balanced)))).texts
    )


def test_describe_destination_of_each_fold():
    assert "constant" in summary.describe_destination(make_folded(how="constant", into=()))
    assert "removed" in summary.describe_destination(make_folded(how="identity", into=()))
    assert (
        summary.describe_destination(make_folded(how="forward", into=tuple("abcde")))
        == "forward into a, b, c and 2 more"
    )


def test_format_size_chooses_unit():
    assert list(map(formatting.format_size, [999, 1000, 999_600, 3e9])) == ["999 B", "1.0 kB", "1.0 MB", "3.00 GB"]
