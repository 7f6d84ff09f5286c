"""Propagation of an affine map through the graph, into the layers that absorb it."""
