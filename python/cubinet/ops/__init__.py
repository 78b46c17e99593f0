"""The operators on torch tensors. Importing this registers them as torch.ops.cubinet.*."""

from cubinet.ops._activation import activation
from cubinet.ops._attention import attention
from cubinet.ops._cache_write import cache_write
from cubinet.ops._causal_conv import causal_conv
from cubinet.ops._gather import gather
from cubinet.ops._gemm import gemm
from cubinet.ops._grouped_gemm import grouped_gemm
from cubinet.ops._linear_attention import linear_attention
from cubinet.ops._merge import merge
from cubinet.ops._moe import moe
from cubinet.ops._norm import norm
from cubinet.ops._operator import preload
from cubinet.ops._pack import PackedWeights, pack
from cubinet.ops._quantize import quantize
from cubinet.ops._route import route
from cubinet.ops._sample import sample
from cubinet.ops._select_keys import select_keys
from cubinet.ops._write_rows import write_rows

__all__ = [
    "PackedWeights",
    "activation",
    "attention",
    "cache_write",
    "causal_conv",
    "gather",
    "gemm",
    "grouped_gemm",
    "linear_attention",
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
