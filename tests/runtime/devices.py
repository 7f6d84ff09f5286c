"""Select the provider for the tests that need a device: $BNFOLD_TEST_PROVIDER, or else CUDA if it is available."""

import os

import onnxruntime as ort
import pytest

from bnfold.runtime.error_messages import CUDA, has_cuda_device
from bnfold.runtime.providers import ExecutionProvider, ProviderError
from tests.builder import build_wide_model

HAS_GPU_WHEEL = CUDA in ort.get_available_providers()
HAS_CUDA = HAS_GPU_WHEEL and has_cuda_device()
PROVIDER = os.environ.get("BNFOLD_TEST_PROVIDER", "cuda" if HAS_CUDA else None)

requires_device = pytest.mark.skipif(not PROVIDER, reason="requires CUDA or $BNFOLD_TEST_PROVIDER")
requires_webgpu = pytest.mark.skipif(PROVIDER != "webgpu", reason="requires BNFOLD_TEST_PROVIDER=webgpu")


def get_failure_causes(provider_name):
    """Return the causes of the ProviderError that running a model on the provider raises."""
    with pytest.raises(ProviderError) as raised:
        provider = ExecutionProvider(provider_name, [], 60, exact=True)
        session = provider.create_session(build_wide_model().SerializeToString(), provider.create_session_options())
        provider.require_used(session)
    return raised.value.causes
