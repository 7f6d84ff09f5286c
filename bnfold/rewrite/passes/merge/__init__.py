"""Merging of parallel branches into one layer (structural re-parameterization)."""
