import pytest
import torch

from cubinet.flash_attn import (
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from support import DEVICE, E4M3, assert_close, attend, ints, normal, paged, rotate, uniform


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


def test_a_window_on_both_sides():
    q = torch.zeros(1, 5, 1, 64, dtype=torch.float16, device=DEVICE)
    v = (q + torch.arange(5, device=DEVICE)[:, None, None]).half()
    out = flash_attn_func(q, q, v, window_size=(1, 1))
    assert out[0, :, 0, 0].tolist() == [0.5, 1, 2, 3, 3.5]


def test_a_head_dim_of_100():
    q, k, v, new = normal(2, 1, 4, 100), *normal(2, 2, 17, 2, 100), normal(2, 1, 2, 100)
    assert_close(flash_attn_func(q, k, v)[1], attend(q[1], k[1], v[1])[0])
    out = flash_attn_with_kvcache(q, k, v, new, new, cache_seqlens=16)
    assert torch.equal(k[:, 16:], new) and torch.equal(v[:, 16:], new)
    assert_close(out[1], attend(q[1], k[1], v[1])[0])


def test_alibi_both_ways_with_slopes_for_each_request():
    qkv, slopes = normal(2, 20, 3, 2, 64), uniform(2, 2) / 4
    out, lse, _ = flash_attn_qkvpacked_func(qkv, alibi_slopes=slopes, return_attn_probs=True)
    for i in range(2):
        wanted = attend(*qkv[i].unbind(1), slopes=slopes[i])
        assert_close(out[i], wanted[0])
        assert (lse[i] - wanted[1].T).abs().max() < 1e-2


def test_the_keywords_of_vllms_fork():
    q, k, v = normal(7, 4, 64, dtype=E4M3), *normal(2, 2, 32, 2, 64, dtype=E4M3)
    k_pool, table = paged(k.view(torch.uint8), 16)
    v_pool, _ = paged(v.view(torch.uint8), 16, table)
    out, sinks, scales = normal(7, 4, 64, dtype=torch.bfloat16), normal(4), uniform(3, 1, 1)
    flash_attn_varlen_func(
        q=q,
        k=k_pool.view(E4M3),
        v=v_pool.view(E4M3),
        out=out,
        cu_seqlens_q=ints([0, 1, 7]),
        max_seqlen_q=6,
        seqused_k=ints([30, 11]),
        max_seqlen_k=30,
        causal=True,
        block_table=table,
        s_aux=sinks,
        fa_version=3,
        **{
            f"{name}_descale": scale.expand(2, 2) for name, scale in zip("qkv", scales, strict=True)
        },
    )
    scaled = (t.double() * s for t, s in zip((q[1:], k[1, :11], v[1, :11]), scales, strict=True))
    assert_close(out[1:], attend(*scaled, causal=True, sinks=sinks)[0])


def test_unused_queries_and_keys_and_chunks_without_a_causal_mask():
    q, k, v = normal(3, 30, 2, 64)
    ends, used = ints([0, 12, 30]), ints([10, 15])
    out = flash_attn_varlen_func(
        q, k, v, ends, ends, 18, 18, seqused_q=used, seqused_k=used, attention_chunk=4
    )
    own = slice(12, 27)
    assert_close(out[own], attend(q[own], k[own], v[own], sees=lambda p, k: p // 4 == k // 4)[0])
    assert not out[10:12].any() and not out[27:].any()


@pytest.mark.parametrize("is_one_cache", [False, True])
def test_qv_with_packed_queries_and_new_keys(is_one_cache):
    q, cache, new = normal(4, 2, 576), normal(2, 16, 1, 576), normal(4, 1, 576)
    v_cache, k_cache = (t if is_one_cache else t.clone() for t in cache.split([512, 64], -1))
    ends = ints([0, 1, 4])
    out = flash_attn_with_kvcache(
        q[..., 512:],
        k_cache,
        v_cache,
        new[..., 512:],
        new[..., :512],
        cache_seqlens=ints([9, 5]),
        causal=True,
        qv=q[..., :512],
        page_table=ints([[1], [0]]),
        cu_seqlens_q=ends,
        cu_seqlens_k_new=ends,
        max_seqlen_q=3,
    )
    keys = torch.cat([cache[0, :5], new[1:]])
    assert_close(out[1:], attend(q[1:], keys, keys[..., :512], causal=True)[0])


def test_what_is_not_served_raises():
    q, ends = normal(8, 2, 64), ints([0, 8])
    for name, value in [("dropout_p", 0.1), ("mask_mod", print), ("cp_world_size", 2)]:
        with pytest.raises(NotImplementedError, match=name):
            flash_attn_varlen_func(q, q, q, ends, ends, 8, 8, **{name: value})
    with pytest.raises(TypeError, match="colour"):
        flash_attn_with_kvcache(q[None], q[None], q[None], colour="red")
