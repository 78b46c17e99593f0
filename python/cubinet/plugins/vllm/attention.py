"""vLLM's back end for every attention but MLA."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_dcp_group
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionType
from vllm.v1.attention.backends import utils

from cubinet.masks import mixed_causal_options, window_options
from cubinet.plugins.operators import attention, cache_write, merge
from cubinet.plugins.support import refuse
from cubinet.plugins.vllm.common import Support, holds_e4m3
from cubinet.plugins.vllm.steps import Step, StepBuilder


def _yes(*arguments: Any) -> bool:
    return True


class Backend(Support, AttentionBackend):
    forward_includes_kv_cache_update = False

    supports_attn_type = classmethod(_yes)
    supports_head_size_v = classmethod(_yes)
    supports_mm_prefix = classmethod(_yes)
    supports_non_causal = classmethod(_yes)
    supports_per_head_quant_scales = classmethod(_yes)
    supports_sink = classmethod(_yes)
    supports_sliding_window = classmethod(_yes)

    @staticmethod
    def get_impl_cls() -> type:
        return Implementation

    @staticmethod
    def get_builder_cls() -> type:
        return StepBuilder

    # Older releases ask these two for the cache's layout, which is then FlashAttention's.

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        if utils.get_kv_cache_layout() == "HND":
            return (1, 2, 0, 3, 4) if include_num_layers_dimension else (0, 1, 2, 3)
        return (1, 0, 3, 2, 4) if include_num_layers_dimension else (0, 2, 1, 3)


def _reduction_over_ranks(config: Any) -> Any:
    """vLLM's own, from each rank's partial result for all heads to the whole for its heads."""
    from vllm.v1.attention.backends import flash_attn

    if config.parallel_config.dcp_comm_backend == "a2a":
        return flash_attn.dcp_a2a_lse_reduce
    return flash_attn.cp_lse_ag_out_rs


class Implementation(AttentionImpl):
    can_return_lse_for_decode = True
    supports_dcp = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        if given := [name for name, value in others.items() if value is not None]:
            raise refuse("this attention", f"the model asks for {', '.join(given)}", "linear")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.sinks = head_size, float(scale), sinks
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self._has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._is_quantised = holds_e4m3(kv_cache_dtype)
        self._caches: tuple[Tensor, ...] = (torch.empty(0),)
        self._reach = -1 if sliding_window is None else sliding_window - 1

        scores: dict[str, Any] = {"softmax_scale": self.scale, "soft_cap": logits_soft_cap or 0.0}
        if envs.VLLM_BATCH_INVARIANT:
            scores["chunk_invariant"] = True
        if alibi_slopes is not None:
            device = current_platform.device_type
            scores["alibi_slopes"] = torch.tensor(alibi_slopes, dtype=torch.float32, device=device)
            scores["symmetric_alibi"] = True
        self._scores = scores
        self._causal = scores | window_options(self._reach, 0)
        self._both_ways = scores | window_options(self._reach, self._reach)
        if self.dcp_world_size > 1:
            config = get_current_vllm_config()
            has_positions = alibi_slopes is not None or sliding_window is not None
            if has_positions or config.model_config.is_mm_prefix_lm or kv_sharing_target_layer_name:
                reason = "it has ALiBi, a sliding window, spans or another layer's cache"
                raise refuse("this attention with context parallelism", reason, "linear")
            self._reduce = _reduction_over_ranks(config)

    def _split(self, kv_cache: Tensor) -> tuple[Tensor, ...]:
        """K and V, in whatever layout the strides of [pages, heads, tokens, channels] give."""
        if self._caches[0] is not kv_cache:
            rows = kv_cache.view(torch.float8_e4m3fn) if self._is_quantised else kv_cache
            self._caches = kv_cache, *rows.transpose(1, 2).tensor_split([self.head_size], -1)
        return self._caches[1:]

    def _scales(self, layer: Any) -> dict[str, Any]:
        return (
            {"k_scales": layer._k_scale, "v_scales": layer._v_scale} if self._is_quantised else {}
        )

    def _masks(self, layer: Any, step: Step) -> dict[str, Any]:
        if step.causal is False:
            return self._both_ways
        if step.causal is not True:
            return self._scores | mixed_causal_options(step.causal, self._reach, self._reach)
        if not step.spans or not layer.use_mm_prefix:
            return self._causal
        window = self._causal["window"] if layer.mm_prefix_clamp_sliding_window else 0
        return self._causal | step.spans | {"span_window": window}

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self._has_cache and kv_cache.numel() != 0:
            caches, scales = self._split(kv_cache), self._scales(layer)
            if slot_mapping.shape[0] > key.shape[0]:
                slot_mapping = slot_mapping[: key.shape[0]]
            cache_write(None, key, value, *caches, slots=slot_mapping, **scales)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("cubinet's back end offers no fused output quantisation")
        if (step := attn_metadata) is None:  # vLLM is measuring its memory
            return output.fill_(0)
        tokens, out = step.num_actual_tokens, output
        if query.shape[0] != tokens:
            query, out = query[:tokens], output[:tokens]
        if not self._has_cache:
            self._attend_new(query, key, value, step, out=out, **self._both_ways)
        elif step.context_lens is not None:
            self._attend_over_ranks(layer, query, key, value, kv_cache, step, out)
        else:
            masks = self._masks(layer, step)
            self._attend_cache(
                layer, query, kv_cache, step, step.seq_lens, out=out, sinks=self.sinks, **masks
            )
        return output

    def _attend_new(
        self, query: Tensor, key: Tensor, value: Tensor, step: Step, **options: Any
    ) -> Any:
        offsets, most = step.query_start_loc, step.max_query_len
        return attention(
            query,
            key,
            value,
            q_offsets=offsets,
            kv_offsets=offsets,
            max_q_len=most,
            max_kv_len=most,
            sinks=self.sinks,
            **options,
        )

    def _attend_cache(
        self,
        layer: Any,
        query: Tensor,
        kv_cache: Tensor,
        step: Step,
        lengths: Tensor,
        **options: Any,
    ) -> Any:
        offsets = None if step.has_single_queries else step.query_start_loc
        keys, values = self._split(kv_cache)
        return attention(
            query,
            keys,
            values,
            lengths,
            step.block_table,
            q_offsets=offsets,
            max_q_len=step.max_query_len,
            max_kv_len=step.max_seq_len,
            **self._scales(layer),
            **options,
        )

    def _attend_over_ranks(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        step: Step,
        out: Tensor,
    ) -> None:
        """Each rank has a part of the earlier keys, and all the new ones of its own heads."""
        group = get_dcp_group()
        every_head = group.all_gather(query.contiguous(), dim=1)
        part = self._attend_cache(
            layer, every_head, kv_cache, step, step.context_lens, return_lse=True, **self._scores
        )
        earlier, earlier_lse = self._reduce(*part, group, return_lse=True)
        new, new_lse = self._attend_new(
            query, key, value, step, return_lse=True, **self._masks(layer, step)
        )
        merge([earlier, new], [earlier_lse, new_lse], out=out)
