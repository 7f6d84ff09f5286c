"""The outcome of one command on one model or pair, which is the input of every report."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from bnfold.accuracy_results import AccuracyReport
from bnfold.check_results import Check
from bnfold.errors import BnfoldError, InternalError, MismatchError, ThresholdError, UnfoldedError, UnverifiedError
from bnfold.results import Balanced, Bench, Result

type Outcome = Result | Check | Bench | AccuracyReport
type JunitElement = Literal["failure", "error", "skipped"]

_EXIT_CODES_BY_SEVERITY = (4, 2, 1, 3)  # 3 is last, so that a job that tolerates it still sees every other failure


class Status(NamedTuple):
    """How an outcome is labeled in the batch table, in the HTML header and in the JUnit case of the verdict."""

    label: str
    headline: str
    css_class: str
    junit_element: JunitElement | None


_SAME = Status("same", "The models compute the same", "same", None)
_NOT_RUN = Status("not run", "The models were not run", "unverified", "skipped")
_MET = Status("met", "All thresholds are met", "same", None)
_MEASURED = Status("measured", "Measured, with no threshold", "measured", None)
_ERROR = Status("error", "Failed", "different", "error")
_STATUS_BY_ERROR = {
    MismatchError: Status("different", "The models differ", "different", "failure"),
    ThresholdError: Status("missed", "A threshold was missed", "different", "failure"),
    UnfoldedError: Status("BatchNorms remain", "A BatchNorm would remain", "different", "skipped"),
    UnverifiedError: Status("unverified", "Could not be verified", "unverified", "error"),
    InternalError: Status("internal error", "Internal error in bnfold", "different", "error"),
}


class ModelIdentity(NamedTuple):
    """One model of a command. `path` is None for a model in memory; `data_files` maps each location to its SHA-256."""

    role: str
    path: str | None
    sha256: str
    data_files: dict[str, str]


class Provenance(NamedTuple):
    """What a report was produced from. `onnxruntime_version` is None if no model could be run."""

    onnxruntime_version: str | None
    models: tuple[ModelIdentity, ...]


class ModelReport[T: Outcome](NamedTuple):
    """An `outcome`, a `failure` or both. There is no outcome if a model or an option was invalid."""

    title: str
    outcome: T | None = None
    failure: BnfoldError | None = None
    weight_spreads: Sequence[Balanced] = ()
    provenance: Provenance | None = None

    @property
    def check(self) -> Check | None:
        if isinstance(self.outcome, Result):
            return self.outcome.check
        return self.outcome if isinstance(self.outcome, Check) else None

    @property
    def providers(self) -> list[str]:
        """The execution providers that ran a model."""
        if isinstance(self.outcome, AccuracyReport):
            return [self.outcome.provider]
        if isinstance(self.outcome, Bench):
            return list(dict.fromkeys(timing.provider for timing in self.outcome.timings))
        return [] if self.check is None else [run.provider for run in self.check.runs]

    @property
    def status(self) -> Status:
        if self.failure:
            return _STATUS_BY_ERROR.get(type(self.failure), _ERROR)
        if isinstance(self.outcome, AccuracyReport):
            return _MET if self.outcome.thresholds else _MEASURED
        return _NOT_RUN if self.check is None else _SAME

    def get_outcome(self) -> T:
        """Return the outcome, whether or not there is a failure."""
        assert self.outcome is not None
        return self.outcome

    def unwrap(self) -> T:
        """Return the outcome, or raise the failure."""
        if self.failure:
            raise self.failure
        return self.get_outcome()


type AnyReport = ModelReport[Any]


def get_exit_code(reports: Iterable[AnyReport]) -> int:
    """Return the most severe exit code of `reports`."""
    codes = [report.failure.exit_code for report in reports if report.failure]
    return min(codes, key=_EXIT_CODES_BY_SEVERITY.index, default=0)
