import math

import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._backward import forward_only
from cubinet.ops._description import (
    SCALE_LAYOUTS,
    SIXTEEN_BITS,
    Description,
    ceil_div,
    choose,
    nonzero,
)
from cubinet.ops._operator import NEW, Operator
from cubinet.ops._pack import FORMATS, PackedWeights

_ACTIVATIONS = {
    None: capi.ACTIVATION_NONE,
    "relu": capi.ACTIVATION_RELU,
    "gelu_tanh": capi.ACTIVATION_GELU_TANH,
}


def _describe_block_scales(call: Description, name: str, rows: int, block_rows: int) -> bool:
    """Returns whether there is one for each row."""
    scales, target = call.check(name, torch.float32), getattr(call.args, name)
    call.point(name, target, "data")
    if scales.numel() == 1:
        return False
    if tuple(scales.shape) in ((rows,), (rows, 1)):
        target.row_stride = scales.stride(0)
        return True
    call.check(name, shape=(block_rows, ceil_div(call.args.k, 128)))
    target.row_stride, target.k_stride = scales.stride()
    return False


def _describe_weights(call: Description, format: str, packing: int, n: int, k: int) -> None:
    args = call.args
    call.set(args, n=n, k=k)
    if format != "e4m3":
        call.forbid("w_scales", "packed weights have their own")
        args.w_dtype, args.w_packing = choose("format", format, FORMATS), packing
        call.packed("w", torch.uint8, (None,))
        return
    call.check("w", torch.float8_e4m3fn, shape=(n, k))
    args.w_dtype, args.w_stride = capi.E4M3, call.strides("w", 1)[0]
    call.point("w", args, "w")
    args.flags |= (
        _describe_block_scales(call, "w_scales", n, ceil_div(n, 128)) * capi.GEMM_ROW_SCALES
    )


def _describe_activations(call: Description, dtype: torch.dtype) -> None:
    args = call.args
    own = {capi.E4M3: torch.float8_e4m3fn, capi.NVFP4: torch.uint8}.get(args.w_dtype, dtype)
    args.x_dtype = call.dtype("x", {own: args.w_dtype, dtype: args.dtype})
    per_item = 2 if args.x_dtype == capi.NVFP4 else 1
    leading = call.require("x").shape[:-1]
    call.check("x", shape=(*leading, args.k // per_item))
    call.check("out", dtype, shape=(*leading, args.n))
    call.set(args, m=math.prod(leading), x_stride=per_item * call.strides("x", 1)[0])
    call.point("x", args, "x")
    call.scalar("x_global_scale")
    if args.x_dtype == capi.E4M3:
        _describe_block_scales(call, "x_scales", args.m, args.m)
    elif args.x_dtype == capi.NVFP4:
        call.fp4_scales("x_scales", args.x_scale_layout, "x_nvfp4_scales")
    else:
        call.forbid("x_scales", "x is not quantised")


def _describe(
    call: Description,
    format: str,
    packing: int,
    n: int,
    k: int,
    dtype: torch.dtype,
    alpha: float,
    activation: str | None,
    x_scale_layout: str,
    global_divides: bool,
    sm_budget: int,
) -> None:
    args = call.args
    args.dtype = choose("dtype", dtype, SIXTEEN_BITS)
    args.flags = bool(global_divides) * capi.GEMM_GLOBAL_DIVIDES
    call.set(args, sm_budget=sm_budget)
    args.alpha = nonzero("alpha", alpha)
    args.activation = choose("activation", activation, _ACTIVATIONS)
    args.x_scale_layout = choose("x_scale_layout", x_scale_layout, SCALE_LAYOUTS)
    _describe_weights(call, format, packing, n, k)
    _describe_activations(call, dtype)
    (args.y_stride,) = call.strides("out", 1)
    call.point("out", args, "y")
    call.packed("bias", dtype, (n,))
    call.packed("input_scales", dtype, (k,))


_OPERATOR = Operator(
    "gemm",
    capi.GemmArgs,
    "x w out! bias input_scales w_scales x_scales x_global_scale",
    "str format, SymInt packing, SymInt n, SymInt k, ScalarType dtype, float alpha, "
    "str? activation, str x_scale_layout, bool global_divides, SymInt sm_budget",
    _describe,
)


def gemm(
    x: Tensor,
    w: PackedWeights | Tensor,
    bias: Tensor | None = None,
    *,
    w_scales: Tensor | None = None,
    x_scales: Tensor | None = None,
    x_global_scale: Tensor | None = None,
    global_divides: bool = False,
    x_scale_layout: str = "linear",
    input_scales: Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    sm_budget: int = 0,
) -> Tensor:
    """activation(alpha * x @ w.T + bias), where activation is None, "relu" or "gelu_tanh".

    w comes from pack, or is e4m3 [n, k] with w_scales for each 128 x 128 block, each row or the
    whole. x has 16 bits, or comes from quantize with its x_scales. The result's dtype is that of
    the packing or of x, or else bf16.
    """
    if isinstance(w, PackedWeights):
        w, packing, format, own_dtype, n, k = w
    else:
        if w.dim() != 2:
            raise ValueError("w must come from pack, or be an e4m3 matrix")
        packing, format, (n, k) = 0, "e4m3", w.shape
        own_dtype = x.dtype if x.dtype in SIXTEEN_BITS else torch.bfloat16
    dtype = dtype or (own_dtype if out is None else out.dtype)
    new = _OPERATOR.run(
        (x, w, NEW if out is None else out, bias, input_scales, w_scales, x_scales, x_global_scale),
        (
            format,
            packing,
            n,
            k,
            dtype,
            alpha,
            activation,
            x_scale_layout,
            global_divides,
            sm_budget,
        ),
        lambda: {"out": ((*x.shape[:-1], n), dtype)},
    )
    return forward_only(new[0] if out is None else out, x, bias)
