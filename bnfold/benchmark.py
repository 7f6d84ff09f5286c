"""The `bench` job: time two models as they would be deployed, with onnxruntime's optimizations enabled."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from bnfold.errors import MismatchError, UnverifiedError, UsageError
from bnfold.options import CheckConfig
from bnfold.results import Bench, Timing
from bnfold.runtime.providers import CPU, ExecutionProvider, RunError
from bnfold.runtime.timing import time_sessions
from bnfold.storage.paths import is_utf8
from bnfold.verify.inputs import signature
from bnfold.verify.inputs.generator import InputGenerator
from bnfold.verify.inputs.sample import Sample
from bnfold.verify.partition.model import IndexedModel


def benchmark_models(
    original_path: str,
    candidate_path: str,
    config: CheckConfig,
    seconds: float,
    thread_count: int,
    progress: Callable[[float], None],
) -> Bench:
    """Time both models for `seconds` on each provider and each requested shape."""
    models = IndexedModel(original_path), IndexedModel(candidate_path)
    if mismatch := signature.find_signature_mismatch(*models, config.by_position, allow_float_casts=True):
        raise MismatchError(mismatch)
    generator = InputGenerator(models[0], signature.merge_input_infos(*models), config._replace(samples=1))
    timings: list[Timing] = []
    for provider_name in config.providers:
        provider = ExecutionProvider(provider_name, config.custom_ops, config.timeout, exact=False)
        try:
            sessions = [_create_session(provider, path, thread_count) for path in (original_path, candidate_path)]
            cpu_nodes = _list_cpu_nodes(provider, sessions[0]), _list_cpu_nodes(provider, sessions[1])
            for request in generator.iterate_requests():
                sample = _find_runnable_sample(provider, sessions[0], generator.generate_samples(request))
                inferences = [
                    functools.partial(provider.run, session, sample.create_feed(model))
                    for session, model in zip(sessions, models, strict=True)
                ]
                timing = time_sessions(provider.name, inferences, seconds, progress)
                timings.append(timing._replace(inputs=tuple(sample.shapes.items()), on_cpu=cpu_nodes))
        except RunError as error:
            raise UnverifiedError(f"a model does not run on {provider.name}: {error}") from None
    return Bench(tuple(timings), timings[0].inputs)


def _create_session(provider: ExecutionProvider, path: str, thread_count: int) -> Any:
    if not is_utf8(path):
        raise UsageError(f"onnxruntime accepts only UTF-8 paths; rename {path}")
    options = provider.create_session_options()
    options.intra_op_num_threads = thread_count
    # The idle session's threads must not spin on the cores that the other session is timed on.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = provider.create_session(path, options)
    provider.require_used(session)
    return session


def _list_cpu_nodes(provider: ExecutionProvider, session: Any) -> tuple[str, ...]:
    """Describe each node that onnxruntime assigned to the CPU instead of `provider`."""
    return tuple(f"{node.op} '{node.name}'" for node in provider.get_node_assignments(session) if node.provider == CPU)


def _find_runnable_sample(provider: ExecutionProvider, session: Any, samples: Iterable[Sample]) -> Sample:
    """Return the first sample on which `session` runs, or raise the first sample's RunError."""
    errors = []
    for sample in samples:
        try:
            provider.run(session, sample.inputs)
        except RunError as error:
            errors.append(error)
        else:
            return sample
    raise errors[0]
