"""The functions that the worker process exposes. The last argument of each is a progress callback."""

import onnxruntime

from bnfold.accuracy.job import compare
from bnfold.benchmark import benchmark_models
from bnfold.check_results import Check
from bnfold.options import CheckConfig
from bnfold.verify.checker import Log, Progress, check_models
from bnfold.verify.function_check import check_function

__all__ = ["benchmark_models", "check", "check_function", "compare", "get_onnxruntime_version"]


def check(original_path: str, candidate_path: str, config: CheckConfig, log: Log | None, progress: Progress) -> Check:
    return check_models(original_path, candidate_path, config, progress, log)


def get_onnxruntime_version(progress: Progress) -> str:
    return str(onnxruntime.__version__)
