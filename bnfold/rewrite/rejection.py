"""The reasons for which a rewrite is rejected. docs/folding.md explains each code."""

import enum
from typing import Literal, Self

ReasonCode = Literal[
    # The BatchNorm itself
    "training-mode", "runtime-parameters", "overridable", "invalid-parameters", "too-large", "old-opset",
    "kept", "per-example",
    # The surrounding nodes
    "no-layer", "graph-output", "activation", "other-reader", "padding", "scale-sign", "wrong-axis",
    "unequal-scales", "unknown-shape", "runtime-shape", "runtime-weights", "quantised",
    "not-adjacent", "bare-shift",
    # The cost of the fold
    "overflow", "underflow", "ill-conditioned", "more-work", "too-far",
    # Parallel branches
    "out-of-line", "unsupported-branch",
]  # fmt: skip


class Hint(enum.Enum):
    """An action by which the user can avoid a rejection."""

    EXPORT_IN_EVAL_MODE = "call model.eval() before exporting, and do not pass TrainingMode.TRAINING"
    EXPORT_OPSET_13 = "export at opset 13 or later"
    FIX_INPUT_SHAPES = "export with fixed input sizes"
    FOLD_BEFORE_CONVERTING = "fold before converting to 16 bits"
    FOLD_BEFORE_QUANTIZING = "fold before quantizing"
    FREEZE_INPUTS = "pass --freeze-inputs if no caller overrides it"
    RENAME_TENSOR = "rename one of them"
    UPGRADE_OPSET = "upgrade it with onnx.version_converter"


class RewriteRejection(Exception):
    """A rewrite is not possible or not safe. `message` names the node or tensor that prevents it."""

    def __init__(self, code: ReasonCode, message: str, hint: Hint | None = None) -> None:
        super().__init__(f"{message}; {hint.value}" if hint else message)
        self.code: ReasonCode = code
        self.message, self.hint = message, hint

    def copy(self, code: ReasonCode | None = None, prefix: str = "") -> Self:
        """Return a copy without the traceback, which references the whole attempt. `prefix` precedes its message."""
        return type(self)(code or self.code, prefix + self.message, self.hint)


class SizeMismatchRejection(RewriteRejection):
    """A tensor does not have the size that its consumer requires, so the model cannot run on these input shapes."""


class NoRuleRejection(RewriteRejection):
    """An operator neither absorbs an affine map nor commutes with it."""


def make_quantization_rejection(message: str) -> RewriteRejection:
    """Return a rejection that does not occur if the model is folded before it is quantized."""
    return RewriteRejection("quantised", message, Hint.FOLD_BEFORE_QUANTIZING)
