"""The in-memory models of onnx_ir and of PyTorch's exporter, neither of which bnfold imports."""

import os
import sys
from typing import TYPE_CHECKING, Any, Protocol

from bnfold.errors import ModelError

if TYPE_CHECKING:
    from onnx import ModelProto


class IrModel(Protocol):
    """An onnx_ir.Model."""

    def graphs(self) -> Any: ...


class OnnxProgram(Protocol):
    """A torch.onnx.ONNXProgram."""

    @property
    def model(self) -> IrModel: ...


type ModelSource = str | os.PathLike[str] | bytes | ModelProto | IrModel | OnnxProgram


def convert_ir_model(source: Any) -> Any:
    """Return an onnx_ir.Model or an ONNXProgram as a ModelProto with all its weights, and anything else unchanged."""
    onnx_ir = sys.modules.get("onnx_ir")  # the caller has imported it if `source` is one of its objects
    model = getattr(source, "model", source)
    if onnx_ir is None or not isinstance(model, onnx_ir.Model):
        return source
    try:
        return onnx_ir.to_proto(onnx_ir.external_data.load_to_model(model.clone()))
    except MemoryError:
        raise
    except Exception as error:  # from a missing data file, or from the function of a lazy tensor
        raise ModelError(f"cannot read the {type(source).__name__}: {error.__cause__ or error}") from error
