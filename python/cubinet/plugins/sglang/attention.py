"""SGLang's attention back end, for dense attention and MLA.

The kernels read SGLang's own table of slots in place, as pages of one token. So a decode step needs
no preparation, and a CUDA graph keeps the addresses of SGLang's input buffers.
"""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.kv.alloc.runner_ids import IdSpaceKind
from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from cubinet.masks import window_options
from cubinet.ops._attention import takes_split_queries
from cubinet.ops._operator import device_facts
from cubinet.plugins.operators import attention, cache_write
from cubinet.plugins.sglang import NAME
from cubinet.plugins.support import attention_refusal, refuse

# Their images attend both ways, by masks that the models hand only to back ends that they know.
_MASKED_IMAGES = ("Gemma3ForConditionalGeneration", "Gemma4")

# SGLang then passes MLA's rotary channels apart, and joins nothing for us.
FORWARD_ABSORB_CORE_ATTENTION_BACKENDS.append(NAME)


def _engine_refusal(runner: Any) -> str | None:
    model, parallel = runner.model_config, get_parallel()
    architecture = model.hf_config.architectures[0]
    reasons = {
        "speculative decoding": not runner.spec_algorithm.is_none(),
        "an encoder-decoder model": model.is_encoder_decoder,
        "images that attend both ways": model.is_multimodal
        and architecture.startswith(_MASKED_IMAGES),
        "sparse attention": hasattr(model.hf_text_config, "index_topk"),
        "a diffusion model": runner.server_args.dllm_algorithm is not None,
        "context parallelism": parallel.dcp_enabled or parallel.attn_cp_size > 1,
        "unified memory": runner.runner_ids.is_translating,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class Backend(AttentionBackend):
    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, is_invariant: bool) -> None:
        super().__init__()
        if reason := _engine_refusal(runner):
            raise refuse("this attention", f"it has {reason}", "linear")
        self.token_to_kv_pool, self.runner_ids = runner.token_to_kv_pool, runner.runner_ids
        self.req_to_token_pool = runner.req_to_token_pool
        self._is_latent, self._is_invariant = runner.use_mla_backend, is_invariant
        self._latent_rank = runner.model_config.kv_lora_rank if self._is_latent else 0
        self._chunk = runner.attention_chunk_size or 0
        self._window_reach = -1  # of the layers in the pool that keeps only a window
        self._queries: dict[str, Any] = {}
        self._requests: dict[bool, dict[str, Any]] = {}  # for the whole pool, and for that one
        self._window_slots: Tensor | None = None
        for layer in runner.model.modules():
            if isinstance(layer, RadixAttention):
                self._admit(layer, runner.dtype)

    def _admit(self, layer: Any, dtype: torch.dtype) -> None:
        stored = self.kv_layers.layer(layer.layer_id)
        keys = stored.key()
        reason = attention_refusal(
            device_facts(keys.device.index or 0).sm,
            dtype,
            keys.dtype,
            layer.qk_head_dim,
            layer.v_head_dim,
            self._reads_latents(layer),
        )
        if keys.dim() != 3:
            reason = f"its KV cache has the shape {list(keys.shape)}; accepted: [slots, heads, D]"
        if layer.xai_temperature_len > 0 or layer.pos_encoding_mode != "NONE" or layer.out_dtype:
            reason = "it asks for a temperature, a position encoding or an output type of its own"
        if layer.is_cross_attention or layer.window_anchor_at_start:
            reason = "it has cross attention or an anchored window"
        if reason:
            raise refuse(f"the attention of layer {layer.layer_id}", reason, "linear")
        if not stored.owner:
            self._window_reach = max(self._window_reach, self._chunk or layer.sliding_window_size)

    def _reads_latents(self, layer: Any) -> bool:
        """An MLA model also has a layer for a prefill with its keys and values expanded."""
        return bool(
            self._is_latent and layer.tp_k_head_num == 1 and layer.v_head_dim == self._latent_rank
        )

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """There is none."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        batch, self._queries = forward_batch, {}
        if batch.forward_mode.is_idle():
            return
        if not batch.forward_mode.is_decode():
            ends = batch.extend_seq_lens.cumsum(0, dtype=torch.int32)
            self._queries = {
                "q_offsets": torch.nn.functional.pad(ends, (1, 0)),
                "max_q_len": max(batch.extend_seq_lens_cpu),
            }
        self._requests[True] = {
            "kv_lens": batch.seq_lens,
            "page_table": self.req_to_token_pool.req_to_token,
            "page_table_rows": batch.req_pool_indices,
        }
        if self._queries and batch.seq_lens_cpu is not None:
            self._requests[True]["max_kv_len"] = int(batch.seq_lens_cpu.max())
        if self._window_reach >= 0:
            self._find_window_slots(batch)

    def _find_window_slots(self, batch: Any) -> None:
        """That pool has slots of its own, so its table is made anew, for the keys in reach."""
        table = self.req_to_token_pool.req_to_token
        known = batch.seq_lens - (batch.extend_seq_lens if self._queries else 1)
        first = (
            known - known % self._chunk
            if self._chunk
            else (known - self._window_reach).clamp(min=0)
        )
        width = min(self._window_reach + self._queries.get("max_q_len", 1), table.shape[1])
        keys = (first[:, None] + torch.arange(width, device=table.device)).clamp(
            max=table.shape[1] - 1
        )
        slots = table[batch.req_pool_indices[:, None], keys]
        self._requests[False] = {
            "kv_lens": batch.seq_lens - first,
            "page_table": self.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots).int(),
        }
        self._window_slots = self.runner_ids.ids_in(
            IdSpaceKind.SLIDING_WINDOW, batch.out_cache_loc
        ).long()

    def _masks(self, layer: Any) -> dict[str, Any]:
        is_causal = layer.attn_type == AttentionType.DECODER
        if self._chunk and layer.use_irope:
            return {"chunk": self._chunk}
        reach = layer.sliding_window_size
        return window_options(reach, 0 if is_causal else reach)

    def _cache(self, layer: Any, stored: Any) -> dict[str, Any]:
        keys = stored.key().unsqueeze(1)
        if self._is_latent:
            return {"k": keys, "v": None, "head_dim_v": layer.v_head_dim}
        cache = {"k": keys, "v": stored.value().unsqueeze(1)}
        if keys.dtype == torch.float8_e4m3fn:
            cache |= {"k_scales": layer.k_scale, "v_scales": layer.v_scale}
        return cache

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        q_rope: Tensor | None = None,
        k_rope: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        q = q.reshape(len(q), layer.tp_q_head_num, -1)
        options = {
            "softmax_scale": layer.scaling,
            "soft_cap": layer.logit_cap or 0.0,
            "sinks": sinks,
            "chunk_invariant": self._is_invariant,
            **self._queries,
            **self._masks(layer),
        }
        if self._is_latent and not self._reads_latents(layer):
            # SGLang expands only prompts without a cached prefix, and has stored them itself.
            offsets, most = options["q_offsets"], options["max_q_len"]
            out: Tensor = attention(q, k, v, kv_offsets=offsets, max_kv_len=most, **options)
            return out.flatten(1)

        stored = self.kv_layers.layer(layer.layer_id)
        cache = self._cache(layer, stored)
        if save_kv_cache and k is not None:
            slots = forward_batch.out_cache_loc if stored.owner else self._window_slots
            if self._is_latent:
                k, v = (k, None) if k_rope is None else (k_rope.reshape(len(k), 1, -1), k)
            cache_write(None, k, v, slots=slots, **cache)
        if q_rope is not None:
            q_rope = q_rope.reshape(*q.shape[:2], -1)
            if not takes_split_queries(layer.qk_head_dim, layer.v_head_dim):
                q, q_rope = torch.cat([q, q_rope], -1), None
        out = attention(q, q_rope=q_rope, **cache, **self._requests[stored.owner], **options)
        return out.flatten(1)

    forward_decode = forward_extend
