"""vLLM's back ends for MLA.

vLLM itself absorbs the projections for decode, and expands the cache for a long prefill.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention import mla_attention as base
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from cubinet.ops._attention import takes_split_queries
from cubinet.plugins.operators import attention, cache_write
from cubinet.plugins.support import refuse
from cubinet.plugins.vllm.common import Support, holds_e4m3


class Backend(Support, base.MLACommonBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return Implementation

    @staticmethod
    def get_builder_cls() -> type:
        return StepBuilder

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False


@dataclass
class _Decodes(base.MLACommonDecodeMetadata):
    queries: dict[str, Any]  # arguments of `attention`


class StepBuilder(base.MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = base.QueryLenSupport.VARLEN

    # With DeepSeek's dims, the absorbed form takes fewer operations up to 170 queries.
    reorder_batch_threshold = 128

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        max_seq_len: int,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        dcp_tot_seq_lens_device: Tensor | None,
        max_query_len: int = 0,
    ) -> _Decodes:
        most = int(query_start_loc_cpu.diff().max())
        queries = {"max_kv_len": max_seq_len}
        if most > 1 or num_decode_tokens != len(seq_lens_device):
            queries |= {"q_offsets": query_start_loc_device, "max_q_len": most, "causal": True}
        return _Decodes(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=dcp_tot_seq_lens_device,
            queries=queries,
        )

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Any:
        step = super().build_for_cudagraph_capture(common_attn_metadata)
        step.decode.queries["max_kv_len"] = 0
        return step


def refuse_options(layer: dict[str, Any]) -> None:
    for name in ("alibi_slopes", "sliding_window", "logits_soft_cap", "sinks"):
        if layer.get(name) is not None:
            raise refuse("this MLA", f"the model asks for {name}", "linear")


class LatentCache:
    """What dense and sparse MLA share."""

    head_size: int
    kv_lora_rank: int
    kv_cache_dtype: str

    def _queries(self, q: Tensor | tuple[Tensor, Tensor]) -> dict[str, Any]:
        if not isinstance(q, tuple):
            return {"q": q}
        if takes_split_queries(self.head_size, self.kv_lora_rank):
            return {"q": q[0], "q_rope": q[1]}
        return {"q": torch.cat(q, -1)}

    def _cache(self, kv_cache: Tensor, scale: Tensor) -> dict[str, Any]:
        is_quantised = holds_e4m3(self.kv_cache_dtype)
        rows = kv_cache.view(torch.float8_e4m3fn) if is_quantised else kv_cache
        return {
            "k": rows.unsqueeze(2),
            "v": None,
            "head_dim_v": self.kv_lora_rank,
            "k_scales": scale if is_quantised else None,
        }

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # it is 1
    ) -> None:
        if kv_cache.numel() != 0:
            slots = slot_mapping.flatten()[: len(kv_c_normed)]
            self._store(kv_c_normed.unsqueeze(1), k_pe, slots, self._cache(kv_cache, k_scale))

    def _store(self, latent: Tensor, k_pe: Tensor, slots: Tensor, cache: dict[str, Any]) -> None:
        cache_write(
            None, *((k_pe, latent) if k_pe.shape[-1] else (latent, None)), slots=slots, **cache
        )


class Implementation(LatentCache, base.MLACommonImpl):
    can_return_lse_for_decode = True
    supports_dcp = True

    def __init__(self, **layer: Any) -> None:
        refuse_options(layer)
        super().__init__(**layer)
        self.supports_quant_query_input = False
        self._is_invariant = envs.VLLM_BATCH_INVARIANT

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        decodes = attn_metadata.decode
        result = attention(
            kv_lens=decodes.seq_lens,
            page_table=decodes.block_table,
            softmax_scale=self.scale,
            chunk_invariant=self._is_invariant,
            return_lse=self.need_to_return_lse_for_decode,
            **self._queries(q),
            **self._cache(kv_c_and_k_pe_cache, layer._k_scale),
            **decodes.queries,
        )
        return result if self.need_to_return_lse_for_decode else (result, None)


class PrefillBackend(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def supports_out(self) -> bool:
        return True

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, with_lse: bool, **requests: Any) -> Any:
        """vLLM wants the lse with its heads first."""
        lse = q.new_empty((q.shape[1], len(q)), dtype=torch.float32) if with_lse else None
        out = attention(
            q,
            k,
            v,
            softmax_scale=self.scale,
            lse=None if lse is None else lse.T,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            **requests,
        )
        return out if lse is None else (out, lse)

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        if output_scale is not None:
            raise NotImplementedError("cubinet's back end offers no fused output quantisation")
        offsets, most = self._prefill_metadata.query_start_loc, self._prefill_metadata.max_query_len
        return self._attend(
            q,
            k,
            v,
            return_softmax_lse,
            q_offsets=offsets,
            kv_offsets=offsets,
            max_q_len=most,
            max_kv_len=most,
            causal=True,
            out=out,
        )

    def run_prefill_context_chunk(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        chunk: Any = None,
        chunk_idx: int = 0,
        out: Tensor | None = None,
    ) -> Any:
        """Older releases number the chunks, and give each all the queries."""
        if chunk is None:
            queries = self._prefill_metadata
            chunks = queries.chunked_context
            kv_offsets, most = chunks.cu_seq_lens[chunk_idx], chunks.max_seq_lens[chunk_idx]
        else:
            queries, kv_offsets, most = chunk, chunk.cu_seq_lens, chunk.max_seq_len
        return self._attend(
            q,
            k,
            v,
            True,
            q_offsets=queries.query_start_loc,
            kv_offsets=kv_offsets,
            max_q_len=queries.max_query_len,
            max_kv_len=most,
            out=out,
        )
