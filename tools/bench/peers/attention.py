"""Attention: XQA, the decode and paged prefill of FlashInfer, and cuDNN through PyTorch.

As in cubinet's own benchmark, pages are shuffled and token-major, data is random, and one call
never overlaps the next. FlashInfer's host planning step is not timed.
"""

import math
from collections.abc import Sequence
from fnmatch import fnmatch
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.timing import Call, copies_for, import_flashinfer, measure

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn}
WORKSPACE_BYTES = 256 << 20


def integers(values: Sequence[int]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


class Batch:
    """One request's shape, with several copies of its queries and cache behind one page table."""

    def __init__(self, request: dict[str, Any], copies: int) -> None:
        self.lengths: list[int] = request["lengths"]
        self.q_heads, self.kv_heads = request["q_heads"], request["kv_heads"]
        self.head_dim = request["head_dim"]
        self.page_size, self.q_len = request["page_size"], request["q_len"]
        self.dtype, self.kv_dtype = DTYPES[request["dtype"]], DTYPES[request["kv_dtype"]]
        self.page_counts = [math.ceil(length / self.page_size) for length in self.lengths]
        pages = sum(self.page_counts)
        self.page_ids = torch.randperm(pages, dtype=torch.int32, device="cuda")
        self.table = torch.nn.utils.rnn.pad_sequence(
            list(self.page_ids.split(self.page_counts)), batch_first=True
        )
        pool = (pages, self.page_size, self.kv_heads, self.head_dim)
        queries = (len(self.lengths) * self.q_len, self.q_heads, self.head_dim)
        self.copies = [
            (self.noise(queries), *(self.noise(pool).to(self.kv_dtype) for _ in "kv"))
            for _ in range(copies)
        ]

    def noise(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.randn(shape, dtype=self.dtype, device="cuda")

    def gather(self, pool: torch.Tensor, request: int) -> torch.Tensor:
        """[kv_heads, tokens, head_dim]"""
        pages = pool.view(torch.uint8)[self.table[request].long()].view(pool.dtype)
        return pages.flatten(0, 1)[: self.lengths[request]].transpose(0, 1)

    def plan_arguments(self) -> tuple[Any, ...]:
        """The CSR table and the shape, as FlashInfer's planners take them."""
        return (
            integers([0, *self.page_counts]).cumsum(0, dtype=torch.int32),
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
        offsets = integers(range(len(batch.lengths) + 1)) * batch.q_len
        wrapper.plan(offsets, *batch.plan_arguments(), causal=True, **dtypes)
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


PEERS = {"XQA": xqa, "FlashInfer": flashinfer, "cuDNN (contiguous)": cudnn}


def time_peers(request: dict[str, Any], size: int, wanted: str) -> dict[str, dict[str, Any]]:
    """`request` is as cubinet-check describes it, and `size` the bytes of its cache."""
    peers = {name: peer for name, peer in PEERS.items() if fnmatch(name.lower(), wanted.lower())}
    if not request["plain"] or request["kv_dtype"] not in DTYPES or request["page_size"] == 0:
        reason = "only paged caches of fp16, bf16 or e4m3, without options, are compared"
        return {name: {"reason": reason} for name in peers}
    batch = Batch(request, copies_for(size))
    return {name: measure(partial(peer, batch), batch.error_of) for name, peer in peers.items()}
