"""Text formatting that all reports share."""

from collections.abc import Iterable, Sequence

type Row = tuple[str, str]  # a label, which is empty on a continuation row, and one line of text


def escape_control_characters(text: str) -> str:
    """Escape every character that could control a terminal or is invalid in XML. Model names are untrusted."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Return text such as "1 layer" or "1,200 layers"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {plural or noun + 's'}"


def format_size(byte_count: float) -> str:
    """Return `byte_count` in B, kB, MB or GB."""
    if byte_count < 1000:
        return f"{byte_count:.0f} B"
    for unit, scale in ("kB", 1e3), ("MB", 1e6):
        if byte_count < 999.5 * scale:
            return f"{byte_count / scale:.1f} {unit}"
    return f"{byte_count / 1e9:.2f} GB"


def format_shapes(inputs: Iterable[tuple[str, Sequence[int]]]) -> str:
    """Return text such as "images 1x3x224x224, mask 1x224"."""
    return ", ".join(f"{name} {'x'.join(map(str, shape)) or 'scalar'}" for name, shape in inputs) or "no inputs"


def format_names(names: Sequence[str], max_count: int = 3) -> str:
    """Return the first `max_count` names and the number of the remaining ones."""
    shown = ", ".join(names[:max_count])
    return f"{shown} and {len(names) - max_count:,} more" if len(names) > max_count else shown
