"""Linear attention: vLLM's Triton kernels, flash-linear-attention, FlashQLA and FlashInfer.

cubinet normalises q and k and works out the gates itself. A peer that cannot is given the results,
outside its time. It also keeps its final states, where cubinet scatters them to their slots.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

from bench.timing import Call, copies_for, import_flashinfer, measure, named, noise

CHECKED_TOKENS = 100
IN_VLLM = "vllm.third_party.flash_linear_attention.ops"


class Layer:
    """Tensors start with the tokens. Slot 0 is vLLM's null block."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.rule, self.batch, self.length = request["rule"], request["batch"], request["q_len"]
        heads, width, tokens = request["heads"], request["head_dim"], self.batch * self.length
        of_head = (width,) if self.rule == "kda" else ()
        self.q, self.k = noise(2, tokens, request["key_heads"], width)
        self.v = noise(tokens, heads, request["head_dim_v"])
        self.a, self.b = noise(tokens, heads, *of_head), noise(tokens, heads)
        self.a_log = torch.linspace(-7, 1, heads, device="cuda")
        self.dt_bias = torch.zeros(heads, device="cuda")
        kind = torch.float32 if request["state"] == "fp32" else torch.bfloat16
        self.pool = noise(self.batch + 1, *self.v.shape[1:], width, dtype=kind)
        self.slots = torch.arange(1, self.batch + 1, dtype=torch.int32, device="cuda")
        self.offsets = torch.arange(0, tokens + 1, self.length, dtype=torch.int32, device="cuda")
        steps = softplus(self.a.float())
        self.g = -steps * self.a_log.exp().view(heads, *[1] * len(of_head))
        self.strength = steps if self.rule == "mamba2" else self.b.float().sigmoid()
        if self.rule != "mamba2":
            self.q, self.k = normalize(self.q, dim=-1), normalize(self.k, dim=-1)

    def expected(self) -> Tensor:
        """The first tokens of the first request."""
        heads, outputs, state = self.v.shape[1], [], self.pool[1].float()
        for t in range(min(self.length, CHECKED_TOKENS)):
            q, k = (
                x[t].float().repeat_interleave(heads // x.shape[1], 0) for x in (self.q, self.k)
            )
            state = state * self.g[t].exp().view(heads, 1, -1)
            known = 0 if self.rule == "mamba2" else torch.einsum("hvk,hk->hv", state, k)
            update = self.strength[t, :, None] * (self.v[t] - known)
            state = state + update[..., None] * k[:, None]
            outputs.append(torch.einsum("hvk,hk->hv", state, q))
        return torch.stack(outputs) * (1 if self.rule == "mamba2" else self.q.shape[-1] ** -0.5)

    def ready(self) -> list[Tensor]:
        return [x[None] for x in (self.q, self.k, self.v, self.g, self.strength.bfloat16())]


def chunked(module: str, name: str, layer: Layer, **options: Any) -> Call:
    """The functions with flash-linear-attention's signature."""
    function, inputs = getattr(import_module(module), name), layer.ready()
    options |= {"initial_state": layer.pool[1:], "cu_seqlens": layer.offsets}
    return lambda: function(*inputs, output_final_state=True, **options)[0][0]


def vllm_gdn_step(layer: Layer) -> Call:
    step = import_module(IN_VLLM).fused_recurrent_gated_delta_rule_packed_decode
    fused = torch.cat([x.flatten(1) for x in (layer.q, layer.k, layer.v)], 1)
    gates = layer.a, layer.b, layer.a_log, layer.dt_bias, layer.q.shape[-1] ** -0.5
    out = torch.empty_like(layer.v[:, None])
    return lambda: step(fused, *gates, layer.pool, out, layer.slots, True)[0][:, 0]


def vllm_kda_step(layer: Layer) -> Call:
    step, inputs = import_module(f"{IN_VLLM}.kda").fused_recurrent_kda, layer.ready()
    where = {"cu_seqlens": layer.offsets, "ssm_state_indices": layer.slots}
    return lambda: step(*inputs, initial_state=layer.pool, **where)[0][0]


def flashinfer_gdn_step(layer: Layer) -> Call:
    step = import_flashinfer("gdn_decode").gated_delta_rule_decode_pretranspose
    q, k, v, a, b = (x[:, None] for x in (layer.q, layer.k, layer.v, layer.a, layer.b))
    where = {"initial_state": layer.pool, "initial_state_indices": layer.slots}
    return lambda: step(q, k, v, None, layer.a_log, a, layer.dt_bias, b, **where)[0][:, 0]


def flashinfer_kda_step(layer: Layer) -> Call:
    step = import_flashinfer("kda_decode").recurrent_kda
    inputs = [x.bfloat16() for x in layer.ready()]
    where = {"cu_seqlens": layer.offsets, "ssm_state_indices": layer.slots}
    return lambda: step(*inputs, initial_state=layer.pool, **where)[0][0]


def flashinfer_gdn_prefill(layer: Layer) -> Call:
    prefill = import_flashinfer("gdn_prefill").chunk_gated_delta_rule
    inputs = layer.q, layer.k, layer.v, layer.g.exp(), layer.strength
    where = {"initial_state": layer.pool[1:], "cu_seqlens": layer.offsets}
    return lambda: prefill(*inputs, output_final_state=True, max_seqlen=layer.length, **where)[0]


def vllm_mamba_step(layer: Layer) -> Call:
    from vllm.model_executor.layers.mamba.ops.mamba_ssm import selective_state_update

    out, shape = torch.empty_like(layer.v), layer.pool.shape[1:]
    rates, zeros = -layer.a_log.exp()[:, None, None], layer.dt_bias[:, None].expand(shape[:2])
    inputs = layer.v, layer.a[..., None].expand_as(out), rates.expand(shape), layer.k, layer.q

    def call() -> Tensor:
        selective_state_update(
            layer.pool,
            *inputs,
            zeros,
            zeros,
            dt_softplus=True,
            state_batch_indices=layer.slots,
            out=out,
        )
        return out

    return call


def vllm_mamba_prefill(layer: Layer) -> Call:
    from vllm.model_executor.layers.mamba.ops.ssd_combined import mamba_chunk_scan_combined_varlen
    from vllm.v1.attention.backends.mamba2_attn import compute_varlen_chunk_metadata

    size, out = 128, torch.empty_like(layer.v)  # Nemotron's chunks
    chunks, last_chunks, owners = compute_varlen_chunk_metadata(layer.offsets, size)
    inputs = layer.v, layer.a, -layer.a_log.exp(), layer.k, layer.q, size, layer.offsets

    def call() -> Tensor:
        mamba_chunk_scan_combined_varlen(
            *inputs,
            chunks,
            last_chunks,
            owners,
            out,
            initial_states=layer.pool[1:],
            state_dtype=layer.pool.dtype,
            dt_softplus=True,
        )
        return out

    return call


GDN = "chunk_gated_delta_rule"
VALUES_FIRST: dict[str, Any] = {"state_v_first": True}

# By the rule, and whether it is a decode.
PEERS: dict[tuple[str, bool], dict[str, Callable[[Layer], Call]]] = {
    ("gdn", True): {"vLLM Triton": vllm_gdn_step, "FlashInfer": flashinfer_gdn_step},
    ("kda", True): {"vLLM Triton": vllm_kda_step, "FlashInfer": flashinfer_kda_step},
    ("mamba2", True): {"vLLM Triton": vllm_mamba_step},
    ("gdn", False): {
        "vLLM Triton": partial(chunked, IN_VLLM, GDN),
        "FLA": partial(chunked, "fla.ops.gated_delta_rule", GDN, **VALUES_FIRST),
        "FlashQLA": partial(chunked, "flash_qla", GDN, **VALUES_FIRST),
        "FlashInfer": flashinfer_gdn_prefill,
    },
    ("kda", False): {
        "vLLM Triton": partial(chunked, f"{IN_VLLM}.kda", "chunk_kda"),
        "FLA": partial(chunked, "fla.ops.kda", "chunk_kda", **VALUES_FIRST),
    },
    ("mamba2", False): {"vLLM Triton": vllm_mamba_prefill},
}


def _time(peer: Callable[[Layer], Call], request: dict[str, Any], size: int) -> dict[str, Any]:
    """Peers write over their inputs, so each gets its own."""
    layers = [Layer(request) for _ in range(min(copies_for(size), 128))]
    for layer in layers:  # or peers would plan again, on the host, while a graph is captured
        layer.offsets = layers[0].offsets
    wanted = layers[0].expected()

    def error_of(out: Tensor) -> float:
        errors = (out[: len(wanted)] - wanted).flatten(1).norm(dim=1)
        return float((errors / wanted.flatten(1).norm(dim=1)).max())

    return measure(lambda: [peer(layer) for layer in layers], error_of)


def time_peers(request: dict[str, Any], size: int, wanted: str) -> dict[str, dict[str, Any]]:
    """As in attention.py."""
    peers = named(PEERS[request["rule"], request["q_len"] == 1], wanted)
    return {name: _time(peer, request, size) for name, peer in peers.items()}
