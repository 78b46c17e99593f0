import math

import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._backward import forward_only
from cubinet.ops._description import SIXTEEN_BITS, Description, choose, nonzero
from cubinet.ops._layer import TABLES, check_width, describe_caches, describe_requests, format_name
from cubinet.ops._operator import NEW, Operator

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
    call.set(args, q_count=math.prod(new_k.shape[:-2]))
    call.is_empty = args.q_count == 0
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
    cos = call.check("rope_cos", torch.float32, shape=(None, args.rope_dim // 2 or None))
    call.check("rope_sin", torch.float32, shape=cos.shape)
    (stride,) = call.strides("rope_cos", 1)
    if call.strides("rope_sin", 1) != [stride]:
        raise ValueError("rope_sin must have the strides of rope_cos")
    call.set(args, rope_dim=2 * cos.shape[1], rope_table_rows=len(cos), rope_table_stride=stride)
    call.point("rope_cos", args, "rope_cos")
    call.point("rope_sin", args, "rope_sin")


def _describe(
    call: Description,
    neox: bool,
    norm_after_rope: bool,
    clears_padding: bool,
    kv_dtype: str | None,
    dtype: torch.dtype | None,
    head_dim_v: int,
    max_q_len: int,
    rope_dim: int,
    rope_theta: float,
    rope_scale: float | None,
    norm_epsilon: float | None,
) -> None:
    args = call.args
    args.flags = (
        bool(neox) * capi.CACHE_WRITE_NEOX
        | bool(norm_after_rope) * capi.CACHE_WRITE_NORM_AFTER_ROPE
        | clears_padding * capi.CACHE_WRITE_CLEAR_PADDING
        | (not call.has("v")) * capi.CACHE_WRITE_LATENT
    )
    describe_caches(call, head_dim_v, kv_dtype)
    _describe_inputs(call, dtype)
    if call.has("slots"):
        call.forbid(TABLES, "so is slots")
        call.set(args, page_size=call.require("k").shape[1])
    else:
        describe_requests(call, "new_k", max_q_len, 0)
        if args.batch == 0 and clears_padding:
            call.is_empty, call.blanks = True, {"q": 0}
    for name in ("slots", "positions"):
        call.packed(name, torch.int64, call.require("new_k").shape[:-2])
    call.set(args, rope_dim=rope_dim or (args.head_dim if rope_theta else 0), rope_theta=rope_theta)
    args.rope_scale = nonzero("rope_scale", rope_scale)
    args.norm_epsilon = nonzero("norm_epsilon", norm_epsilon)
    if call.has("rope_cos") or call.has("rope_sin"):
        _describe_rope_tables(call)


_OPERATOR = Operator(
    "cache_write",
    capi.CacheWriteArgs,
    f"new_k new_q new_v q! k! v! {TABLES} slots k_scales! v_scales! k_zero_points v_zero_points "
    "positions rope_cos rope_sin q_input_scales k_input_scales v_input_scales q_bias k_bias v_bias "
    "q_norm_weights k_norm_weights v_norm_weights",
    "bool neox, bool norm_after_rope, bool clears_padding, str? kv_dtype, ScalarType? dtype, "
    "SymInt head_dim_v, SymInt max_q_len, "
    "SymInt rope_dim, float rope_theta, float? rope_scale, float? norm_epsilon",
    _describe,
)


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
) -> Tensor | None:
    """Puts a step's new tokens into the cache, and returns their queries, if there are any.

    The tensors are laid out as for attention, and kv_lens count the new tokens already. Keywords
    mean what the fields of cubinet_cache_write_args do. `dtype` is needed only for int32 inputs.
    Rows that no request has are zeros in a new result, and are left alone in a given `q`.
    """
    new = _OPERATOR.run(
        (new_k, new_q, new_v, NEW if q is None and new_q is not None else q, k, v, kv_lens,
         q_offsets, page_table, v_page_table, page_table_rows, page_table_offsets, kv_offsets,
         slots, k_scales, v_scales, k_zero_points, v_zero_points, positions, rope_cos, rope_sin,
         q_input_scales, k_input_scales, v_input_scales, q_bias, k_bias, v_bias, q_norm_weights,
         k_norm_weights, v_norm_weights),
        (neox, norm_after_rope, q is None, format_name(kv_dtype), dtype, head_dim_v, max_q_len,
         rope_dim, rope_theta, rope_scale, norm_epsilon),
        lambda: {} if new_q is None else {"q": (new_q.shape, dtype or new_k.dtype)},
    )  # fmt: skip
    return None if new_q is None else forward_only(new[0] if q is None else q, new_q)
