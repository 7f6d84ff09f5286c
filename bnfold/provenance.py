"""Identification of a model by its path and SHA-256, for reports that serve as release records."""

from bnfold.reports.model_report import ModelIdentity
from bnfold.storage.payloads import FileRangePayload, SourceFile, compute_sha256
from bnfold.storage.reader import ModelSource, get_source_path, read_model
from bnfold.storage.writer import FileLayout


def describe_model(role: str, source: ModelSource) -> ModelIdentity:
    """Hash the file of `source` and its data files. A ModelProto is hashed in its serialized form."""
    if isinstance(source, bytes):
        return ModelIdentity(role, None, compute_sha256([source]), {})
    model = read_model(source)
    if path := get_source_path(source):
        data_hashes = {location: _hash_file(file) for location, file in model.data_files.items()}
        return ModelIdentity(role, str(path), _hash_file(SourceFile(path)), data_hashes)
    layout = FileLayout(model, "model.onnx")
    return ModelIdentity(role, None, compute_sha256(layout.main + layout.data), {})


def _hash_file(file: SourceFile) -> str:
    return compute_sha256([FileRangePayload(file, 0, file.size)])
