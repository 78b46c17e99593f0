"""The operators on torch tensors. Importing this registers them as torch.ops.cubinet.*."""

from cubinet.ops._attention import attention
from cubinet.ops._cache_write import cache_write
from cubinet.ops._gemm import gemm
from cubinet.ops._merge import merge
from cubinet.ops._operator import preload
from cubinet.ops._pack import PackedWeights, pack
from cubinet.ops._quantize import quantize

__all__ = [
    "PackedWeights",
    "attention",
    "cache_write",
    "gemm",
    "merge",
    "pack",
    "preload",
    "quantize",
]
