"""MoE experts. vLLM keeps its router and its shared experts."""

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod

from cubinet.plugins import experts

_MXFP4 = "gpt_oss_mxfp4"

# Each with the limit that vLLM gives it unless the layer has one.
_ACTIVATIONS = {
    "silu": ("silu", 0.0),
    "gelu_tanh": ("gelu_tanh", 0.0),
    "relu2_no_mul": ("relu2", 0.0),
    "swigluoai": ("swiglu_oai", 7.0),
    "swiglustep": ("swiglu_step", 7.0),
}


def _refusal(layer: Any) -> str | None:
    config, activation = layer.moe_config, layer.activation.value
    parallel = config.moe_parallel_config
    if type(layer).__name__ not in ("RoutedExperts", "GptOssRoutedExperts"):
        return f"it is a {type(layer).__name__}, which may do more than a plain layer"
    if activation not in _ACTIVATIONS:
        return f"its activation is {activation}; accepted: {', '.join(_ACTIVATIONS)}"
    if activation != "swigluoai" and (layer.swiglu_alpha not in (None, 1) or layer.swiglu_beta):
        return "its activation has an alpha or a beta"
    if (
        parallel.dp_size > 1
        or parallel.pcp_size > 1
        or parallel.sp_size > 1
        or parallel.enable_eplb
    ):
        return "its tokens or its experts move between ranks"
    if config.is_lora_enabled or config.moe_backend != "auto":
        return f"the arguments ask for {'LoRA' if config.is_lora_enabled else config.moe_backend}"
    return None


def _shard_of(layer: Any) -> experts.Shard:
    config, (activation, limit) = layer.moe_config, _ACTIVATIONS[layer.activation.value]
    limit = float(layer.swiglu_limit or limit)
    return experts.Shard(
        layer.layer_name,
        layer.local_num_experts,
        layer.hidden_size,
        layer.intermediate_size_per_partition,
        config.tp_rank,
        config.tp_size,
        layer.params_dtype,
        has_gate=config.is_act_and_mul,
        is_interleaved=activation == "swiglu_oai",
        options={"activation": activation, "gate_limit": limit, "up_limit": limit},
    )


class Method(FusedMoEMethodBase):
    """vLLM's own methods make stacked parameters, which its loaders know, and take no more part."""

    def __init__(self, config: Any, quantisation: str | None) -> None:
        super().__init__(config)
        self.weight_dtype = quantisation or ""  # gpt-oss's loader asks
        self._collector: experts.Collector | None = None

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *others: Any, **named: Any
    ) -> tuple[int, int]:
        inner = intermediate_size_per_partition
        return hidden_size, inner + (
            -inner % experts.MXFP4_BLOCK if self.weight_dtype == _MXFP4 else 0
        )

    def create_weights(self, layer: Any, **named: Any) -> None:
        if self.weight_dtype in ("", _MXFP4):
            maker = GptOssMxfp4MoEMethod if self.weight_dtype else UnquantizedFusedMoEMethod
            maker.create_weights(self, layer, **named)
            return
        config = get_current_vllm_config().model_config.hf_config
        self._collector = experts.Collector(
            layer,
            _shard_of(layer),
            experts.scheme_of(layer.layer_name, self.weight_dtype, config),
            lambda _, expert: [layer._map_global_expert_id_to_local_expert_id(expert)],
        )

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, routing_tables: Any = None) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._collector is not None:
            self._run = self._collector.finish(layer)
        else:
            self._run = experts.bind_stacked(
                _shard_of(layer), layer, bool(self.weight_dtype), "bias"
            )

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        **of_shared_experts: Any,
    ) -> Tensor:
        return self._run(
            x,
            topk_ids,
            topk_weights,
            expert_map=layer.expert_map,
            weights_input=layer.apply_router_weight_on_input,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )


def _choose_method(layer: Any, prefix: str, quant_config: Any, moe_config: Any) -> Method:
    if reason := _refusal(layer):
        raise experts.refuse_experts(prefix, reason)
    return Method(moe_config, None if quant_config is None else quant_config.get_name())


def serve_experts() -> None:
    """Models subclass the layer, so vLLM's own way to replace a class would miss theirs."""
    RoutedExperts._get_quant_method = _choose_method
