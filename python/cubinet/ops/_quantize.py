import math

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
from cubinet.ops._operator import Operator


def _describe(
    call: Description, scale_layout: str, powers_of_two: bool, global_divides: bool
) -> None:
    args = call.args
    args.flags = (
        bool(powers_of_two) * capi.QUANTIZE_POWERS_OF_TWO
        | bool(global_divides) * capi.QUANTIZE_GLOBAL_DIVIDES
    )
    args.dtype = call.dtype("x", SIXTEEN_BITS)
    args.out_dtype = call.dtype("out", {torch.float8_e4m3fn: capi.E4M3, torch.uint8: capi.NVFP4})
    args.scale_layout = choose("scale_layout", scale_layout, SCALE_LAYOUTS)
    *leading, k = call.require("x").shape
    per_item = 2 if args.out_dtype == capi.NVFP4 else 1
    call.check("out", shape=(*leading, k // per_item))
    call.set(
        args,
        m=math.prod(leading),
        k=k,
        x_stride=call.strides("x", 1)[0],
        out_stride=per_item * call.strides("out", 1)[0],
    )
    call.point("x", args, "x")
    call.point("out", args, "out")
    call.scalar("global_scale")
    if args.out_dtype == capi.NVFP4:
        call.fp4_scales("scales", args.scale_layout, "nvfp4_scales")
    else:
        scales = call.check("scales", torch.float32, shape=(args.m, ceil_div(k, 128)))
        args.scales.row_stride, args.scales.k_stride = scales.stride()
        call.point("scales", args.scales, "data")


_OPERATOR = Operator(
    "quantize",
    capi.QuantizeArgs,
    "x global_scale out! scales!",
    "str scale_layout, bool powers_of_two, bool global_divides",
    _describe,
)


def quantize(
    x: Tensor,
    format: str = "e4m3",
    *,
    powers_of_two: bool = False,
    global_scale: Tensor | None = None,
    global_divides: bool = False,
    scale_layout: str = "linear",
) -> tuple[Tensor, Tensor]:
    """The codes and scales of x, for gemm. Its leading axes count as m rows.

    For e4m3 the scales are fp32 [m, k / 128]. For nvfp4 the codes are two a byte, and the scales
    e4m3: [m, k / 16], or flat in the layouts 8x4 and 128x4.
    """
    *leading, k = x.shape
    m = math.prod(leading)
    if format == "e4m3":
        out = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
        # Hopper's kernels load the scales of neighbouring rows together.
        scales = x.new_empty_strided((m, ceil_div(k, 128)), (1, m), dtype=torch.float32)
    elif format == "nvfp4":
        out = x.new_empty((*leading, k // 2), dtype=torch.uint8)
        count = fp4_scale_count(choose("scale_layout", scale_layout, SCALE_LAYOUTS), m, k // 16)
        scales = x.new_empty(
            (m, k // 16) if scale_layout == "linear" else count, dtype=torch.float8_e4m3fn
        )
    else:
        raise ValueError(f"format is {format!r}; accepted: 'e4m3', 'nvfp4'")
    _OPERATOR((x, global_scale, out, scales), (scale_layout, powers_of_two, global_divides))
    return out, scales
