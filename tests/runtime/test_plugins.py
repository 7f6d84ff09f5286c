"""Providers that are installed as plugin packages."""

import sys
from types import SimpleNamespace

import onnxruntime as ort
import pytest

from bnfold.runtime import plugins
from bnfold.runtime.error_messages import Cause
from bnfold.runtime.providers import ExecutionProvider
from tests.builder import SAMPLE_DIRECTORY
from tests.runtime.devices import get_failure_causes, requires_webgpu

YOLO = SAMPLE_DIRECTORY / "yolo.onnx"
FAKE_PLUGIN = "def get_ep_name(): return {name!r}\ndef get_library_path(): return __file__\n"


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Return a function that installs a plugin module, whose library is not loadable."""
    module_names = []

    def install_module(module_name, source):
        (tmp_path / f"{module_name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        module_names.append(module_name)

    yield install_module
    for module_name in module_names:
        sys.modules.pop(module_name, None)


@pytest.mark.parametrize("name", ["acme-v2", "onnxruntime-ep-acme-v2", "acmenpu", "AcmeNPUExecutionProvider"])
def test_find_plugin_module_accepts_package_and_provider_names(name, install_plugin):
    install_plugin("onnxruntime_ep_aaa_broken", "raise OSError")
    install_plugin("onnxruntime_ep_acme_v2", FAKE_PLUGIN.format(name="AcmeNPUExecutionProvider"))
    assert plugins.find_plugin_module(name) == "onnxruntime_ep_acme_v2"
    assert plugins.find_plugin_module("acme") is None


@pytest.mark.parametrize("source", ["raise OSError", FAKE_PLUGIN.format(name="BrokenExecutionProvider")])
def test_plugin_load_failure_is_unverified(source, install_plugin, cli):
    install_plugin("onnxruntime_ep_broken", source)
    assert get_failure_causes("broken") == {Cause.LOAD_FAILURE}
    assert cli("check", YOLO, YOLO, "--provider", "broken").exit_code == 3


def test_plugin_without_device_reports_no_device(install_plugin, monkeypatch):
    install_plugin("onnxruntime_ep_idle", FAKE_PLUGIN.format(name="IdleExecutionProvider"))
    monkeypatch.setattr(ort, "register_execution_provider_library", lambda name, path: None)
    assert get_failure_causes("idle") == {Cause.NO_DEVICE}


def test_qnn_plugin_gets_npu_device_and_full_precision(install_plugin, monkeypatch):
    name, calls = "QNNExecutionProvider", []
    cpu, npu = (
        SimpleNamespace(ep_name=name, device=SimpleNamespace(type=device_type))
        for device_type in (ort.OrtHardwareDeviceType.CPU, ort.OrtHardwareDeviceType.NPU)
    )
    install_plugin("onnxruntime_qnn", FAKE_PLUGIN.format(name=name))
    monkeypatch.setattr(ort, "register_execution_provider_library", lambda name, path: None)
    monkeypatch.setattr(ort, "get_ep_devices", lambda: [cpu, npu])
    monkeypatch.setattr(ort.SessionOptions, "add_provider_for_devices", lambda _, *arguments: calls.append(arguments))
    monkeypatch.setattr(ort, "InferenceSession", lambda *_, **__: SimpleNamespace(get_providers=lambda: [name]))
    ExecutionProvider("qnn", [], 60, exact=True)
    ExecutionProvider("qnn", [], 60, exact=False)
    assert calls == [([npu], {"enable_htp_fp16_precision": "0"}), ([npu], {})]


@requires_webgpu
def test_webgpu_without_vulkan_driver_exits_with_3(cli, monkeypatch, tmp_path):
    if sys.platform != "linux":
        pytest.skip("requires WebGPU on Vulkan")
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path))
    assert cli("check", YOLO, YOLO, "--provider", "webgpu").exit_code == 3
