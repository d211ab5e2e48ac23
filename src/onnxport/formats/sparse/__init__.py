"""Sparse networks: their layers, the geometry of their sites, and their form as an onnx-ir graph."""

from onnxport.formats.sparse.geometry import Grid, Rulebook, Sites, Window
from onnxport.formats.sparse.graph import from_graph, to_graph
from onnxport.formats.sparse.network import (
    CONVOLUTION,
    COORDS,
    FEATURES,
    Dense,
    Layer,
    Network,
    Rows,
    convolution,
    coords_of,
)

__all__ = [
    "CONVOLUTION",
    "COORDS",
    "FEATURES",
    "Dense",
    "Grid",
    "Layer",
    "Network",
    "Rows",
    "Rulebook",
    "Sites",
    "Window",
    "convolution",
    "coords_of",
    "from_graph",
    "to_graph",
]
