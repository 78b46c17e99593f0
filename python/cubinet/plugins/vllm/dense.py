"""16-bit linear layers, for the few tokens of a small decode batch. cuBLAS keeps the others."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from cubinet.ops._description import SIXTEEN_BITS
from cubinet.plugins.operators import gemm

MOST_TOKENS = 16  # beyond them, cuBLAS is as fast on an H200

_LIBRARY = torch.library.Library("cubinet", "FRAGMENT")


def _has_aligned_rows(matrix: Tensor) -> bool:
    return bool(matrix.is_contiguous() and matrix.data_ptr() % 16 == 0 == matrix.shape[-1] % 8)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_small = 0 < x.numel() <= MOST_TOKENS * x.shape[-1] and len(weight) > 0
    if is_small and _has_aligned_rows(x) and _has_aligned_rows(weight):
        return gemm(x, weight, bias)
    return torch.nn.functional.linear(x, weight, bias)


# vLLM compiles one graph for all batch sizes, so the choice has to be inside an operator.
_LIBRARY.define("vllm_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_LIBRARY.impl("vllm_linear", _linear, "CompositeExplicitAutograd")
torch.library.register_fake("cubinet::vllm_linear", torch.nn.functional.linear, lib=_LIBRARY)


def serve_dense_layers() -> None:
    own_apply = UnquantizedLinearMethod.apply

    def apply(method: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        weight = layer.weight
        operands = (x, weight) if bias is None else (x, weight, bias)
        if (
            envs.VLLM_BATCH_INVARIANT
            or weight.dtype not in SIXTEEN_BITS
            or any(each.dtype != weight.dtype for each in operands)
        ):
            return own_apply(method, layer, x, bias)
        return torch.ops.cubinet.vllm_linear(x, weight, bias)

    UnquantizedLinearMethod.apply = apply
