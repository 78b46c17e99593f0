"""Requests at and beyond what their tables hold, and calls with nothing to attend to."""

import math

import pytest
import torch

import cubinet
from cubinet.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from support import DEVICE, E4M3, assert_close, attend, ints, normal, paged, uniform


def dirty_the_allocator(*likes):
    for like in likes * 4:
        torch.full_like(like, math.nan)


@pytest.mark.parametrize("has_table", [True, False])
def test_a_token_for_a_full_request_changes_no_other(has_table):
    k = normal(1, 16, 1, 64)
    v = torch.arange(16, device=DEVICE).half()[None, :, None, None].repeat(1, 1, 1, 64)
    before, new = v.clone(), torch.full_like(v[:, :1], 99)
    # The next entry of the wider array is no part of the table.
    table = ints([[0, 0]])[:, :1] if has_table else None
    out = flash_attn_with_kvcache(new, k, v, new, new, cache_seqlens=16, block_table=table)
    assert torch.equal(v, before) and out.isnan().all()


@pytest.mark.parametrize("q_len", [1, 20])
def test_keys_beyond_the_bound_count_where_there_is_room(q_len):
    q, k, v = normal(2, q_len, 4, 64), normal(2, 320, 2, 64), normal(2, 320, 2, 64)
    wanted = attend(q[0], k[0, :300], v[0, :300])[0]
    k_pool, table = paged(k, 16)
    for cache, pages in [((k, v), None), ((k_pool, paged(v, 16, table)[0]), table)]:
        out, lse = cubinet.attention(
            q, *cache, ints([300, 321]), pages, max_kv_len=16, return_lse=True
        )
        assert_close(out[0], wanted)
        assert out[1].isnan().all() and lse[1].isnan().all()
    out = flash_attn_varlen_func(q[0], k[0], v[0], ints([0, q_len]), ints([0, 300]), q_len, 16)
    assert_close(out, wanted)


def test_more_queries_than_the_bound_give_nan():
    q, k, ends = normal(9, 4, 64), normal(9, 2, 64), ints([0, 7, 9])
    out = flash_attn_varlen_func(q, k, k, ends, ends, 2, 7)
    assert out[:7].isnan().all()
    assert_close(out[7:], attend(q[7:], k[7:], k[7:])[0])


@pytest.mark.parametrize("offsets", [[1, 3, 6], [1, 3, 6, 6], [1, 3, 6, 0], [1, 40, 41], [4]])
def test_rows_of_no_request_are_empty(offsets):
    batch, owned = len(offsets) - 1, range(offsets[0], max(offsets))
    q, k = normal(50, 4, 64), normal(3, 48, 2, 64)
    spare = [row not in owned for row in range(len(q))]
    layer = {"kv_lens": ints([45] * batch), "q_offsets": ints(offsets)}
    dirty_the_allocator(q, q[..., 0].float())
    out, lse = cubinet.attention(q, k, k, **layer, return_lse=True)
    assert (out[spare] == 0).all() and lse[spare].isneginf().all() and out.isfinite().all()

    given, lse = cubinet.attention(q, k, k, **layer, return_lse=True, out=torch.full_like(q, 7))
    assert (given[spare] == 7).all() and lse[spare].isneginf().all()

    dirty_the_allocator(q)
    turned = cubinet.cache_write(q, q[:, :2], q[:, 2:], k, k.clone(), **layer)
    assert (turned[spare] == 0).all()
    if offsets == sorted(offsets):
        assert torch.equal(turned[owned], q[owned])


def test_no_request_has_a_key():
    q, none, ends = normal(5, 4, 64), normal(0, 2, 64), ints([0, 2, 5])
    out, lse, _ = flash_attn_varlen_func(
        q, none, none, ends, 0 * ends, 3, 0, return_attn_probs=True
    )
    assert (out == 0).all() and lse.isposinf().all()
    assert flash_attn_varlen_func(q[:0], none, none, 0 * ends, 0 * ends, 0, 0).shape == (0, 4, 64)
    for cache, table in [(normal(1, 0, 2, 64), None), (normal(3, 16, 2, 64), ints([[]]))]:
        assert (flash_attn_with_kvcache(q[None], cache, cache, block_table=table) == 0).all()
        assert cubinet.attention(q, cache, cache, ints([1]), table).isnan().all()


def test_a_csr_table_of_many_requests():
    batch, pages = 32768, 8
    q, pool = normal(batch, 1, 8), normal(pages, 16, 1, 8)
    lengths = torch.zeros(batch, dtype=torch.int32, device=DEVICE)
    lengths[-1] = 16 * pages
    table = torch.arange(batch * pages + 1, device=DEVICE).int()
    out = cubinet.attention(
        q, pool, pool, lengths, table[:-1] % pages, page_table_offsets=table[::pages].contiguous()
    )
    assert (out[:-1] == 0).all()
    assert_close(out[-1:], attend(q[-1:], pool.flatten(0, 1), pool.flatten(0, 1))[0], 2)


@pytest.mark.parametrize(("dtype", "name"), [(E4M3, "fp8"), (E4M3, E4M3), (torch.int8, "INT8")])
def test_a_cache_of_bytes_has_the_format_that_is_named(dtype, name):
    q, new, lengths = normal(1, 4, 64), normal(1, 2, 64), ints([20])
    typed = [(normal(1, 32, 2, 64) * 30).to(dtype) for _ in "kv"]
    raw = [cache.clone().view(torch.uint8) for cache in typed]
    scales = {"k_scales": uniform(2) / 30, "v_scales": uniform(2) / 30}
    cubinet.cache_write(None, new, new, *typed, lengths, **scales)
    cubinet.cache_write(None, new, new, *raw, lengths, **scales, kv_dtype=name)
    assert torch.equal(
        cubinet.attention(q, *raw, lengths, **scales, kv_dtype=name),
        cubinet.attention(q, *typed, lengths, **scales),
    )
    with pytest.raises(ValueError, match="read as int4.*kv_dtype"):
        cubinet.attention(q, *raw, lengths)
    with pytest.raises(ValueError, match="read as int4.*kv_dtype"):
        cubinet.cache_write(None, new, new, *raw, lengths)
    with pytest.raises(ValueError, match="read as 8-bit"):
        cubinet.attention(q.repeat(1, 1, 2), *raw, lengths, kv_dtype=name)
    with pytest.raises(TypeError, match="^kv_dtype is int4"):
        cubinet.attention(q, *typed, lengths, kv_dtype="int4")
