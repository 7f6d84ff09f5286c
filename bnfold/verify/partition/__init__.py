"""Partition two models into corresponding regions, without running either."""
