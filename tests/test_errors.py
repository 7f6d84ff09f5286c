"""Which exception the API raises for a bad argument, a lack of memory or a failing callback."""

import pytest

import bnfold
from tests.builder import SAMPLE_DIRECTORY

YOLO = SAMPLE_DIRECTORY / "yolo.onnx"


@pytest.mark.parametrize(
    "options",
    [{"keep": [1]}, {"output": 1}, {"junit": b"r.xml"}, {"custom_ops": [1]}, {"progress": None}, {"shapes": {0: 1}}],
)
def test_fold_rejects_argument_of_wrong_type(options):
    with pytest.raises(bnfold.UsageError):
        bnfold.fold(YOLO, **options)


@pytest.mark.parametrize("options", [{"seconds": "3"}, {"seconds": None}, {"threads": "1"}, {"threads": 1.5}])
def test_bench_rejects_argument_of_wrong_type(options):
    with pytest.raises(bnfold.UsageError):
        bnfold.bench(YOLO, YOLO, **options)


@pytest.mark.parametrize("failing_phase", ["Folding", "Writing", "Checking"])
@pytest.mark.parametrize("error_type", [OSError, MemoryError, bnfold.UnverifiedError])
def test_fold_propagates_progress_exception(tmp_path, failing_phase, error_type):
    expected = error_type("from the callback")

    def report_progress(phase, fraction):
        if phase == failing_phase:
            raise expected

    with pytest.raises(error_type) as caught:
        bnfold.fold(YOLO, tmp_path / "folded.onnx", progress=report_progress)
    assert caught.value is expected
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("target", "expected"),
    [("bnfold.storage.writer._append", bnfold.OutputError), ("bnfold.storage.reader.scan_model", bnfold.ModelError)],
)
def test_fold_converts_memory_error(tmp_path, monkeypatch, target, expected):
    def raise_memory_error(*arguments):
        raise MemoryError

    monkeypatch.setattr(target, raise_memory_error)
    with pytest.raises(expected):
        bnfold.fold(YOLO, tmp_path / "folded.onnx", verify=False)
    assert not list(tmp_path.iterdir())
