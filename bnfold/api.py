"""The public functions. docs/api.md is their reference."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

from bnfold.accuracy_results import AccuracyReport
from bnfold.check_results import Check
from bnfold.context import open_pipeline
from bnfold.errors import BnfoldError
from bnfold.model_source import ModelSource, convert_ir_model
from bnfold.options import (
    DEFAULT_TIMEOUT,
    Balance,
    CheckConfig,
    CheckOptions,
    Leftovers,
    PathLike,
    Progress,
    ReportOptions,
    Request,
    RunOptions,
    ignore_progress,
    parse_check_config,
    parse_compare_options,
    parse_duration,
    parse_fold_options,
    parse_integer,
    parse_output_path,
    parse_report_options,
)
from bnfold.results import Bench, Result

type Function = Callable[..., Any]


def fold(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    verify: bool = True,
    keep: str | Sequence[str] = (),
    adjacent_only: bool = False,
    freeze_inputs: bool | None = None,
    leftovers: Leftovers = "keep",
    balance: Balance = "merged",
    require_all: bool = False,
    junit: PathLike | None = None,
    html: PathLike | None = None,
    progress: Progress = ignore_progress,
    **run_options: Unpack[CheckOptions],
) -> Result:
    """Fold the BatchNorms of a model into its layers, verify the result, and write it.

    Args:
        model: A path, bytes, an onnx.ModelProto, an onnx_ir.Model or a torch.onnx.ONNXProgram, as in every function.
            It is not modified. With a path the weights stay on disk.
        output: The file to write, which may be `model` itself. If omitted, use `result.model`.
        verify: Whether to compare the result with the original, in onnxruntime.
        keep: Glob patterns, such as "head/*", for the names of nodes that must not be modified.
        adjacent_only: Fold a BatchNorm only into the layer that directly precedes it.
        freeze_inputs: Whether weights that are also listed as graph inputs count as constants. By default they do
            if all weights are listed, as old exporters did; those that the folds used are then unlisted.
        leftovers: Whether a BatchNorm that cannot be folded remains ("keep"), or is replaced by a depthwise
            convolution ("conv") or by Mul and Add ("mul-add").
        balance: Which layers get an exact channel rescaling that reduces int8 quantization error: those that were
            "merged" from several branches, "all" of them, or none ("off").
        require_all: Raise UnfoldedError if a BatchNorm would remain.
        junit: A file for a JUnit XML report, which is written whatever the verdict.
        html: A file for a self-contained HTML report, which is written whatever the verdict.
        progress: A function that is called periodically with the name of a phase and its completed fraction.
        providers: The execution provider: "cpu" (the default), "cuda" or another of onnxruntime's, or a list of them.
        data: Inputs to use instead of random ones: an array or a tensor, a tuple or a dict of them, a .npy or
            .npz file or a directory of those, or any iterable of such samples.
        shapes: The shapes of generated inputs, as in {"images": (1, 3, 224, 224)}, or dynamic sizes, as in
            {"batch": 5}. A list of such dicts requests one run with each.
        input_ranges: The inclusive bounds of generated inputs, as in {"images": (0, 255)}.
        samples: The number of samples to run: by default one, or all of `data`.
        seed: The seed of generated inputs.
        rtol: With this or `atol`, the outputs must satisfy numpy.allclose.
        atol: See `rtol`.
        timeout: The time limit for one inference, in seconds.
        custom_ops: A shared library of onnxruntime custom operators, or a list of them.

    Returns:
        What was folded and what was kept, the verdict, and the folded model.

    Raises:
        BnfoldError: No model was written. MismatchError, UnverifiedError and UnfoldedError hold the `result`.
    """
    config = parse_check_config(run_options, verify=verify)
    options = parse_fold_options(keep, adjacent_only, freeze_inputs, leftovers, require_all, balance)
    output_path = parse_output_path("output", output)
    with open_pipeline(Request(config, parse_report_options(junit, html), progress, verify)) as pipeline:
        return pipeline.fold(convert_ir_model(model), output_path, options).unwrap()


def inspect(
    model: ModelSource,
    *,
    keep: str | Sequence[str] = (),
    adjacent_only: bool = False,
    freeze_inputs: bool | None = None,
    leftovers: Leftovers = "keep",
    balance: Balance = "merged",
    require_all: bool = False,
    junit: PathLike | None = None,
    html: PathLike | None = None,
    progress: Progress = ignore_progress,
) -> Result:
    """Report what `fold` would do, and why any BatchNorm would remain. No model is run or written.

    Args:
        model: A path, bytes or an onnx.ModelProto.
        keep: Glob patterns, such as "head/*", for the names of nodes that must not be modified.
        adjacent_only: Fold a BatchNorm only into the layer that directly precedes it.
        freeze_inputs: Whether weights that are also graph inputs count as constants. By default: if all are.
        leftovers: A BatchNorm that cannot fold stays ("keep"), or becomes a "conv" or a "mul-add".
        balance: Which layers have their channels rescaled for int8: the "merged" ones, "all", or none ("off").
        require_all: Raise UnfoldedError, which holds the `result`, if a BatchNorm would remain.
        junit: A file for a JUnit XML report.
        html: A file for a self-contained HTML report.
        progress: A function that is called periodically with the name of a phase and its completed fraction.
    """
    options = parse_fold_options(keep, adjacent_only, freeze_inputs, leftovers, require_all, balance)
    request = Request(CheckConfig(), parse_report_options(junit, html), progress, runs_models=False)
    with open_pipeline(request) as pipeline:
        return pipeline.inspect(convert_ir_model(model), options).unwrap()


def check(
    original: ModelSource | Function,
    folded: ModelSource,
    *,
    by_position: bool = False,
    junit: PathLike | None = None,
    html: PathLike | None = None,
    progress: Progress = ignore_progress,
    **run_options: Unpack[CheckOptions],
) -> Check:
    """Check whether two models are equivalent.

    Args:
        original: A path, bytes or an onnx.ModelProto; or the function or torch module that was exported.
        folded: A path, bytes or an onnx.ModelProto. It may come from any tool.
        by_position: Pair inputs and outputs by position, not by name. A fixed size may then stand for a dynamic one.
        junit: A file for a JUnit XML report, which is written whatever the verdict.
        html: A file for a self-contained HTML report, which is written whatever the verdict.
        progress: A function that is called periodically with the name of a phase and its completed fraction.
        providers: The execution provider: "cpu" (the default), "cuda" or another of onnxruntime's, or a list of them.
        data: Inputs to use instead of random ones: arrays or tensors, tuples or dicts of them, files, or an iterable.
        shapes: Generated inputs' shapes, or dynamic sizes, by name. A list of such dicts is one run with each.
        input_ranges: The inclusive bounds of generated inputs, as in {"images": (0, 255)}.
        samples: The number of samples to run: by default one, or all of `data`.
        seed: The seed of generated inputs.
        rtol: With this or `atol`, the outputs must satisfy numpy.allclose.
        atol: See `rtol`.
        timeout: The time limit for one inference, in seconds.
        custom_ops: A shared library of onnxruntime custom operators, or a list of them.

    Returns:
        The verdict, "same", "different" or "unverified", with its evidence. No verdict raises an exception.
    """
    config = parse_check_config(run_options, by_position=by_position)
    with open_pipeline(Request(config, parse_report_options(junit, html), progress)) as pipeline:
        return pipeline.check(convert_ir_model(original), convert_ir_model(folded)).get_outcome()


def assert_equivalent(
    original: ModelSource | Function,
    folded: ModelSource,
    *,
    by_position: bool = False,
    **run_options: Unpack[CheckOptions],
) -> Check:
    """Call `check`, and raise unless the verdict is "same".

    Args:
        original: A path, bytes or an onnx.ModelProto; or the function or torch module that was exported.
        folded: A path, bytes or an onnx.ModelProto.
        by_position: Pair inputs and outputs by position, not by name.
        **run_options: `providers`, `data`, `shapes`, `input_ranges`, `samples`, `seed`, `rtol`, `atol`, `timeout`
            and `custom_ops`, as for `check`.

    Raises:
        MismatchError: The models differ. It is an AssertionError.
        UnverifiedError: The check was inconclusive.
    """
    __tracebackhide__ = True  # pytest then reports the failure at the caller's line
    try:
        result = check(original, folded, by_position=by_position, **run_options)
    except BnfoldError as error:
        raise error.with_traceback(None) from None
    if failure := result.to_error(result):
        raise failure
    return result


def compare(
    reference: ModelSource,
    candidate: ModelSource,
    *,
    data: Any = None,
    labels: Any = None,
    per_layer: bool = False,
    min_sqnr_db: float | None = None,
    min_cosine_similarity: float | None = None,
    min_top1_agreement: float | None = None,
    max_top1_drop: float | None = None,
    by_position: bool = False,
    providers: str | Sequence[str] = "cpu",
    timeout: float = DEFAULT_TIMEOUT,
    custom_ops: PathLike | Sequence[PathLike] | None = None,
    junit: PathLike | None = None,
    html: PathLike | None = None,
    progress: Progress = ignore_progress,
) -> AccuracyReport:
    """Measure the error of a lossy conversion, such as to int8 or float16, on `data`.

    Args:
        reference: The model before the conversion: a path, bytes or a model in memory.
        candidate: The converted model. Floating-point inputs are cast to its dtypes.
        data: Required. Arrays or tensors, tuples or dicts of them, files, or an iterable, which is read to its end.
        labels: The class index of each example, as an array or a file. By default, the labels that `data` holds.
        per_layer: Also measure the error of each layer, for `report.layers`.
        min_sqnr_db: The lowest acceptable signal-to-quantization-noise ratio of each output, in decibels.
        min_cosine_similarity: The lowest acceptable cosine similarity of each output.
        min_top1_agreement: The lowest acceptable fraction of examples for which both models predict the same class.
        max_top1_drop: The highest acceptable loss of top-1 accuracy, as a fraction: 0.01 is one percentage point.
        by_position: Pair inputs and outputs by position, not by name.
        providers: One execution provider: "cpu", "cuda" or another of onnxruntime's.
        timeout: The time limit for one inference, in seconds.
        custom_ops: A shared library of onnxruntime custom operators, or a list of them.
        junit: A file for a JUnit XML report, which is written whether or not the thresholds are met.
        html: A file for a self-contained HTML report, likewise.
        progress: A function that is called periodically with the name of a phase and its completed fraction.

    Returns:
        The metrics. The report is false if a threshold was missed, which raises no exception.
    """
    run_options = {"providers": providers, "timeout": timeout, "custom_ops": custom_ops}
    config = parse_check_config(run_options, by_position=by_position)
    thresholds = {
        "min_sqnr_db": min_sqnr_db,
        "min_cosine_similarity": min_cosine_similarity,
        "min_top1_agreement": min_top1_agreement,
        "max_top1_drop": max_top1_drop,
    }
    options, items = parse_compare_options(config, data, labels, per_layer, thresholds)
    with open_pipeline(Request(config, parse_report_options(junit, html), progress)) as pipeline:
        return pipeline.compare(convert_ir_model(reference), convert_ir_model(candidate), options, items).get_outcome()


def bench(
    original: ModelSource,
    folded: ModelSource,
    *,
    by_position: bool = False,
    seconds: float = 3.0,
    threads: int = 0,
    progress: Progress = ignore_progress,
    **run_options: Unpack[RunOptions],
) -> Bench:
    """Time two models in alternation, with onnxruntime's graph optimizations enabled. Outputs are not compared.

    Args:
        original: A path, bytes or an onnx.ModelProto.
        folded: A path, bytes or an onnx.ModelProto.
        by_position: Pair inputs by position, not by name.
        seconds: The approximate duration of the measurement on each provider.
        threads: The number of intra-op threads. With 0, onnxruntime chooses.
        progress: A function that is called periodically with the name of a phase and its completed fraction.
        **run_options: `providers`, `data`, `shapes`, `input_ranges`, `seed`, `timeout` and `custom_ops`,
            as for `check`.
    """
    config = parse_check_config(run_options, RunOptions, by_position)
    seconds, threads = parse_duration("seconds", seconds), parse_integer("threads", threads, minimum=0)
    with open_pipeline(Request(config, ReportOptions(), progress)) as pipeline:
        return pipeline.bench(convert_ir_model(original), convert_ir_model(folded), seconds, threads).unwrap()
