"""Folding, inspecting or comparing several models in one process. A failure of one does not stop the others."""

from collections.abc import Sequence

from bnfold.accuracy_results import AccuracyReport
from bnfold.cli.tasks import FoldTask
from bnfold.context import open_pipeline
from bnfold.errors import BnfoldError, OutputError, UsageError
from bnfold.input_options import DataItem
from bnfold.options import CompareOptions, FoldOptions, Progress, Request
from bnfold.reports.model_report import AnyReport, ModelReport
from bnfold.results import Result


def run_batch(
    request: Request, tasks: Sequence[FoldTask], options: FoldOptions
) -> tuple[list[ModelReport[Result]], OutputError | None]:
    """Return a report for each task, and the error if a report file cannot be written.

    An exception is raised only for conflicting paths, before any model is processed.
    """
    models, outputs = [task.model for task in tasks], [task.output for task in tasks if task.output]
    with open_pipeline(request._replace(runs_models=False)) as pipeline:
        from bnfold.storage.atomic_write import validate_no_overlap

        pipeline.prepare_outputs(models, outputs)
        validate_no_overlap(outputs, models)
        reports = [
            _run_task(request._replace(progress=_scale_progress(request.progress, index, len(tasks))), task, options)
            for index, task in enumerate(tasks)
        ]
        return reports, _write_batch_reports(request, reports)


def compare_candidates(
    request: Request, reference: str, candidates: Sequence[str], options: CompareOptions, data: tuple[DataItem, ...]
) -> tuple[list[ModelReport[AccuracyReport]], OutputError | None]:
    """Like `run_batch`. An error in the reference or in the data is raised, since it applies to every candidate."""
    with open_pipeline(request._replace(runs_models=False)) as outer_pipeline:
        from bnfold.storage.reader import read_model

        outer_pipeline.prepare_outputs([reference, *candidates], [], [options.labels, *data])
        read_model(reference)
        reports = []
        for index, candidate in enumerate(candidates):
            progress = _scale_progress(request.progress, index, len(candidates))
            try:
                with open_pipeline(request._replace(progress=progress)) as pipeline:
                    report = pipeline.measure_accuracy(reference, candidate, options, data)
            except UsageError:
                raise
            except BnfoldError as error:
                report = ModelReport(candidate, failure=error)
            reports.append(report._replace(title=candidate))
        return reports, _write_batch_reports(request, reports)


def _write_batch_reports(request: Request, reports: Sequence[AnyReport]) -> OutputError | None:
    from bnfold.reports.report_files import write_reports

    try:
        write_reports(request.reports, *reports, is_batch=True)
    except OutputError as error:
        return error
    return None


def _run_task(request: Request, task: FoldTask, options: FoldOptions) -> ModelReport[Result]:
    """Each task opens its own pipeline, because a model can crash the worker."""
    try:
        with open_pipeline(request) as pipeline, pipeline.stage_fold(*task, options, keep_model=False) as staged:
            return staged.commit(task.output)._replace(title=str(task.model))
    except BnfoldError as error:
        # The traceback's frames would keep the model in memory.
        return ModelReport(str(task.model), failure=error.with_traceback(None))


def _scale_progress(progress: Progress, index: int, task_count: int) -> Progress:
    """Return a callback that reports the progress of task `index` as progress of the whole batch."""
    return lambda phase, fraction: progress(f"{phase} {index + 1} of {task_count}", index / task_count)
