import math
from typing import Any

import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._backward import forward_only
from cubinet.ops._description import (
    EIGHT_BITS,
    FLOATS,
    SIXTEEN_BITS,
    Description,
    ceil_div,
    nonzero,
)
from cubinet.ops._layer import (
    TABLES,
    channels_of,
    check_width,
    count_pages,
    count_requests,
    describe_caches,
    describe_requests,
    format_name,
)
from cubinet.ops._lists import SCALED_ROWS, count_lists, describe_lists, describe_scaled_rows
from cubinet.ops._operator import NEW, Counts, Operator, Options, parameters_of

# In the library, a lookahead stays below 2^30.
UNLIMITED = (1 << 30) - 1

_BY_TOKEN = ("out", "q_rope")
_BY_REQUEST = ("first_positions", "first_keys")
_RARE = {
    "lse",
    "tree_mask",
    "spans",
    "span_offsets",
    "alibi_slopes",
    "q_scales",
    "out_scales",
    "selected",
    *_BY_REQUEST,
}


def takes_split_queries(head_dim: int, head_dim_v: int) -> bool:
    """Whether an MLA cache of these head dims may meet q and q_rope."""
    return (head_dim, head_dim_v) == (576, 512)


def _describe_queries(call: Description) -> None:
    args = call.args
    args.dtype = call.dtype("q", SIXTEEN_BITS)
    width = args.head_dim_v if call.has("q_rope") else args.head_dim
    check_width(call, "q", width)
    axes = 3 if call.require("q").dim() == 4 else 2
    q = call.check("q", shape=(*[None] * axes, width))
    call.set(args, q_heads=q.shape[-2])
    call.rows("q", args, "q", may_repeat=True)
    if call.has("q_rope"):
        call.check("q_rope", q.dtype, shape=(*q.shape[:-1], args.head_dim - width))
        call.rows("q_rope", args, "q_rope", may_repeat=True)

    args.out_dtype = call.dtype("out", {q.dtype: args.dtype, **EIGHT_BITS})
    call.check("out", shape=(*q.shape[:-1], args.head_dim_v))
    call.rows("out", args, "out")
    if call.has("lse"):
        call.check("lse", torch.float32)
        call.point("lse", args, "lse")


def _describe_masks(call: Description, options: Options) -> None:
    args = call.args
    for name in ("window", "chunk", "lookahead", "span_window", "span_lookahead"):
        call.set(args, **{name: getattr(options, name)})
    for name in (*_BY_REQUEST, "span_offsets"):
        call.packed(name, torch.int32, (None,))
    if call.has("spans") != call.has("span_offsets"):
        raise TypeError("spans and span_offsets go together")
    call.packed("spans", torch.int32, (None, 2))
    call.packed("tree_mask", torch.int32, (None, None))


def _describe_scores(call: Description, options: Options) -> None:
    args = call.args
    call.set(args, soft_cap=options.soft_cap)
    call.set(args, softmax_scale=nonzero("softmax_scale", options.softmax_scale))
    if call.has("alibi_slopes"):
        call.check("alibi_slopes", torch.float32)
        call.point("alibi_slopes", args, "alibi_slopes")
    if call.has("sinks"):
        args.sink_dtype = call.dtype("sinks", FLOATS)
        call.packed("sinks", call.require("sinks").dtype, (args.q_heads,))
    for name in ("q_scales", "out_scales"):
        if call.has(name):
            call.check(name, torch.float32)
            call.point(name, getattr(args, name), "data")


def _has_requests(call: Description) -> bool:
    return not call.args.flags & capi.ATTENTION_SELECTED_SLOTS or call.has("second_cache")


def _describe(call: Description, options: Options) -> None:
    args = call.args
    args.flags = (
        capi.ATTENTION_BROADCAST
        | bool(options.causal) * capi.ATTENTION_CAUSAL
        | bool(options.batch_invariant) * capi.ATTENTION_BATCH_INVARIANT
        | bool(options.chunk_invariant) * capi.ATTENTION_CHUNK_INVARIANT
        | bool(options.chunks_from_first_key) * capi.ATTENTION_CHUNKS_FROM_FIRST_KEY
        | bool(options.symmetric_alibi) * capi.ATTENTION_SYMMETRIC_ALIBI
        | bool(options.out_scale_divides) * capi.ATTENTION_OUT_SCALES_DIVIDE
        | bool(options.lse_base2) * capi.ATTENTION_LSE_BASE2
        | options.clears_padding * capi.ATTENTION_CLEAR_PADDING
        | (not call.has("v")) * capi.ATTENTION_LATENT
    )
    if options.kv_dtype == SCALED_ROWS:
        describe_scaled_rows(call, options.head_dim_v)
    else:
        describe_caches(call, options.head_dim_v, options.kv_dtype, may_repeat=True)
    _describe_queries(call)
    describe_lists(call, options)
    if _has_requests(call):
        describe_requests(call, (capi.ATTENTION_INT64_KV_LENS, capi.ATTENTION_INT64_ROWS))
    else:
        call.forbid(TABLES, "the lists have slots")
        call.set(args, page_size=call.require("k").shape[1], max_q_len=1, max_kv_len=1)
    _describe_masks(call, options)
    _describe_scores(call, options)
    call.set(
        args,
        sm_budget=options.sm_budget,
        out_scale=nonzero("out_scale", options.out_scale),
        out_min=options.out_min,
        out_max=options.out_max,
    )
    for name in ("out_shift", "out_smooth"):
        call.packed(name, torch.float32, (args.q_heads, args.head_dim_v))


def _count_head_scales(call: Description, name: str, batch: int) -> None:
    scales, target = call.require(name), getattr(call.args, name)
    if scales.numel() != 1:
        call.check(name, shape=(batch, call.args.kv_heads)[-min(scales.dim(), 2) :])
        target.request_stride, target.head_stride = (0, *scales.stride())[-2:]


def _count_options(call: Description, batch: int) -> None:
    args = call.args
    call.count(_BY_REQUEST, batch)
    if call.has("lse"):
        call.check("lse", shape=call.require("q").shape[:-1])
        args.lse_token_stride, args.lse_head_stride = call.strides("lse", 2, dense=False)
    if call.has("selected"):
        count_lists(call, batch)
    if call.has("tree_mask"):
        call.check("tree_mask", shape=(args.q_count, ceil_div(args.max_q_len or args.q_count, 32)))
    if call.has("spans"):
        call.count(("span_offsets",), batch + 1)
        call.set(args, span_count=len(call.require("spans")))
    if call.has("alibi_slopes"):
        by_request = call.require("alibi_slopes").dim() == 2
        call.check("alibi_slopes", shape=(batch,) * by_request + (args.q_heads,))
        (stride,) = call.strides("alibi_slopes", 1, may_repeat=True)
        call.set(args, alibi_stride=stride * by_request)
    for name in ("q_scales", "out_scales"):
        if call.has(name):
            _count_head_scales(call, name, batch)


def _count(call: Description, max_q_len: int, max_kv_len: int) -> None:
    args, shape = call.args, call.tensors["q"].shape
    tokens = args.q_count = shape[0] * shape[1] if len(shape) == 4 else shape[0]
    call.count(_BY_TOKEN, shape[0])
    count_pages(call)
    if _has_requests(call):
        batch = count_requests(call, shape, max_q_len, max_kv_len)
    else:
        batch = args.batch = tokens
    if not _RARE.isdisjoint(call.tensors):
        _count_options(call, batch)
    call.is_empty = tokens == 0
    if batch == 0 and args.flags & capi.ATTENTION_CLEAR_PADDING:
        call.is_empty, call.blanks = True, {"out": 0, "lse": -math.inf}


def _holds_nothing(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.numel() == 0


def _one_token(cache: Tensor | None) -> Tensor | None:
    return None if cache is None else cache.new_empty((1, 1, *cache.shape[-2:]))


def _upcast(
    q: Tensor, q_rope: Tensor | None, *models: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    dtypes = (t.dtype for t in models if t is not None and t.dtype in SIXTEEN_BITS)
    dtype = next(dtypes, torch.bfloat16)
    return q.to(dtype), None if q_rope is None else q_rope.to(dtype)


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
    out_scale: float | Tensor | None = None,
    out_min: float = 0.0,
    out_max: float = 0.0,
    return_lse: bool = False,
    lse_base2: bool = False,
    batch_invariant: bool = False,
    sm_budget: int = 0,
    kv_dtype: str | torch.dtype | None = None,
    q_rope: Tensor | None = None,
    q_scales: Tensor | None = None,
    lookahead: int = 0,
    chunks_from_first_key: bool = False,
    spans: Tensor | None = None,
    span_offsets: Tensor | None = None,
    span_window: int = 0,
    span_lookahead: int = 0,
    symmetric_alibi: bool = False,
    out_scale_divides: bool = False,
    lse: Tensor | None = None,
    chunk_invariant: bool = False,
    dependent_launch: bool = False,
    selected: Tensor | None = None,
    selected_lens: Tensor | None = None,
    selected_block: int = 0,
    selected_slots: bool = False,
    second_cache: Tensor | None = None,
    second_page_table: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over a KV cache, for decode, prefill, speculative decoding or any mix of them.

    Args:
        q: fp16 or bf16 queries, `[tokens, heads, D]` or `[batch, tokens, heads, D]`. Those of e4m3
            are first upcast, which is exact, to the type of `out` or of the cache, or else to bf16.
        k: The keys: `[pages, page_size, kv_heads, D]` with a page table, `[batch, tokens,
            kv_heads, D]` without one, or `[tokens, kv_heads, D]` with `kv_offsets`. Pass an HND
            cache as a transposed view.
        v: The values, laid out like `k`. None means MLA, where V is the start of each key.
        kv_lens: int32 or int64 `[batch]`, the tokens of each request, the new ones included.
        page_table: int32 `[batch, pages]`, the block table. None for a contiguous KV cache.
        causal: A query sees only the keys up to its own position.
        q_offsets: int32 `[batch + 1]`, the varlen offsets (`cu_seqlens_q`). Without them, every
            request has the same number of queries.
        max_q_len: The most queries of any request. A tight bound selects better kernels.
        max_kv_len: The same for keys; by default, what the page table has room for.
        v_page_table: A page table for V, if it has other pages than K.
        page_table_rows: int32 or int64 `[batch]`, each request's row of the page table or of a
            contiguous KV cache.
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
        alibi_slopes: fp32 `[heads]` or `[batch, heads]`.
        sinks: Floats, `[heads]`: attention sinks, logits that take weight and give no value.
        tree_mask: int32 `[tokens, ceil(max_q_len / 32)]`, with a bit for each draft token that a
            query sees.
        out: Where to write the result. One of int8 or e4m3 gets quantised values.
        out_shift: fp32 `[heads, D]`, added to the result.
        out_smooth: fp32 `[heads, D]`, which multiplies it after that.
        out_scale: Multiplies it last, as quantising it needs. A number, or a tensor like
            `q_scales`.
        out_min: Clamps the result; with `out_max` also 0, to the range of its type.
        out_max: The upper end of that clamp.
        return_lse: Also returns the log-sum-exp of each row's scores.
        lse_base2: Gives that in base 2.
        batch_invariant: A request gets the same bits whatever else is in the batch.
        sm_budget: The most SMs to plan for; 0 for all.
        kv_dtype: The format in a cache of uint8: "int4", the default, "e4m3" or "int8". Or
            "fp8_ds_mla" for a latent cache with rows of 656, 584 or 528 bytes.
        q_rope: For MLA with head dims 576 and 512, the last 64 channels of the queries. `q` then
            has the first 512.
        q_scales: fp32 factors of the scores: one value, `[kv_heads]` or `[batch, kv_heads]`.
        lookahead: A query also sees this many keys after its own: the right side of a window.
        chunks_from_first_key: Chunks count from `first_keys`, not from key 0.
        spans: int32 `[spans, 2]`, ranges of positions that attend both ways in a causal request,
            each from its first position to the one after its last.
        span_offsets: int32 `[batch + 1]`, where each request's spans start.
        span_window: A sliding window for the keys that spans add; 0 for none.
        span_lookahead: Their limit to the right; 0 for none.
        symmetric_alibi: ALiBi goes by the distance, for keys after the query too.
        out_scale_divides: A tensor in `out_scale` divides.
        lse: Where to write the lse: fp32, shaped like `q` without its last axis, in any layout.
        chunk_invariant: As `batch_invariant`, and the same bits however a request is cut into
            prefill chunks and decode steps. Decode is slower.
        dependent_launch: The call may start under the stream's previous kernel (PDL).
        selected: int32 `[tokens, count]` or `[tokens, kv_heads, count]`, with the leading axes of
            `q`: the positions of the only keys that a query sees. Negative ones are skipped.
        selected_lens: int32 `[tokens]`; only so many entries of a list count.
        selected_block: An entry stands for a block of so many keys; 0 for 1.
        selected_slots: The entries are `page * page_size + token`. Without a second cache, the call
            then takes no lengths, tables or masks.
        second_cache: For MLA, a cache like `k` with pages of any size. The lists lead into it, and
            a query also sees the keys of `k` that its mask shows.
        second_page_table: int32 `[batch, pages]` for that cache, unless the lists have slots.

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
    if getattr(q, "dtype", None) is torch.float8_e4m3fn:
        q, q_rope = _upcast(q, q_rope, out, k)
    if return_lse and lse is None:
        lse = NEW
        if out is not None and q_offsets is not None:
            lse = q.new_full(q.shape[:-1], -math.inf, dtype=torch.float32)
    out_scales = None
    if out_scale is not None and isinstance(out_scale, Tensor):
        out_scale, out_scales = None, out_scale

    def results() -> "dict[str, tuple[Any, ...]]":  # in quotes, or each call would evaluate it
        width = head_dim_v if v is None else channels_of(v, kv_dtype)
        return {"out": ((*q.shape[:-1], width), q.dtype), "lse": (q.shape[:-1], torch.float32)}

    clears_padding, result = out is None, NEW if out is None else out
    new = _OPERATOR.run(
        (q, k, v, kv_lens, page_table, q_offsets, v_page_table, page_table_rows, page_table_offsets,
         kv_offsets, k_scales, v_scales, k_zero_points, v_zero_points, first_positions, first_keys,
         alibi_slopes, sinks, tree_mask, result, out_shift, out_smooth, q_rope, q_scales, spans,
         span_offsets, lse, selected, selected_lens, second_cache, second_page_table, out_scales),
        (causal, head_dim_v, softmax_scale, soft_cap, window, chunk, out_scale, out_min, out_max,
         return_lse, lse_base2, batch_invariant, sm_budget, kv_dtype, lookahead,
         chunks_from_first_key, span_window, span_lookahead, symmetric_alibi, out_scale_divides,
         chunk_invariant, dependent_launch, selected_block, selected_slots, clears_padding),
        results,
        (max_q_len, max_kv_len),
    )  # fmt: skip
    out = forward_only(new[0] if out is None else out, q, k, v, q_rope)
    return (out, new[-1] if lse is NEW else lse) if return_lse else out


_OPERATOR = Operator(
    "attention",
    capi.AttentionArgs,
    parameters_of(attention) | {"out_scales": Tensor | None, "clears_padding": bool},
    "out lse",
    _describe,
    Counts(
        rows=" ".join(
            (
                "q k v spans span_offsets selected_lens second_cache",
                TABLES,
                *_BY_TOKEN,
                *_BY_REQUEST,
                "tree_mask",
            )
        ),
        loose="lse alibi_slopes q_scales out_scales selected second_page_table",
        bounds="max_q_len max_kv_len",
        fill=_count,
    ),
)
