import ctypes
from typing import Any, NamedTuple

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
from cubinet.ops._operator import NEW, Operator, Options, parameters_of

FORMATS = {
    "int4": capi.INT4,
    "int8": capi.INT8,
    "nvfp4": capi.NVFP4,
    "mxfp4": capi.MXFP4,
    "mxfp8": capi.MXFP8,
}
_LAYOUTS = {
    "plain": capi.LAYOUT_PLAIN,
    "gptq": capi.LAYOUT_GPTQ,
    "gptq_v2": capi.LAYOUT_GPTQ_V2,
    "awq": capi.LAYOUT_AWQ,
    "compressed_tensors": capi.LAYOUT_COMPRESSED_TENSORS,
}


class PackedWeights(NamedTuple):
    """What `gemm` reads. It may move between GPUs, but is no storage format.

    Args:
        data: The packed bytes.
        packing: The tag that says how they are packed.
        format: "int4", "int8", "nvfp4", "mxfp4" or "mxfp8".
        dtype: Of the activations.
        n: Output channels.
        k: Input channels.
    """

    data: Tensor
    packing: int
    format: str
    dtype: torch.dtype
    n: int
    k: int


def _shape(codes: Tensor, scales: Tensor, format: str, layout: str) -> tuple[int, int]:
    if codes.dim() != 2 or scales.dim() == 0:
        raise ValueError("codes must have two axes, and scales at least one")
    per_byte = 1 if format in ("int8", "mxfp8") else 2
    if layout == "awq":
        return scales.shape[-1], codes.shape[0]
    if layout in ("gptq", "gptq_v2"):
        return codes.shape[1], codes.shape[0] * 4 * per_byte
    return codes.shape[0], codes.shape[1] * per_byte * (1 if layout == "plain" else 4)


def _only_group_size(k: int, groups: int) -> int:
    """Groups either divide k, or have a usual size and leave a smaller one at the end."""
    if groups == 1:
        return 0
    sizes = {size for size in (32, 64, *range(128, k, 128)) if ceil_div(k, size) == groups}
    if groups > 0 and k % (8 * groups) == 0:
        sizes.add(k // groups)
    if len(sizes) != 1:
        fits = f", which groups of {' or '.join(map(str, sorted(sizes)))} fit" if sizes else ""
        raise ValueError(f"scales has {groups} groups for {k} columns{fits}; give the group_size")
    return int(sizes.pop())


def _struct(
    format: str,
    layout: str,
    dtype: torch.dtype,
    n: int,
    k: int,
    group_size: int,
    scale_dtype: torch.dtype,
) -> Any:
    args = capi.sized(capi.PackArgs, n=n, k=k, group_size=group_size)
    args.w_dtype = choose("format", format, FORMATS)
    args.layout = choose("layout", layout, _LAYOUTS)
    args.dtype = choose("dtype", dtype, SIXTEEN_BITS)
    if format in ("int4", "int8"):
        args.scale_dtype = SIXTEEN_BITS.get(scale_dtype, capi.FP32)
    return args


def _query(has_zeros: bool, has_order: bool, *shape: Any) -> tuple[int, int]:
    args, packing, size = _struct(*shape), ctypes.c_uint64(), ctypes.c_size_t()
    args.zeros, args.group_index = has_zeros, has_order
    capi.check(capi.library.cubinet_pack_query(*map(ctypes.byref, (args, packing, size))))
    return packing.value, size.value


_query = torch.compiler.assume_constant_result(_query)


def _describe_blocks(call: Description) -> None:
    args = call.args
    is_nvfp4 = args.w_dtype == capi.NVFP4
    call.forbid("zeros group_index", "FP4 and MXFP8 weights have none")
    if args.w_dtype == capi.MXFP8:
        call.packed("codes", torch.float8_e4m3fn, (args.n, args.k))
    else:
        call.packed("codes", torch.uint8, (args.n, args.k // 2))
    own = torch.float8_e4m3fn if is_nvfp4 else getattr(torch, "float8_e8m0fnu", torch.uint8)
    scales, blocks = (
        call.check("scales", own, torch.uint8),
        ceil_div(args.k, 16 if is_nvfp4 else 32),
    )
    count = fp4_scale_count(args.scale_layout, args.n, blocks)
    if scales.numel() != count:
        raise ValueError(f"scales has {scales.numel()} items; this shape and layout take {count}")
    is_matrix = args.scale_layout == capi.SCALE_LAYOUT_LINEAR and scales.dim() == 2
    call.packed("scales", scales.dtype, (args.n, blocks) if is_matrix else scales.shape)


def _describe_integers(call: Description, layout: str) -> None:
    args = call.args
    groups = ceil_div(args.k, args.group_size or args.k)
    across = ceil_div(args.n, 8 if args.w_dtype == capi.INT4 else 4)
    scales = call.check("scales", *SIXTEEN_BITS, torch.float32)
    by_channel = -1 if layout == "compressed_tensors" else 1
    shape = (args.n,) if groups == 1 == scales.dim() else (groups, args.n)[::by_channel]
    call.packed("scales", scales.dtype, shape)
    call.packed("group_index", torch.int32, (args.k,))
    if layout == "plain":
        codes = call.check("codes", torch.int8, *[torch.uint8] * (args.w_dtype == capi.INT4))
        call.packed("codes", codes.dtype, codes.shape)
        call.packed("zeros", scales.dtype, shape)
    else:
        call.packed("codes", torch.int32, (None, across if layout == "awq" else None))
        call.packed("zeros", torch.int32, (groups, across)[::by_channel])


def _describe(call: Description, options: Options) -> None:
    codes, scales = call.require("codes"), call.require("scales")
    n, k = _shape(codes, scales, options.format, options.layout)
    args = call.args = _struct(
        options.format, options.layout, options.dtype, n, k, options.group_size, scales.dtype
    )
    args.flags |= bool(options.global_divides) * capi.PACK_GLOBAL_DIVIDES
    args.scale_layout = choose("scale_layout", options.scale_layout, SCALE_LAYOUTS)
    args.packed_bytes = call.require("packed").numel()
    call.packed("packed", torch.uint8, (None,))
    call.scalar("global_scale")
    if options.format in ("int4", "int8"):
        _describe_integers(call, options.layout)
    else:
        _describe_blocks(call)


def pack(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    format: str = "int4",
    layout: str = "plain",
    dtype: torch.dtype = torch.bfloat16,
    group_size: int | None = None,
    group_index: Tensor | None = None,
    global_scale: Tensor | None = None,
    global_divides: bool = False,
    scale_layout: str = "linear",
    dependent_launch: bool = False,
) -> PackedWeights:
    """Turns a checkpoint's tensors into weights for `gemm`.

    Args:
        codes: The quantised values (`qweight`), in the shape and dtype that the layout has.
        scales: The scales of their groups or blocks.
        zeros: The zero points (`qzeros`), or None for symmetric weights.
        format: "int4", "int8", "nvfp4", "mxfp4" or "mxfp8".
        layout: "plain", "gptq", "gptq_v2", "awq" or "compressed_tensors".
        dtype: Of the activations that the weights will meet: fp16 or bf16.
        group_size: 0 for a whole channel. It follows from the shapes, unless several would fit.
        group_index: int32 `[k]`, the `g_idx` of an act-order checkpoint.
        global_scale: NVFP4's fp32 scale of the whole tensor.
        global_divides: That scale divides, as in compressed-tensors.
        scale_layout: Of FP4 and MXFP8 scales: "linear", "8x4" or "128x4".
        dependent_launch: The call may start under the stream's previous kernel (PDL).
    """
    n, k = _shape(codes, scales, format, layout)
    if group_size is None:
        group_size = (
            _only_group_size(k, scales.numel() // max(n, 1)) if format in ("int4", "int8") else 0
        )
    shape = format, layout, dtype, n, k, group_size, scales.dtype
    packing, size = _query(zeros is not None, group_index is not None, *shape)
    (packed,) = _OPERATOR.run(
        (codes, scales, zeros, group_index, global_scale, NEW),
        (format, layout, dtype, group_size, global_divides, scale_layout, dependent_launch),
        lambda: {"packed": ((size,), torch.uint8)},
    )
    return PackedWeights(packed, packing, format, dtype, n, k)


_OPERATOR = Operator(
    "pack", capi.PackArgs, parameters_of(pack) | {"packed": Tensor}, "packed", _describe
)
