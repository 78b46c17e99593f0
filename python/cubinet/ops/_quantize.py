import math
from typing import Any

import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._description import (
    SCALE_LAYOUTS,
    SIXTEEN_BITS,
    Description,
    ceil_div,
    choose,
    fp4_scale_count,
)
from cubinet.ops._operator import NEW, Counts, Operator, Options, parameters_of


def _describe(call: Description, options: Options) -> None:
    args = call.args
    args.flags = (
        bool(options.powers_of_two) * capi.QUANTIZE_POWERS_OF_TWO
        | bool(options.global_divides) * capi.QUANTIZE_GLOBAL_DIVIDES
    )
    args.dtype = call.dtype("x", SIXTEEN_BITS)
    args.out_dtype = choose("format", options.format, {"e4m3": capi.E4M3, "nvfp4": capi.NVFP4})
    args.scale_layout = choose("scale_layout", options.scale_layout, SCALE_LAYOUTS)
    per_item = 2 if args.out_dtype == capi.NVFP4 else 1
    call.check("out", torch.uint8 if per_item == 2 else torch.float8_e4m3fn)
    call.set(
        args, x_stride=call.strides("x", 1)[0], out_stride=per_item * call.strides("out", 1)[0]
    )
    call.point("x", args, "x")
    call.point("out", args, "out")
    call.scalar("global_scale")
    if args.out_dtype == capi.NVFP4:
        call.fp4_scales("scales", "nvfp4_scales")
    else:
        call.check("scales", torch.float32)
        call.point("scales", args.scales, "data")


def _count(call: Description) -> None:
    args = call.args
    *leading, k = call.tensors["x"].shape
    is_fp4 = args.out_dtype == capi.NVFP4
    call.check("out", shape=(*leading, k // 2 if is_fp4 else k))
    call.set(args, m=math.prod(leading), k=k)
    if is_fp4:
        call.count_fp4_scales("scales", args.scale_layout)
    else:
        scales = call.check("scales", shape=(args.m, ceil_div(k, 128)))
        args.scales.row_stride, args.scales.k_stride = scales.stride()


def _results(x: Tensor, format: str, scale_layout: str) -> dict[str, tuple[Any, ...]]:
    *leading, k = x.shape
    m = math.prod(leading)
    if format == "e4m3":
        # The Hopper kernels load the scales of neighbouring rows together.
        scales = (m, ceil_div(k, 128)), torch.float32, (1, m)
        return {"out": (x.shape, torch.float8_e4m3fn), "scales": scales}
    count = fp4_scale_count(choose("scale_layout", scale_layout, SCALE_LAYOUTS), m, k // 16)
    shape = (m, k // 16) if scale_layout == "linear" else (count,)
    return {"out": ((*leading, k // 2), torch.uint8), "scales": (shape, torch.float8_e4m3fn)}


def quantize(
    x: Tensor,
    format: str = "e4m3",
    *,
    powers_of_two: bool = False,
    global_scale: Tensor | None = None,
    global_divides: bool = False,
    scale_layout: str = "linear",
    dependent_launch: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantises activations for `gemm`.

    Args:
        x: `[..., k]` in fp16 or bf16. Its leading axes count as m rows.
        format: "e4m3", with a scale for each 128 channels, or "nvfp4", with one for each 16.
        powers_of_two: Rounds e4m3's scales up to powers of two (UE8M0).
        global_scale: NVFP4's fp32 scale of the whole tensor.
        global_divides: That scale divides, as in compressed-tensors.
        scale_layout: Of NVFP4's scales: "linear", "8x4" or "128x4".
        dependent_launch: The call may start under the stream's previous kernel (PDL).

    Returns:
        The values and their scales. For e4m3 the scales are fp32 `[m, k / 128]`. For NVFP4 a byte
        holds two values, and the scales are e4m3: `[m, k / 16]`, or flat in a tiled layout.
    """
    out, scales = _OPERATOR.run(
        (x, global_scale, NEW, NEW),
        (format, powers_of_two, global_divides, scale_layout, dependent_launch),
        lambda: _results(x, format, scale_layout),
    )
    return out, scales


_OPERATOR = Operator(
    "quantize",
    capi.QuantizeArgs,
    parameters_of(quantize) | {"out": Tensor, "scales": Tensor},
    "out scales",
    _describe,
    Counts(rows="x out", loose="scales", fill=_count),
)
