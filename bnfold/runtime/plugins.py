"""Find and register execution providers that are installed as plugin packages beside onnxruntime."""

import functools
import importlib
import pkgutil
from typing import Any

import onnxruntime as ort

_MODULE_PREFIX = "onnxruntime_ep_"
_OTHER_MODULES = {"onnxruntime_qnn"}  # a plugin whose package name predates the convention
_DEVICE_TYPE_PREFERENCE = ort.OrtHardwareDeviceType.GPU, ort.OrtHardwareDeviceType.NPU, ort.OrtHardwareDeviceType.CPU


def normalize_name(name: str) -> str:
    """Return one key for a provider's full name, its short name, and the name of its plugin package or module."""
    key = name.lower().replace("-", "_").removeprefix(_MODULE_PREFIX).removeprefix("onnxruntime_")
    return key.replace("_", "").removesuffix("executionprovider")


def list_plugin_modules() -> list[str]:
    """Return the module names of the installed plugins, without importing them."""
    names = {module.name for module in pkgutil.iter_modules()}
    return sorted(name for name in names if name.startswith(_MODULE_PREFIX) or name in _OTHER_MODULES)


def find_plugin_module(requested_name: str) -> str | None:
    """Return the name of the plugin module whose own name or provider name matches `requested_name`."""
    key, module_names = normalize_name(requested_name), list_plugin_modules()
    for module_name in module_names:
        if normalize_name(module_name) == key:
            return module_name
    for module_name in module_names:
        try:
            if normalize_name(importlib.import_module(module_name).get_ep_name()) == key:
                return module_name
        except Exception:  # a broken plugin must not prevent the use of another
            continue
    return None


@functools.cache  # onnxruntime rejects a second registration
def register_plugin(module_name: str) -> str:
    """Register the plugin's library with onnxruntime, and return the provider's full name."""
    module = importlib.import_module(module_name)
    provider_name: str = module.get_ep_name()
    ort.register_execution_provider_library(provider_name, module.get_library_path())
    return provider_name


def select_device(provider_name: str) -> Any | None:
    """Return the registered provider's first GPU, or else its first NPU or CPU device. None if it has no device."""
    devices = [device for device in ort.get_ep_devices() if device.ep_name == provider_name]
    return min(devices, key=lambda device: _DEVICE_TYPE_PREFERENCE.index(device.device.type), default=None)
