"""MLA: FlashMLA and FlashAttention-3 from vLLM, and FlashInfer, on cubinet's cache layout.

The method is that of attention.py.
"""

import math
from functools import partial
from typing import Any

import torch

from bench.peers.attention import DTYPES, WORKSPACE_BYTES, Pages, integers
from bench.timing import Call, copies_for, import_flashinfer, measure, named

LATENT, ROTARY = 512, 64
SCALE = 1 / math.sqrt(LATENT + ROTARY)


def parts(rows: torch.Tensor) -> Any:
    return rows.split([LATENT, ROTARY], dim=-1)


class Batch(Pages):
    """One query for each request, with several copies of those and the cache behind one table."""

    def __init__(self, request: dict[str, Any], copies: int) -> None:
        super().__init__(request)
        self.copies = [
            (
                self.noise(len(self.lengths), self.q_heads, LATENT + ROTARY),
                self.noise(len(self.page_ids), self.page_size, LATENT + ROTARY).to(self.kv_dtype),
            )
            for _ in range(copies)
        ]

    def require_16_bits(self) -> None:
        if self.kv_dtype != self.dtype:
            raise NotImplementedError("it is timed on 16-bit MLA caches only")

    def error_of(self, out: torch.Tensor) -> float:
        """Against fp64, over the first copy's first request."""
        q, pool = self.copies[0]
        pages = pool.view(torch.uint8)[self.page_ids[: self.page_counts[0]].long()]
        keys = pages.view(pool.dtype).flatten(0, 1)[: self.lengths[0]].double()
        expected = (q[0].double() @ keys.T * SCALE).softmax(-1) @ keys[:, :LATENT]
        return float(((out[0].double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def flash_mla(batch: Batch) -> list[Call]:
    """Over an e4m3 cache it takes e4m3 queries. Otherwise its first call makes the schedule."""
    from vllm.v1.attention.ops import flashmla

    lengths = integers(batch.lengths)
    if batch.kv_dtype == batch.dtype:
        attend, schedule, scales = flashmla.flash_mla_with_kvcache, flashmla.get_mla_metadata(), {}
    else:
        attend = flashmla.flash_mla_with_kvcache_fp8
        schedule = flashmla.get_mla_metadata_dense_fp8(lengths, batch.q_heads, 1)
        scales = dict.fromkeys(("descale_q", "descale_k"), torch.ones(1, device="cuda"))

    def call(q: torch.Tensor, pool: torch.Tensor) -> torch.Tensor:
        return attend(q, pool, batch.table, lengths, LATENT, *schedule, SCALE, **scales)[0]

    return [
        partial(call, q[:, None].to(batch.kv_dtype), pool[:, :, None]) for q, pool in batch.copies
    ]


def flash_attention(batch: Batch) -> list[Call]:
    batch.require_16_bits()
    attend = batch.flash_attention(ROTARY, LATENT)

    def call(q: torch.Tensor, pool: torch.Tensor) -> torch.Tensor:
        (q_latent, q_rotary), (latent, rotary) = parts(q), parts(pool[:, :, None])
        return attend(q_rotary, rotary, latent, q_v=q_latent, softmax_scale=SCALE)

    return [partial(call, q, pool) for q, pool in batch.copies]


def flashinfer(batch: Batch) -> list[Call]:
    batch.require_16_bits()
    workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
    wrapper = import_flashinfer("mla").BatchMLAPagedAttentionWrapper(workspace)
    wrapper.plan(
        batch.q_offsets,
        batch.page_offsets,
        batch.page_ids,
        integers(batch.lengths),
        batch.q_heads,
        LATENT,
        ROTARY,
        batch.page_size,
        causal=False,
        sm_scale=SCALE,
        q_data_type=batch.dtype,
        kv_data_type=batch.dtype,
    )
    return [
        partial(wrapper.run, *parts(q), *parts(pool), out=q.new_empty(*q.shape[:2], LATENT))
        for q, pool in batch.copies
    ]


PEERS = {"FlashMLA": flash_mla, "FA3": flash_attention, "FlashInfer": flashinfer}


def time_peers(request: dict[str, Any], size: int, wanted: str) -> dict[str, dict[str, Any]]:
    """As in attention.py."""
    peers = named(PEERS, wanted)
    usual = request["plain"] and request["q_len"] == 1 and request["page_size"] > 0
    if not usual or request["kv_dtype"] not in DTYPES:
        reason = "only paged MLA caches, with one query and no options, are compared"
        return {name: {"reason": reason} for name in peers}
    batch = Batch(request, copies_for(size))
    return {name: measure(partial(peer, batch), batch.error_of) for name, peer in peers.items()}
