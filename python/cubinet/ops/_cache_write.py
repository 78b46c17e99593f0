import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._backward import forward_only
from cubinet.ops._description import FLOATS, SIXTEEN_BITS, Description, choose, nonzero
from cubinet.ops._layer import (
    TABLES,
    check_width,
    count_pages,
    count_requests,
    describe_caches,
    describe_requests,
    format_name,
)
from cubinet.ops._operator import NEW, Counts, Operator, Options, parameters_of

_STEPS = {"input_scales": "scales", "bias": "bias", "norm_weights": "norm_weights"}


def _describe_input(call: Description, which: str, heads: int, width: int, normed: int) -> None:
    name, new_k = f"new_{which}", call.require("new_k")
    if not call.has(name):
        call.forbid(" ".join(f"{which}_{step}" for step in _STEPS), f"{name} is None")
        return
    projection = getattr(call.args, name)
    check_width(call, name, width)
    call.check(name, new_k.dtype, shape=(*new_k.shape[:-2], heads, width))
    call.rows(name, projection, "data")
    for step, field in _STEPS.items():
        shape = (normed,) if step == "norm_weights" else (heads, width)
        call.packed(f"{which}_{step}", torch.float32, shape, projection, field)


def _describe_inputs(call: Description, dtype: torch.dtype | None) -> None:
    args = call.args
    new_k = call.check("new_k", *SIXTEEN_BITS, torch.int32)
    call.check("new_k", shape=(None,) * (4 if new_k.dim() == 4 else 3))
    if new_k.dtype == torch.int32:
        args.flags |= capi.CACHE_WRITE_INT32_INPUT
    elif dtype not in (None, new_k.dtype):
        raise TypeError(f"dtype is {dtype}, but new_k has {new_k.dtype}")
    dtype = dtype or new_k.dtype
    args.dtype = choose("dtype", dtype, SIXTEEN_BITS)

    is_latent = not call.has("v")
    normed = args.head_dim_v if is_latent else args.head_dim
    rest = args.head_dim - args.head_dim_v * (is_latent and call.has("new_v"))
    if call.has("new_q"):
        call.set(args, q_heads=call.check("new_q", shape=(None,) * new_k.dim()).shape[-2])
        call.check("q", dtype, shape=call.require("new_q").shape)
        call.rows("q", args, "q")
    else:
        call.forbid("q", "new_q is None")
    _describe_input(call, "q", args.q_heads, args.head_dim, normed)
    _describe_input(call, "k", args.kv_heads, rest, normed)
    _describe_input(call, "v", args.kv_heads, args.head_dim_v, args.head_dim_v)


def _describe_rope_tables(call: Description) -> None:
    args = call.args
    args.rope_dtype = call.dtype("rope_cos", FLOATS)
    cos = call.check("rope_cos", shape=(None, args.rope_dim // 2 or None))
    call.check("rope_sin", cos.dtype, shape=cos.shape)
    (stride,) = call.strides("rope_cos", 1)
    if call.strides("rope_sin", 1) != [stride]:
        raise ValueError("rope_sin must have the strides of rope_cos")
    call.set(args, rope_dim=2 * cos.shape[1], rope_table_rows=len(cos), rope_table_stride=stride)
    call.point("rope_cos", args, "rope_cos")
    call.point("rope_sin", args, "rope_sin")


def _describe(call: Description, options: Options) -> None:
    args = call.args
    args.flags = (
        bool(options.neox) * capi.CACHE_WRITE_NEOX
        | bool(options.norm_after_rope) * capi.CACHE_WRITE_NORM_AFTER_ROPE
        | options.clears_padding * capi.CACHE_WRITE_CLEAR_PADDING
        | (not call.has("v")) * capi.CACHE_WRITE_LATENT
    )
    describe_caches(call, options.head_dim_v, options.kv_dtype)
    _describe_inputs(call, options.dtype)
    if call.has("slots"):
        call.forbid(TABLES, "so is slots")
        call.set(args, page_size=call.require("k").shape[1])
    else:
        describe_requests(call, (capi.CACHE_WRITE_INT64_KV_LENS, capi.CACHE_WRITE_INT64_ROWS))
    for name in ("slots", "positions"):
        call.packed(name, torch.int64, (None, *call.require("new_k").shape[1:-2]))
    call.set(
        args,
        rope_dim=options.rope_dim or (args.head_dim if options.rope_theta else 0),
        rope_theta=options.rope_theta,
    )
    args.rope_scale = nonzero("rope_scale", options.rope_scale)
    args.norm_epsilon = nonzero("norm_epsilon", options.norm_epsilon)
    if call.has("rope_cos") or call.has("rope_sin"):
        _describe_rope_tables(call)


def _count(call: Description, max_q_len: int) -> None:
    args, tensors = call.args, call.tensors
    shape = tensors["new_k"].shape
    per_row = shape[1] if len(shape) == 4 else 1
    tokens = args.q_count = shape[0] * per_row
    call.count(("new_q", "new_v", "q", "positions"), shape[0])
    count_pages(call)
    call.is_empty = tokens == 0
    if "slots" in tensors:
        rows = tensors["slots"].shape[0]
        if rows > shape[0] or rows == 0 and "q" in tensors:
            call.count(("slots",), shape[0])
        args.slot_count = rows * per_row
        if "q" not in tensors:
            args.q_count, call.is_empty = rows * per_row, rows * per_row == 0
    elif (
        count_requests(call, shape, max_q_len, 0) == 0
        and args.flags & capi.CACHE_WRITE_CLEAR_PADDING
    ):
        call.is_empty, call.blanks = True, {"q": 0}


def cache_write(
    new_q: Tensor | None,
    new_k: Tensor,
    new_v: Tensor | None,
    k: Tensor,
    v: Tensor | None,
    kv_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    *,
    slots: Tensor | None = None,
    q_offsets: Tensor | None = None,
    max_q_len: int = 0,
    v_page_table: Tensor | None = None,
    page_table_rows: Tensor | None = None,
    page_table_offsets: Tensor | None = None,
    kv_offsets: Tensor | None = None,
    head_dim_v: int = 0,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    k_zero_points: Tensor | None = None,
    v_zero_points: Tensor | None = None,
    positions: Tensor | None = None,
    rope_cos: Tensor | None = None,
    rope_sin: Tensor | None = None,
    rope_dim: int = 0,
    rope_theta: float = 0.0,
    rope_scale: float | None = None,
    neox: bool = False,
    q_input_scales: Tensor | None = None,
    k_input_scales: Tensor | None = None,
    v_input_scales: Tensor | None = None,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    q_norm_weights: Tensor | None = None,
    k_norm_weights: Tensor | None = None,
    v_norm_weights: Tensor | None = None,
    norm_epsilon: float | None = None,
    norm_after_rope: bool = False,
    q: Tensor | None = None,
    dtype: torch.dtype | None = None,
    kv_dtype: str | torch.dtype | None = None,
    dependent_launch: bool = False,
) -> Tensor | None:
    """Puts a step's new tokens into the KV cache, after any bias, norm, RoPE and quantisation.

    Args:
        new_q: The projected queries, `[tokens, heads, D]` or `[batch, tokens, heads, D]`, or None.
        new_k: The keys, likewise, in fp16, bf16 or int32. They may be a slice of a fused QKV.
        new_v: The values. For MLA, the compressed part, with the rotary part in `new_k`; or None
            if `new_k` has both.
        k: The KV cache's keys, laid out as for `attention`.
        v: Its values, or None for MLA.
        kv_lens: int32 or int64 `[batch]`, the tokens of each request, the new ones included.
        page_table: int32 `[batch, pages]`, the block table. None for a contiguous KV cache.
        slots: int64 `[tokens]`, the slot mapping, in place of lengths and tables. A negative slot
            is skipped, and so are the last tokens if there are fewer slots.
        q_offsets: As for `attention`.
        max_q_len: As for `attention`.
        v_page_table: As for `attention`.
        page_table_rows: As for `attention`.
        page_table_offsets: As for `attention`.
        kv_offsets: As for `attention`.
        head_dim_v: As for `attention`.
        k_scales: As for `attention`. Per-token scales are computed and written.
        v_scales: The same for V.
        k_zero_points: As for `attention`.
        v_zero_points: As for `attention`.
        positions: int64 `[tokens]` for RoPE; by default each token's place in its request.
        rope_cos: Floats, `[positions, rope_dim / 2]`, in place of `rope_theta`.
        rope_sin: Its counterpart.
        rope_dim: How many channels rotate; by default all, or as many as the tables have.
        rope_theta: The base of RoPE's frequencies; 0 for no RoPE, or for tables.
        rope_scale: Divides the positions, as linear RoPE scaling does.
        neox: Pairs channel i with i + rope_dim / 2, instead of its neighbour.
        q_input_scales: fp32 `[heads, D]`, which multiply `new_q` first.
        k_input_scales: The same for `new_k`.
        v_input_scales: The same for `new_v`.
        q_bias: fp32 `[heads, D]`, added to `new_q`.
        k_bias: The same for `new_k`.
        v_bias: The same for `new_v`.
        q_norm_weights: fp32 `[D]`, the weights of an RMSNorm over each head of `new_q`.
        k_norm_weights: The same for `new_k`.
        v_norm_weights: The same for `new_v`.
        norm_epsilon: Of those norms; by default 1e-6.
        norm_after_rope: Applies them after RoPE instead of before.
        q: Where to write the queries.
        dtype: Of the queries; needed only for int32 inputs.
        kv_dtype: As for `attention`.
        dependent_launch: The call may start under the stream's previous kernel (PDL).

    Returns:
        The queries for `attention`, or None without `new_q`. Rows that no request has are zeros
        in a new result, and are left alone in a given `q`.
    """
    result = NEW if q is None and new_q is not None else q
    new = _OPERATOR.run(
        (new_q, new_k, new_v, k, v, kv_lens, page_table, slots, q_offsets, v_page_table,
         page_table_rows, page_table_offsets, kv_offsets, k_scales, v_scales, k_zero_points,
         v_zero_points, positions, rope_cos, rope_sin, q_input_scales, k_input_scales,
         v_input_scales, q_bias, k_bias, v_bias, q_norm_weights, k_norm_weights, v_norm_weights,
         result),
        (head_dim_v, rope_dim, rope_theta, rope_scale, neox, norm_epsilon, norm_after_rope,
         dtype, format_name(kv_dtype), dependent_launch, q is None),
        lambda: {} if new_q is None else {"q": (new_q.shape, dtype or new_k.dtype)},
        (max_q_len,),
    )  # fmt: skip
    return None if new_q is None else forward_only(new[0] if q is None else q, new_q)


_OPERATOR = Operator(
    "cache_write",
    capi.CacheWriteArgs,
    parameters_of(cache_write) | {"clears_padding": bool},
    "q k v k_scales v_scales",
    _describe,
    Counts(
        rows=f"new_q new_k new_v q k v slots positions {TABLES}", bounds="max_q_len", fill=_count
    ),
)
