"""FlashAttention 2's two functions for inference, with its signatures and meanings.

An option that no kernel serves raises NotImplementedError.
"""

from typing import Any

import torch
from torch import Tensor

from cubinet.ops import attention, cache_write

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache"]


def _score_options(
    max_q_len: int,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    left, right = window_size
    if causal or max_q_len == 1:
        right = 0
    if right > 0 or right < 0 <= left:
        raise NotImplementedError(f"window_size is {window_size}; a window must end at its query")
    if alibi_slopes is not None and (right != 0 or alibi_slopes.dim() != 1):
        raise NotImplementedError("alibi_slopes must be the same for all requests, and causal")
    return {
        "causal": right == 0,
        "window": max(left + 1, 0),
        "softmax_scale": softmax_scale,
        "soft_cap": max(softcap, 0.0),
        "alibi_slopes": alibi_slopes,
    }


def _as_rows(tensor: Tensor) -> Tensor:
    """With one axis of tokens. It copies only what has no such view."""
    rows = tensor.flatten(0, -3)
    return rows if rows.stride(-1) == 1 else rows.contiguous()


def _heads_first(lse: Tensor) -> Tensor:
    """FlashAttention gives plus infinity for a query that sees no key."""
    return lse.masked_fill(lse.isneginf(), torch.inf).transpose(-1, -2).contiguous()


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over a batch of packed sequences.

    Args:
        q: `[tokens, heads, D]`.
        k: `[tokens, kv_heads, D]`, or `[pages, page_size, kv_heads, D]` with a block table.
        v: Likewise.
        cu_seqlens_q: int32 `[batch + 1]`.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: The most queries of any request.
        max_seqlen_k: The most keys.
        dropout_p: Must be 0.
        softmax_scale: By default `1 / sqrt(D)`.
        causal: Aligns the last query with the last key.
        window_size: The keys to the left and right of a query. A window must end at its query.
        softcap: Caps the scores with tanh; 0 for none.
        alibi_slopes: fp32 `[heads]`, for causal attention only.
        deterministic: Results always are.
        return_attn_probs: Returns the result, the lse and None.
        block_table: int32 `[batch, pages]`, for a paged KV cache.
    """
    if dropout_p != 0:
        raise NotImplementedError(f"dropout_p is {dropout_p}; there is no dropout")
    max_seqlen_q, max_seqlen_k = int(max_seqlen_q), int(max_seqlen_k)
    result = attention(
        _as_rows(q),
        _as_rows(k) if block_table is None else k,
        _as_rows(v) if block_table is None else v,
        None if block_table is None else cu_seqlens_k.diff(),
        block_table,
        q_offsets=cu_seqlens_q,
        kv_offsets=cu_seqlens_k if block_table is None else None,
        max_q_len=max_seqlen_q,
        max_kv_len=max_seqlen_k,
        return_lse=return_attn_probs,
        **_score_options(max_seqlen_q, softmax_scale, causal, window_size, softcap, alibi_slopes),
    )
    return (result[0], _heads_first(result[1]), None) if return_attn_probs else result


def _rotation(cos: Tensor, sin: Tensor, starts: Tensor, count: int, step: int) -> dict[str, Tensor]:
    """For `count` tokens of each request. 16-bit tables are upcast only where they are read."""
    positions = (starts[:, None] + step * torch.arange(count, device=starts.device)).flatten()
    if cos.dtype == sin.dtype == torch.float32:
        return {"rope_cos": cos, "rope_sin": sin, "positions": positions}
    rows = torch.arange(len(positions), device=starts.device)
    return {
        "rope_cos": cos[positions].float(),
        "rope_sin": sin[positions].float(),
        "positions": rows,
    }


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
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends any new keys and values to a KV cache, and attends to it.

    Args:
        q: `[batch, tokens, heads, D]`.
        k_cache: `[batch, tokens, kv_heads, D]`, or `[pages, page_size, kv_heads, D]`.
        v_cache: Likewise.
        k: New keys, `[batch, tokens, kv_heads, D]`.
        v: New values.
        rotary_cos: `[positions, rotary_dim / 2]`, for RoPE on `q` and `k`.
        rotary_sin: Its counterpart.
        cache_seqlens: The tokens in the cache before the new ones, an int or int32 `[batch]`.
        cache_batch_idx: int32 `[batch]`, each request's row of the cache.
        cache_leftpad: int32 `[batch]`, where each request's keys start.
        block_table: int32 `[batch, pages]`, for a paged KV cache.
        softmax_scale: By default `1 / sqrt(D)`.
        causal: Aligns the last query with the last key.
        window_size: The keys to the left and right of a query. A window must end at its query.
        softcap: Caps the scores with tanh; 0 for none.
        rotary_interleaved: Pairs neighbouring channels; False for NeoX style.
        alibi_slopes: fp32 `[heads]`, for causal attention only.
        num_splits: 1 makes the call batch-invariant. Otherwise the kernels choose the split-KV.
        return_softmax_lse: Also returns the lse, `[batch, heads, tokens]`.
    """
    if q.dim() != 4:
        raise ValueError(
            f"q has shape {list(q.shape)}; it must be [batch, tokens, heads, head_dim]"
        )
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("k and v go together, and need cache_seqlens")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("rotary_cos and rotary_sin go together, and need k and v")
    batch, q_len = q.shape[:2]
    options = _score_options(q_len, softmax_scale, causal, window_size, softcap, alibi_slopes)
    if cache_seqlens is None:
        cache_seqlens = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
    if isinstance(cache_seqlens, Tensor):
        starts = cache_seqlens.contiguous()
    else:
        starts = q.new_full((batch,), cache_seqlens, dtype=torch.int32)
    if starts.shape != (batch,) or starts.dtype != torch.int32:
        raise ValueError(f"cache_seqlens must be int32, of shape [{batch}]")
    queries, lengths = _as_rows(q), starts if k is None else starts + k.shape[1]

    if k is not None and v is not None:
        new = _as_rows(k), _as_rows(v), k_cache, v_cache, lengths, block_table
        if rotary_cos is None:
            cache_write(None, *new, page_table_rows=cache_batch_idx)
        else:
            # Without a mask, every query stands at the first new position.
            step = int(options["causal"])
            together = step == 1 and k.shape[1] == q_len
            rotation: dict[str, Any] = _rotation(rotary_cos, rotary_sin, starts, k.shape[1], 1)
            rotation["neox"] = not rotary_interleaved
            turned = cache_write(
                queries if together else None, *new, page_table_rows=cache_batch_idx, **rotation
            )
            if turned is None:
                rotation.update(_rotation(rotary_cos, rotary_sin, starts, q_len, step))
                unused, nowhere = (
                    queries[:, : k.shape[2]],
                    torch.full_like(rotation["positions"], -1),
                )
                turned = cache_write(
                    queries, unused, unused, k_cache, k_cache, slots=nowhere, **rotation
                )
            queries = turned

    result = attention(
        queries.unflatten(0, (batch, q_len)),
        k_cache,
        v_cache,
        lengths,
        block_table,
        page_table_rows=cache_batch_idx,
        first_keys=cache_leftpad,
        batch_invariant=num_splits == 1,
        return_lse=return_softmax_lse,
        **options,
    )
    return (result[0], _heads_first(result[1])) if return_softmax_lse else result
