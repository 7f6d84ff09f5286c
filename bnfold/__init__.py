"""Fold BatchNorm out of ONNX models, and verify that they still compute the same."""

from bnfold.accuracy_results import AccuracyReport, LayerAccuracy, OutputAccuracy, ThresholdResult
from bnfold.api import assert_equivalent, bench, check, compare, fold, inspect
from bnfold.check_results import Check, Comparison, Run
from bnfold.errors import (
    BnfoldError,
    InternalError,
    MismatchError,
    ModelError,
    OutputError,
    UnfoldedError,
    UnverifiedError,
    UsageError,
)
from bnfold.reports import notebook as notebook  # registers the HTML representations with `display`
from bnfold.results import Balanced, Bench, Folded, Kept, Merged, Respelled, Result, Timing
from bnfold.version import __version__ as __version__

__all__ = [
    "AccuracyReport", "Balanced", "Bench", "BnfoldError", "Check", "Comparison", "Folded", "InternalError", "Kept",
    "LayerAccuracy", "Merged", "MismatchError", "ModelError", "OutputAccuracy", "OutputError", "Respelled", "Result",
    "Run", "ThresholdResult", "Timing", "UnfoldedError", "UnverifiedError", "UsageError", "assert_equivalent", "bench",
    "check", "compare", "fold", "inspect",
]  # fmt: skip
