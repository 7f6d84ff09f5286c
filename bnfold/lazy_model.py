"""`Result.model`, which is built on first access, possibly after pickling to another process."""

from typing import Any

from onnx import ModelProto

from bnfold.options import FoldOptions
from bnfold.rewrite.pass_manager import fold_model
from bnfold.storage import paths
from bnfold.storage.model import StoredModel
from bnfold.storage.reader import ModelSource, get_source_path, read_model


class LazyModel:
    """A callable that returns `source` as a ModelProto, folded with `options` unless that is None.

    `model` is the StoredModel that was already read and folded so. With `keep_model` it is reused. Otherwise the work
    is repeated, which requires that the model's files are unchanged.
    """

    def __init__(self, source: ModelSource, options: FoldOptions | None, model: StoredModel, keep_model: bool) -> None:
        path = get_source_path(source)
        self._source = paths.make_absolute(path) if path else source
        self._options = options
        self._files = model.get_source_files()
        self._model = model if keep_model else None
        self._proto: ModelProto | None = None

    def __call__(self) -> ModelProto:
        if self._proto is None:
            self._proto = (self._model or self._rebuild()).to_model_proto()
            self._source, self._model = self._proto, None  # release the original's memory
        return self._proto

    def _rebuild(self) -> StoredModel:
        for file in self._files:
            file.require_unchanged()
        model = read_model(self._source)
        if self._options:
            fold_model(model, self._options)
        return model

    def __getstate__(self) -> dict[str, Any]:
        """Omit the StoredModel: it holds closures, and payload references that are valid in this process only."""
        return vars(self) | {"_model": None}
