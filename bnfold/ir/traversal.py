"""Searches along the edges of a graph. A depth limit keeps a search that starts at every node linear in total."""

import itertools
from collections.abc import Callable, Iterator

from bnfold.ir.graph import Node, Value, reads_values

MAX_PATTERN_DEPTH = 8  # nodes; the depth limit of a search for a local pattern

type InputSelector = Callable[[Node], Value | None]


def iter_upstream(value: Value, select_input: InputSelector, max_depth: int | None = None) -> Iterator[Value]:
    """Yield `value`, the input that `select_input` returns for its producer, and so on until it returns None."""
    yield value
    for _ in itertools.count() if max_depth is None else range(max_depth):
        source = select_input(value.producer) if value.producer else None
        if source is None:
            return
        yield (value := source)


def find_source(value: Value, is_skipped: Callable[[Node], bool], max_depth: int | None = None) -> Value:
    """Return the tensor from which skipped nodes compute `value`, following the first dynamic input of each."""
    for _ in itertools.count() if max_depth is None else range(max_depth):
        if not (value.producer and is_skipped(value.producer) and (sources := value.producer.get_dynamic_inputs())):
            break
        value = sources[0]
    return value


def is_shared_constant(value: Value) -> bool:
    """Whether the constant `value`, or the stored tensor that it is computed from, is read more than once."""
    sources = iter_upstream(value, lambda node: next(iter(node.get_dependencies()), None))
    return any(sum(reads_values(*edge) for edge in source.uses) + source.is_graph_output > 1 for source in sources)


def iter_consumers(value: Value, is_skipped: Callable[[Node], bool], max_depth: int | None = None) -> Iterator[Node]:
    """Yield the nodes that consume `value`, directly or through skipped nodes, in breadth-first order."""
    values = [value]
    visited: set[Node] = set()
    for _ in itertools.count() if max_depth is None else range(max_depth):
        consumers = dict.fromkeys(node for source in values for node, _ in source.uses if node not in visited)
        if not consumers:
            return
        visited.update(consumers)
        yield from itertools.filterfalse(is_skipped, consumers)
        values = [output for node in filter(is_skipped, consumers) for output in node.get_outputs()]
