"""vLLM's worker for CPUs, with stand-ins for what else vLLM wants of a GPU."""

import contextlib
from unittest import mock

import torch
from triton.runtime.interpreter import InterpretedFunction
from vllm import _custom_ops
from vllm.model_executor.kernels import linear
from vllm.platforms import current_platform
from vllm.platforms.interface import PlatformEnum
from vllm.v1.worker import cpu_worker
from vllm.v1.worker.cpu import buffer_utils

import cubinet


def _gather(
    src_cache,
    dst,
    block_table,
    cu_seq_lens,
    token_to_seq,
    num_tokens,
    kv_cache_dtype,
    scale,
    seq_starts,
):
    """The cached rows that MLA expands for a prefill."""
    request, page = token_to_seq[:num_tokens].long(), src_cache.shape[1]
    key = torch.arange(num_tokens) - cu_seq_lens[request] + seq_starts[request]
    rows = src_cache[block_table[request, key // page], key % page].float()
    dst[:num_tokens] = rows * (scale if kv_cache_dtype.startswith("fp8") else 1)


def _gather_as_stored(src_cache, dst, block_table, cu_seq_lens, batch_size, seq_starts):
    request = torch.arange(batch_size).repeat_interleave(cu_seq_lens[: batch_size + 1].diff())
    _gather(src_cache, dst, block_table, cu_seq_lens, request, len(request), "auto", 1, seq_starts)


def _topk_softmax(weights, ids, _, logits, renormalize, *others, **named):
    ids[:], weights[:] = cubinet.route(logits, ids.shape[1], normalize=renormalize)


def _unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


def _offer_kernels():
    """A layer picks one of vLLM's kernels when it is made, though cubinet then takes over."""
    for name, table in vars(linear).items():
        if name.startswith("_POSSIBLE_"):
            kernels = [
                kernel
                for kernel in table.get(PlatformEnum.CUDA, ())
                if "Marlin" in kernel.__name__ or "CutlassInt8" in kernel.__name__
            ]
            for kernel in kernels:
                kernel.is_supported = kernel.can_implement = classmethod(lambda *any: (True, None))
            table[PlatformEnum.OOT] = kernels


_offer_kernels()
InterpretedFunction.constexprs = ()  # only a compiled kernel's launcher uses them
_custom_ops.gather_and_maybe_dequant_cache = _gather
_custom_ops.cp_gather_cache = _gather_as_stored
_custom_ops.topk_softmax = _topk_softmax
buffer_utils.is_uva_available = lambda: True
torch.ops._C.init_cpu_memory_env = lambda nodes: None


class Worker(cpu_worker.CPUWorker):
    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()

    def initialize_from_config(self, *arguments):
        with mock.patch.object(current_platform, "is_cpu", lambda: True):  # for a draft's layers
            return super().initialize_from_config(*arguments)

    def execute_model(self, *arguments):
        makers = {name: _unpinned(getattr(torch, name)) for name in ("empty", "zeros")}
        with mock.patch.multiple(torch, **makers):
            return super().execute_model(*arguments)
