"""Balancing of channel ranges for int8 quantization (cross-layer equalization)."""
