"""Latent attention: FlashInfer's paged MLA, on the cache layout that cubinet has.

The method is that of attention.py.
"""

import math
from fnmatch import fnmatch
from functools import partial
from typing import Any

import torch

from bench.peers.attention import DTYPES, WORKSPACE_BYTES, integers
from bench.timing import Call, copies_for, import_flashinfer, measure

LATENT, ROTARY = 512, 64
SCALE = 1 / math.sqrt(LATENT + ROTARY)


class Batch:
    """One query for each request, with several copies of those and the cache behind one table."""

    def __init__(self, request: dict[str, Any], copies: int) -> None:
        self.lengths: list[int] = request["lengths"]
        self.heads, self.page_size = request["q_heads"], request["page_size"]
        self.dtype = DTYPES[request["dtype"]]
        self.page_counts = [math.ceil(length / self.page_size) for length in self.lengths]
        self.page_ids = torch.randperm(sum(self.page_counts), dtype=torch.int32, device="cuda")
        noise = partial(torch.randn, dtype=self.dtype, device="cuda")
        self.copies = [
            (
                noise(len(self.lengths), self.heads, LATENT + ROTARY),
                noise(len(self.page_ids), self.page_size, LATENT + ROTARY),
            )
            for _ in range(copies)
        ]

    def error_of(self, out: torch.Tensor) -> float:
        """Against fp64, over the first copy's first request."""
        q, pool = self.copies[0]
        pages = pool[self.page_ids[: self.page_counts[0]].long()]
        keys = pages.flatten(0, 1)[: self.lengths[0]].double()
        expected = (q[0].double() @ keys.T * SCALE).softmax(-1) @ keys[:, :LATENT]
        return float(((out[0].double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def flashinfer(batch: Batch) -> list[Call]:
    workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
    wrapper = import_flashinfer("mla").BatchMLAPagedAttentionWrapper(workspace)
    wrapper.plan(
        integers(range(len(batch.lengths) + 1)),
        integers([0, *batch.page_counts]).cumsum(0, dtype=torch.int32),
        batch.page_ids,
        integers(batch.lengths),
        batch.heads,
        LATENT,
        ROTARY,
        batch.page_size,
        causal=False,
        sm_scale=SCALE,
        q_data_type=batch.dtype,
        kv_data_type=batch.dtype,
    )
    return [
        partial(
            wrapper.run,
            *q.split([LATENT, ROTARY], dim=-1),
            *pool.split([LATENT, ROTARY], dim=-1),
            out=q.new_empty(len(batch.lengths), batch.heads, LATENT),
        )
        for q, pool in batch.copies
    ]


def time_peers(request: dict[str, Any], size: int, wanted: str) -> dict[str, dict[str, Any]]:
    """As in attention.py."""
    if not fnmatch("flashinfer", wanted.lower()):
        return {}
    usual = request["plain"] and request["q_len"] == 1 and request["page_size"] > 0
    if not usual or request["kv_dtype"] != request["dtype"]:
        reason = "only paged 16-bit latent caches, with one query and no options, are compared"
        return {"FlashInfer": {"reason": reason}}
    batch = Batch(request, copies_for(size))
    return {"FlashInfer": measure(partial(flashinfer, batch), batch.error_of)}
