"""MoE experts, in 16 bits or gpt-oss's MXFP4. vLLM keeps its router and its shared experts."""

from functools import partial
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4MoEMethod

from cubinet.checkpoints import Scheme, make_experts
from cubinet.ops import moe
from cubinet.plugins.support import refuse

_MXFP4 = "gpt_oss_mxfp4"
_MXFP4_BLOCK = 32

# Each with the limit that vLLM gives it unless the layer has one.
_ACTIVATIONS = {
    "silu": ("silu", 0.0),
    "gelu_tanh": ("gelu_tanh", 0.0),
    "relu2_no_mul": ("relu2", 0.0),
    "swigluoai": ("swiglu_oai", 7.0),
    "swiglustep": ("swiglu_step", 7.0),
}


def _refusal(layer: Any, quantisation: str | None) -> str | None:
    config, activation = layer.moe_config, layer.activation.value
    parallel = config.moe_parallel_config
    if type(layer).__name__ not in ("RoutedExperts", "GptOssRoutedExperts"):
        return f"it is a {type(layer).__name__}, which may do more than a plain layer"
    if quantisation not in (None, _MXFP4):
        return f"the checkpoint is quantised with {quantisation}; accepted: none, gpt-oss's MXFP4"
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


def _halves(both: Tensor, is_interleaved: bool) -> tuple[Tensor, ...]:
    return (both[:, ::2], both[:, 1::2]) if is_interleaved else tuple(both.chunk(2, 1))


class Method(FusedMoEMethodBase):
    """vLLM's own methods make the parameters, which its loaders know, and then take no part."""

    def __init__(self, config: Any, quantisation: str | None) -> None:
        super().__init__(config)
        self.weight_dtype = quantisation or ""  # gpt-oss's loader asks

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *others: Any, **named: Any
    ) -> tuple[int, int]:
        inner = intermediate_size_per_partition
        return hidden_size, inner + (-inner % _MXFP4_BLOCK if self.weight_dtype else 0)

    def create_weights(self, layer: Any, **named: Any) -> None:
        maker = GptOssMxfp4MoEMethod if self.weight_dtype else UnquantizedFusedMoEMethod
        maker.create_weights(self, layer, **named)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, routing_tables: Any = None) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        activation, limit = _ACTIVATIONS[layer.activation.value]
        limit = float(layer.swiglu_limit or limit)
        options = {"activation": activation, "gate_limit": limit, "up_limit": limit}
        self._run = (self._pack if self.weight_dtype else self._bind)(layer, options)

    def _bind(self, layer: Any, options: dict[str, Any]) -> Any:
        is_interleaved = options["activation"] == "swiglu_oai"
        gate, up, gate_bias, up_bias = None, layer.w13_weight.data, None, None
        if self.moe.has_bias:
            up_bias, options["down_bias"] = layer.w13_bias.data, layer.w2_bias.data
        if self.moe.is_act_and_mul:
            gate, up = _halves(up, is_interleaved)
        if self.moe.is_act_and_mul and up_bias is not None:
            gate_bias, up_bias = (half.contiguous() for half in _halves(up_bias, is_interleaved))
        weights = {"gate": gate, "up": up, "down": layer.w2_weight.data}
        return partial(
            moe, **weights, gate_bias=gate_bias, up_bias=up_bias, dependent_launch=True, **options
        )

    def _pack(self, layer: Any, options: dict[str, Any]) -> Any:
        tensors = {}
        for own, stored in (("w13", "gate_up_proj"), ("w2", "down_proj")):
            for suffix, kind in (
                ("weight", "blocks"),
                ("weight_scale", "scales"),
                ("bias", "bias"),
            ):
                parameter = getattr(layer, f"{own}_{suffix}")
                tensors[f"{stored}_{kind}"], parameter.data = parameter.data, parameter.new_empty(0)
        shape = layer.local_num_experts, layer.hidden_size, layer.intermediate_size_per_partition
        layer.cubinet = make_experts(tensors, Scheme(), shape, layer.params_dtype, **options)
        return layer.cubinet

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
    quantisation = None if quant_config is None else quant_config.get_name()
    if reason := _refusal(layer, quantisation):
        raise refuse(prefix, reason, "1")
    return Method(moe_config, quantisation)


def serve_experts() -> None:
    """Models subclass the layer, so vLLM's own way to replace a class would miss theirs."""
    RoutedExperts._get_quant_method = _choose_method
