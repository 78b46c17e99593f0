"""What `grouped_gemm` and `moe` share: a matrix of weights for each expert."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._description import SIXTEEN_BITS, Description, ceil_div, choose
from cubinet.ops._operator import Options
from cubinet.ops._pack import FORMATS, PackedWeights

Experts: TypeAlias = Tensor | PackedWeights

_PLAIN = {**SIXTEEN_BITS, torch.float8_e4m3fn: capi.E4M3}


def options_of(name: str) -> dict[str, type]:
    """Those that `take_apart` returns."""
    return {f"{name}_format": str, f"{name}_packing": int, f"{name}_n": int, f"{name}_k": int}


def take_apart(name: str, weights: Experts) -> tuple[Tensor, tuple[str, int, int, int]]:
    if isinstance(weights, PackedWeights):
        return weights.data, (weights.format, weights.packing, weights.n, weights.k)
    if not isinstance(weights, Tensor) or weights.dim() != 3:
        raise TypeError(
            f"{name} must be a tensor [experts, n, k], or come from PackedWeights.stack"
        )
    return weights, ("", 0, weights.shape[1], weights.shape[2])


def _describe_scales(call: Description, name: str, target: Any, n: int, k: int) -> None:
    scales = call.check(name, torch.float32)
    experts, *shape = call.check(name, shape=(None,) * max(scales.dim(), 1)).shape
    call.point(name, target.scales, "data")
    target.scales_expert_stride = scales.stride(0) if experts > 1 else 0
    if scales.numel() == experts:
        return
    if shape in ([n], [n, 1]):
        target.flags, target.scales.row_stride = capi.EXPERTS_ROW_SCALES, scales.stride(1)
    else:
        call.check(name, shape=(None, ceil_div(n, 128), ceil_div(k, 128)))
        target.scales.row_stride, target.scales.k_stride = scales.stride()[1:]


def describe_experts(
    call: Description, options: Options, name: str, dtype: torch.dtype
) -> tuple[int, int, int]:
    """Of the tensors `name`, and those that add _scales and _bias. Returns experts, n and k."""
    format, packing, n, k = (getattr(options, option) for option in options_of(name))
    target, w, scales, bias = (
        getattr(call.args, name),
        call.require(name),
        f"{name}_scales",
        f"{name}_bias",
    )
    if format:
        target.dtype, target.packing = choose("format", format, FORMATS), packing
        call.check(name, torch.uint8, shape=(None, None))
        (target.expert_bytes,) = call.strides(name, 1)
    else:
        target.dtype = call.dtype(name, _PLAIN)
        expert_stride, target.stride = call.strides(name, 2)
        target.expert_bytes = expert_stride * w.itemsize
    call.point(name, target, "w")
    if target.dtype == capi.E4M3:
        _describe_scales(call, scales, target, n, k)
        call.count((scales,), len(w))
    else:
        call.forbid(scales, f"{name} is not e4m3")
    if call.has(bias):
        call.check(bias, dtype, shape=(len(w), n))
        (target.bias_expert_stride,) = call.strides(bias, 1)
        call.point(bias, target, "bias")
    return len(w), n, k
