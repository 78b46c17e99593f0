"""Attention: FlashAttention-3 from vLLM, XQA and FlashInfer, and cuDNN through PyTorch.

As in cubinet's own benchmark, pages are shuffled and token-major, data is random, and one call
never overlaps the next. Planning that a model's layers share is not timed.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.timing import Call, copies_for, import_flashinfer, measure, named

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn}
WORKSPACE_BYTES = 256 << 20


def integers(values: Sequence[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


class Pages:
    """The lengths and the shuffled page table of a request that cubinet-check describes."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.lengths: list[int] = request["lengths"]
        self.q_heads, self.kv_heads = request["q_heads"], request["kv_heads"]
        self.page_size, self.q_len = request["page_size"], request["q_len"]
        self.dtype, self.kv_dtype = DTYPES[request["dtype"]], DTYPES[request["kv_dtype"]]
        self.page_counts = [math.ceil(length / self.page_size) for length in self.lengths]
        self.page_ids = torch.randperm(sum(self.page_counts), dtype=torch.int32, device="cuda")
        self.table = torch.nn.utils.rnn.pad_sequence(
            list(self.page_ids.split(self.page_counts)), batch_first=True
        )
        self.q_offsets = integers(range(len(self.lengths) + 1)) * self.q_len
        self.page_offsets = integers([0, *self.page_counts]).cumsum(0, dtype=torch.int32)

    def noise(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self.dtype, device="cuda")

    def flash_attention(self, head_dim: int, head_dim_v: int) -> Callable[..., torch.Tensor]:
        """FlashAttention-3 on this batch, with its schedule made. It still needs q, k and v."""
        from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

        lengths = integers(self.lengths)
        shared = {
            "max_seqlen_q": self.q_len,
            "max_seqlen_k": max(self.lengths),
            "cu_seqlens_q": self.q_offsets,
            "causal": True,
        }
        schedule = get_scheduler_metadata(
            batch_size=len(self.lengths),
            num_heads_q=self.q_heads,
            num_heads_kv=self.kv_heads,
            headdim=head_dim,
            headdim_v=head_dim_v,
            cache_seqlens=lengths,
            qkv_dtype=self.kv_dtype,
            page_size=self.page_size,
            **shared,
        )
        return partial(
            flash_attn_varlen_func,
            seqused_k=lengths,
            block_table=self.table,
            scheduler_metadata=schedule,
            fa_version=3,
            **shared,
        )


class Batch(Pages):
    """Several copies of the queries and the cache, behind one page table."""

    def __init__(self, request: dict[str, Any], copies: int) -> None:
        super().__init__(request)
        self.head_dim = request["head_dim"]
        pool = (len(self.page_ids), self.page_size, self.kv_heads, self.head_dim)
        queries = (len(self.lengths) * self.q_len, self.q_heads, self.head_dim)
        self.copies = [
            (self.noise(*queries), *(self.noise(*pool).to(self.kv_dtype) for _ in "kv"))
            for _ in range(copies)
        ]

    def gather(self, pool: torch.Tensor, request: int) -> torch.Tensor:
        """[kv_heads, tokens, head_dim]"""
        pages = pool.view(torch.uint8)[self.table[request].long()].view(pool.dtype)
        return pages.flatten(0, 1)[: self.lengths[request]].transpose(0, 1)

    def plan_arguments(self) -> tuple[Any, ...]:
        """The CSR table and the shape, as FlashInfer's planners take them."""
        return (
            self.page_offsets,
            self.page_ids,
            integers([(length - 1) % self.page_size + 1 for length in self.lengths]),
            self.q_heads,
            self.kv_heads,
            self.head_dim,
            self.page_size,
        )

    def error_of(self, out: torch.Tensor) -> float:
        """Against fp64, over the first copy's first and last queries."""
        q, k, v = self.copies[0]
        out = out.reshape(q.shape)
        errors = []
        for end, hidden in ((0, self.q_len - 1), (-1, 0)):
            seen = self.lengths[end] - hidden
            keys, values = (self.gather(pool, end)[:, :seen].double() for pool in (k, v))
            rows = q[end].double().view(self.kv_heads, -1, self.head_dim)
            expected = (rows @ keys.mT / math.sqrt(self.head_dim)).softmax(-1) @ values
            difference = out[end].double().reshape(expected.shape) - expected
            errors.append((difference.norm(dim=-1) / expected.norm(dim=-1)).max())
        return float(torch.stack(errors).max())


def flash_attention(batch: Batch) -> list[Call]:
    """Over an e4m3 cache it takes e4m3 queries, whose quantisation is not timed."""
    call = batch.flash_attention(batch.head_dim, batch.head_dim)
    return [
        partial(call, q.to(batch.kv_dtype), k, v, out=torch.empty_like(q))
        for q, k, v in batch.copies
    ]


def xqa(batch: Batch) -> list[Call]:
    if batch.q_len > 1:
        raise NotImplementedError("it is timed with one query only")
    call = partial(
        import_flashinfer("decode").xqa_batch_decode_with_kv_cache,
        workspace_buffer=torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda"),
        block_tables=batch.table,
        seq_lens=integers(batch.lengths),
        max_seq_len=max(batch.lengths),
        bmm1_scale=1 / math.sqrt(batch.head_dim),
        enable_pdl=False,
    )
    return [partial(call, q, (k, v), out=torch.empty_like(q)) for q, k, v in batch.copies]


def flashinfer(batch: Batch) -> list[Call]:
    workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
    dtypes = {"q_data_type": batch.dtype, "kv_data_type": batch.kv_dtype}
    if batch.q_len == 1:
        wrapper = import_flashinfer("decode").BatchDecodeWithPagedKVCacheWrapper(
            workspace, "NHD", use_tensor_cores=True, backend="fa2"
        )
        wrapper.plan(*batch.plan_arguments(), **dtypes)
    else:
        wrapper = import_flashinfer("prefill").BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")
        wrapper.plan(batch.q_offsets, *batch.plan_arguments(), causal=True, **dtypes)
    return [
        partial(wrapper.run, q, (k, v), out=torch.empty_like(q), enable_pdl=False)
        for q, k, v in batch.copies
    ]


def cudnn(batch: Batch) -> list[Call]:
    if batch.kv_dtype != batch.dtype or len(set(batch.lengths)) > 1:
        raise NotImplementedError("PyTorch passes it only 16-bit caches of equal lengths")
    if batch.q_len not in (1, batch.lengths[0]):
        raise NotImplementedError("PyTorch passes it no causal mask over a prefix")

    def contiguous(pool: torch.Tensor) -> torch.Tensor:
        return torch.stack([batch.gather(pool, i) for i in range(len(batch.lengths))])

    def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        by_head = q.unflatten(0, (-1, batch.q_len)).transpose(1, 2)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                by_head, k, v, is_causal=batch.q_len > 1, enable_gqa=True
            ).transpose(1, 2)

    return [partial(call, q, contiguous(k), contiguous(v)) for q, k, v in batch.copies]


PEERS = {"FA3": flash_attention, "XQA": xqa, "FlashInfer": flashinfer, "cuDNN (contiguous)": cudnn}


def time_peers(request: dict[str, Any], size: int, wanted: str) -> dict[str, dict[str, Any]]:
    """`request` is as cubinet-check describes it, and `size` the bytes of its cache."""
    peers = named(PEERS, wanted)
    if not request["plain"] or request["kv_dtype"] not in DTYPES or request["page_size"] == 0:
        reason = "only paged caches of fp16, bf16 or e4m3, without options, are compared"
        return {name: {"reason": reason} for name in peers}
    batch = Batch(request, copies_for(size))
    return {name: measure(partial(peer, batch), batch.error_of) for name, peer in peers.items()}
