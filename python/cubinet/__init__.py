"""Precompiled CUDA kernels for LLM serving.

Importing this needs neither PyTorch nor a GPU. The operators import PyTorch when first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from cubinet.capi import LIBRARY_PATH, Error, library
from cubinet.table import list_kernels, match

if TYPE_CHECKING:
    from cubinet.ops import (
        PackedWeights,
        activation,
        attention,
        cache_write,
        causal_conv,
        gather,
        gemm,
        grouped_gemm,
        linear_attention,
        merge,
        moe,
        norm,
        pack,
        preload,
        quantize,
        route,
        sample,
        select_keys,
        write_rows,
    )

__version__: str = library.cubinet_version().decode()
__all__ = [
    "LIBRARY_PATH",
    "Error",
    "PackedWeights",
    "activation",
    "attention",
    "cache_write",
    "causal_conv",
    "gather",
    "gemm",
    "grouped_gemm",
    "linear_attention",
    "list_kernels",
    "match",
    "merge",
    "moe",
    "norm",
    "pack",
    "preload",
    "quantize",
    "route",
    "sample",
    "select_keys",
    "write_rows",
]

_MODULES = ("flash_attn", "nn", "ops")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"cubinet.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'cubinet' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module("cubinet.ops"), name)
    return value
