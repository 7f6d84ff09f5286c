"""Export PyTorch models, fold them and verify them: `python examples/export_pipeline.py`.

Requires `pip install ".[export]"`.
"""

import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn

import bnfold


def export(model: nn.Module, batch: torch.Tensor, path: Path, **options: object) -> Path:
    torch.onnx.export(model, (batch,), path, input_names=["images"], **options)
    return path


def build_network(batch: torch.Tensor) -> nn.Module:
    """The exporter folds the first BatchNorm, but not the second, which follows a Relu."""
    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.BatchNorm2d(16)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)),
    )
    model(batch)  # Updates the running statistics, as training would.
    return model


def fold_sync_batch_norm(directory: Path) -> None:
    """SyncBatchNorm differs only in training, so in eval mode it exports and folds like any other."""
    batch = torch.randn(4, 3, 16, 16)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(build_network(batch)).eval()
    exported = export(model, batch, directory / "sync.onnx", verbose=False)

    result = bnfold.fold(exported, directory / "sync.folded.onnx", require_all=True)
    bnfold.assert_equivalent(model, result.output, data=batch)  # The reference is the PyTorch module.
    print(f"SyncBatchNorm: folded {len(result.folded)} BatchNorm; the result is equivalent to the PyTorch module")


def reject_training_mode_export(directory: Path) -> None:
    """A BatchNorm in training mode uses the statistics of each batch. It cannot fold, so `require_all` raises."""
    batch = torch.randn(4, 3, 16, 16)
    training_options = {"dynamo": False, "training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    exported = export(build_network(batch), batch, directory / "training.onnx", **training_options)
    try:
        bnfold.fold(exported, directory / "training.folded.onnx", require_all=True)
    except bnfold.UnfoldedError as error:
        print(f"Training mode: {error.result.kept[0].reason}")
    else:
        raise AssertionError("expected UnfoldedError for a model in training mode")


def fold_unconverged_statistics(directory: Path) -> None:
    """After one batch with momentum 0.1, the running statistics have not converged: the output mean is 3.920, not 0.

    A fold preserves the function that the model computes, including such an offset.
    """
    torch.manual_seed(0)
    norm, batch = nn.BatchNorm2d(3), 5 + 2 * torch.randn(8, 3, 16, 16)
    norm(batch)
    identity = nn.Conv2d(3, 3, 1, bias=False)
    nn.init.dirac_(identity.weight)
    model = nn.Sequential(identity, norm).eval()
    exported = export(model, batch, directory / "unconverged.onnx", optimize=False, verbose=False)

    result = bnfold.fold(exported, directory / "unconverged.folded.onnx", require_all=True)

    bnfold.assert_equivalent(model, result.output, data=batch)
    assert len(result.folded) == 1
    assert f"{model(batch).mean():.3f}" == "3.920"
    print("Unconverged statistics: the output mean is 3.920 in PyTorch and in the folded model")


def detect_traced_branch(directory: Path) -> None:
    """Tracing records only the branch that the example executes. Only a check against the module can detect that."""

    class ConditionalScale(nn.Module):
        def forward(self, images: torch.Tensor) -> torch.Tensor:
            return images / 255 if images.max() > 10 else images

    model, batch = ConditionalScale(), torch.rand(4, 3, 16, 16)
    exported = export(model, batch, directory / "traced.onnx", dynamo=False)

    check = bnfold.check(model, exported, data=[batch, 255 * batch])
    assert check.verdict == "different"
    print(f"Traced branch: {check.reason}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the exporter's deprecation warnings
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as directory_name:
        fold_sync_batch_norm(Path(directory_name))
        reject_training_mode_export(Path(directory_name))
        fold_unconverged_statistics(Path(directory_name))
        detect_traced_branch(Path(directory_name))
