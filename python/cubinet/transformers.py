"""Importing this lets models of transformers 5 take attn_implementation="cubinet".

The kernels take no mask, only three numbers for each request: its first key, the end of its keys
and its first query's position. transformers hands on any tensor with four axes as a finished mask,
so they travel as attributes of such a stand-in. A model that computes with it, as if it were a
mask, is refused.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from cubinet.ops import _gpu, attention

# Models hand these on to every layer, though they mean nothing to its attention. The mask has
# already taken account of the positions.
_PASSING_THROUGH = {
    "cache_position",
    "deterministic",
    "input_ids",
    "labels",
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
    numbers: Tensor  # int32 [3, batch]
    causal: bool
    window: int

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function.__name__
        if name in _COPIES and isinstance(args[0], cls):
            return args[0]
        if name in _QUESTIONS or name.startswith(("is_", "_is_")):
            return super().__torch_function__(function, types, args, kwargs or {})
        raise NotImplementedError(
            f"this model computes with the attention mask itself ({name}), and cubinet makes "
            "none; use another attn_implementation"
        )


def _refuse_unknown(options: dict[str, Any]) -> None:
    """None, False and 0 ask for nothing."""
    for name, option in options.items():
        is_off = option is None or isinstance(option, int | float) and option == 0
        if not is_off and name not in _PASSING_THROUGH:
            raise NotImplementedError(f"cubinet's attention does not serve {name}")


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
    dtype: torch.dtype | None = None,
    config: Any = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    **others: Any,
) -> Tensor:
    _refuse_unknown(others)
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
    mask = (
        numbers.new_empty(()).expand(batch_size, 1, q_length, kv_length).as_subclass(_MaskStandIn)
    )
    mask.numbers, mask.causal, mask.window = numbers, not is_full, window
    return mask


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
    _refuse_unknown(others)
    if query.dim() != 4:
        raise NotImplementedError(f"cubinet takes queries with 4 axes, not {list(query.shape)}")
    first_keys = positions = None
    if attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        window = sliding_window or 0
        if window and not causal:
            raise NotImplementedError("cubinet serves a sliding_window only if it is causal")
        lengths = query.new_full((len(query),), key.shape[2], dtype=torch.int32)
    elif isinstance(attention_mask, _MaskStandIn) and attention_mask.numbers.shape[1] == len(query):
        causal, window = attention_mask.causal, attention_mask.window
        first_keys, lengths, positions = attention_mask.numbers.to(query.device).unbind()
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
        sinks=s_aux,
    )
    assert isinstance(out, Tensor)
    return out.unflatten(0, (batch, tokens)), None


def _check_model(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
    """Some models look their attention up in a table of their own, and would end in a KeyError."""
    name: str = _choose_implementation(model, *args, **kwargs)
    if name == "cubinet":
        for key, table in vars(sys.modules[type(model).__module__]).items():
            if key.endswith("ATTENTION_CLASSES"):
                raise NotImplementedError(
                    f"{type(model).__name__} has its own attention, and takes only these as "
                    f"attn_implementation: {', '.join(table)}"
                )
    return name


_choose_implementation = PreTrainedModel.get_correct_attn_implementation
PreTrainedModel.get_correct_attn_implementation = _check_model
AttentionInterface.register("cubinet", _attend)
AttentionMaskInterface.register("cubinet", _make_mask)
