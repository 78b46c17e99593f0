"""MoE experts. SGLang keeps its router, its dispatcher and its shared experts."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.fused_moe_triton import layer as layers
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

from cubinet.plugins import experts

_MXFP4 = "mxfp4"  # as gpt-oss has it


def _curve_of(config: Any) -> tuple[str, float] | None:
    """As SGLang's Triton runner reads these fields."""
    alpha, limit = config.gemm1_alpha, config.gemm1_clamp_limit
    if config.gemm1_beta not in (None, 1) or (alpha, limit) == (1.702, None):
        return None
    if config.activation == "silu" and config.is_gated and alpha in (None, 1.702):
        if limit is None:
            return "silu", config.swiglu_limit or 0.0
        return "swiglu_step" if alpha is None else "swiglu_oai", limit
    plain = {("gelu_tanh", True): "gelu_tanh", ("relu2", False): "relu2"}
    name = plain.get((config.activation, config.is_gated))
    return (name, 0.0) if name and (alpha, limit, config.swiglu_limit) == 3 * (None,) else None


def _shard_of(layer: Any, inner: int) -> experts.Shard:
    config, curve = layer.moe_runner_config, _curve_of(layer.moe_runner_config)
    if type(layer) is not layers.FusedMoE or not get_moe_a2a_backend().is_none():
        raise experts.refuse_experts(layer.layer_name, "its tokens move between ranks")
    if curve is None:
        raise experts.refuse_experts(
            layer.layer_name, f"its activation is a form of {config.activation} that cubinet lacks"
        )
    if config.no_combine or config.no_combine_rows or layer.use_presharded_weights:
        raise experts.refuse_experts(layer.layer_name, "it has a layout of the model's own")
    return experts.Shard(
        layer.layer_name,
        layer.num_local_experts,
        layer.hidden_size,
        inner,
        layer.moe_tp_rank,
        layer.moe_tp_size,
        layer.params_dtype,
        has_gate=config.is_gated,
        is_interleaved=curve[0] == "swiglu_oai" and config.gate_up_interleaved,
        options={"activation": curve[0], "gate_limit": curve[1], "up_limit": curve[1]},
    )


def _create_gpt_oss(layer: Any, shard: experts.Shard, loader: Any) -> None:
    """A rank may have fewer channels than these, which then stay zeros."""
    for name, n, k in (("w13", 2 * shard.inner, shard.hidden), ("w2", shard.hidden, shard.inner)):
        for end, shape, dtype in (
            ("weight", (n, k // 2), torch.uint8),
            ("weight_scale", (n, k // experts.MXFP4_BLOCK), torch.uint8),
            ("weight_bias", (n,), shard.dtype),
        ):
            zeros = torch.zeros(shard.experts, *shape, dtype=dtype)
            parameter = torch.nn.Parameter(zeros, requires_grad=False)
            parameter.weight_loader = loader
            layer.register_parameter(f"{name}_{end}", parameter)


class Method(FusedMoEMethodBase):
    def __init__(self, quantisation: str, is_invariant: bool) -> None:
        self._quantisation, self._is_invariant = quantisation, is_invariant
        self._collector: experts.Collector | None = None

    def create_weights(self, layer: Any, **named: Any) -> None:
        inner = layer.intermediate_size_per_partition
        inner += -inner % experts.MXFP4_BLOCK if self._quantisation == _MXFP4 else 0
        self._shard = _shard_of(layer, inner)
        if not self._quantisation:
            UnquantizedFusedMoEMethod.create_weights(self, layer, **named)
        elif self._quantisation == _MXFP4:
            _create_gpt_oss(layer, self._shard, named["weight_loader"])
        else:
            config = layers.process_model_config().hf_config
            scheme = experts.scheme_of(layer.layer_name, self._quantisation, config)
            local_ids = layer._weight_loader_expert_ids
            self._collector = experts.Collector(layer, self._shard, scheme, local_ids)

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        pass

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._collector is not None:
            self._run = self._collector.finish(layer)
        else:
            is_mxfp4 = bool(self._quantisation)
            self._run = experts.bind_stacked(self._shard, layer, is_mxfp4, "weight_bias")

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        """The dispatcher has made the ids local."""
        config, chosen = layer.moe_runner_config, dispatch_output.topk_output
        factor, weights = config.routed_scaling_factor, chosen.topk_weights
        out = self._run(
            dispatch_output.hidden_states,
            chosen.topk_ids,
            weights if factor in (None, 1) else weights * factor,
            weights_input=config.apply_router_weight_on_input,
            batch_invariant=self._is_invariant,
        )
        return StandardCombineInput(hidden_states=out)


def serve_experts(is_invariant: Callable[[], bool]) -> None:
    create = layers.FusedMoE.__init__

    @wraps(create)
    def create_on_cubinet(*arguments: Any, **named: Any) -> None:
        call = inspect.signature(create).bind(*arguments, **named).arguments
        if call.get("quant_method") is not None:
            raise experts.refuse_experts(call.get("prefix", ""), "the model has its own method")
        config = call.get("quant_config")
        method = Method("" if config is None else config.get_name(), is_invariant())
        create(**call | {"quant_method": method})

    layers.FusedMoE.__init__ = create_on_cubinet
