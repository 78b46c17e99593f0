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
from cubinet.ops._operator import NEW, Operator


def _describe(
    call: Description, format: str, scale_layout: str, powers_of_two: bool, global_divides: bool
) -> None:
    args = call.args
    args.flags = (
        bool(powers_of_two) * capi.QUANTIZE_POWERS_OF_TWO
        | bool(global_divides) * capi.QUANTIZE_GLOBAL_DIVIDES
    )
    args.dtype = call.dtype("x", SIXTEEN_BITS)
    args.out_dtype = choose("format", format, {"e4m3": capi.E4M3, "nvfp4": capi.NVFP4})
    args.scale_layout = choose("scale_layout", scale_layout, SCALE_LAYOUTS)
    *leading, k = call.require("x").shape
    per_item = 2 if args.out_dtype == capi.NVFP4 else 1
    call.check(
        "out",
        torch.uint8 if per_item == 2 else torch.float8_e4m3fn,
        shape=(*leading, k // per_item),
    )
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
    "str format, str scale_layout, bool powers_of_two, bool global_divides",
    _describe,
)


def _results(x: Tensor, format: str, scale_layout: str) -> dict[str, tuple[Any, ...]]:
    *leading, k = x.shape
    m = math.prod(leading)
    if format == "e4m3":
        # Hopper's kernels load the scales of neighbouring rows together.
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
) -> tuple[Tensor, Tensor]:
    """The codes and scales of x, for gemm. Its leading axes count as m rows.

    For e4m3 the scales are fp32 [m, k / 128]. For nvfp4 the codes are two a byte, and the scales
    e4m3: [m, k / 16], or flat in the layouts 8x4 and 128x4.
    """
    out, scales = _OPERATOR.run(
        (x, global_scale, NEW, NEW),
        (format, scale_layout, powers_of_two, global_divides),
        lambda: _results(x, format, scale_layout),
    )
    return out, scales
