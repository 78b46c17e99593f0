"""Quantised checkpoints as they are published: their configs, and layers from their tensors."""

from cubinet.checkpoints._config import METHODS, Scheme, read_scheme
from cubinet.checkpoints._experts import make_experts
from cubinet.checkpoints._layers import UNUSED, make_linear

__all__ = ["METHODS", "UNUSED", "Scheme", "make_experts", "make_linear", "read_scheme"]
