"""A provider that did not run never gives the verdict "same". `make test-gpu-wheel` runs these with onnxruntime-gpu."""

from types import SimpleNamespace

import onnxruntime as ort
import pytest

import bnfold
from bnfold.runtime.error_messages import CUDA, TENSORRT, Cause
from bnfold.runtime.providers import CPU
from tests.builder import build_model, build_wide_model
from tests.runtime.devices import HAS_CUDA, HAS_GPU_WHEEL, get_failure_causes

requires_no_cuda = pytest.mark.skipif(HAS_CUDA, reason="requires that CUDA is unavailable")
requires_azure = pytest.mark.skipif(
    "AzureExecutionProvider" not in ort.get_available_providers(), reason="requires the CPU wheel"
)


@requires_no_cuda
@pytest.mark.parametrize("providers", [["cuda"], ["cpu", "cuda"]])
def test_fold_without_cuda_is_unverified_and_writes_nothing(providers, tmp_path, capfd):
    with pytest.raises(bnfold.UnverifiedError) as raised:
        bnfold.fold(build_wide_model(), tmp_path / "out.onnx", providers=providers)
    assert [run.provider for run in raised.value.result.check.runs] == [CPU] * (len(providers) - 1)
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


@requires_no_cuda
def test_provider_reports_why_cuda_is_unavailable():
    assert (Cause.NO_DEVICE if HAS_GPU_WHEEL else Cause.CPU_WHEEL) in get_failure_causes("cuda")


@requires_no_cuda
@pytest.mark.skipif(not HAS_GPU_WHEEL, reason="requires onnxruntime-gpu")
def test_provider_reports_missing_tensorrt():
    assert Cause.MISSING_TENSORRT in get_failure_causes(TENSORRT)


def test_provider_reports_unknown_name():
    assert get_failure_causes("unknown") == {Cause.NOT_INSTALLED}


def test_fold_requires_provider_for_unchanged_model():
    with pytest.raises(bnfold.UnverifiedError):
        bnfold.fold(build_model(lambda g: g.conv()), providers="unknown")


def test_bench_raises_public_error_type_for_missing_provider():
    with pytest.raises(bnfold.UnverifiedError) as raised:
        bnfold.bench(build_wide_model(), build_wide_model(), providers="unknown")
    assert raised.type is bnfold.UnverifiedError


@requires_azure
def test_provider_without_assigned_nodes_is_unverified():
    """The Azure provider loads, but has no kernel for any standard operator."""
    model = build_wide_model()
    assert get_failure_causes("azure") == {Cause.NO_ASSIGNED_NODES}
    assert bnfold.check(model, model, providers="azure").verdict == "unverified"
    assert bnfold.check(model, bnfold.inspect(model).model, providers="azure").verdict == "unverified"


def test_cuda_session_preloads_libraries_and_disables_tf32_and_fallback(monkeypatch):
    calls = []

    def create_cpu_session(model, options, providers, **keywords):
        calls.append((providers, keywords))
        return SimpleNamespace(get_providers=lambda: [CPU])

    monkeypatch.setattr("bnfold.runtime.providers._BUILT_IN_PROVIDERS", [CUDA])
    monkeypatch.setattr(ort, "preload_dlls", lambda: calls.append("preload_dlls"))
    monkeypatch.setattr(ort, "InferenceSession", create_cpu_session)
    assert get_failure_causes("cuda")
    first_call, ([(provider_name, provider_options)], keywords) = calls
    assert first_call == "preload_dlls"
    assert provider_name == CUDA
    assert provider_options["use_tf32"] == "0"
    assert keywords == {"enable_fallback": False}
