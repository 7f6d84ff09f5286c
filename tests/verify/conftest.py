import onnx
import pytest

from bnfold.options import CheckConfig
from bnfold.verify.checker import check_models


@pytest.fixture
def check_in_process(tmp_path):
    """Return a function that checks two models in this process, where a test can patch the check."""

    def check(original, candidate, log=None, **config):
        paths = [str(tmp_path / name) for name in ("original.onnx", "candidate.onnx")]
        for model, path in zip((original, candidate), paths, strict=True):
            onnx.save(model, path)
        return check_models(*paths, CheckConfig(**config), lambda fraction: None, log)

    return check
