"""The click options that several commands share, in groups that match the API's keywords."""

from collections.abc import Callable
from typing import Any

import click

from bnfold import input_options
from bnfold.errors import UsageError
from bnfold.options import DEFAULT_TIMEOUT

type Decorator = Callable[[Any], Any]

PATH = click.Path(readable=False)  # enables shell completion; bnfold validates the path itself


def combine_decorators(*decorators: Decorator) -> Decorator:
    def decorator(command: Any) -> Any:
        for apply_decorator in reversed(decorators):
            command = apply_decorator(command)
        return command

    return decorator


def _create_callback(parse: Callable[[tuple[str, ...]], Any]) -> Callable[..., Any]:
    """Adapt `parse` for click, which reports a UsageError under the option's name."""

    def parse_values(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> Any:
        try:
            return parse(values)
        except UsageError as error:
            raise click.BadParameter(str(error)) from None

    return parse_values


fold_options = combine_decorators(
    click.option("--keep", multiple=True, metavar="GLOB", help="Do not modify the matching nodes. Repeatable."),
    click.option("--adjacent-only", is_flag=True, help="Fold only into the directly preceding layer."),
    click.option(
        "--freeze-inputs/--no-freeze-inputs", default=None, show_default="only if all weights are",
        help="Treat weights that are also graph inputs as constants.",
    ),
    click.option(
        "--leftovers", type=click.Choice(["keep", "conv", "mul-add"]), default="keep",
        help="What replaces a BatchNorm that cannot be folded.",
    ),
    click.option(
        "--balance", type=click.Choice(["merged", "all", "off"]), default="merged",
        help="Which layers get their channel ranges equalized, exactly, for int8.",
    ),
    click.option("--require-all", is_flag=True, help="Exit 1 and write no model if a BatchNorm would remain."),
)  # fmt: skip

session_options = combine_decorators(
    click.option(
        "--provider", "providers", multiple=True, metavar="NAME", default=["cpu"],
        help="The execution provider: cpu, cuda or another of onnxruntime's. Repeatable.",
    ),
    click.option(
        "--data", multiple=True, type=PATH, callback=lambda context, parameter, values: values or None,
        help="Inputs: .npz, .npy, NAME=file.npy, a directory of those or a test_data_set. Repeatable.",
    ),
    click.option(
        "--custom-ops", multiple=True, type=PATH, metavar="LIB", help="A library of custom operators. Repeatable."
    ),
    click.option("--timeout", default=DEFAULT_TIMEOUT, metavar="SECONDS", help="The time limit for one inference."),
)  # fmt: skip

run_options = combine_decorators(
    session_options,
    click.option(
        "--shape", "shapes", multiple=True, metavar="NAME=1,3,224,224",
        callback=_create_callback(input_options.parse_shape_options),
        help="The shape of a generated input, or a dynamic dimension as in batch=5. Repeatable.",
    ),
    click.option(
        "--input-range", "input_ranges", multiple=True, metavar="NAME=0,255",
        callback=_create_callback(input_options.parse_input_range_options),
        help="The bounds of a generated input. Repeatable.",
    ),
    click.option("--seed", default=0, metavar="N", help="The seed of generated inputs."),
)  # fmt: skip

check_options = combine_decorators(
    click.option("--samples", type=int, metavar="N", show_default="1, or all of --data", help="The sample count."),
    click.option("--rtol", type=float, metavar="X", help="Relative tolerance of the outputs, as in numpy.allclose."),
    click.option("--atol", type=float, metavar="X", help="Absolute tolerance of the outputs, as in numpy.allclose."),
)

compare_options = combine_decorators(
    click.option("--labels", type=PATH, help="The class index of each example: an .npy or .npz file."),
    click.option("--per-layer", is_flag=True, help="Rank the layers by their own error, and count overflows."),
    click.option("--min-sqnr-db", type=float, metavar="DB", help="Exit 1 if an output's SQNR is lower."),
    click.option("--min-cosine-similarity", type=float, metavar="X", help="Exit 1 if an output's is lower."),
    click.option("--min-top1-agreement", type=float, metavar="X", help="Exit 1 if a smaller fraction agrees."),
    click.option("--max-top1-drop", type=float, metavar="X", help="Exit 1 if accuracy falls more; 0.01 is one point."),
)

report_options = combine_decorators(
    click.option("--junit", type=PATH, metavar="FILE", help="Write a JUnit XML report."),
    click.option("--html", type=PATH, metavar="FILE", help="Write a self-contained HTML report."),
)

console_options = combine_decorators(
    click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else."),
    click.option(
        "-v", "--verbose", count=True, show_default=False,
        help="List every fold, reason and comparison. With -vv, also log each step.",
    ),
    click.option("-q", "--quiet", is_flag=True, help="Print only errors."),
)  # fmt: skip

model_arguments = click.argument("models", metavar="MODEL...", type=PATH, nargs=-1, required=True)

by_position_option = click.option(
    "--by-position", is_flag=True, help="Pair inputs and outputs by position, not by name."
)

pair_arguments = combine_decorators(
    click.argument("original", type=PATH),
    click.argument("folded", type=PATH),
    by_position_option,
)
