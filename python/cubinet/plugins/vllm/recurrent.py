"""vLLM's recurrent layers. Each class keeps its weights and metadata, and gets a new core."""

from collections.abc import Sequence
from functools import wraps
from inspect import signature
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.warmup import qwen_triton_warmup

from cubinet.plugins.recurrent import Layer, Requests, delta_gates, mamba_gates, saves
from cubinet.plugins.support import refuse

# Slot 0 is the null block, which padded requests have.
_FIRST_SLOT = 1

# vLLM would compile these for its own GDN core at start-up, which fails if K and V differ in size.
_NEEDLESS_WARM_UPS = (
    "_warm_causal_conv1d_fwd_kernel",
    "_warm_fused_post_conv_kernel",
    "_warm_fused_sigmoid_gating_delta_rule_update_kernel",
    "_warm_state_gather_scatter_kernels",
)


def _metadata_of(module: Any) -> Any:
    """None while vLLM measures its memory."""
    return (get_forward_context().attn_metadata or {}).get(module.prefix)


def _layer_of(
    module: Any, filters: Sequence[Any], key_heads: int, gates: dict[str, Any], activation: str
) -> Layer:
    windows, states = module.kv_cache
    return Layer(
        [(each.weight, each.bias) for each in filters],
        windows.mT if is_conv_state_dim_first() else windows,
        states,
        key_heads,
        gates | {"batch_invariant": bool(envs.VLLM_BATCH_INVARIANT)},
        activation,
    )


def _drafts(offsets: Tensor, slots: Tensor, accepted: Tensor) -> Requests:
    count = len(offsets) - 1
    return {
        "q_offsets": offsets,
        "save_slots": slots[:count],
        "accepted": accepted[:count],
        "max_q_len": slots.shape[1],
        "first_slot": _FIRST_SLOT,
    }


def _prompts(offsets: Tensor, slots: Tensor, has_state: Tensor, checkpoints: Any) -> Requests:
    requests = {
        "q_offsets": offsets,
        "slots": slots,
        "has_state": has_state,
        "first_slot": _FIRST_SLOT,
    }
    if checkpoints is None:
        return requests
    return requests | saves(checkpoints.state_indices, checkpoints.checkpoint_offsets)


def _run_delta_rule(
    layer: Layer, step: Any, inputs: Sequence[Tensor], a: Tensor, b: Tensor, out: Tensor
) -> None:
    """Requests with drafts and those without are two batches, whose tokens may alternate."""
    batches, tokens = [], slice(step.num_actual_tokens)
    offsets, slots = step.non_spec_query_start_loc, step.non_spec_state_indices_tensor
    if step.num_prefills:
        checkpoints = getattr(step, "checkpoint", None)
        batches.append(_prompts(offsets, slots, step.has_initial_state, checkpoints))
    elif step.num_decodes:
        count = min(len(offsets) - 1, len(slots))
        known = {"max_q_len": 1, "first_slot": _FIRST_SLOT}
        batches.append({"q_offsets": offsets[: count + 1], "slots": slots[:count], **known})
    if step.spec_sequence_masks is not None:
        offsets = step.spec_query_start_loc[: step.num_spec_decodes + 1]
        batches.append(_drafts(offsets, step.spec_state_indices_tensor, step.num_accepted_tokens))
    if len(batches) == 1:
        layer.run([x[tokens] for x in inputs], a[tokens], b[tokens], batches[0], out[tokens])
    elif batches:
        for own, requests in zip(
            (step.non_spec_token_indx, step.spec_token_indx), batches, strict=True
        ):
            out[own] = layer.run([x[own] for x in inputs], a[own], b[own], requests)


def _qwen_core(self: Any, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
    if (step := _metadata_of(self)) is not None:
        gates = delta_gates("gdn", self, beta_scale=getattr(self, "beta_scale", None))
        key_heads = self.num_k_heads // self.tp_size
        layer = _layer_of(self, [self.conv1d], key_heads, gates, self.activation)
        _run_delta_rule(layer, step, [mixed_qkv], a, b, core_attn_out)


def _kimi_core(
    self: Any, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
) -> None:
    if (step := _metadata_of(self)) is not None:
        gates = delta_gates("kda", self, gate_floor=self.gate_lower_bound)
        layer = _layer_of(self, [self.conv1d], self.local_num_heads, gates, "silu")
        _run_delta_rule(layer, step, [mixed_qkv], g1[0], beta[0], core_attn_out[0])
        core_attn_out.copy_(self.o_norm(core_attn_out, g2))


def _kimi_core_of_three(
    self: Any,
    q_proj_states: Tensor,
    k_proj_states: Tensor,
    v_proj_states: Tensor,
    g1: Tensor,
    beta: Tensor,
    core_attn_out: Tensor,
) -> None:
    """vLLM 0.26 convolves q, k and v apart."""
    if (step := _metadata_of(self)) is not None:
        filters = self.q_conv1d, self.k_conv1d, self.v_conv1d
        gates = delta_gates("kda", self, b_is_beta=True)
        layer = _layer_of(self, filters, self.local_num_heads, gates, "silu")
        inputs = q_proj_states, k_proj_states, v_proj_states
        _run_delta_rule(layer, step, inputs, g1[0], beta[0], core_attn_out[0])


def _mamba_core(self: Any, projected_states: Tensor, output: Tensor) -> None:
    """Decodes come first. The projection ends in the convolution's input and dt."""
    if (step := _metadata_of(self)) is None:
        return
    sizes = [self.tped_conv_size, self.tped_dt_size]
    x, dt = projected_states[:, -sum(sizes) :].split(sizes, 1)
    groups = self.n_groups // self.tp_size
    layer = _layer_of(self, [self.conv1d], groups, mamba_gates(self), self.activation)
    if step.num_decodes:
        tokens, slots = slice(step.num_decode_tokens), step.state_indices_tensor_d
        requests = (
            _drafts(step.query_start_loc_d, slots, step.num_accepted_tokens)
            if step.num_accepted_tokens is not None
            else {"slots": slots.view(len(slots), -1)[tokens, 0], "first_slot": _FIRST_SLOT}
        )
        layer.run([x[tokens]], dt[tokens], None, requests, output[tokens])
    if step.num_prefills:
        tokens = slice(step.num_decode_tokens, step.num_decode_tokens + step.num_prefill_tokens)
        requests = _prompts(
            step.query_start_loc_p,
            step.state_indices_tensor_p,
            step.has_initial_states_p,
            getattr(step, "checkpoint_meta", None),
        )
        layer.run([x[tokens]], dt[tokens], None, requests, output[tokens])


def _check(module: Any) -> None:
    config = get_current_vllm_config()
    asked = {
        "ReplaySSM": getattr(config.cache_config, "use_replayssm", False),
        "mamba_cache_mode all": getattr(config.cache_config, "mamba_cache_mode", "") == "all",
        "stochastic rounding": config.mamba_config.enable_stochastic_rounding,
        "quantised states": any(dtype.itemsize < 2 for dtype in module.get_state_dtype()),
    }
    for feature in filter(asked.__getitem__, asked):
        reason = f"the arguments ask for {feature}"
        raise refuse("recurrent layers", reason, "attention,linear,experts")


def _replace_core(kind: Any, name: str, core: Any) -> None:
    create = kind.__init__

    @wraps(create)
    def checked(self: Any, *arguments: Any, **named: Any) -> None:
        create(self, *arguments, **named)
        _check(self)
        self.enable_fused_gdn_spec_decode = False  # that would go around the core

    kind.__init__ = checked
    setattr(kind, name, core)


def serve_recurrent_layers() -> None:
    _replace_core(QwenGatedDeltaNetAttention, "_forward_core", _qwen_core)
    for name in _NEEDLESS_WARM_UPS:
        setattr(qwen_triton_warmup, name, lambda *arguments: None)
    _replace_core(MambaMixer2, "conv_ssm_forward", _mamba_core)
    kimi_core: Any = _kimi_core_of_three
    if "mixed_qkv" in signature(KimiGatedDeltaNetAttention._forward).parameters:
        from vllm.compilation.breakable_cudagraph import eager_break_during_capture

        kimi_core = eager_break_during_capture(_kimi_core)
    _replace_core(KimiGatedDeltaNetAttention, "_forward", kimi_core)
