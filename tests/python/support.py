"""Random operands, and references in fp64.

With CUBINET_SIMULATOR, CPU tensors stand for device memory.
"""

import pytest
import torch

from cubinet import simulator

ON_GPU = not simulator.ENABLED
DEVICE = "cuda" if ON_GPU else "cpu"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
E4M3 = torch.float8_e4m3fn


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def uniform(*shape, low=0.5, high=1.5):
    return torch.empty(shape, device=DEVICE).uniform_(low, high)


def whole(limit, *shape):
    return torch.randint(limit, shape, device=DEVICE)


def ints(values):
    return torch.as_tensor(values, device=DEVICE).int()


def assert_close(found, wanted, roundings=1):
    """Each row is within the library's promise for its type, so many times."""
    limit = roundings * {torch.float16: 1e-3, torch.bfloat16: 5e-3}[found.dtype]
    assert found.shape == wanted.shape
    errors = (found.double() - wanted.double()).norm(dim=-1)
    assert (errors <= limit * wanted.double().norm(dim=-1)).all(), (
        errors / wanted.double().norm(dim=-1)
    ).max()


def attend(
    q,
    k,
    v,
    causal=False,
    window=0,
    first=0,
    scale=None,
    cap=0,
    slopes=None,
    sinks=None,
    tree=None,
    sees=None,
):
    """One request, as [tokens, heads, channels]. Returns its output and lse.

    sees(position, key) is any further mask. ALiBi goes by the distance.
    """
    k, v = (t.double().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = torch.einsum("qhd,khd->qhk", q.double(), k) * (scale or q.shape[-1] ** -0.5)
    if cap:
        scores = cap * (scores / cap).tanh()
    keys = torch.arange(len(k), device=DEVICE)
    positions = (torch.arange(len(q), device=DEVICE) + len(k) - len(q))[:, None, None]
    ahead = keys - positions
    if slopes is not None:
        scores = scores - slopes[:, None] * ahead.abs()
    hidden = (
        (keys < first) | (ahead > 0) & bool(causal or window) | (ahead <= -window) & bool(window)
    )
    if sees is not None:
        hidden |= ~sees(positions, keys)
    if tree is not None:
        hidden[:, 0, -len(q) :] |= ~tree
    scores = scores.masked_fill(hidden, -torch.inf)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.double())
    return torch.einsum("qhk,khd->qhd", (scores - lse[..., None]).exp().nan_to_num(), v), lse


def paged(cache, page_size, table=None):
    """Scatters [batch, tokens, ...] over a pool. Returns the pool and its table."""
    pages = cache.unflatten(1, (-1, page_size))
    if table is None:
        table = (
            torch.randperm(pages.shape[0] * pages.shape[1], device=DEVICE)
            .view(len(pages), -1)
            .int()
        )
    return pages.flatten(0, 1)[table.flatten().argsort()], table


def rotate(x, cos, sin, interleaved):
    """x is [..., heads, channels], and the tables [..., pairs]."""
    x, cos, sin, pairs = (
        x.double().clone(),
        cos.double()[..., None, :],
        sin.double()[..., None, :],
        cos.shape[-1],
    )
    a, b = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if interleaved
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    x[..., a], x[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., b] * cos + x[..., a] * sin
    return x


def in_words(codes, bits, order=None):
    """Packs the last axis into int32, low bits first."""
    items = codes.unflatten(-1, (-1, 32 // bits))
    items = items if order is None else items[..., order]
    return (items << bits * torch.arange(32 // bits, device=DEVICE)).sum(-1).int().contiguous()


def from_fp4(codes):
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=DEVICE, dtype=torch.float64)
    return torch.cat([sizes, -sizes])[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]


def spread(scales, rows, columns, like):
    """Block scales, repeated to the shape of `like`."""
    return (
        scales.double()
        .repeat_interleave(rows, 0)
        .repeat_interleave(columns, 1)[: like.shape[0], : like.shape[1]]
    )
