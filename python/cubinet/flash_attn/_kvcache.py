"""flash_attn_with_kvcache, which also writes to the cache."""

from typing import Any

import torch
from torch import Tensor

from cubinet.flash_attn._call import (
    E4M3,
    Keywords,
    aligned,
    as_rows,
    attend,
    channel_multiple,
    either_table,
    mask_options,
)
from cubinet.ops import cache_write


def _positions(tokens: Tensor, offsets: Tensor | None, starts: Tensor, step: int) -> Tensor:
    """Of each row, where a request's first stands at its start."""
    if offsets is None:
        steps = step * torch.arange(tokens.shape[1], device=starts.device)
        return (starts[:, None] + steps).flatten()
    rows = torch.arange(len(tokens), device=starts.device)
    request = torch.searchsorted(offsets[1:-1], rows, right=True)
    return starts[request] + step * (rows - offsets[request])


def _new_rows(tensor: Tensor, multiple: int) -> Tensor:
    """In 16 bits, which hold e4m3 exactly."""
    return aligned(as_rows(tensor.bfloat16() if tensor.dtype == E4M3 else tensor), multiple)


def _starts(q: Tensor, lengths: int | Tensor, batch: int) -> Tensor:
    if not isinstance(lengths, Tensor):
        return q.new_full((batch,), lengths, dtype=torch.int32)
    if lengths.shape != (batch,) or lengths.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"cache_seqlens must be int32 or int64, of shape [{batch}]")
    return lengths.contiguous()


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | None = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    **keywords: Any,
) -> Any:
    """Appends any new keys and values to a KV cache, and attends to it.

    Args:
        q: `[batch, tokens, heads, D]`, or `[tokens, heads, D]` with `cu_seqlens_q`.
        k_cache: `[batch, tokens, kv_heads, D]`, or `[pages, page_size, kv_heads, D]`.
        v_cache: Likewise.
        k: New keys, `[batch, tokens, kv_heads, D]`, or packed with `cu_seqlens_k_new`.
        v: New values.
        rotary_cos: `[positions, rotary_dim / 2]`, for RoPE on `q` and `k`.
        rotary_sin: Its counterpart.
        cache_seqlens: The tokens in the cache before the new ones, an int or `[batch]`.
        cache_batch_idx: int32 `[batch]`, each request's row of the cache.
        cache_leftpad: int32 `[batch]`, where each request's keys start.
        block_table: int32 `[batch, pages]`, for a paged KV cache.
        softmax_scale: By default `1 / sqrt(D)`.
        causal: Aligns the last query with the last key.
        window_size: The keys to the left and right of a query; -1 for all.
        softcap: Caps the scores with tanh; 0 for none.
        rotary_interleaved: Pairs neighbouring channels; False for NeoX style.
        alibi_slopes: fp32 `[heads]` or `[batch, heads]`.
        num_splits: 1 makes the call batch-invariant. Otherwise the kernels choose the split-KV.
        return_softmax_lse: Also returns the lse, `[batch, heads, tokens]`.
        page_table: FlashAttention 3's name for `block_table`.
        cu_seqlens_q: int32 `[batch + 1]`, for packed queries.
        cu_seqlens_k_new: The same for the new keys and values.
        max_seqlen_q: The most packed queries of any request.
        rotary_seqlens: `[batch]`, the first position for RoPE; by default `cache_seqlens`.
        keywords: Those of FlashAttention 3 and of vLLM's fork, such as `out` and `s_aux`.
    """
    if q.dim() != (4 if cu_seqlens_q is None else 3):
        wanted = "batch, tokens" if cu_seqlens_q is None else "tokens"
        raise ValueError(f"q has shape {list(q.shape)}; it must be [{wanted}, heads, head_dim]")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("k and v go together, and need cache_seqlens")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("rotary_cos and rotary_sin go together, and need k and v")
    more = Keywords(num_splits=num_splits, **keywords)
    masks = mask_options(more, causal, window_size, alibi_slopes)
    table = either_table(block_table, page_table)
    if cache_seqlens is None:
        cache_seqlens = k_cache.shape[1] * (1 if table is None else table.shape[1])
    starts = _starts(q, cache_seqlens, len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1)
    requests: dict[str, Any] = {
        "kv_lens": starts,
        "page_table": table,
        "page_table_rows": cache_batch_idx,
    }
    queries = as_rows(q)

    if k is not None and v is not None:
        multiple, offsets = channel_multiple(k_cache), cu_seqlens_k_new
        caches = aligned(k_cache, multiple), aligned(v_cache, multiple)
        new = _new_rows(k, multiple), _new_rows(v, multiple), caches[0], caches[1]
        requests["kv_lens"] = starts + (k.shape[1] if offsets is None else offsets.diff())
        if rotary_cos is None or rotary_sin is None:
            cache_write(None, *new, **requests, q_offsets=offsets)
        else:
            first = starts if rotary_seqlens is None else rotary_seqlens
            rotation: dict[str, Any] = {
                "rope_cos": rotary_cos.float() if rotary_cos.dtype == E4M3 else rotary_cos,
                "rope_sin": rotary_sin.float() if rotary_sin.dtype == E4M3 else rotary_sin,
                "neox": not rotary_interleaved,
                "positions": _positions(k, offsets, first, 1),
            }
            # Without a mask, every query stands at the first new position.
            step = int("lookahead" in masks)
            together = step == 1 and offsets is cu_seqlens_q and k.shape[:-2] == q.shape[:-2]
            queries = _new_rows(q, multiple)
            turned: Any = cache_write(
                queries if together else None, *new, q_offsets=offsets, **requests | rotation
            )
            if turned is None:
                rotation["positions"] = _positions(q, cu_seqlens_q, first, step)
                unused, nowhere = (
                    queries[:, : k.shape[-2]],
                    starts.new_full((1,), -1, dtype=torch.int64),
                )
                turned = cache_write(
                    queries, unused, unused, caches[0], caches[0], slots=nowhere, **rotation
                )
            queries = turned[..., : q.shape[-1]]
        for own, copy in zip((k_cache, v_cache), caches, strict=True):
            if copy is not own:
                own.copy_(copy[..., : own.shape[-1]])

    out, lse = attend(
        queries,
        k_cache,
        v_cache,
        more,
        q.shape,
        softmax_scale,
        softcap,
        return_softmax_lse,
        given_q=q,
        q_offsets=cu_seqlens_q,
        max_q_len=0 if cu_seqlens_q is None else int(max_seqlen_q or 0),
        first_keys=cache_leftpad,
        **requests,
        **masks,
    )
    return (out, lse) if return_softmax_lse else out
