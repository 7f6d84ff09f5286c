"""The release number, which pyproject.toml repeats."""

__version__ = "0.3.0"
