"""Generate unique names for tensors and nodes."""

from collections.abc import Iterable


class NameGenerator:
    """A set of used names. A name that collides gets `separator` and a number as a suffix, starting from 2."""

    def __init__(self, used_names: Iterable[str] = (), separator: str = "") -> None:
        self._used_names, self._separator = set(used_names), separator
        self._last_numbers: dict[str, int] = {}  # by base name, so that many collisions take linear time

    def make_unique(self, base: str) -> str:
        """Return `base`, or `base` with a numeric suffix if it is in use, and mark the result as used."""
        name = base
        while name in self._used_names:
            number = self._last_numbers[base] = self._last_numbers.get(base, 1) + 1
            name = f"{base}{self._separator}{number}"
        self._used_names.add(name)
        return name
