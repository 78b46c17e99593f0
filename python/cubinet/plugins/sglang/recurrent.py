"""SGLang's back ends for recurrent layers. They keep their own metadata and pools."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from cubinet.plugins.recurrent import Layer, Requests, delta_gates, mamba_gates, saves
from cubinet.plugins.support import refuse

_UNSERVED = (
    "speculative_algorithm",
    "enable_mis",
    "enable_linear_replayssm",
    "enable_mamba_cache_stochastic_rounding",
)


def _prompts(step: Any, batch: Any, count: int) -> Requests:
    """The first `count` requests. All layers of a step share the result."""
    if not hasattr(step, "cubinet"):
        step.cubinet = {
            "q_offsets": step.query_start_loc[: count + 1],
            "slots": step.mamba_cache_indices[:count].int(),
            "has_state": batch.extend_prefix_lens[:count] > 0,
            "max_q_len": max(batch.extend_seq_lens_cpu or [0]),
        }
        if step.has_mamba_track_mask:
            after = torch.where(batch.mamba_track_mask, batch.mamba_track_aligned_lens(), 0)
            step.cubinet |= saves(step.mamba_track_indices[:count], after[:count])
    requests: Requests = step.cubinet
    return requests


def _delta_forward(rule: str, is_decode: bool, is_invariant: Callable[[], bool]) -> Any:
    def forward(
        self: Any, layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, **_: Any
    ) -> Tensor:
        step, cache = self.forward_metadata, self.state_layer_cache(layer.layer_id)
        gates = delta_gates(rule, layer, gate_floor=layer.lower_bound)
        ours = Layer(
            [(layer.conv_weights, layer.bias)],
            cache.conv[0] if rule == "kda" else cache.conv[0].mT,
            cache.temporal,
            layer.num_k_heads,
            gates | {"batch_invariant": is_invariant()},
            layer.activation,
        )
        tokens, slots = len(mixed_qkv), step.mamba_cache_indices
        requests = (
            {"slots": slots[:tokens].int()}
            if is_decode
            else _prompts(step, forward_batch, len(slots))
        )
        out = ours.run([mixed_qkv], a.reshape(tokens, -1), b.reshape(tokens, -1), requests)
        if is_decode:
            self._track_mamba_state_decode(
                forward_batch, cache.conv[0], cache.temporal, slots, layer.layer_id
            )
        elif step.logical_num_tokens < tokens:
            out[step.logical_num_tokens :] = 0
        return out[None]

    return forward


def _mamba_forward(is_invariant: Callable[[], bool]) -> Any:
    def forward(
        self: Any,
        mixer: Any,
        hidden_states: Tensor,
        output: Tensor | None,
        layer_id: int,
        forward_batch: Any,
        mup_vector: Tensor | None = None,
        use_triton_causal_conv: bool = False,
    ) -> Tensor:
        """Prefills come first."""
        step, cache = self.forward_metadata, self.state_layer_cache(layer_id)
        projected = mixer.in_proj(hidden_states)[0]
        sizes = mixer.intermediate_size, mixer.conv_dim, mixer.num_heads
        gate, x, dt = (projected if mup_vector is None else projected * mup_vector).split(
            [size // mixer.tp_size for size in sizes], 1
        )
        ours = Layer(
            [(mixer.conv1d.weight, mixer.conv1d.bias)],
            cache.conv[0].mT,
            cache.temporal,
            mixer.n_groups // mixer.tp_size,
            mamba_gates(mixer) | {"batch_invariant": is_invariant()},
            mixer.activation,
        )
        out, end = gate.new_empty(gate.shape), step.num_prefill_tokens
        if step.num_prefills:
            requests = _prompts(step, forward_batch, step.num_prefills)
            ours.run([x[:end]], dt[:end], None, requests, out[:end])
        if step.num_decodes:
            tokens = slice(end, end := end + step.num_decodes)
            own = slice(step.num_prefills, step.num_prefills + step.num_decodes)
            slots = step.mamba_cache_indices[own].int()
            ours.run([x[tokens]], dt[tokens], None, {"slots": slots}, out[tokens])
            _track_decodes(self, cache, forward_batch, own)
        if end < len(out):
            out[end:] = 0
        result: Tensor = mixer.out_proj(mixer.norm(out, gate))[0]
        if output is not None:
            output[: len(result)] = result
        return result

    return forward


def _track_decodes(backend: Any, cache: Any, batch: Any, own: slice) -> None:
    """SGLang's own copy, for its prefix cache."""
    from sglang.srt.layers.attention.hybrid_linear_attn_backend import track_mamba_states_if_needed

    if batch.mamba_track_mask is not None:
        step = backend.forward_metadata
        track_mamba_states_if_needed(
            cache.conv[0],
            cache.temporal,
            step.mamba_cache_indices[own],
            batch.mamba_track_mask[own],
            step.mamba_track_indices[own],
            own.stop - own.start,
            check_freed_slots=backend.enable_unified_memory,
        )


def _check_on_creation(kind: Any) -> None:
    create = kind.__init__

    @wraps(create)
    def checked(self: Any, model_runner: Any) -> None:
        for name in _UNSERVED:
            if getattr(model_runner.server_args, name):
                reason = f"the arguments ask for {name}"
                raise refuse("recurrent layers", reason, "attention,linear,experts")
        create(self, model_runner)

    kind.__init__ = checked


def serve_recurrent_layers(is_invariant: Callable[[], bool]) -> None:
    from sglang.srt.environ import envs
    from sglang.srt.layers.attention.hybrid_linear_attn_backend import Mamba2AttnBackend
    from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
    from sglang.srt.layers.attention.linear.kda_backend import KDAAttnBackend

    envs.SGLANG_ENABLE_GDN_DECODE_FUSED_PROJ_CONV.set(False)  # that has a convolution of its own
    for kind, rule in ((GDNAttnBackend, "gdn"), (KDAAttnBackend, "kda")):
        kind.forward_decode = _delta_forward(rule, True, is_invariant)
        kind.forward_extend = _delta_forward(rule, False, is_invariant)
        kind.supports_prefill_graph_extend = lambda self: False
        _check_on_creation(kind)
    Mamba2AttnBackend.forward = _mamba_forward(is_invariant)
    _check_on_creation(Mamba2AttnBackend)
