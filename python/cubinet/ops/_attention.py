import math
from typing import Any

import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._backward import forward_only
from cubinet.ops._description import EIGHT_BITS, SIXTEEN_BITS, Description, ceil_div, nonzero
from cubinet.ops._layer import (
    channels_of,
    check_width,
    describe_caches,
    describe_requests,
    format_name,
)
from cubinet.ops._operator import NEW, Operator, Options, parameters_of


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


def _describe(call: Description, options: Options) -> None:
    args = call.args
    args.flags = (
        bool(options.causal) * capi.ATTENTION_CAUSAL
        | bool(options.batch_invariant) * capi.ATTENTION_BATCH_INVARIANT
        | bool(options.lse_base2) * capi.ATTENTION_LSE_BASE2
        | options.clears_padding * capi.ATTENTION_CLEAR_PADDING
        | (not call.has("v")) * capi.ATTENTION_LATENT
    )
    describe_caches(call, options.head_dim_v, options.kv_dtype)
    _describe_queries(call)
    describe_requests(call, "q", options.max_q_len, options.max_kv_len)
    if args.batch == 0 and options.clears_padding:
        call.is_empty, call.blanks = True, {"out": 0, "lse": -math.inf}
    call.set(
        args,
        window=options.window,
        chunk=options.chunk,
        sm_budget=options.sm_budget,
        soft_cap=options.soft_cap,
    )
    call.set(args, softmax_scale=nonzero("softmax_scale", options.softmax_scale))
    call.set(
        args,
        out_scale=nonzero("out_scale", options.out_scale),
        out_min=options.out_min,
        out_max=options.out_max,
    )
    for name in ("first_positions", "first_keys"):
        call.packed(name, torch.int32, (args.batch,))
    for name in ("alibi_slopes", "sinks"):
        call.packed(name, torch.float32, (args.q_heads,))
    for name in ("out_shift", "out_smooth"):
        call.packed(name, torch.float32, (args.q_heads, args.head_dim_v))
    words = ceil_div(args.max_q_len or args.q_count, 32)
    call.packed("tree_mask", torch.int32, (args.q_count, words))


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
    """Attention over a KV cache, for decode, prefill, speculative decoding or any mix of them.

    Args:
        q: fp16 or bf16 queries, `[tokens, heads, D]` or `[batch, tokens, heads, D]`.
        k: The keys: `[pages, page_size, kv_heads, D]` with a page table, `[batch, tokens,
            kv_heads, D]` without one, or `[tokens, kv_heads, D]` with `kv_offsets`. Pass an HND
            cache as a transposed view.
        v: The values, laid out like `k`. None means MLA, where V is the start of each key.
        kv_lens: int32 `[batch]`, the tokens of each request, the new ones included.
        page_table: int32 `[batch, pages]`, the block table. None for a contiguous KV cache.
        causal: A query sees only the keys up to its own position.
        q_offsets: int32 `[batch + 1]`, the varlen offsets (`cu_seqlens_q`). Without them, every
            request has the same number of queries.
        max_q_len: The most queries of any request. A tight bound selects better kernels.
        max_kv_len: The same for keys; by default, what the page table has room for.
        v_page_table: A page table for V, if it has other pages than K.
        page_table_rows: int32 `[batch]`, each request's row of the page table or of a contiguous
            KV cache.
        page_table_offsets: int32 `[batch + 1]`, offsets into a flat page table (`kv_indptr`).
        kv_offsets: int32 `[batch + 1]`, the varlen offsets of packed keys (`cu_seqlens_k`).
        head_dim_v: For MLA, how many channels of a key are its value.
        k_scales: fp32 scales of a quantised cache. Their shape gives the mode: one value,
            `[kv_heads]`, `[kv_heads, D]`, or that of `k` without its last axis.
        v_scales: The same for V.
        k_zero_points: fp32 `[kv_heads, D]`, subtracted before per-channel scaling.
        v_zero_points: The same for V.
        softmax_scale: Multiplies the scores; by default `1 / sqrt(D)`.
        soft_cap: Scores become `soft_cap * tanh(score / soft_cap)`; 0 for none.
        window: The sliding window: how many keys a query sees, its own included; 0 for all.
        chunk: A query sees only the keys of its own chunk of this many positions; 0 for all.
        first_positions: int32 `[batch]`, the position of each request's first query. By default
            the queries are its last tokens.
        first_keys: int32 `[batch]`; the keys before these are hidden, as left padding is.
        alibi_slopes: fp32 `[heads]`.
        sinks: fp32 `[heads]`, attention sinks: logits that take weight and give no value.
        tree_mask: int32 `[tokens, ceil(max_q_len / 32)]`, with a bit for each draft token that a
            query sees.
        out: Where to write the result. One of int8 or e4m3 gets quantised values.
        out_shift: fp32 `[heads, D]`, added to the result.
        out_smooth: fp32 `[heads, D]`, which multiplies it after that.
        out_scale: Multiplies it last, as quantising it needs.
        out_min: Clamps the result; with `out_max` also 0, to the range of its type.
        out_max: The upper end of that clamp.
        return_lse: Also returns the log-sum-exp of each row's scores.
        lse_base2: Gives that in base 2.
        batch_invariant: A request gets the same bits whatever else is in the batch.
        sm_budget: The most SMs to plan for; 0 for all.
        kv_dtype: The format in a cache of uint8: "int4", the default, "e4m3" or "int8".

    Returns:
        The result, shaped like `q` with V's head dim; with `return_lse`, also the fp32 lse. Rows
        that no request has are zeros in a new result, and are left alone in a given `out`.
    """
    kv_dtype = format_name(kv_dtype)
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
        width = head_dim_v if v is None else channels_of(v, kv_dtype)
        return {"out": ((*q.shape[:-1], width), q.dtype), "lse": (q.shape[:-1], torch.float32)}

    clears_padding, result = out is None, NEW if out is None else out
    new = _OPERATOR.run(
        (q, k, v, kv_lens, page_table, q_offsets, v_page_table, page_table_rows, page_table_offsets,
         kv_offsets, k_scales, v_scales, k_zero_points, v_zero_points, first_positions, first_keys,
         alibi_slopes, sinks, tree_mask, result, out_shift, out_smooth, lse),
        (causal, max_q_len, max_kv_len, head_dim_v, softmax_scale, soft_cap, window, chunk,
         out_scale, out_min, out_max, return_lse, lse_base2, batch_invariant, sm_budget, kv_dtype,
         clears_padding),
        results,
    )  # fmt: skip
    out = forward_only(new[0] if out is None else out, q, k, v)
    return (out, new[-1] if lse is NEW else lse) if return_lse else out


_OPERATOR = Operator(
    "attention",
    capi.AttentionArgs,
    parameters_of(attention) | {"lse": Tensor, "clears_padding": bool},
    "out lse",
    _describe,
)
