"""What `quantize`, `norm` and `activation` share: rows of x, and a result that may be quantised."""

import math
from collections.abc import Sequence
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
from cubinet.ops._operator import Options

QUANTISED = {"e4m3": capi.E4M3, "int8": capi.INT8, "nvfp4": capi.NVFP4}
_ITEMS = {"e4m3": torch.float8_e4m3fn, "int8": torch.int8, "nvfp4": torch.uint8}


def describe_matrix(call: Description, name: str, field: str = "") -> None:
    """An optional one of x's dtype."""
    if call.has(name):
        call.check(name, call.tensors["x"].dtype)
        call.set(call.args, **{f"{field or name}_stride": call.strides(name, 1)[0]})
        call.point(name, call.args, field or name)


def describe_rows(call: Description, options: Options) -> None:
    args = call.args
    args.flags = (
        bool(options.powers_of_two) * capi.QUANTIZE_POWERS_OF_TWO
        | bool(options.global_divides) * capi.QUANTIZE_GLOBAL_DIVIDES
    )
    args.dtype = call.dtype("x", SIXTEEN_BITS)
    args.out_dtype = choose("format", options.format, {None: args.dtype, **QUANTISED})
    args.scale_layout = choose("scale_layout", options.scale_layout, SCALE_LAYOUTS)
    describe_matrix(call, "x")
    call.scalar("global_scale")
    if options.format is None:
        return describe_matrix(call, "out")
    per_item = 2 if args.out_dtype == capi.NVFP4 else 1
    call.check("out", _ITEMS[options.format])
    call.set(args, out_stride=per_item * call.strides("out", 1)[0])
    call.point("out", args, "out")
    if args.out_dtype == capi.NVFP4:
        call.fp4_scales("scales", "nvfp4_scales")
    else:
        call.check("scales", torch.float32)
        call.point("scales", args.scales, "data")


def count_rows(call: Description, leading: Sequence[int], width: int) -> None:
    args = call.args
    is_fp4 = args.out_dtype == capi.NVFP4
    call.check("out", shape=(*leading, width // 2 if is_fp4 else width))
    call.set(args, m=math.prod(leading))
    call.is_empty = args.m == 0
    if is_fp4:
        call.count_fp4_scales("scales", args.scale_layout, width)
    elif args.out_dtype == capi.E4M3:
        scales = call.check("scales", shape=(args.m, ceil_div(width, 128)))
        args.scales.row_stride, args.scales.k_stride = scales.stride()
    elif args.out_dtype == capi.INT8:
        call.contiguous("scales", (args.m,))
        args.scales.row_stride = 1


def new_rows(
    x: Tensor, width: int, format: str | None, scale_layout: str
) -> dict[str, tuple[Any, ...]]:
    leading = x.shape[:-1]
    m = math.prod(leading)
    if format is None:
        return {"out": ((*leading, width), x.dtype)}
    if format == "e4m3":
        # The Hopper kernels load the scales of neighbouring rows together.
        scales = (m, ceil_div(width, 128)), torch.float32, (1, m)
        return {"out": ((*leading, width), torch.float8_e4m3fn), "scales": scales}
    if format == "int8":
        return {"out": ((*leading, width), torch.int8), "scales": ((m,), torch.float32)}
    count = fp4_scale_count(choose("scale_layout", scale_layout, SCALE_LAYOUTS), m, width // 16)
    shape = (m, width // 16) if scale_layout == "linear" else (count,)
    return {"out": ((*leading, width // 2), torch.uint8), "scales": (shape, torch.float8_e4m3fn)}
