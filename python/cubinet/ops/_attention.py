import math
from typing import Any

import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._backward import forward_only
from cubinet.ops._description import EIGHT_BITS, SIXTEEN_BITS, Description, ceil_div, nonzero
from cubinet.ops._layer import (
    TABLES,
    channels_of,
    check_width,
    describe_caches,
    describe_requests,
    format_name,
)
from cubinet.ops._operator import NEW, Operator


def _describe_queries(call: Description) -> None:
    args = call.args
    args.dtype = call.dtype("q", SIXTEEN_BITS)
    check_width(call, "q", args.head_dim)
    axes = 3 if call.require("q").dim() == 4 else 2
    q = call.check("q", shape=(*[None] * axes, args.head_dim))
    call.set(args, q_heads=q.shape[-2], q_count=math.prod(q.shape[:-2]))
    call.rows("q", args, "q")
    call.is_empty = args.q_count == 0

    args.out_dtype = call.dtype("out", {q.dtype: args.dtype, **EIGHT_BITS})
    call.check("out", shape=(*q.shape[:-1], args.head_dim_v))
    call.rows("out", args, "out")
    if call.has("lse"):
        call.check("lse", torch.float32, shape=q.shape[:-1])
        call.rows("lse", args, "lse", dense=False)


def _describe(
    call: Description,
    causal: bool,
    batch_invariant: bool,
    lse_base2: bool,
    clears_padding: bool,
    kv_dtype: str | None,
    head_dim_v: int,
    max_q_len: int,
    max_kv_len: int,
    window: int,
    chunk: int,
    sm_budget: int,
    softmax_scale: float | None,
    soft_cap: float,
    out_scale: float | None,
    out_min: float,
    out_max: float,
) -> None:
    args = call.args
    args.flags = (
        bool(causal) * capi.ATTENTION_CAUSAL
        | bool(batch_invariant) * capi.ATTENTION_BATCH_INVARIANT
        | bool(lse_base2) * capi.ATTENTION_LSE_BASE2
        | clears_padding * capi.ATTENTION_CLEAR_PADDING
        | (not call.has("v")) * capi.ATTENTION_LATENT
    )
    describe_caches(call, head_dim_v, kv_dtype)
    _describe_queries(call)
    describe_requests(call, "q", max_q_len, max_kv_len)
    if args.batch == 0 and clears_padding:
        call.is_empty, call.blanks = True, {"out": 0, "lse": -math.inf}
    call.set(args, window=window, chunk=chunk, sm_budget=sm_budget, soft_cap=soft_cap)
    call.set(args, softmax_scale=nonzero("softmax_scale", softmax_scale))
    call.set(args, out_scale=nonzero("out_scale", out_scale), out_min=out_min, out_max=out_max)
    for name in ("first_positions", "first_keys"):
        call.packed(name, torch.int32, (args.batch,))
    for name in ("alibi_slopes", "sinks"):
        call.packed(name, torch.float32, (args.q_heads,))
    for name in ("out_shift", "out_smooth"):
        call.packed(name, torch.float32, (args.q_heads, args.head_dim_v))
    words = ceil_div(args.max_q_len or args.q_count, 32)
    call.packed("tree_mask", torch.int32, (args.q_count, words))


_OPERATOR = Operator(
    "attention",
    capi.AttentionArgs,
    f"q k v out! lse! {TABLES} k_scales v_scales k_zero_points v_zero_points "
    "first_positions first_keys alibi_slopes sinks tree_mask out_shift out_smooth",
    "bool causal, bool batch_invariant, bool lse_base2, bool clears_padding, str? kv_dtype, "
    "SymInt head_dim_v, SymInt max_q_len, "
    "SymInt max_kv_len, SymInt window, SymInt chunk, SymInt sm_budget, float? softmax_scale, "
    "float soft_cap, float? out_scale, float out_min, float out_max",
    _describe,
)


def _holds_nothing(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.numel() == 0


def _one_token(cache: Tensor | None) -> Tensor | None:
    return None if cache is None else cache.new_empty((1, 1, *cache.shape[-2:]))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    kv_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    *,
    causal: bool = False,
    q_offsets: Tensor | None = None,
    max_q_len: int = 0,
    max_kv_len: int = 0,
    v_page_table: Tensor | None = None,
    page_table_rows: Tensor | None = None,
    page_table_offsets: Tensor | None = None,
    kv_offsets: Tensor | None = None,
    head_dim_v: int = 0,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    k_zero_points: Tensor | None = None,
    v_zero_points: Tensor | None = None,
    softmax_scale: float | None = None,
    soft_cap: float = 0.0,
    window: int = 0,
    chunk: int = 0,
    first_positions: Tensor | None = None,
    first_keys: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    tree_mask: Tensor | None = None,
    out: Tensor | None = None,
    out_shift: Tensor | None = None,
    out_smooth: Tensor | None = None,
    out_scale: float | None = None,
    out_min: float = 0.0,
    out_max: float = 0.0,
    return_lse: bool = False,
    lse_base2: bool = False,
    batch_invariant: bool = False,
    sm_budget: int = 0,
    kv_dtype: str | torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over a KV cache. Keywords mean what the fields of cubinet_attention_args do.

    q is [tokens, heads, D] or [batch, tokens, heads, D]. k and v are [pages, page_size, kv_heads,
    D] with a page_table, [batch, tokens, kv_heads, D] without one, or [tokens, kv_heads, D] with
    kv_offsets; a transposed view serves for a cache with its heads first. A v of None makes the
    cache latent. An `out` of int8 or e4m3 quantises the result. kv_dtype names the format in a
    cache of uint8: "int4", the default, "e4m3" or "int8".

    Rows that no request has are zeros in a new result, and are left alone in a given `out`.
    """
    format = format_name(kv_dtype)
    if _holds_nothing(k) or _holds_nothing(page_table):
        # The library wants a pool. No entry of this table names its page, so no key is ever found.
        kv_lens = kv_offsets.diff() if kv_lens is None and kv_offsets is not None else kv_lens
        if kv_lens is not None:
            k, v, page_table = _one_token(k), _one_token(v), kv_lens.new_full((len(kv_lens), 1), -1)
            v_page_table = page_table_rows = page_table_offsets = kv_offsets = None
            k_scales = v_scales = None
    lse = NEW if return_lse else None
    if return_lse and out is not None and q_offsets is not None:
        lse = q.new_full(q.shape[:-1], -math.inf, dtype=torch.float32)

    def results() -> dict[str, tuple[Any, ...]]:
        width = head_dim_v if v is None else channels_of(v, format)
        return {"out": ((*q.shape[:-1], width), q.dtype), "lse": (q.shape[:-1], torch.float32)}

    new = _OPERATOR.run(
        (q, k, v, NEW if out is None else out, lse, kv_lens, q_offsets,
         page_table, v_page_table, page_table_rows, page_table_offsets, kv_offsets, k_scales,
         v_scales, k_zero_points, v_zero_points, first_positions, first_keys, alibi_slopes, sinks,
         tree_mask, out_shift, out_smooth),
        (causal, batch_invariant, lse_base2, out is None, format, head_dim_v, max_q_len,
         max_kv_len, window, chunk, sm_budget, softmax_scale, soft_cap, out_scale, out_min,
         out_max),
        results,
    )  # fmt: skip
    out = forward_only(new[0] if out is None else out, q, k, v)
    return (out, new[-1] if lse is NEW else lse) if return_lse else out
