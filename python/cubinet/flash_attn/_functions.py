"""The functions that only read their keys and values."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cubinet.flash_attn._call import Keywords, as_rows, attend, either_table, mask_options


def _results(out: Tensor, lse: Tensor | None, with_probabilities: bool) -> Any:
    return (out, lse, None) if with_probabilities else out if lse is None else (out, lse)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | None = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    return_softmax_lse: bool = False,
    **keywords: Any,
) -> Any:
    """Attention over a batch of sequences of one length.

    Args:
        q: `[batch, tokens, heads, D]`.
        k: `[batch, keys, kv_heads, D]`.
        v: Likewise.
        dropout_p: Must be 0.
        softmax_scale: By default `1 / sqrt(D)`.
        causal: Aligns the last query with the last key.
        window_size: The keys to the left and right of a query; -1 for all.
        softcap: Caps the scores with tanh; 0 for none.
        alibi_slopes: fp32 `[heads]` or `[batch, heads]`.
        deterministic: Results always are.
        return_attn_probs: Returns the result, the lse and None.
        return_softmax_lse: Returns the result and the lse, `[batch, heads, tokens]`.
        keywords: Those of FlashAttention 3 and of vLLM's fork, such as `out` and `s_aux`.
    """
    if q.dim() != 4:
        raise ValueError(
            f"q has shape {list(q.shape)}; it must be [batch, tokens, heads, head_dim]"
        )
    more = Keywords(**keywords)
    masks = mask_options(more, causal, window_size, alibi_slopes, dropout_p)
    lengths = q.new_full((len(q),), k.shape[1], dtype=torch.int32)
    wants_lse = return_attn_probs or return_softmax_lse
    out, lse = attend(
        as_rows(q), k, v, more, q.shape, softmax_scale, softcap, wants_lse, kv_lens=lengths, **masks
    )
    return _results(out, lse, return_attn_probs)


def _set_unused_queries_apart(
    used: Tensor, requests: dict[str, Any], more: Keywords
) -> tuple[dict[str, Any], Keywords]:
    """Each request is followed by one without keys, which has its unused queries."""

    def woven(first: Tensor, second: Tensor) -> Tensor:
        return torch.stack([first, second], 1).flatten()

    def twice(tensor: Tensor | None) -> Tensor | None:
        return tensor if tensor is None or tensor.dim() != 2 else tensor.repeat_interleave(2, 0)

    if "spans" in requests:
        raise NotImplementedError("seqused_q and dynamic_causal do not go together")
    starts, ends = requests["q_offsets"], requests["kv_offsets"]
    lengths = ends.diff() if requests["kv_lens"] is None else requests["kv_lens"]
    changed = {
        "q_offsets": torch.cat([woven(starts[:-1], starts[:-1] + used), starts[-1:]]),
        "kv_lens": woven(lengths, torch.zeros_like(lengths)),
        "kv_offsets": None if ends is None else ends.repeat_interleave(2)[1:],
        "page_table": twice(requests["page_table"]),
        "alibi_slopes": twice(requests.get("alibi_slopes")),
        "max_q_len": 0,
    }
    return requests | changed, replace(
        more,
        q_descale=twice(more.q_descale),
        k_descale=twice(more.k_descale),
        v_descale=twice(more.v_descale),
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int = 0,
    max_seqlen_k: int = 0,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | None = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    page_table: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    return_softmax_lse: bool = False,
    **keywords: Any,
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
        window_size: The keys to the left and right of a query; -1 for all.
        softcap: Caps the scores with tanh; 0 for none.
        alibi_slopes: fp32 `[heads]` or `[batch, heads]`.
        deterministic: Results always are.
        return_attn_probs: Returns the result, the lse and None.
        block_table: int32 `[batch, pages]`, for a paged KV cache.
        page_table: FlashAttention 3's name for it.
        seqused_q: int32 `[batch]`, how many of each request's queries count.
        seqused_k: The same for its keys. With a block table it stands for `cu_seqlens_k`.
        return_softmax_lse: Returns the result and the lse, `[heads, tokens]`.
        keywords: Those of FlashAttention 3 and of vLLM's fork, such as `out` and `s_aux`.
    """
    more = Keywords(**keywords)
    table = either_table(block_table, page_table)
    requests = mask_options(more, causal, window_size, alibi_slopes, dropout_p) | {
        "q_offsets": cu_seqlens_q,
        "kv_offsets": cu_seqlens_k if k.dim() == 3 else None,
        "kv_lens": seqused_k,
        "page_table": table,
        "max_q_len": int(max_seqlen_q),
        "max_kv_len": int(max_seqlen_k),
    }
    if seqused_k is None and cu_seqlens_k is None:
        raise ValueError("give cu_seqlens_k or seqused_k")
    if seqused_k is None and cu_seqlens_k is not None and k.dim() == 4:
        requests["kv_lens"] = cu_seqlens_k.diff()
    if seqused_q is not None:
        requests, more = _set_unused_queries_apart(seqused_q, requests, more)
    wants_lse = return_attn_probs or return_softmax_lse
    out, lse = attend(
        as_rows(q), k, v, more, q.shape, softmax_scale, softcap, wants_lse, **requests
    )
    return _results(out, lse, return_attn_probs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """`flash_attn_func` on one tensor that holds k and v.

    Args:
        q: As there.
        kv: `[batch, keys, 2, kv_heads, D]`.
        arguments: The rest, as there.
        keywords: Likewise.
    """
    return flash_attn_func(q, *kv.unbind(2), *arguments, **keywords)


def flash_attn_qkvpacked_func(qkv: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """`flash_attn_func` on one tensor that holds q, k and v.

    Args:
        qkv: `[batch, tokens, 3, heads, D]`.
        arguments: The rest, as there.
        keywords: Likewise.
    """
    return flash_attn_func(*qkv.unbind(2), *arguments, **keywords)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """`flash_attn_varlen_func` on one tensor that holds k and v.

    Args:
        q: As there.
        kv: `[tokens, 2, kv_heads, D]`.
        arguments: The rest, as there.
        keywords: Likewise.
    """
    return flash_attn_varlen_func(q, *kv.unbind(1), *arguments, **keywords)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *arguments: Any, **keywords: Any
) -> Any:
    """`flash_attn_varlen_func` on one tensor that holds q, k and v.

    Args:
        qkv: `[tokens, 3, heads, D]`.
        cu_seqlens: int32 `[batch + 1]`.
        max_seqlen: The most tokens of any request.
        arguments: The rest, as there.
        keywords: Likewise.
    """
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *arguments, **keywords
    )


def get_scheduler_metadata(*arguments: Any, **keywords: Any) -> None:
    """Returns None, since the kernels plan their work on the device.

    Args:
        arguments: FlashAttention 3's.
        keywords: Likewise.
    """
