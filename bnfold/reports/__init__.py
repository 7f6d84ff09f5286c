"""Rendering of results as terminal text, JSON, JUnit XML and HTML."""
