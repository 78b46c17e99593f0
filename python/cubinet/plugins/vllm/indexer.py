"""vLLM's generic DeepSeek models, with cubinet's indexer. Importing this changes them.

Newer releases would run models of their own on NVIDIA's GPUs, which call DeepGEMM directly.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.models import deepseek_v2
from vllm.model_executor.models.deepseek_mtp import DeepSeekMTP
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend

from cubinet.plugins.operators import select_keys, write_rows
from cubinet.plugins.vllm import INDEXER_OP, sparse, steps
from cubinet.plugins.vllm.common import Support

_MOST_WORKSPACE_BYTES = 1 << 30


class _Backend(DeepseekV32IndexerBackend):
    get_supported_kernel_block_sizes = staticmethod(Support.get_supported_kernel_block_sizes)

    @staticmethod
    def get_name() -> str:
        return "CUBINET_INDEXER"

    @staticmethod
    def get_builder_cls() -> type:
        return steps.StepBuilder

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False


def _index(
    q: Tensor, k: Tensor, weights: Tensor, lists: Tensor, name: str, context: int, ue8m0: bool
) -> None:
    forward = get_forward_context()
    if not isinstance(forward.attn_metadata, dict):
        # vLLM is measuring the memory that a step needs, so this stands for the workspaces.
        needed = 4 * len(q) * (context + lists.shape[1])
        q.new_empty(min(needed, _MOST_WORKSPACE_BYTES), dtype=torch.uint8)
        return
    step, cache = forward.attn_metadata[name], forward.no_compile_layers[name].kv_cache
    tokens = step.num_actual_tokens
    write_rows(k[:tokens], cache, step.slot_mapping[:tokens], powers_of_two=ue8m0)
    select_keys(
        q[:tokens],
        cache,
        lists.shape[1],
        weights=weights[:tokens].float(),
        out=lists[:tokens],
        **sparse.requests_of(step),
    )


_index_op = torch.library.custom_op(INDEXER_OP, _index, mutates_args=["lists"])


class _Indexer(torch.nn.Module):
    def __init__(
        self,
        k_cache: Any,
        quant_block_size: int,
        scale_fmt: str | None,
        topk_tokens: int,
        head_dim: int,
        max_model_len: int,
        max_total_seq_len: int,
        topk_indices_buffer: Tensor,
    ) -> None:
        super().__init__()
        self.topk_indices_buffer = topk_indices_buffer
        self._layer = k_cache.prefix, max_model_len, scale_fmt is not None

    def forward(self, hidden_states: Tensor, q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
        _index_op(q, k, weights, self.topk_indices_buffer, *self._layer)
        return self.topk_indices_buffer


deepseek_v2.SparseAttnIndexer = _Indexer
deepseek_v2.DeepseekV32IndexerBackend = _Backend

DeepseekV32ForCausalLM = deepseek_v2.DeepseekV3ForCausalLM
GlmMoeDsaForCausalLM = deepseek_v2.GlmMoeDsaForCausalLM
DeepseekV32MTPModel = DeepSeekMTP
