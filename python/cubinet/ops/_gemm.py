import math
from typing import Any

import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._backward import forward_only
from cubinet.ops._description import (
    ACTIVATIONS,
    EIGHT_BITS,
    SCALE_LAYOUTS,
    SIXTEEN_BITS,
    Description,
    ceil_div,
    choose,
    nonzero,
)
from cubinet.ops._operator import NEW, Counts, Operator, Options, parameters_of
from cubinet.ops._pack import FORMATS, PackedWeights

_GATINGS = {
    None: 0,
    "halves": capi.GEMM_GATED,
    "interleaved": capi.GEMM_GATED | capi.GEMM_INTERLEAVED,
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
    if call.require("w").dtype != torch.int8:
        call.forbid("x_zero_points w_sums", "w is not a matrix of int8")
    if format == "dense":
        call.forbid("w_scales", "16-bit weights have none")
        args.w_dtype = call.dtype("w", SIXTEEN_BITS)
        call.check("w", shape=(*call.tensors["w"].shape[:-2][:1], n, k))
        return call.point("w", args, "w")
    if format != "bytes":
        call.forbid("w_scales", "packed weights have their own")
        args.w_dtype, args.w_packing = choose("format", format, FORMATS), packing
        call.packed("w", torch.uint8, (None,))
        return
    args.w_dtype = call.dtype("w", EIGHT_BITS)
    call.check("w", shape=(n, k))
    call.packed("w_sums", torch.int32, (n,))
    call.point("w", args, "w")
    _point_to_scales(call, "w_scales")
    args.flags |= (
        _describe_block_scales(call, "w_scales", n, ceil_div(n, 128)) * capi.GEMM_ROW_SCALES
    )


def _depth(args: Any) -> int:
    """The items of a row of x."""
    return int(args.k // (2 if args.x_dtype == capi.NVFP4 else 1))


def _width(args: Any) -> int:
    return int(args.n // (2 if args.flags & capi.GEMM_GATED else 1))


def _describe_strides(call: Description) -> None:
    args, w = call.args, call.tensors["w"]
    if w.dim() == 3:
        call.set(args, batch=max(len(w), 1))
        call.check("x", shape=(len(w), None, None))
        args.x_batch_stride, args.x_stride = call.strides("x", 2, may_repeat=True)
        args.w_batch_stride, args.w_stride = call.strides("w", 2, may_repeat=True)
        args.y_batch_stride, args.y_stride = call.strides("out", 2)
        if (args.x_stride == 0 < call.tensors["x"].numel()) or args.w_stride == 0 < w.numel():
            raise ValueError("x or w repeats its rows; only the batch may have a stride of 0")
    else:
        call.set(args, x_stride=(1 + (args.x_dtype == capi.NVFP4)) * call.strides("x", 1)[0])
        (args.y_stride,) = call.strides("out", 1)
        args.w_stride = call.strides("w", 1)[0] if w.dim() == 2 else 0
    if call.has("residual"):
        (args.residual_stride,) = call.strides("residual", 1)


def _describe_activations(call: Description, dtype: torch.dtype) -> None:
    args = call.args
    own = {capi.E4M3: torch.float8_e4m3fn, capi.NVFP4: torch.uint8}.get(args.w_dtype, dtype)
    is_w8a8 = call.tensors["w"].dtype == torch.int8
    args.x_dtype = call.dtype(
        "x", {torch.int8: capi.INT8} if is_w8a8 else {own: args.w_dtype, dtype: args.dtype}
    )
    leading = call.require("x").shape[:-1]
    call.check("x", shape=(*leading, _depth(args)))
    call.check("out", shape=(*leading, _width(args)))
    call.point("x", args, "x")
    call.scalar("x_global_scale")
    if args.x_dtype in EIGHT_BITS.values():
        _point_to_scales(call, "x_scales")
        if call.has("x_zero_points"):
            call.check("x_zero_points", torch.int32)
            call.point("x_zero_points", args, "x_zero_points")
    elif args.x_dtype == capi.NVFP4:
        call.fp4_scales("x_scales", "x_nvfp4_scales")
    else:
        call.forbid("x_scales", "x is not quantised")


def _describe(call: Description, options: Options) -> None:
    args = call.args
    has_fp32_out = options.dtype == torch.float32
    dtype = options.own_dtype if has_fp32_out else options.dtype
    args.dtype = choose("dtype", dtype, SIXTEEN_BITS)
    args.flags = (
        bool(options.global_divides) * capi.GEMM_GLOBAL_DIVIDES
        | has_fp32_out * capi.GEMM_FP32_OUT
        | choose("gated", options.gated, _GATINGS)
    )
    call.set(args, sm_budget=options.sm_budget)
    call.set(args, gate_limit=options.gate_limit, up_limit=options.up_limit)
    args.alpha = nonzero("alpha", options.alpha)
    args.activation = choose("activation", options.activation, ACTIVATIONS)
    args.x_scale_layout = choose("x_scale_layout", options.x_scale_layout, SCALE_LAYOUTS)
    _describe_weights(call, options.format, options.packing, options.n, options.k)
    _describe_activations(call, dtype)
    out = call.check("out", options.dtype)
    call.point("out", args, "y")
    if call.has("residual"):
        call.check("residual", dtype, shape=out.shape)
        call.point("residual", args, "residual")
    _describe_strides(call)
    call.packed("bias", dtype, (options.n,))
    call.packed("input_scales", dtype, (options.k,))


def _check_zero_points(call: Description) -> None:
    scales, points = call.tensors["x_scales"], call.tensors.get("x_zero_points")
    if points is None:
        return
    call.check("x_zero_points", shape=scales.shape)
    if scales.numel() > 1 and points.stride(0) != scales.stride(0):
        raise ValueError("x_zero_points must have the stride of x_scales")


def _count(call: Description) -> None:
    args, shape = call.args, call.tensors["x"].shape
    call.set(args, m=math.prod(shape[:-1]))
    if args.batch:
        call.count(("x", "out", "residual"), len(call.tensors["w"]))
        call.set(args, m=shape[1] if shape[0] else 0)
    elif len(shape) > 1:
        call.count(("out", "residual"), shape[0])
    else:  # its only axis is k
        call.count(("x",), _depth(args))
        call.count(("out", "residual"), _width(args))
    if args.x_dtype == capi.E4M3:
        _describe_block_scales(call, "x_scales", args.m, args.m)
    elif args.x_dtype == capi.INT8:
        _describe_block_scales(call, "x_scales", args.m, args.m)
        _check_zero_points(call)
    elif args.x_dtype == capi.NVFP4:
        call.count_fp4_scales("x_scales", args.x_scale_layout, args.k)


def gemm(
    x: Tensor,
    w: PackedWeights | Tensor,
    bias: Tensor | None = None,
    *,
    w_scales: Tensor | None = None,
    x_scales: Tensor | None = None,
    x_zero_points: Tensor | None = None,
    w_sums: Tensor | None = None,
    x_global_scale: Tensor | None = None,
    global_divides: bool = False,
    x_scale_layout: str = "linear",
    input_scales: Tensor | None = None,
    alpha: float = 1.0,
    activation: str | None = None,
    gated: str | None = None,
    gate_limit: float = 0.0,
    up_limit: float = 0.0,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
    sm_budget: int = 0,
    dependent_launch: bool = False,
) -> Tensor:
    """`activation(alpha * x @ w.T + bias)`, with quantised or 16-bit weights.

    Args:
        x: `[..., k]` in fp16 or bf16, or the values from `quantize`.
        w: The result of `pack`, or a matrix `[n, k]` of e4m3, fp16, bf16 or, for an `x` of int8,
            of int8. In 16 bits it may also be a batch `[b, n, k]`, for an `x` of `[b, m, k]`.
        bias: `[n]`, of the result's dtype.
        w_scales: For an 8-bit matrix, fp32 scales of each row, of the whole or, for e4m3, of each
            128 x 128 block.
        x_scales: The scales of a quantised `x`, as `quantize` returns them. For 8 bits there may
            also be one for each row, or for the whole.
        x_zero_points: For an `x` of int8, int32 in the shape of `x_scales`.
        w_sums: With those, the sum of each row of `w`, in int32.
        x_global_scale: The fp32 global scale of NVFP4 activations.
        global_divides: That scale divides, as in compressed-tensors.
        x_scale_layout: Of NVFP4 `x_scales`: "linear", "8x4" or "128x4".
        input_scales: `[k]`, of the result's dtype, which multiply `x` first, as AWQ's do.
        alpha: Multiplies the product.
        activation: None, or any of `activation`'s.
        gated: "halves" or, with a 16-bit or int8 matrix, "interleaved", as for `activation`. The
            result then has n / 2 columns. Those must be a multiple of 64 with packed weights, and
            of 128 with scales of blocks.
        gate_limit: As for `activation`.
        up_limit: The same.
        residual: It is added last. It may be `out`.
        out: Where to write the result.
        dtype: Of the result; by default that of `out`, of the packing or of `x`, or else bf16.
            It may be fp32; the other operands then keep the default.
        sm_budget: The most SMs to plan for; 0 for all.
        dependent_launch: The call may start under the stream's previous kernel (PDL).

    Returns:
        The result, `[..., n]`.
    """
    if isinstance(w, PackedWeights):
        w, packing, format, own_dtype, n, k = w
    else:
        if w.dim() < 2:
            raise ValueError("w must come from pack, or be a matrix")
        packing, format, (n, k) = 0, "dense" if w.dtype in SIXTEEN_BITS else "bytes", w.shape[-2:]
        own_dtype = x.dtype if x.dtype in SIXTEEN_BITS else torch.bfloat16
    dtype = dtype or (own_dtype if out is None else out.dtype)
    new = _OPERATOR.run(
        (x, w, bias, w_scales, x_scales, x_zero_points, w_sums, x_global_scale, input_scales,
         residual, NEW if out is None else out),
        (global_divides, x_scale_layout, alpha, activation, gated, gate_limit, up_limit, dtype,
         sm_budget, dependent_launch, format, packing, own_dtype, n, k),
        lambda: {"out": ((*x.shape[:-1], n if gated is None else n // 2), dtype)},
    )  # fmt: skip
    return forward_only(new[0] if out is None else out, x, bias, w, residual)


_OPERATOR = Operator(
    "gemm",
    capi.GemmArgs,
    parameters_of(gemm)
    | {"format": str, "packing": int, "own_dtype": torch.dtype, "n": int, "k": int},
    "out",
    _describe,
    Counts(rows="x residual out", loose="x_scales x_zero_points", fill=_count),
)
