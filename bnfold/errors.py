"""The exceptions that the API raises, each with the exit code that the command line gives for it."""

from typing import Any, Literal

from bnfold.display import render_html, to_json_value

type ModelErrorCode = Literal["invalid", "unreadable", "wrong-format", "truncated", "external-data", "limit"]


class BnfoldError(Exception):
    """The base class. `result` is the `Result` or `Check` that was computed before the failure, or None."""

    exit_code = 2

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result

    def to_dict(self) -> dict[str, Any]:
        """Return the error's type, message, exit code and result as JSON-serializable data."""
        result = to_json_value(self.result)
        return {"type": type(self).__name__, "error": str(self), "exit_code": self.exit_code, "result": result}

    def _repr_html_(self) -> str | None:
        return render_html(self)


class UsageError(BnfoldError):
    """An argument or an input sample is invalid."""


class ModelError(BnfoldError):
    """A model cannot be read. `code` classifies the cause."""

    def __init__(self, message: str, result: Any = None, *, code: ModelErrorCode = "invalid") -> None:
        super().__init__(message, result)
        self.code = code


class OutputError(BnfoldError):
    """A file cannot be written."""


class UnfoldedError(BnfoldError):
    """`require_all` is set, and a BatchNorm would remain."""

    exit_code = 1


class ThresholdError(BnfoldError):
    """`bnfold compare` missed a threshold. The API returns a report that is false instead."""

    exit_code = 1


class MismatchError(BnfoldError, AssertionError):
    """The two models are not equivalent."""

    exit_code = 1


class UnverifiedError(BnfoldError):
    """The check could establish neither equivalence nor a difference."""

    exit_code = 3


class InternalError(BnfoldError):
    """A bug in bnfold. `traceback` is the formatted traceback of its cause, which may come from the worker process."""

    exit_code = 4
    traceback = ""

    @classmethod
    def from_exception(cls, cause: BaseException) -> InternalError:
        """Wrap an unexpected exception."""
        from traceback import format_exception

        error = cls(f"internal error in bnfold ({type(cause).__name__}: {cause})")
        error.traceback = "".join(format_exception(cause))
        return error
