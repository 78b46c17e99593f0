"""vLLM's back end for sparse MLA. All tokens take the absorbed form, over the indexer's lists."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import MLAAttentionImpl

from cubinet.ops._attention import takes_split_queries
from cubinet.ops._lists import SCALED_ROWS
from cubinet.plugins.operators import attention, write_rows
from cubinet.plugins.support import refuse
from cubinet.plugins.vllm import SPARSE_MODELS, mla, steps

_ROW_BYTES = 656


def requests_of(step: steps.Step) -> dict[str, Any]:
    """Arguments of `attention` and of `select_keys`."""
    requests = {
        "kv_lens": step.seq_lens,
        "page_table": step.block_table,
        "max_kv_len": step.max_seq_len,
    }
    if step.has_single_queries:
        return requests
    return requests | {"q_offsets": step.query_start_loc, "max_q_len": step.max_query_len}


class Backend(mla.Backend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        *mla.Backend.supported_kv_cache_dtypes,
        SCALED_ROWS,
    ]

    @staticmethod
    def get_impl_cls() -> type:
        return Implementation

    @staticmethod
    def get_builder_cls() -> type:
        return StepBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return num_blocks, block_size, _ROW_BYTES if cache_dtype_str == SCALED_ROWS else head_size


class StepBuilder(steps.StepBuilder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> steps.Step:
        step: Any = super().build(common_prefix_len, common_attn_metadata, fast_build)
        step.num_decodes, step.num_prefills = len(step.seq_lens), 0
        step.num_decode_tokens, step.decode, step.prefill = step.num_actual_tokens, None, None
        return step  # type: ignore[no-any-return]


def _refusal(layer: dict[str, Any]) -> str | None:
    config = get_current_vllm_config()
    parallel, model = config.parallel_config, config.model_config
    if model.architecture not in SPARSE_MODELS:
        return f"the model is {model.architecture}; accepted: {', '.join(SPARSE_MODELS)}"
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        return "the arguments ask for context parallelism"
    fits_rows = model.dtype == torch.bfloat16 and takes_split_queries(
        layer["head_size"], layer["kv_lora_rank"]
    )
    if layer["kv_cache_dtype"] == SCALED_ROWS and not fits_rows:
        return f"{SCALED_ROWS} needs bfloat16, and a latent of 512 + 64 channels"
    return None


class Implementation(mla.LatentCache, MLAAttentionImpl):
    is_sparse = True
    supports_dense_mha_prefill = False
    supports_quant_query_input = False

    def __init__(self, **layer: Any) -> None:
        mla.refuse_options(layer)
        if reason := _refusal(layer):
            raise refuse("this sparse MLA", reason, "linear")
        for name in ("num_heads", "head_size", "scale", "kv_cache_dtype", "kv_lora_rank"):
            setattr(self, name, layer[name])
        self.topk_indices_buffer = layer["topk_indices_buffer"]

    def record_logical_topk_ready(self) -> None:
        """The lists are made on the same stream."""

    def _cache(self, kv_cache: Tensor, scale: Tensor) -> dict[str, Any]:
        rows = {"kv_dtype": SCALED_ROWS} if self.kv_cache_dtype == SCALED_ROWS else {}
        return super()._cache(kv_cache, scale) | rows

    def _store(self, latent: Tensor, k_pe: Tensor, slots: Tensor, cache: dict[str, Any]) -> None:
        if self.kv_cache_dtype == SCALED_ROWS:
            write_rows(latent[: len(slots), 0], cache["k"], slots, x_rope=k_pe[: len(slots), 0])
        else:
            super()._store(latent, k_pe, slots, cache)

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Any, None]:
        queries = self._queries(q)
        out = attention(
            selected=self.topk_indices_buffer[: len(queries["q"])],
            softmax_scale=self.scale,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            **queries,
            **self._cache(kv_c_and_k_pe_cache, layer._k_scale),
            **requests_of(attn_metadata),
        )
        return out, None
