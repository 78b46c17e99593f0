import pytest
import torch

from cubinet.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from support import DEVICE, assert_close, attend, ints, normal, paged, rotate, uniform


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        (
            {"causal": True, "softmax_scale": 0.2, "softcap": 3.0},
            {"causal": True, "scale": 0.2, "cap": 3},
        ),
        ({"window_size": (4, 0)}, {"window": 5}),
        ({"causal": True, "window_size": (0, 9)}, {"window": 1}),
    ],
)
@pytest.mark.parametrize("is_paged", [False, True])
def test_varlen(theirs, ours, is_paged):
    q_ends, lengths = [0, 20, 20, 27], [31, 9, 4]
    q, k, v = normal(27, 4, 64), normal(3, 32, 2, 64), normal(3, 32, 2, 64)
    k_pool, table = paged(k, 16)
    flat = [torch.cat([t[i, :n] for i, n in enumerate(lengths)]) for t in (k, v)]
    cache = (k_pool, paged(v, 16, table)[0]) if is_paged else flat
    out, lse, _ = flash_attn_varlen_func(
        q,
        *cache,
        ints(q_ends),
        ints([0, 31, 40, 44]),
        20,
        31,
        return_attn_probs=True,
        block_table=table if is_paged else None,
        **theirs,
    )
    parts = [
        attend(q[q_ends[i] : q_ends[i + 1]], k[i, :n], v[i, :n], **ours)
        for i, n in enumerate(lengths)
    ]
    assert_close(out, torch.cat([part[0] for part in parts]))
    wanted = torch.cat([part[1] for part in parts]).T
    torch.testing.assert_close(
        lse.double(), wanted.masked_fill(wanted.isinf(), torch.inf), atol=1e-2, rtol=0
    )


@pytest.mark.parametrize(
    ("q_len", "new", "causal"), [(1, 1, False), (3, 3, True), (3, 3, False), (2, 5, True)]
)
@pytest.mark.parametrize(
    ("interleaved", "table_dtype"), [(True, torch.float16), (False, torch.float32)]
)
def test_kvcache_appends_and_rotates(q_len, new, causal, interleaved, table_dtype):
    q, k, v = normal(2, q_len, 4, 64), normal(2, new, 2, 64), normal(2, new, 2, 64)
    k_cache, v_cache, angles = normal(3, 40, 2, 64), normal(3, 40, 2, 64), uniform(40, 16) * 3
    cos, sin, starts, rows, pads = (
        angles.cos().to(table_dtype),
        angles.sin().to(table_dtype),
        [30, 7],
        [2, 0],
        [0, 3],
    )
    keys, values, lengths = k_cache.double(), v_cache.clone(), ints(starts)
    out, lse = flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        k,
        v,
        cos,
        sin,
        lengths,
        ints(rows),
        ints(pads),
        causal=causal,
        rotary_interleaved=interleaved,
        return_softmax_lse=True,
    )
    assert lengths.tolist() == starts
    for i, (start, row) in enumerate(zip(starts, rows, strict=True)):
        end, at = start + new, start + causal * torch.arange(q_len, device=DEVICE)
        keys[row, start:end], values[row, start:end] = (
            rotate(k[i], cos[start:end], sin[start:end], interleaved),
            v[i],
        )
        turned = rotate(q[i], cos[at], sin[at], interleaved)
        wanted = attend(turned, k_cache[row, :end], values[row, :end], causal=causal, first=pads[i])
        assert_close(out[i], wanted[0], 2)
        assert (lse[i] - wanted[1].T).abs().max() < 1e-2
    assert_close(k_cache, keys)
    assert torch.equal(v_cache, values)


def test_kvcache_with_pages_and_one_length():
    q, k, v, slopes = (
        normal(2, 1, 4, 64),
        normal(2, 32, 2, 64),
        normal(2, 32, 2, 64),
        uniform(4) / 4,
    )
    k_pool, table = paged(k, 16)
    v_pool, _ = paged(v, 16, table)
    k[:, 17], v[:, 17] = normal(2, 2, 2, 64)
    out = flash_attn_with_kvcache(
        q,
        k_pool,
        v_pool,
        k[:, 17:18],
        v[:, 17:18],
        cache_seqlens=17,
        block_table=table,
        alibi_slopes=slopes,
    )
    assert_close(out[1], attend(q[1], k[1, :18], v[1, :18], slopes=slopes)[0])
    assert_close(flash_attn_with_kvcache(q, k, v, num_splits=1)[0], attend(q[0], k[0], v[0])[0])


def test_what_is_not_served_raises():
    q, ends = normal(8, 2, 64), ints([0, 8])
    for name, value in [
        ("dropout_p", 0.1),
        ("window_size", (2, 2)),
        ("window_size", (2, -1)),
        ("alibi_slopes", uniform(2)),
    ]:
        with pytest.raises(NotImplementedError, match=name):
            flash_attn_varlen_func(q, q, q, ends, ends, 8, 8, **{name: value})
    with pytest.raises(NotImplementedError, match="alibi_slopes"):
        flash_attn_with_kvcache(q[None], q[None], q[None], causal=True, alibi_slopes=uniform(1, 2))
