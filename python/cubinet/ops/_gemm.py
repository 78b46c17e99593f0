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
from cubinet.ops._operator import NEW, Counts, Operator, Options, parameters_of
from cubinet.ops._pack import FORMATS, PackedWeights

_ACTIVATIONS = {
    None: capi.ACTIVATION_NONE,
    "relu": capi.ACTIVATION_RELU,
    "gelu_tanh": capi.ACTIVATION_GELU_TANH,
}


def _point_to_scales(call: Description, name: str) -> None:
    call.check(name, torch.float32)
    call.point(name, getattr(call.args, name), "data")


def _describe_block_scales(call: Description, name: str, rows: int, block_rows: int) -> bool:
    """Returns whether there is one for each row."""
    scales, target = call.tensors[name], getattr(call.args, name)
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
    _point_to_scales(call, "w_scales")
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
    call.set(args, x_stride=per_item * call.strides("x", 1)[0])
    call.point("x", args, "x")
    call.scalar("x_global_scale")
    if args.x_dtype == capi.E4M3:
        _point_to_scales(call, "x_scales")
    elif args.x_dtype == capi.NVFP4:
        call.fp4_scales("x_scales", "x_nvfp4_scales")
    else:
        call.forbid("x_scales", "x is not quantised")


def _describe(call: Description, options: Options) -> None:
    args = call.args
    args.dtype = choose("dtype", options.dtype, SIXTEEN_BITS)
    args.flags = bool(options.global_divides) * capi.GEMM_GLOBAL_DIVIDES
    call.set(args, sm_budget=options.sm_budget)
    args.alpha = nonzero("alpha", options.alpha)
    args.activation = choose("activation", options.activation, _ACTIVATIONS)
    args.x_scale_layout = choose("x_scale_layout", options.x_scale_layout, SCALE_LAYOUTS)
    _describe_weights(call, options.format, options.packing, options.n, options.k)
    _describe_activations(call, options.dtype)
    (args.y_stride,) = call.strides("out", 1)
    call.point("out", args, "y")
    call.packed("bias", options.dtype, (options.n,))
    call.packed("input_scales", options.dtype, (options.k,))


def _count(call: Description) -> None:
    args, shape = call.args, call.tensors["x"].shape
    call.set(args, m=math.prod(shape[:-1]))
    if len(shape) > 1:
        call.count(("out",), shape[0])
    else:  # its only axis is k
        call.count(("x",), args.k // (2 if args.x_dtype == capi.NVFP4 else 1))
        call.count(("out",), args.n)
    if args.x_dtype == capi.E4M3:
        _describe_block_scales(call, "x_scales", args.m, args.m)
    elif args.x_dtype == capi.NVFP4:
        call.count_fp4_scales("x_scales", args.x_scale_layout)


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
    dependent_launch: bool = False,
) -> Tensor:
    """`activation(alpha * x @ w.T + bias)`, with quantised weights.

    Args:
        x: `[..., k]` in fp16 or bf16, or the values from `quantize`.
        w: The result of `pack`, or an e4m3 matrix `[n, k]`.
        bias: `[n]`, of the result's dtype.
        w_scales: For e4m3 weights, fp32 scales of each 128 x 128 block, each row, or the whole.
        x_scales: The scales of a quantised `x`, as `quantize` returns them. For e4m3 there may
            also be one for each row, or for the whole.
        x_global_scale: The fp32 global scale of NVFP4 activations.
        global_divides: That scale divides, as in compressed-tensors.
        x_scale_layout: Of NVFP4 `x_scales`: "linear", "8x4" or "128x4".
        input_scales: `[k]`, of the result's dtype, which multiply `x` first, as AWQ's do.
        alpha: Multiplies the product.
        activation: None, "relu" or "gelu_tanh".
        out: Where to write the result.
        dtype: Of the result; by default that of `out`, of the packing or of `x`, or else bf16.
        sm_budget: The most SMs to plan for; 0 for all.
        dependent_launch: The call may start under the stream's previous kernel (PDL).

    Returns:
        The result, `[..., n]`.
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
        (x, w, bias, w_scales, x_scales, x_global_scale, input_scales, NEW if out is None else out),
        (global_divides, x_scale_layout, alpha, activation, dtype, sm_budget, dependent_launch,
         format, packing, n, k),
        lambda: {"out": ((*x.shape[:-1], n), dtype)},
    )  # fmt: skip
    return forward_only(new[0] if out is None else out, x, bias)


_OPERATOR = Operator(
    "gemm",
    capi.GemmArgs,
    parameters_of(gemm) | {"format": str, "packing": int, "n": int, "k": int},
    "out",
    _describe,
    Counts(rows="x out", loose="x_scales", fill=_count),
)
