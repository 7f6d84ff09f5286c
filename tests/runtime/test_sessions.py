"""The options of onnxruntime sessions."""

import os

from bnfold.runtime.providers import ExecutionProvider
from bnfold.runtime.sessions import SessionFactory
from bnfold.storage.reader import read_model
from tests.builder import SAMPLE_DIRECTORY


def test_session_thread_count_follows_cpu_affinity(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 192)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 4)
    model = read_model(SAMPLE_DIRECTORY / "yolo.onnx")
    session = SessionFactory(ExecutionProvider("cpu", [], 60, exact=True)).create_session(model, model.proto)
    assert session.get_session_options().intra_op_num_threads == 2
