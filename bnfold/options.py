"""Validation of the API's arguments. This module imports neither numpy nor onnx."""

import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict, get_args

from bnfold import input_options
from bnfold.errors import UsageError
from bnfold.storage.paths import make_absolute

PathLike = str | os.PathLike[str]
Leftovers = Literal["keep", "conv", "mul-add"]
Balance = Literal["merged", "all", "off"]
Progress = Callable[[str, float], None]  # called with the name of a phase and the completed fraction of it
Shapes = Mapping[str, int | Sequence[int]]

DEFAULT_TIMEOUT = 60.0  # seconds for one inference
_NUMPY_RTOL, _NUMPY_ATOL = 1e-5, 1e-8
THRESHOLD_RANGES = {
    "min_sqnr_db": (-math.inf, math.inf),
    "min_cosine_similarity": (-1, 1),
    "min_top1_agreement": (0, 1),
    "max_top1_drop": (-1, 1),
}


class RunOptions(TypedDict, total=False):
    """The keywords of every function that runs models."""

    providers: str | Sequence[str]
    data: Any
    shapes: Shapes | Sequence[Shapes] | None
    input_ranges: Mapping[str, tuple[float, float]] | None
    seed: int
    custom_ops: PathLike | Sequence[PathLike] | None
    timeout: float


class CheckOptions(RunOptions, total=False):
    """The keywords of every function that checks equivalence."""

    samples: int | None
    rtol: float | None
    atol: float | None


class CompareOptions(NamedTuple):
    """The validated keywords of `bnfold.compare`, apart from those of the CheckConfig and the data."""

    labels: input_options.DataItem
    per_layer: bool
    thresholds: Mapping[str, float]  # those that were given, by keyword


class FoldOptions(NamedTuple):
    """The validated keywords that control rewriting. `bnfold.fold` documents them."""

    keep: Sequence[str]
    adjacent_only: bool
    freeze_inputs: bool | None  # None: only if the model lists all its initializers as inputs
    leftovers: Leftovers
    require_all: bool
    balance: Balance = "merged"


class CheckConfig(NamedTuple):
    """Validated `CheckOptions`, as they are sent to the worker process."""

    providers: Sequence[str] = ("cpu",)
    data: input_options.SuppliedData = input_options.SuppliedData()
    shapes: Sequence[input_options.ShapeOverrides] = ()
    input_ranges: input_options.InputRanges = {}  # noqa: RUF012 - a Mapping is not modified
    seed: int = 0
    custom_ops: Sequence[str] = ()
    samples: int | None = None
    tolerances: tuple[float, float] | None = None  # the caller's rtol and atol
    timeout: float = DEFAULT_TIMEOUT
    by_position: bool = False
    fail_fast: bool = True  # stop at the first site that fails

    @property
    def cpu_only(self) -> bool:
        return all(name.lower() in ("cpu", "cpuexecutionprovider") for name in self.providers)

    @property
    def requires_run(self) -> bool:
        """Whether the caller named inputs, a library or a provider, which are exercised even on an unchanged model."""
        has_inputs = self.data.items or self.shapes or self.input_ranges or self.samples
        return bool(has_inputs or self.custom_ops) or not self.cpu_only


class ReportOptions(NamedTuple):
    """The requested reports: the paths of two files, and whether JSON is printed."""

    junit: Path | None = None
    html: Path | None = None
    json: bool = False


def ignore_progress(phase: str, fraction: float) -> None:
    """The default `progress` callback."""


class Request(NamedTuple):
    """The arguments that all commands share. Without `runs_models`, no worker process is started."""

    config: CheckConfig
    reports: ReportOptions
    progress: Progress
    runs_models: bool = True


def parse_fold_options(
    keep: str | Sequence[str],
    adjacent_only: bool,
    freeze_inputs: bool | None,
    leftovers: Leftovers,
    require_all: bool,
    balance: Balance,
) -> FoldOptions:
    if leftovers not in get_args(Leftovers):
        raise UsageError(f"leftovers must be one of {get_args(Leftovers)}, got {leftovers!r}")
    if balance not in get_args(Balance):
        raise UsageError(f"balance must be one of {get_args(Balance)}, got {balance!r}")
    return FoldOptions(_parse_strings("keep", keep), adjacent_only, freeze_inputs, leftovers, require_all, balance)


def parse_check_config(
    options: Mapping[str, Any], accepted: Any = CheckOptions, by_position: bool = False, verify: bool = True
) -> CheckConfig:
    """Validate `options`, whose keys must be those of the TypedDict `accepted`."""
    if unknown := set(options) - set(accepted.__annotations__):
        raise UsageError(f"unknown option '{min(unknown)}'; the options for running are {[*accepted.__annotations__]}")
    samples = None if options.get("samples") is None else parse_integer("samples", options["samples"], minimum=1)
    libraries = [_parse_path("custom_ops", path) for path in _as_list(options.get("custom_ops"))]
    config = CheckConfig(
        providers=tuple(dict.fromkeys(_parse_strings("providers", options.get("providers")) or ["cpu"])),
        data=input_options.parse_data(options.get("data"), samples),
        shapes=input_options.parse_shapes(options.get("shapes")),
        input_ranges=input_options.parse_input_ranges(options.get("input_ranges")),
        seed=parse_integer("seed", options.get("seed", 0), minimum=0),
        custom_ops=tuple(str(make_absolute(path)) for path in libraries),
        samples=samples,
        tolerances=_parse_tolerances(options.get("rtol"), options.get("atol")),
        timeout=parse_duration("timeout", options.get("timeout", DEFAULT_TIMEOUT), allow_infinity=True),
        by_position=by_position,
    )
    if config.data.items and config.shapes:
        raise UsageError("--shape cannot be combined with --data, which determines the shapes")
    if not (verify or config.cpu_only):
        raise UsageError("--provider cannot be combined with --no-verify, which runs no model")
    return config


def parse_compare_options(
    config: CheckConfig, data: Any, labels: Any, per_layer: bool, thresholds: Mapping[str, Any]
) -> tuple[CompareOptions, Iterable[input_options.DataItem]]:
    """Return the options and all items of `data`. `thresholds` has the keys of THRESHOLD_RANGES."""
    if data is None:
        raise UsageError("compare needs --data: quantization error on random inputs says nothing about real ones")
    if len(config.providers) > 1:
        raise UsageError(f"compare takes one provider, got {list(config.providers)}")
    limits = {name: value for name, value in thresholds.items() if value is not None}
    for name, value in limits.items():
        low, high = THRESHOLD_RANGES[name]
        if not (isinstance(value, numbers.Real) and math.isfinite(value) and low <= float(value) <= high):
            raise UsageError(f"{name} must be a finite number in [{low}, {high}], got {value!r}")
    limits = {name: float(value) for name, value in limits.items()}
    return CompareOptions(input_options.parse_labels(labels), per_layer, limits), input_options.stream_data(data)


def parse_report_options(junit: PathLike | None, html: PathLike | None, json: bool = False) -> ReportOptions:
    return ReportOptions(parse_output_path("junit", junit), parse_output_path("html", html), json)


def parse_output_path(parameter: str, path: PathLike | None) -> Path | None:
    if path is None:
        return None
    if has_trailing_slash(_parse_path(parameter, path)):
        raise UsageError(f"{parameter} must be a file, got the directory {os.fspath(path)}")
    return Path(path)


def has_trailing_slash(path: PathLike) -> bool:
    """Return whether `path` names a directory by its last character, which pathlib would strip."""
    return os.fspath(path).endswith(("/", os.sep))


def parse_integer(parameter: str, value: Any, minimum: int) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise UsageError(f"{parameter} must be an integer >= {minimum}, got {value!r}")
    return int(value)


def parse_duration(parameter: str, value: Any, allow_infinity: bool = False) -> float:
    if not (isinstance(value, numbers.Real) and float(value) > 0 and (allow_infinity or math.isfinite(value))):
        raise UsageError(f"{parameter} must be a number of seconds > 0, got {value!r}")
    return float(value)


def _parse_tolerances(rtol: Any, atol: Any) -> tuple[float, float] | None:
    """Return None if both are None. Otherwise the omitted one has numpy's default."""
    if rtol is None and atol is None:
        return None
    if not all(value is None or (isinstance(value, numbers.Real) and float(value) >= 0) for value in (rtol, atol)):
        raise UsageError(f"rtol and atol must be numbers >= 0, got {rtol!r} and {atol!r}")
    return _NUMPY_RTOL if rtol is None else float(rtol), _NUMPY_ATOL if atol is None else float(atol)


def _parse_path(parameter: str, value: Any) -> PathLike:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{parameter} must be a path, got {value!r}")
    return value


def _parse_strings(parameter: str, value: Any) -> list[str]:
    strings = _as_list(value)
    if not all(isinstance(item, str) for item in strings):
        raise UsageError(f"{parameter} must be a string or a list of strings, got {value!r}")
    return strings


def _as_list(value: Any) -> list[Any]:
    """Convert None, a single item or an iterable of items to a list."""
    if value is None:
        return []
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        return [value]
    return list(value)
