"""What sparse attention adds to a call: the lists, and caches whose rows have their own scales."""

from typing import NamedTuple

import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._description import Description
from cubinet.ops._operator import Options

# The kv_dtype of attention for all of them, as in vLLM.
SCALED_ROWS = "fp8_ds_mla"


class RowFormat(NamedTuple):
    number: int
    channels: int


_FORMATS_BY_BYTES = {
    656: RowFormat(capi.ROWS_MLA, 576),
    584: RowFormat(capi.ROWS_V4, 512),
    528: RowFormat(capi.ROWS_V41, 512),
    132: RowFormat(capi.ROWS_INDEX, 128),
}


def row_format_of(call: Description, name: str) -> RowFormat:
    """Of a cache of bytes, whose pages must be contiguous."""
    cache = call.check(name, torch.uint8)
    if cache.dim() < 3 or cache.shape[2:-1] not in ((), (1,)):
        call.check(name, shape=(None, None, 1, None))
    if cache.shape[-1] not in _FORMATS_BY_BYTES:
        accepted = ", ".join(map(str, _FORMATS_BY_BYTES))
        raise ValueError(f"{name} has rows of {cache.shape[-1]} bytes; accepted: {accepted}")
    if not cache[:1].is_contiguous():
        raise ValueError(f"{name} has strides {list(cache.stride())}; a page must be contiguous")
    return _FORMATS_BY_BYTES[cache.shape[-1]]


def describe_scaled_rows(call: Description, head_dim_v: int) -> None:
    args = call.args
    call.forbid("v k_scales v_scales k_zero_points v_zero_points", f"kv_dtype is {SCALED_ROWS}")
    args.row_format, args.head_dim = row_format_of(call, "k")
    args.kv_dtype, args.kv_heads = capi.E4M3, 1
    call.set(args, head_dim_v=head_dim_v)
    call.point("k", args.k, "data")
    args.k.page_stride = call.tensors["k"].stride(0)


def _describe_second_cache(call: Description) -> None:
    args, k = call.args, call.tensors["k"]
    cache = call.check("second_cache", k.dtype, shape=(None, None, *k.shape[2:]))
    if args.row_format != 0:
        row_format_of(call, "second_cache")
    elif call.strides("second_cache", 3)[1:] != call.strides("k", 3)[1:] and cache.shape[1] > 1:
        raise ValueError("the rows of second_cache must have the strides of those of k")
    call.set(args, second_page_size=cache.shape[1], second_page_stride=cache.stride(0))
    call.point("second_cache", args, "second_cache")


def describe_lists(call: Description, options: Options) -> None:
    args = call.args
    args.flags |= bool(options.selected_slots) * capi.ATTENTION_SELECTED_SLOTS
    call.set(args, selected_block=options.selected_block)
    call.packed("selected_lens", torch.int32, (None,))
    if call.has("second_cache"):
        _describe_second_cache(call)
    for name in ("selected", "second_page_table"):
        if call.has(name):
            call.check(name, torch.int32)
            call.point(name, args, name)


def count_lists(call: Description, batch: int) -> None:
    args, tokens = call.args, call.tensors["q"].shape[:-2]
    selected: Tensor = call.require("selected")
    heads = (args.kv_heads,) if selected.dim() > len(tokens) + 1 else ()
    call.check("selected", shape=(*tokens, *heads, None))
    if selected.shape[-1] == 0:
        raise ValueError("selected has lists without entries; -1 stands for none")
    strides = call.strides("selected", 1 + len(heads))
    call.set(args, selected_count=selected.shape[-1], selected_token_stride=strides[0])
    args.selected_head_stride = strides[-1] if heads and args.kv_heads > 1 else 0
    call.count(("selected_lens",), args.q_count)
    if call.has("second_cache"):
        call.set(args, second_page_count=len(call.tensors["second_cache"]))
    if call.has("second_page_table"):
        call.contiguous("second_page_table", (batch, None))
        call.set(args, second_page_table_stride=call.tensors["second_page_table"].shape[1])
