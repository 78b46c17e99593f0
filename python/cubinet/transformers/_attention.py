"""The functions that transformers calls for a layer's attention."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from cubinet.masks import window_options
from cubinet.ops import attention, cache_write
from cubinet.transformers._lists import block_lists, computes_with_mask, token_lists
from cubinet.transformers._masks import options_of, refuse_unknown
from cubinet.transformers._ranges import Options


def _by_token(*tensors: Tensor) -> list[Tensor]:
    """As [batch, tokens, heads, D]. Under autocast, a norm or RoPE may have left one in fp32."""
    if tensors[0].dim() != 4:
        raise NotImplementedError(
            f"cubinet takes queries with 4 axes, not {list(tensors[0].shape)}"
        )
    kind = tensors[0].device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    return [tensor.transpose(1, 2).to(dtype or tensor.dtype) for tensor in tensors]


def _attend(q: Tensor, k: Tensor, v: Tensor, scaling: float | None, **options: Any) -> Tensor:
    """A head dim that is no multiple of 8 is padded in a copy."""
    scale, width = q.shape[-1] ** -0.5 if scaling is None else scaling, v.shape[-1]
    q, k, v = (pad(t, (0, -t.shape[-1] % 8)) if t.shape[-1] % 8 else t for t in (q, k, v))
    out = attention(q.flatten(0, 1), k, v, softmax_scale=scale, **options)
    assert isinstance(out, Tensor)
    return out[..., :width].unflatten(0, q.shape[:2])


def _unmasked(is_causal: bool, window: int | None) -> Options:
    """As FlashAttention's back end reads them, a window that is not causal has two sides."""
    reach = window - 1 if window else -1
    return window_options(reach, 0 if is_causal else reach)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    refuse_unknown(others)
    q, k, v = _by_token(query, key, value)
    is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    config: Any = getattr(module, "config", None)
    if not computes_with_mask(config):
        refuse_unknown({"indices": indices})
    if not hasattr(config, "index_block_size"):
        refuse_unknown({"block_indices": block_indices})
    if attention_mask is not None and computes_with_mask(config):
        options, indices = token_lists(attention_mask, indices, key), None
    elif cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        refuse_unknown({"indices": indices, "block_indices": block_indices})
        k, v = k.flatten(0, 1), v.flatten(0, 1)
        options = _unmasked(is_causal, sliding_window) | {
            "q_offsets": cu_seq_lens_q.int(),
            "kv_offsets": cu_seq_lens_k.int(),
            "max_q_len": int(max_length_q or 0),
            "max_kv_len": int(max_length_k or len(k)),
        }
    elif attention_mask is None:
        lengths = q.new_full((len(q),), k.shape[1], dtype=torch.int32)
        options = _unmasked(is_causal, sliding_window) | {"kv_lens": lengths}
    else:
        options = options_of(attention_mask, query, key)
    if indices is not None:
        options |= block_lists(indices[:, None], 1)
    if block_indices is not None:
        options |= block_lists(block_indices, config.index_block_size)
    return _attend(q, k, v, scaling, soft_cap=softcap or 0.0, sinks=s_aux, **options), None


def _update_cache(
    k: Tensor, v: Tensor, layer: int, step: Options
) -> tuple[Tensor, Tensor, Options]:
    """Stores the new tokens. Returns K and V, and the options that find each request's there."""
    pool, new = step["cache"], (k.transpose(1, 2), v.transpose(1, 2))
    if "kwargs" in inspect.signature(pool.update).parameters:  # it picks the layer's own from them
        keys, values = (tensor[0].transpose(0, 1) for tensor in pool.update(*new, layer, step))
        return keys, values, {"kv_offsets": step["cu_seq_lens_k"]}

    slides = pool.sliding_windows[layer] != 1
    for name in ("cu_seq_lens_k", "max_length_k"):
        if isinstance(step[name], dict):
            step[name] = step[name]["sliding_attention" if slides else "full_attention"]
    group, index = pool.layer_index_to_group_indices[layer]
    slots, offsets = step["read_index"][group], step["cu_seq_lens_k"]
    if len(slots) == 0 or slides:
        keys, values = pool.update(*new, layer, step["read_index"], step["write_index"])
        return keys, values, {"kv_offsets": offsets}
    # No slot is reused, so the step's list of them is a CSR table with pages of one token.
    keys, values = pool.key_cache[index].unsqueeze(1), pool.value_cache[index].unsqueeze(1)
    cache_write(None, k[0], v[0], keys, values, slots=step["write_index"][group])
    table = {"page_table": slots.int(), "page_table_offsets": offsets, "kv_lens": offsets.diff()}
    return keys, values, table


def attend_paged(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """For a step of continuous batching."""
    names = ["cache", "cu_seq_lens_q", "cu_seq_lens_k", "read_index", "write_index"]
    names += [f"max_{word}_{side}" for word in ("seqlen", "length") for side in "qk"]
    step = {name.replace("seqlen", "length"): others.pop(name) for name in names if name in others}
    refuse_unknown(others | {"attention_mask": attention_mask})
    q, k, v = _by_token(query, key, value)
    window = sliding_window or getattr(module, "sliding_window", None)
    if "cache" in step:
        k, v, keys = _update_cache(k, v, module.layer_idx, step)
    elif "cu_seq_lens_k" in step:  # the model has updated the cache itself
        k, v, keys = k[0], v[0], {"kv_offsets": step["cu_seq_lens_k"]}
    else:  # the manager is finding out what is cached
        return attend(module, query, key, value, None, scaling, True, window, softcap, s_aux)
    out = _attend(
        q,
        k,
        v,
        scaling,
        q_offsets=step["cu_seq_lens_q"],
        max_q_len=step["max_length_q"],
        max_kv_len=step["max_length_k"],
        soft_cap=softcap or 0.0,
        sinks=s_aux,
        **keys,
        **_unmasked(True, window),
    )
    return out, None
