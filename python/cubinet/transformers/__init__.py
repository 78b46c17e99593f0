"""Importing this adds "cubinet" to transformers' attn_implementation and experts_implementation."""

import sys
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from cubinet.transformers._attention import attend, attend_paged
from cubinet.transformers._experts import run_experts
from cubinet.transformers._masks import make_mask
from cubinet.transformers._recurrent import switch_recurrent_layers

# What a model has during continuous batching. It has no mask function, so none is made.
_PAGED = "cubinet_paged"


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
    switch_recurrent_layers(model, name == "cubinet")
    return name


def _finish_model(model: PreTrainedModel) -> None:
    """A new model chooses its attention before it has layers."""
    _post_init(model)
    if model.config._attn_implementation == "cubinet":
        switch_recurrent_layers(model, True)


def _switch_for_batching(manager: Any, model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
    """The manager would otherwise refuse the back end, or switch to FlashAttention."""
    if model.config._attn_implementation == "cubinet":
        model.set_attn_implementation(_PAGED)
        manager._original_attn_impl = "cubinet"
    elif model.config._attn_implementation != _PAGED:
        _switch_others(manager, model, *args, **kwargs)


_choose_implementation = PreTrainedModel.get_correct_attn_implementation
PreTrainedModel.get_correct_attn_implementation = _check_model
_post_init = PreTrainedModel.post_init
PreTrainedModel.post_init = _finish_model
_switch_others: Any = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)
ContinuousBatchingManager.switch_to_cb_friendly_attn = _switch_for_batching
AttentionInterface.register("cubinet", attend)
AttentionInterface.register(_PAGED, attend_paged)
AttentionInterface.register(
    "paged|cubinet", attend_paged
)  # a manager with no such method picks this
AttentionMaskInterface.register("cubinet", make_mask)
ALL_EXPERTS_FUNCTIONS.register("cubinet", run_experts)
