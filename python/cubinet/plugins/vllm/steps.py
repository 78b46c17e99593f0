"""A step of vLLM, as arguments of `attention`. Nothing is planned on the host."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.distributed.parallel_state import get_dcp_group
from vllm.utils.platform_utils import is_pin_memory_available
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens


@dataclass
class Step:
    """vLLM's wrappers and connectors read the first fields by these names."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    max_seq_len: int
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool | Tensor
    has_single_queries: bool  # row r is request r, so the kernels need no offsets
    spans: dict[str, Tensor] = field(default_factory=dict)
    context_lens: Tensor | None = None  # this rank's keys before the new ones


class _Spans:
    """The spans that hold a step's queries, at addresses that a CUDA graph may keep."""

    def __init__(self, requests: int, tokens: int, device: torch.device) -> None:
        self._offsets = torch.zeros(requests + 1, dtype=torch.int32, device=device)
        self._spans = torch.zeros((tokens, 2), dtype=torch.int32, device=device)
        self._is_empty = True

    def update(self, common: Any) -> dict[str, Tensor]:
        offsets, spans = [0], []
        if ranges := common.mm_req_doc_ranges:
            ends = common.seq_lens_cpu_upper_bound.tolist()
            for request, queries in enumerate(common.query_start_loc_cpu.diff().tolist()):
                for first, last in ranges.get(request) or ():
                    if first < last and ends[request] - queries <= last and first < ends[request]:
                        spans.append((first, last + 1))
                offsets.append(len(spans))
        if spans:
            offsets += offsets[-1:] * (len(self._offsets) - len(offsets))
            for target, items in ((self._offsets, offsets), (self._spans, spans)):
                pinned = is_pin_memory_available()
                source = torch.tensor(items, dtype=torch.int32, device="cpu", pin_memory=pinned)
                target[: len(items)].copy_(source, non_blocking=True)
        elif not self._is_empty:
            self._offsets.zero_()
        self._is_empty = not spans
        return {"spans": self._spans, "span_offsets": self._offsets[: common.num_reqs + 1]}


class StepBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        tokens = vllm_config.scheduler_config.max_num_batched_tokens
        # Padding for a graph may add a request for each token.
        requests = max(tokens, vllm_config.scheduler_config.max_num_seqs)
        has_spans = vllm_config.model_config.is_mm_prefix_lm
        self._spans = _Spans(requests, tokens, device) if has_spans else None
        self._context_lens = None
        if vllm_config.parallel_config.decode_context_parallel_size > 1:
            self._context_lens = torch.zeros(requests, dtype=torch.int32, device=device)

    def _replays_any_batch(self) -> bool:
        mode = self.vllm_config.compilation_config.cudagraph_mode
        return mode is not None and mode.mixed_mode() == CUDAGraphMode.FULL

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        common = common_attn_metadata
        tokens, requests = common.num_actual_tokens, common.num_reqs
        step = Step(
            tokens,
            common.max_query_len,
            common.query_start_loc,
            common.max_seq_len,
            common.seq_lens,
            common.block_table_tensor,
            common.slot_mapping,
            common.causal,
            # vLLM schedules no request without a token, and pads at the end, with no keys.
            has_single_queries=common.max_query_len == 1
            and tokens == requests
            and not self._replays_any_batch(),
        )
        if self._spans is not None and common.causal is True:
            step.spans = self._spans.update(common)
        if self._context_lens is not None:
            group, parallel = get_dcp_group(), self.vllm_config.parallel_config
            step.context_lens = self._context_lens[:requests].copy_(
                get_dcp_local_seq_lens(
                    common.seq_lens - common.query_start_loc.diff(),
                    group.world_size,
                    group.rank_in_group,
                    parallel.cp_kv_cache_interleave_size,
                )
            )
        return step

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Step:
        """The bounds must cover every replay, whatever batch vLLM has made up for the capture."""
        step = self.build(0, common_attn_metadata)
        step.max_seq_len = 0
        if self._replays_any_batch():
            step.max_query_len = step.num_actual_tokens
        return step
