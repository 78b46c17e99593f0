"""Turns the choices of models with sparse attention into the lists of `attention`."""

from typing import Any

import torch
from torch import Tensor

from cubinet.transformers._ranges import Options, is_shown, rows_of


def computes_with_mask(config: Any) -> bool:
    """DeepSeek's indexer adds the mask to its scores, and V4 joins its own to it."""
    return getattr(config, "index_topk", None) is not None


def token_lists(mask: Tensor, indices: Tensor | None, key: Tensor) -> Options:
    """Of the keys in `indices`, or of all, those that the mask shows."""
    batch, _, keys, _ = key.shape
    mask = rows_of(mask, keys).expand(batch, -1, -1)
    if indices is None:
        indices = torch.arange(keys, dtype=torch.int32, device=key.device)
    else:
        mask = mask.gather(-1, indices.clamp(0, keys - 1).long())
    return {
        "selected": torch.where(is_shown(mask), indices, -1).int().flatten(0, 1),
        "kv_lens": key.new_full((batch,), keys, dtype=torch.int32),
    }


def block_lists(indices: Tensor, block: int) -> Options:
    """Of `[batch, kv_heads or 1, queries, count]`."""
    lists = indices.transpose(1, 2).flatten(0, 1).squeeze(1)
    return {"selected": lists.int().contiguous(), "selected_block": block}
