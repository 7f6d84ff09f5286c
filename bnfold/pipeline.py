"""The steps of each command. A fold is read, rewritten, staged, checked and reported, and only then committed."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from onnx import ModelProto

from bnfold.accuracy_results import AccuracyReport
from bnfold.check_results import Check
from bnfold.errors import BnfoldError, OutputError, UnfoldedError, UnverifiedError
from bnfold.input_options import DataFile, DataItem
from bnfold.lazy_model import LazyModel
from bnfold.options import CheckConfig, CompareOptions, FoldOptions, Progress, ReportOptions
from bnfold.provenance import describe_model
from bnfold.reference_function import Function, call_function
from bnfold.reports import report_files
from bnfold.reports.formatting import format_count
from bnfold.reports.model_report import ModelReport, Provenance
from bnfold.results import Balanced, Bench, Result
from bnfold.rewrite.pass_manager import fold_model
from bnfold.storage import atomic_write, paths, text_formats
from bnfold.storage.model import StoredModel
from bnfold.storage.reader import ModelSource, get_source_path, read_model
from bnfold.storage.writer import FileLayout

if TYPE_CHECKING:
    from bnfold.runtime.worker_client import WorkerClient

_UNCHANGED = Check("same", "the model is unchanged, so it was not run")


class StagedFold(NamedTuple):
    """The checked fold `model` of `source`. `path` is its temporary file, or None if nothing has to read it."""

    report: ModelReport[Result]
    source: ModelSource
    model: StoredModel
    path: Path | None

    def commit(self, output: Path | None) -> ModelReport[Result]:
        """Rename the staged file to `output`, unless the report has a failure. Return the final report."""
        result = self.report.outcome
        if self.report.failure or result is None:
            return self.report
        if self.path and output:
            atomic_write.publish(self.path, output)
        load_model = self._detach_from_source(output) or result._load_model
        return self.report._replace(outcome=dataclasses.replace(result, output=output, _load_model=load_model))

    def _detach_from_source(self, output: Path | None) -> LazyModel | None:
        """Return a new loader for `result.model` if the source was overwritten, or if the caller can modify it."""
        is_mutable, source_path = isinstance(self.source, ModelProto), get_source_path(self.source)
        if output and (is_mutable or (source_path and source_path.samefile(output))):
            return LazyModel(output, None, read_model(output), keep_model=False)
        if not is_mutable:
            return None
        load_model = LazyModel(self.source, None, read_model(self.path) if self.path else self.model, keep_model=True)
        load_model()
        return load_model


class Pipeline(NamedTuple):
    """The commands, each of which returns a ModelReport. Without a `worker`, no model is run."""

    worker: WorkerClient | None
    config: CheckConfig
    reports: ReportOptions
    progress: Progress

    def fold(self, source: ModelSource, output: Path | None, options: FoldOptions) -> ModelReport[Result]:
        """Fold one model. If its report files cannot be written, neither is `output`."""
        self.prepare_outputs([source], [output] if output else [])
        with self.stage_fold(source, output, options) as staged:
            report_files.write_reports(self.reports, staged.report)
            return staged.commit(output)

    def inspect(self, source: ModelSource, options: FoldOptions) -> ModelReport[Result]:
        self.prepare_outputs([source], [])
        with self.stage_fold(source, None, options) as staged:
            report_files.write_reports(self.reports, staged.report)
            return staged.report

    def check(self, original: ModelSource | Function, folded: ModelSource) -> ModelReport[Check]:
        models = {"folded": folded} if callable(original) else {"original": original, "folded": folded}
        self.prepare_outputs(list(models.values()), [])
        provenance = self.collect_provenance(models)
        check = self._run_check(original, folded)
        spreads = [] if callable(original) else self._compute_weight_spreads(original, folded)
        title = " against ".join(map(_get_title, reversed(models.values())))
        report = ModelReport(title, check, check.to_error(check), spreads, provenance)
        report_files.write_reports(self.reports, report)
        return report

    def bench(self, original: ModelSource, folded: ModelSource, seconds: float, threads: int) -> ModelReport[Bench]:
        provenance = self.collect_provenance({"original": original, "folded": folded})
        bench = self.call_worker("benchmark_models", "Timing", [original, folded], seconds, threads)
        return ModelReport(_get_title(folded), bench, provenance=provenance)

    def compare(
        self, reference: ModelSource, candidate: ModelSource, options: CompareOptions, data: Iterable[DataItem]
    ) -> ModelReport[AccuracyReport]:
        self.prepare_outputs([reference, candidate], [], [options.labels, *(data if isinstance(data, tuple) else ())])
        report = self.measure_accuracy(reference, candidate, options, data)
        report_files.write_reports(self.reports, report)
        return report

    def measure_accuracy(
        self, reference: ModelSource, candidate: ModelSource, options: CompareOptions, data: Iterable[DataItem]
    ) -> ModelReport[AccuracyReport]:
        """The worker requests the items of an iterator one at a time."""
        provenance = self.collect_provenance({"reference": reference, "candidate": candidate})
        source = (lambda: list(itertools.islice(data, 1))) if isinstance(data, Iterator) else data
        accuracy = self.call_worker("compare", "Comparing", [reference, candidate], options, source)
        title = f"{_get_title(candidate)} against {_get_title(reference)}"
        return ModelReport(title, accuracy, accuracy.to_error(), provenance=provenance)

    def prepare_outputs(
        self, models: Sequence[ModelSource], outputs: Sequence[Path], data: Sequence[DataItem] = ()
    ) -> None:
        """Raise OutputError if an output or a report would overwrite an input, and remove earlier reports."""
        items = [*self.config.data.items, *data]
        data_paths = {paths.resolve_links(item.path) for item in items if isinstance(item, DataFile)}
        output_paths: set[Path] = set()
        for output in outputs:
            output_paths.update(map(paths.resolve_links, atomic_write.get_output_paths(output)))
            if data_paths & output_paths:
                raise OutputError(f"writing {output} would overwrite a --data file: choose another name")
        report_files.prepare_reports(self.reports, models, data_paths | output_paths)

    @contextlib.contextmanager
    def stage_fold(
        self, source: ModelSource, output: Path | None, options: FoldOptions, keep_model: bool = True
    ) -> Iterator[StagedFold]:
        """Rewrite and check `source`. The staged file is deleted on exit unless it was committed.

        Without `keep_model` the result holds no graph in memory, and `result.model` repeats the fold.
        """
        self.progress("Folding", 0)
        model = read_model(source)
        if output:
            atomic_write.validate_output_path(output, get_source_path(source), model)
        changes, has_changed = fold_model(model, options)
        layout = FileLayout(model, output.name if output else "folded.onnx")
        is_accepted = not (options.require_all and changes.kept)
        output = output if is_accepted else None
        runs_check = is_accepted and self.worker is not None and (has_changed or self.config.requires_run)
        with self._stage_layout(layout, output, is_read=runs_check or bool(self.reports.html)) as path:
            provenance = self.collect_provenance({"original": source})
            check = _UNCHANGED if is_accepted and self.worker else None
            if path and runs_check:
                check = self._run_check(source, path)
            result = Result(
                **vars(changes),
                size_before=model.size,
                size_after=layout.size,
                output=None,
                check=check,
                _load_model=LazyModel(source, options, model, keep_model and not isinstance(source, ModelProto)),
            )
            failure = _find_failure(result, options)
            if provenance and path and output and not failure:
                folded = describe_model("folded", path)._replace(path=str(output))
                provenance = provenance._replace(models=(*provenance.models, folded))
            spreads = self._compute_weight_spreads(source, path) if path else []
            yield StagedFold(ModelReport(_get_title(source), result, failure, spreads, provenance), source, model, path)

    def collect_provenance(self, models: dict[str, ModelSource]) -> Provenance | None:
        """Identify `models`, which are keyed by role. Hashing is slow, so return None unless a report is requested."""
        if not any(self.reports):
            return None
        identities = tuple(describe_model(role, source) for role, source in models.items())
        runtime_version = None
        if self.worker:
            with contextlib.suppress(UnverifiedError):  # the next job raises it again
                runtime_version = self.worker.call("get_onnxruntime_version", (), lambda fraction: None)
        return Provenance(runtime_version, identities)

    def call_worker(self, job: str, phase: str, models: Sequence[ModelSource], *arguments: object) -> Any:
        """Call the worker's function `job` with the path of each model, the config and `arguments`."""
        assert self.worker
        self.progress(phase, 0)
        with contextlib.ExitStack() as stack:
            model_paths = [stack.enter_context(_materialize(model)) for model in models]
            report_progress = functools.partial(self.progress, phase)
            return self.worker.call(job, (*model_paths, self.config, *arguments), report_progress)

    @contextlib.contextmanager
    def _stage_layout(self, layout: FileLayout, output: Path | None, is_read: bool) -> Iterator[Path | None]:
        """Yield a temporary file with the folded model, or None if it is neither read nor committed."""
        if not (output or is_read):
            yield None
            return
        with atomic_write.create_staging_directory(output) as directory:
            yield layout.write(directory, output is not None, functools.partial(self.progress, "Writing"))

    def _run_check(self, original: ModelSource | Function, folded: ModelSource) -> Check:
        import logging  # an unverified fold does not load it

        try:
            if callable(original):
                return self._check_against_function(original, folded)
            # A report lists every site that fails.
            config = self.config._replace(fail_fast=self.config.fail_fast and not any(self.reports))
            logger = logging.getLogger("bnfold.verify")
            log = logger.debug if logger.isEnabledFor(logging.DEBUG) else None
            check: Check = self._replace(config=config).call_worker("check", "Checking", [original, folded], log)
        except UnverifiedError as error:
            return Check("unverified", str(error))
        return check

    def _check_against_function(self, function: Function, model: ModelSource) -> Check:
        callback = functools.partial(call_function, function, self.config.data.has_tensors)
        check: Check = self.call_worker("check_function", "Checking", [model], callback)
        return check

    def _compute_weight_spreads(self, original: ModelSource, folded: ModelSource) -> list[Balanced]:
        """This reads every changed weight, so it is done only for the HTML report."""
        if not self.reports.html:
            return []
        from bnfold.weight_spread import compute_weight_spreads

        return compute_weight_spreads(original, folded)


def _find_failure(result: Result, options: FoldOptions) -> BnfoldError | None:
    """Return the error for an unmet `require_all` or for a verdict other than "same"."""
    if options.require_all and result.kept:
        first, count = result.kept[0], format_count(len(result.kept), "BatchNorm")
        return UnfoldedError(f"{count} would remain, such as '{first.node}': {first.reason}", result)
    return None if result.check is None else result.check.to_error(result)


def _get_title(model: ModelSource) -> str:
    path = get_source_path(model)
    return path.name if path else "model"


@contextlib.contextmanager
def _materialize(source: ModelSource) -> Iterator[str]:
    """Yield the path of a binary model file, which onnxruntime can memory-map. It is temporary if `source` is none."""
    path = get_source_path(source)
    if path and not text_formats.get_text_format(path):
        yield str(paths.make_absolute(path))
        return
    model = read_model(source)
    with atomic_write.create_staging_directory(None) as directory:
        yield str(FileLayout(model, "model.onnx").write(directory))
