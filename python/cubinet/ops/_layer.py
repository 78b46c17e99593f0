"""What attention and the cache write share: the cache, and how requests find their part of it."""

import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._description import EIGHT_BITS, SIXTEEN_BITS, Description, choose

_CACHE_DTYPES = {**SIXTEEN_BITS, **EIGHT_BITS, torch.uint8: capi.INT4}
_CACHE_FORMATS = {
    **dict.fromkeys(("fp16", "float16", "half"), capi.FP16),
    **dict.fromkeys(("bf16", "bfloat16"), capi.BF16),
    **dict.fromkeys(("e4m3", "fp8", "fp8_e4m3", "float8_e4m3fn"), capi.E4M3),
    "int8": capi.INT8,
    "int4": capi.INT4,
}

TABLES = "kv_lens q_offsets page_table v_page_table page_table_rows page_table_offsets kv_offsets"

_INDICES = ("kv_lens", "page_table_rows")
_OFFSETS = ("q_offsets", "page_table_offsets", "kv_offsets")
_MOST_INDEX = 1 << 30


def format_name(kv_dtype: str | torch.dtype | None) -> str | None:
    return None if kv_dtype is None else str(kv_dtype).lower().removeprefix("torch.")


def channels_of(cache: Tensor, kv_dtype: str | None) -> int:
    """Bytes hold int4 unless the caller names another format."""
    return int(
        cache.shape[-1] * (2 if cache.dtype == torch.uint8 and kv_dtype in (None, "int4") else 1)
    )


def check_width(call: Description, name: str, channels: int) -> None:
    """Blames the format where a cache of bytes does not fit the tensor."""
    tensor = call.require(name)
    if call.require("k").dtype == torch.uint8 and tensor.shape[-1:] != (channels,):
        format = "int4" if call.args.kv_dtype == capi.INT4 else "8-bit values"
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, but the uint8 cache, read as {format}, calls "
            f"for {channels} channels; kv_dtype names the format that it holds"
        )


def _describe_format(call: Description, kv_dtype: str | None) -> None:
    own = call.args.kv_dtype = call.dtype("k", _CACHE_DTYPES)
    if kv_dtype is None:
        return
    named = call.args.kv_dtype = choose("kv_dtype", kv_dtype, _CACHE_FORMATS)
    if named != own and (own != capi.INT4 or named in SIXTEEN_BITS.values()):
        raise TypeError(f"kv_dtype is {kv_dtype}, but k has dtype {call.require('k').dtype}")


def _describe_scales(call: Description, name: str, width: int) -> None:
    cache, data, key = getattr(call.args, name), call.require(name), f"{name}_scales"
    heads = data.shape[-2]
    call.packed(f"{name}_zero_points", torch.float32, (heads, width), cache, "zero_points")
    if not call.has(key):
        return
    scales = call.require(key)
    if scales.dim() == 3:
        call.check(key, torch.float32, shape=(None, *data.shape[-3:-1]))
        page, token, head = call.strides(key, 3, dense=False)
        call.set(cache, scale_page_stride=page, scale_token_stride=token, scale_head_stride=head)
        call.point(key, cache, "scales")
        cache.scale_mode = capi.SCALE_PER_TOKEN
    elif scales.numel() == 1:
        call.packed(key, torch.float32, scales.shape, cache, "scales")
    else:
        call.packed(key, torch.float32, (heads, width)[: scales.dim()], cache, "scales")
        cache.scale_mode = capi.SCALE_PER_HEAD if scales.dim() == 1 else capi.SCALE_PER_CHANNEL


def _describe_cache(call: Description, name: str, may_repeat: bool) -> int:
    """Returns its head dim."""
    k, cache = call.require("k"), getattr(call.args, name)
    data = call.check(name, k.dtype, shape=(None, *k.shape[1:-1], None))
    per_item = 2 if call.args.kv_dtype == capi.INT4 else 1
    page, token, head = (per_item * stride for stride in call.strides(name, 3, True, may_repeat))
    call.set(cache, page_stride=page, token_stride=token, head_stride=head)
    call.point(name, cache, "data")
    _describe_scales(call, name, per_item * data.shape[-1])
    return int(per_item * data.shape[-1])


def describe_caches(
    call: Description, head_dim_v: int, kv_dtype: str | None, may_repeat: bool = False
) -> None:
    """Without v, the cache is latent, and head_dim_v says how much of k is V."""
    args = call.args
    _describe_format(call, kv_dtype)
    k = call.check("k", shape=(None,) * (3 if call.has("kv_offsets") else 4))
    call.set(args, kv_heads=k.shape[-2], head_dim=_describe_cache(call, "k", may_repeat))
    if call.has("v"):
        args.head_dim_v = _describe_cache(call, "v", may_repeat)
        if head_dim_v not in (0, args.head_dim_v):
            raise ValueError(f"head_dim_v is {head_dim_v}, but v has {args.head_dim_v} channels")
    elif head_dim_v == 0:
        raise TypeError("v is None, which means a latent cache, and that needs head_dim_v")
    else:
        call.forbid("v_scales v_zero_points v_page_table", "v is None")
        call.set(args, head_dim_v=head_dim_v)


def _describe_page_table(call: Description) -> None:
    args = call.args
    table = call.check("page_table", shape=(None,) * (1 if call.has("page_table_offsets") else 2))
    if table.dim() == 2:
        args.page_table_stride = call.strides("page_table", 1)[0]
    for name, cache in (("page_table", args.k), ("v_page_table", args.v)):
        if call.has(name):
            call.check(name, torch.int32, shape=table.shape)
            if call.strides(name, 1) != call.strides("page_table", 1):
                raise ValueError(f"{name} must have the strides of page_table")
            call.point(name, cache, "page_table")
    call.set(args, page_size=call.require("k").shape[1])


def describe_requests(call: Description, int64_flags: tuple[int, int]) -> None:
    """Takes the operator's flags for lengths and for rows of 64 bits."""
    if not call.has("kv_offsets"):
        call.require("kv_lens")
    for name, flag in zip(_INDICES, int64_flags, strict=True):
        if call.has(name):
            dtype = call.check(name, torch.int32, torch.int64).dtype
            call.packed(name, dtype, (None,))
            call.args.flags |= flag * (dtype == torch.int64)
    for name in _OFFSETS:
        call.packed(name, torch.int32, (None,))
    if call.has("page_table"):
        _describe_page_table(call)
    else:
        call.forbid("v_page_table", "page_table is None")


def count_pages(call: Description) -> None:
    tensors = call.tensors
    shape = tensors["k"].shape
    if shape[0] >> 31:
        raise ValueError(f"page_count is {shape[0]}, which is out of range")
    call.args.page_count = shape[0]
    if "v" in tensors and tensors["v"].shape[0] != shape[0]:
        call.count(("v",), shape[0])
    for name in ("k_scales", "v_scales"):
        if name in tensors and tensors[name].dim() == 3:
            call.check(name, shape=(1, *shape[:-1])[-3:])


def _count_room(call: Description, batch: int) -> int:
    """The tokens that the page table or the cache has room for in a request."""
    args, tensors = call.args, call.tensors
    if "page_table" not in tensors:
        k = tensors["k"].shape
        if k[0] < batch and "kv_offsets" not in tensors and "page_table_rows" not in tensors:
            raise ValueError(f"k has {k[0]} rows for {batch} requests, and page_table is None")
        return int(k[-3])
    shape = tensors["page_table"].shape
    if "page_table_rows" in tensors or "page_table_offsets" in tensors:
        rows = args.page_table_size = shape[0]
    else:
        rows = batch
    if shape[0] != rows or "v_page_table" in tensors:
        call.count(("page_table", "v_page_table"), rows)
    room: int = shape[-1] * args.page_size
    return room


def count_requests(call: Description, shape: torch.Size, max_q_len: int, max_kv_len: int) -> int:
    """`shape` is that of the new tokens, whose count is set already. Returns the batch."""
    args, tensors = call.args, call.tensors
    batch: int = (
        tensors["kv_offsets"].shape[0] - 1
        if "kv_offsets" in tensors
        else tensors["kv_lens"].shape[0]
    )
    if "kv_offsets" in tensors or "page_table_rows" in tensors:
        call.count(_INDICES, batch)
    call.count(_OFFSETS, batch + 1)
    if "q_offsets" not in tensors:
        max_q_len = max_q_len or args.q_count // max(batch, 1)
        if batch * max_q_len != args.q_count or (len(shape) == 4 and shape[0] != batch):
            raise ValueError(
                f"{'new_k' if 'new_k' in tensors else 'q'} has shape {list(shape)}, which is not "
                f"as many tokens for each of {batch} requests; give q_offsets"
            )
    room = args.kv_capacity = min(_count_room(call, batch), _MOST_INDEX)
    if type(max_q_len) is type(max_kv_len) is int and not (batch | max_q_len | max_kv_len) >> 31:
        args.batch, args.max_q_len = batch, max_q_len
        args.max_kv_len = max_kv_len if 0 < max_kv_len < room else room
    else:
        for name, bound in (("max_q_len", max_q_len), ("max_kv_len", max_kv_len)):
            if isinstance(bound, Tensor):
                raise TypeError(f"{name} is a tensor; it must be a plain value")
        call.set(args, batch=batch, max_q_len=max_q_len, max_kv_len=min(max_kv_len or room, room))
    return batch
