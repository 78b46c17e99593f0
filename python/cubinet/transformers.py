"""Importing this lets models of transformers 5 take attn_implementation="cubinet".

The kernels take no mask, only three numbers for each request: its first key, the end of its keys
and its first query's position. transformers hands on any tensor with four axes as a finished mask,
so they travel as int32 [3, batch, 1 or 2, window + 1]. The last two axes repeat their values and
only have extents: 1 for causal and 2 for not, and the window, which is 0 if there is none.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from cubinet.ops import _gpu, attention

_UNSERVED = ("dropout", "position_bias", "head_mask", "output_attentions", "cu_seq_lens_q", "cache")


def _require(condition: Tensor, message: str) -> None:
    if torch.compiler.is_compiling() or _gpu.is_capturing():
        torch._assert_async(condition.all(), message)
    elif not condition.all():
        raise NotImplementedError(message)


def _require_window(
    is_visible: Callable[..., Tensor], queries: Tensor, keys: range, batch: int, window: int
) -> None:
    """Tries each query on the keys at, and just outside, both ends of its window."""
    own = queries[None, None, :, None]
    first = own - (window - 1) if window else torch.zeros_like(own)
    probes = torch.cat([first - 1, first, own, own + 1], -1).clamp(keys.start, keys.stop - 1)
    requests = torch.arange(batch, device=queries.device)[:, None, None, None]
    _require(
        is_visible(requests, 0, own, probes) == ((probes >= first) & (probes <= own)),
        "cubinet serves causal, sliding-window and full masks, and this model's is another",
    )


def _find_tokens(is_token: Tensor) -> tuple[Tensor, Tensor]:
    first, count = is_token.to(torch.uint8).argmax(1), is_token.sum(1)
    columns = torch.arange(is_token.shape[1], device=is_token.device)
    _require(
        is_token <= (columns < (first + count)[:, None]),
        "attention_mask has padding between tokens; for cubinet, pad on the left to generate",
    )
    return first, first + count


def _make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Tensor] = causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: Any = None,
    **_: Any,
) -> Tensor:
    if use_vmap:
        raise NotImplementedError("cubinet serves no or_mask_function and no and_mask_function")
    is_full, window = mask_function is bidirectional_mask_function, local_size or 0
    if not is_full and mask_function is not causal_mask_function:
        queries = torch.arange(q_length, device=device) + q_offset
        _require_window(
            mask_function, queries, range(kv_offset, kv_offset + kv_length), batch_size, window
        )

    numbers = torch.zeros(3, batch_size, dtype=torch.int32, device=device)
    if attention_mask is None:
        numbers[1].fill_(kv_length)
    else:
        numbers[0], numbers[1] = _find_tokens(
            attention_mask[:, kv_offset : kv_offset + kv_length].bool()
        )
    numbers[2].fill_(q_offset - kv_offset)
    return numbers[:, :, None, None].expand(-1, -1, 2 if is_full else 1, window + 1)


def _attend(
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
    **others: Any,
) -> tuple[Tensor, None]:
    for name in _UNSERVED:
        option = others.get(name)
        if isinstance(option, Tensor) or option not in (None, 0):
            raise NotImplementedError(f"cubinet's attention does not serve {name}")
    first_keys = positions = None
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        window = sliding_window or 0
        if window and not causal:
            raise NotImplementedError("cubinet serves a sliding_window only if it is causal")
        lengths = query.new_full((len(query),), key.shape[2], dtype=torch.int32)
    elif attention_mask.dtype == torch.int32 and attention_mask.shape[:2] == (3, len(query)):
        causal, window = attention_mask.shape[2] == 1, attention_mask.shape[3] - 1
        first_keys, lengths, positions = attention_mask[:, :, 0, 0].contiguous().unbind()
    else:
        raise NotImplementedError(
            "cubinet takes an attention_mask of [batch, tokens], not a finished one"
        )

    batch, _, tokens, _ = query.shape
    out = attention(
        query.transpose(1, 2).flatten(0, 1),
        key.transpose(1, 2),
        value.transpose(1, 2),
        lengths,
        causal=causal,
        window=window,
        first_keys=first_keys,
        first_positions=positions,
        softmax_scale=scaling,
        soft_cap=softcap or 0.0,
        sinks=None if s_aux is None else s_aux.float(),
    )
    assert isinstance(out, Tensor)
    return out.unflatten(0, (batch, tokens)), None


AttentionInterface.register("cubinet", _attend)
AttentionMaskInterface.register("cubinet", _make_mask)
