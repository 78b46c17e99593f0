import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops import _gpu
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
        data: The packed bytes; after `stack`, a row of them for each expert.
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

    @staticmethod
    def stack(experts: "Sequence[PackedWeights]") -> "PackedWeights":
        """Joins the matrices of a layer's experts, for `moe` and `grouped_gemm`.

        Args:
            experts: All packed alike.
        """
        for number, own in enumerate(experts):
            if own.packing != experts[0].packing:
                raise ValueError(f"expert {number} is not packed as the first is")
        data = torch.stack([own.data for own in experts])
        return experts[0]._replace(data=data)


def _shape(
    codes: Tensor, scales: Tensor, format: str, layout: str, k: int | None
) -> tuple[int, int]:
    if codes.dim() != 2 or scales.dim() == 0:
        raise ValueError("codes must have two axes, and scales at least one")
    per_byte = 1 if format in ("int8", "mxfp8") else 2
    per_item = {"awq": 1, "plain": per_byte}.get(layout, 4 * per_byte)
    n, items = codes.shape[::-1] if layout in ("awq", "gptq", "gptq_v2") else codes.shape
    if k is not None and ceil_div(k, per_item) != items:
        raise ValueError(f"k is {k}, but codes has room for {items * per_item} columns")
    return scales.shape[-1] if layout == "awq" else n, k or items * per_item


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


class _Groups(NamedTuple):
    """As in cubinet_pack_args."""

    size: int
    uneven: int = 0  # their count
    padded_k: int = 0


def _read_groups(index: Tensor, count: int, size: int | None, bits: int) -> _Groups | None:
    """Returns None for an index that is not valid, which the operator then refuses.

    Only a shard has uneven groups, and it has more of them than its columns would fill.
    """
    if index.dtype != torch.int32 or ((index < 0) | (index >= count)).any():
        return None
    sizes = torch.bincount(index, minlength=count).tolist()
    usual = (size or len(index)) if size is not None else sizes[0]
    if set(sizes[:-1]) <= {usual} and 0 < sizes[-1] <= usual:
        return _Groups(usual)
    if not size or count <= ceil_div(len(index), size):
        return None
    paddings = [
        _Groups(unit, count, unit * sum(ceil_div(own, unit) for own in sizes))
        for unit in (128, 64, 32, 16)
    ]
    # The fewest bits, with 32 of scale and zero point for each unit.
    return min(paddings, key=lambda groups: groups.padded_k * (bits + 32 / groups.size))


def _struct(
    format: str,
    layout: str,
    dtype: torch.dtype,
    n: int,
    k: int,
    group_size: int,
    groups: int,
    padded_k: int,
    scale_dtype: torch.dtype,
) -> Any:
    args = capi.sized(
        capi.PackArgs, n=n, k=k, group_size=group_size, groups=groups, padded_k=padded_k
    )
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
        call.packed("codes", torch.uint8, (args.n, ceil_div(args.k, 2)))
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
    groups = args.groups or ceil_div(args.k, args.group_size or args.k)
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
    n, k = _shape(codes, scales, options.format, options.layout, options.k)
    groups = options.group_size, options.groups, options.padded_k
    args = call.args = _struct(
        options.format, options.layout, options.dtype, n, k, *groups, scales.dtype
    )
    args.flags |= bool(options.global_divides) * capi.PACK_GLOBAL_DIVIDES
    args.scale_layout = choose("scale_layout", options.scale_layout, SCALE_LAYOUTS)
    args.packed_bytes = call.require("packed").numel()
    call.packed("packed", torch.uint8, (None,))
    if call.has("global_scale") and call.tensors["global_scale"].numel() != 1:
        args.flags |= capi.PACK_GLOBAL_OF_ROWS
        call.packed("global_scale", torch.float32, (n,))
    else:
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
    k: int | None = None,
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
        k: The input channels, where they leave part of a row's last word or byte unused.
        group_size: 0 for a whole channel. It follows from the shapes, unless several would fit.
        group_index: int32 `[k]`, the `g_idx` of an act-order checkpoint. A shard along k has the
            scales of all groups, and needs the group_size.
        global_scale: NVFP4's fp32 scale of the whole tensor, or `[n]` for a fused layer.
        global_divides: That scale divides, as in compressed-tensors.
        scale_layout: Of FP4 and MXFP8 scales: "linear", "8x4" or "128x4".
        dependent_launch: The call may start under the stream's previous kernel (PDL).
    """
    n, k = _shape(codes, scales, format, layout, k)
    count, groups = scales.numel() // max(n, 1), None
    is_traced = torch.compiler.is_compiling() or _gpu.is_intercepted()
    if format not in ("int4", "int8"):
        groups = _Groups(group_size or 0)
    elif group_index is not None and group_index.shape == (k,) and not is_traced:
        groups = _read_groups(group_index, count, group_size, int(format[3]))
        # An index in order says nothing, and would cost each GEMM a launch.
        if groups is not None and not groups.uneven and (group_index.diff() >= 0).all():
            group_index = None
    groups = groups or _Groups(_only_group_size(k, count) if group_size is None else group_size)
    shape = format, layout, dtype, n, k, *groups, scales.dtype
    packing, size = _query(zeros is not None, group_index is not None, *shape)
    (packed,) = _OPERATOR.run(
        (codes, scales, zeros, group_index, global_scale, NEW),
        (format, layout, dtype, k, groups.size, global_divides, scale_layout, dependent_launch,
         groups.uneven, groups.padded_k),
        lambda: {"packed": ((size,), torch.uint8)},
    )  # fmt: skip
    return PackedWeights(packed, packing, format, dtype, n, k)


_OPERATOR = Operator(
    "pack",
    capi.PackArgs,
    parameters_of(pack) | {"packed": Tensor, "groups": int, "padded_k": int},
    "packed",
    _describe,
)
