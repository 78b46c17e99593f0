"""Turns transformers' masks into arguments of `attention`.

transformers hands on any tensor with four axes as a finished mask, so the arguments travel as an
attribute of such a stand-in. A model that computes with it, as if it were a mask, is refused.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, sdpa_mask

from cubinet.masks import window_options
from cubinet.transformers._lists import computes_with_mask
from cubinet.transformers._ranges import (
    Options,
    can_read_back,
    find_ranges,
    is_shown,
    options_for,
    require,
    rows_of,
)

_MOST_MASK_ITEMS = 1 << 26  # that exist at a time

# Models hand these on to every layer, though they mean nothing to its attention. The mask has
# already taken account of the positions.
_PASSING_THROUGH = {
    "cache_position",
    "deterministic",
    "input_ids",
    "labels",
    "logits_indices",
    "logits_processor_args",
    "logits_to_keep",
    "num_items_in_batch",
    "output_hidden_states",
    "output_router_logits",
    "position_ids",
    "return_dict",
    "use_cache",
}

# What the stand-in answers as any tensor would, beside the questions that begin with "is_".
_QUESTIONS = {
    "__get__",
    "data_ptr",
    "dim",
    "element_size",
    "numel",
    "size",
    "storage_offset",
    "stride",
    "untyped_storage",
}
_COPIES = {"clone", "contiguous", "cuda", "detach", "to"}


class _MaskStandIn(Tensor):
    options: Options
    arguments: Options | None  # of sdpa_mask

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function.__name__
        if name in _COPIES and isinstance(args[0], cls):
            return args[0]
        # Some convolutions find the padding so: an additive mask is 0 where a key is seen.
        if (
            name == "__eq__"
            and isinstance(args[1], float)
            and args[1] == 0
            and args[0].arguments is not None
        ):
            return sdpa_mask(**args[0].arguments, allow_is_causal_skip=False)
        if name in _QUESTIONS or name.startswith(("is_", "_is_")):
            return super().__torch_function__(function, types, args, kwargs or {})
        raise NotImplementedError(
            f"this model computes with the attention mask itself ({name}), and cubinet makes "
            "none; use another attn_implementation"
        )


def refuse_unknown(options: dict[str, Any]) -> None:
    """None, False and 0 ask for nothing."""
    for name, option in options.items():
        is_off = option is None or isinstance(option, int | float) and option == 0
        if not is_off and name not in _PASSING_THROUGH:
            raise NotImplementedError(f"cubinet's attention does not serve {name}")


def _agrees_with_band(
    is_visible: Callable[..., Tensor],
    queries: Tensor,
    keys: range,
    batch: int,
    left: int,
    right: int,
) -> Tensor:
    """Tries each query on the keys at, and just outside, both ends of its band; -1 has no end."""
    own = queries[None, None, :, None]
    first = own - left if left >= 0 else torch.zeros_like(own)
    last = own + right if right >= 0 else torch.full_like(own, keys.stop)
    probes = torch.cat([first - 1, first, last, last + 1], -1).clamp(keys.start, keys.stop - 1)
    requests = torch.arange(batch, device=queries.device)[:, None, None, None]
    return is_visible(requests, 0, own, probes) == ((probes >= first) & (probes <= last))


def _find_band(mask: Options, size: int | None, is_causal: bool, config: Any) -> Options | None:
    """The options of a plain or sliding mask, which are found without working it out."""
    function, first_key = mask["mask_function"], mask["kv_offset"]
    if function is causal_mask_function or function is bidirectional_mask_function:
        return {"causal": function is causal_mask_function}
    is_chunked = size is not None and size == getattr(config, "attention_chunk_size", None)
    if mask["use_vmap"] or size == 0 or is_chunked:
        return None
    reach = -1 if size is None else size - is_causal
    band = reach, 0 if is_causal else reach
    queries = torch.arange(mask["q_length"], device=mask["device"]) + mask["q_offset"]
    keys = range(first_key, first_key + mask["kv_length"])
    agrees = _agrees_with_band(function, queries, keys, mask["batch_size"], *band)
    if can_read_back():
        return window_options(*band) if agrees.all() else None
    require(agrees, "cubinet serves packed sequences and images only outside a compiled graph")
    return window_options(*band)


def _padded_requests(mask: Options) -> Options:
    first_key, length, is_token = mask["kv_offset"], mask["kv_length"], mask["attention_mask"]
    numbers = torch.zeros(3, mask["batch_size"], dtype=torch.int32, device=mask["device"])
    if is_token is None:
        numbers[1].fill_(length)
    else:
        numbers[:2] = find_ranges(is_token[:, first_key : first_key + length].bool())
    numbers[2].add_(mask["q_offset"] - first_key)
    return {"first_keys": numbers[0], "kv_lens": numbers[1], "first_positions": numbers[2]}


def _work_out(mask: Options) -> Tensor:
    """The queries' ranges, from a few rows of the mask at a time."""
    queries, step = (
        mask["q_length"],
        _MOST_MASK_ITEMS // (mask["batch_size"] * mask["kv_length"]) + 1,
    )
    parts = []
    for first in range(0, queries, step):
        rows = {"q_offset": mask["q_offset"] + first, "q_length": min(step, queries - first)}
        parts.append(find_ranges(sdpa_mask(**mask | rows, allow_is_causal_skip=False)[:, 0]))
    return torch.cat(parts, -1)


def make_mask(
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
    dtype: torch.dtype | None = None,
    config: Any = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool | None = None,
    **others: Any,
) -> Tensor:
    refuse_unknown(others)
    mask = {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "use_vmap": use_vmap,
        "device": device,
    }
    if computes_with_mask(config):
        is_seen = sdpa_mask(**mask, allow_is_causal_skip=False)
        added: Tensor = is_seen.new_zeros(is_seen.shape, dtype=dtype)
        return added.masked_fill_(~is_seen, torch.finfo(added.dtype).min)
    band = _find_band(mask, local_size, allow_is_bidirectional_skip is None, config)
    nothing = torch.empty((), dtype=torch.int32, device=device)
    stand_in = nothing.expand(batch_size, 1, q_length, kv_length).as_subclass(_MaskStandIn)
    stand_in.arguments = mask if can_read_back() else None
    stand_in.options = (
        options_for(_work_out(mask)) if band is None else band | _padded_requests(mask)
    )
    return stand_in


def _read_finished(mask: Tensor, batch: int, queries: int, keys: int) -> Options:
    return options_for(find_ranges(is_shown(rows_of(mask, keys))).expand(2, batch, queries))


def options_of(mask: Tensor, query: Tensor, key: Tensor) -> Options:
    if not isinstance(mask, _MaskStandIn):
        return _read_finished(mask, len(query), query.shape[2], key.shape[2])
    if mask.shape[0] != len(query) or (
        "page_table_rows" in mask.options and mask.shape[2] != query.shape[2]
    ):
        raise NotImplementedError(
            f"a mask of {list(mask.shape)} meets queries of {list(query.shape)}"
        )
    return {
        name: value.to(query.device) if isinstance(value, Tensor) else value
        for name, value in mask.options.items()
    }
