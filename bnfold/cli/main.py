"""The commands."""

import contextlib
from collections.abc import Iterator
from typing import Any

import click

from bnfold.cli import options, tasks
from bnfold.cli.batch import compare_candidates, run_batch
from bnfold.cli.console import Console, translate_stream_errors
from bnfold.cli.options import PATH, combine_decorators
from bnfold.context import open_pipeline
from bnfold.errors import UsageError
from bnfold.options import (
    THRESHOLD_RANGES,
    FoldOptions,
    Request,
    parse_check_config,
    parse_compare_options,
    parse_duration,
    parse_integer,
    parse_report_options,
)
from bnfold.reports.model_report import ModelReport
from bnfold.version import __version__


class _Command(click.Command):
    """A command that prints a JSON document for `--json` even if another option is invalid."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        as_json = "--json" in args
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            if as_json:
                from bnfold.reports.json_report import render_json

                click.echo(render_json(str(self.name), ModelReport("", failure=UsageError(error.format_message()))))
            raise


class _Group(click.Group):
    """A group that raises OutputError on a closed pipe. click would exit with 1, which means that models differ."""

    command_class = _Command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with translate_stream_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with translate_stream_errors():
            return super().invoke(ctx)


@click.group(
    cls=_Group,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110, "show_default": True},
    epilog="Example: bnfold fold model.onnx -o folded.onnx",
)
@click.version_option(__version__, prog_name="bnfold")
def main() -> None:
    """Fold BatchNorm out of ONNX models, and verify that they still compute the same.

    \b
    Exit codes: 0 success; 1 the models differ, or --require-all or a threshold is unmet;
    2 invalid usage or file; 3 could not be verified; 4 internal error.
    """


@main.command(epilog="Example: bnfold fold model.onnx -o folded.onnx --data samples.npz")
@options.model_arguments
@click.option(
    "-o", "--output", type=PATH, metavar="OUT", show_default="<stem>.folded.onnx, beside each model",
    help="The output file, or a directory for several models.",
)  # fmt: skip
@click.option("--verify/--no-verify", default=True, help="Check equivalence with the original before writing.")
@combine_decorators(options.fold_options, options.run_options, options.check_options)
@combine_decorators(options.report_options, options.console_options)
def fold(models: tuple[str, ...], output: str | None, verify: bool, **keywords: Any) -> None:
    """Fold, verify and write models. Each MODEL is a file, or a directory to search for .onnx files."""
    fold_options = _pop_fold_options(keywords)
    with _open_request("fold", keywords, runs_models=verify) as (console, request):
        fold_tasks = tasks.plan_fold_tasks(models, output)
        if tasks.is_batch(models):
            console.set_batch_reports(*run_batch(request, fold_tasks, fold_options))
        else:
            with open_pipeline(request) as pipeline:
                console.set_report(pipeline.fold(*fold_tasks[0], fold_options))


@main.command(epilog="Example: bnfold inspect model.onnx -v")
@combine_decorators(options.model_arguments, options.fold_options, options.report_options, options.console_options)
def inspect(models: tuple[str, ...], **keywords: Any) -> None:
    """Show what would be folded, and what would remain and why. Each MODEL is a file or a directory."""
    fold_options = _pop_fold_options(keywords)
    with _open_request("inspect", keywords, runs_models=False) as (console, request):
        if tasks.is_batch(models):
            console.set_batch_reports(*run_batch(request, tasks.plan_inspect_tasks(models), fold_options))
        else:
            with open_pipeline(request) as pipeline:
                console.set_report(pipeline.inspect(models[0], fold_options))


@main.command(epilog="Example: bnfold check model.onnx optimized.onnx --shape batch=4")
@combine_decorators(options.pair_arguments, options.run_options, options.check_options)
@combine_decorators(options.report_options, options.console_options)
def check(original: str, folded: str, **keywords: Any) -> None:
    """Check whether two models are equivalent."""
    with _open_request("check", keywords) as (console, request), open_pipeline(request) as pipeline:
        console.set_report(pipeline.check(original, folded))


@main.command(epilog="Example: bnfold compare folded.onnx int8.onnx --data images.npy --per-layer --min-sqnr-db 25")
@click.argument("reference", type=PATH)
@click.argument("candidates", metavar="CANDIDATE...", type=PATH, nargs=-1, required=True)
@combine_decorators(options.session_options, options.compare_options, options.by_position_option)
@combine_decorators(options.report_options, options.console_options)
def compare(
    reference: str, candidates: tuple[str, ...], data: Any, labels: str | None, per_layer: bool, **keywords: Any
) -> None:
    """Measure the error of int8 or float16 conversions on your data, at the outputs and per layer."""
    thresholds = {name: keywords.pop(name) for name in THRESHOLD_RANGES}
    with _open_request("compare", keywords) as (console, request):
        compare_options, items = parse_compare_options(request.config, data, labels, per_layer, thresholds)
        if len(candidates) > 1:
            console.set_batch_reports(*compare_candidates(request, reference, candidates, compare_options, (*items,)))
        else:
            with open_pipeline(request) as pipeline:
                console.set_report(pipeline.compare(reference, candidates[0], compare_options, items))


@main.command(epilog="Example: bnfold bench model.onnx folded.onnx --threads 1")
@click.option("--seconds", default=3.0, metavar="X", help="The duration of the measurement on each provider.")
@click.option("--threads", default=0, metavar="N", help="Intra-op threads. With 0, onnxruntime chooses.")
@combine_decorators(options.pair_arguments, options.run_options, options.console_options)
def bench(original: str, folded: str, seconds: float, threads: int, **keywords: Any) -> None:
    """Time two models in alternation."""
    with _open_request("bench", keywords) as (console, request), open_pipeline(request) as pipeline:
        seconds, threads = parse_duration("seconds", seconds), parse_integer("threads", threads, minimum=0)
        console.set_report(pipeline.bench(original, folded, seconds, threads))


def _pop_fold_options(keywords: dict[str, Any]) -> FoldOptions:
    """click has validated these options."""
    return FoldOptions(*map(keywords.pop, FoldOptions._fields))


@contextlib.contextmanager
def _open_request(
    command: str, keywords: dict[str, Any], runs_models: bool = True
) -> Iterator[tuple[Console, Request]]:
    """Parse the shared options in `keywords`. On exit, the console prints the report and ends the process."""
    console = Console(command, keywords.pop("as_json"), keywords.pop("verbose"), keywords.pop("quiet"))
    with console.run_command() as progress:
        reports = parse_report_options(keywords.pop("junit", None), keywords.pop("html", None), console.as_json)
        by_position = keywords.pop("by_position", False)
        config = parse_check_config(keywords, by_position=by_position, verify=runs_models)
        yield console, Request(config._replace(fail_fast=not console.verbosity), reports, progress, runs_models)
