"""Attention over lists, its FP8 rows, and the indexer."""

import pytest
import torch

import cubinet
from support import DEVICE, E4M3, ON_GPU, assert_close, attend, ints, normal, paged, uniform, whole

BF16 = torch.bfloat16
SCALED = {"kv_dtype": "fp8_ds_mla", "head_dim_v": 512}


def over_lists(q, k, v, lists, **options):
    """One request's queries, each over its own keys."""
    rows = [
        attend(row[None], k[own[own >= 0]], v[own[own >= 0]], **options)[0]
        for row, own in zip(q, lists.long(), strict=True)
    ]
    return torch.cat(rows)


def decode_rows(cache):
    """`[slots, 1, channels]` in fp64, from the layouts in docs/sparse.md."""
    pages, size, width = len(cache), cache.shape[1], cache.shape[-1]
    if width == 656:
        codes, scales, tail = cache.flatten(0, -2).split([512, 16, 128], 1)
    else:
        count, scale_bytes = {584: (448, 8), 528: (512, 16), 132: (128, 4)}[width]
        rows, scales = cache.flatten(1).split([size * (width - scale_bytes), size * scale_bytes], 1)
        rows, scales = rows.reshape(pages * size, -1), scales.reshape(pages * size, -1)
        codes, tail = rows[:, :count], rows[:, count:]
    is_fp32, group = width in (656, 132), {584: 64, 528: 32}.get(width, 128)
    scales = scales.contiguous().view(torch.float32) if is_fp32 else (scales.double() - 127).exp2()
    values = codes.contiguous().view(E4M3).double()
    values *= scales.repeat_interleave(group, 1)[:, : values.shape[1]]
    tails = [tail.contiguous().view(BF16).double()] if tail.numel() else []
    return torch.cat([values, *tails], 1)[:, None]


def filled(pages, size, width):
    """A cache of bytes with a gap after each page, and the keys that were written to it."""
    room = torch.zeros(pages, size * width // 16 * 16 + 32, dtype=torch.uint8, device=DEVICE)
    cache = room[:, : size * width].unflatten(1, (size, 1, width))
    x = normal(pages * size, {656: 576, 132: 128}.get(width, 512), dtype=BF16)
    cubinet.write_rows(x, cache, torch.arange(len(x), device=DEVICE))
    return cache, x


@pytest.mark.parametrize("width", [656, 584, 528, 132])
def test_written_rows_have_the_documented_bytes(width):
    cache, x = filled(3, 5, width)
    assert ((decode_rows(cache)[:, 0] - x).abs() <= x.abs() / 16 + 1e-4).all()


def test_the_rotary_channels_may_come_apart():
    cache, x = filled(2, 4, 656)
    again = torch.zeros_like(cache)
    cubinet.write_rows(x[:, :512], again, ints(range(8)), x_rope=x[:, 512:])
    assert torch.equal(again, cache)


@pytest.mark.parametrize("heads", [1, 20])
def test_slots_of_fp8_rows_need_no_requests(heads):
    cache, _ = filled(4, 16, 656)
    q, lists, sinks = normal(3, heads, 576, dtype=BF16), ints(whole(70, 3, 40) - 6), uniform(heads)
    out = cubinet.attention(
        q, cache, None, selected=lists, selected_slots=True, sinks=sinks, **SCALED
    )
    k = decode_rows(cache).to(BF16)
    assert_close(out, over_lists(q, k, k[..., :512], lists, sinks=sinks))


@pytest.mark.skipif(not ON_GPU, reason="thousands of blocks take minutes on a simulated GPU")
@pytest.mark.parametrize(("heads", "is_scaled"), [(16, False), (128, False), (128, True)])
def test_a_long_prompt_has_lists_of_every_length(heads, is_scaled):
    cache, _ = filled(40, 16, 656)
    k, q = decode_rows(cache).to(BF16), normal(3500, heads, 576, dtype=BF16)
    is_listed = ints(range(300)) <= ints(range(len(q)))[:, None] // 8
    lists = torch.where(is_listed, ints(whole(640, len(q), 300)), -1)
    pool, options = (cache, SCALED) if is_scaled else (k.view(40, 16, 1, -1), {"head_dim_v": 512})
    out = cubinet.attention(q, pool, None, selected=lists, selected_slots=True, **options)
    assert_close(out, over_lists(q, k, k[..., :512], lists))


@pytest.mark.parametrize("width", [584, 528])
def test_one_softmax_spans_a_window_and_a_second_cache(width):
    (near, _), (far, _) = filled(3, 8, width), filled(5, 2, width)
    q, lists = normal(2, 4, 512, dtype=BF16), ints([[0, -1, 7], [9, 3, 4]])
    out = cubinet.attention(
        q,
        near,
        None,
        ints([20]),
        ints([[0, 1, 2]]),
        window=5,
        selected=lists,
        second_cache=far,
        second_page_table=ints([range(5)]),
        **SCALED,
    )
    k = torch.cat([decode_rows(far), decode_rows(near)]).to(BF16)
    windows = 10 + ints([range(14, 19), range(15, 20)])
    assert_close(out, over_lists(q, k, k, torch.cat([lists, windows], 1)))


def test_blocks_for_each_kv_head_are_causal_inside():
    q, k, v = normal(1, 3, 8, 64), normal(1, 64, 2, 64), normal(1, 64, 2, 64)
    blocks = ints([[[0, 3], [3, -1]], [[1, 3], [2, 3]], [[3, 2], [0, 3]]])
    k_pool, table = paged(k, 8)
    pools = k_pool, paged(v, 8, table)[0]
    out = cubinet.attention(
        q, *pools, ints([55]), table, causal=True, selected=blocks[None], selected_block=16
    )

    for head in range(2):
        own = slice(4 * head, 4 * head + 4)
        wanted, _ = attend(
            q[0, :, own],
            k[0, :55, head, None],
            v[0, :55, head, None],
            causal=True,
            sees=lambda _, key, own=blocks[:, head]: (own[..., None] == key // 16).any(1, True),
        )
        assert_close(out[0, :, own], wanted)


def best(scores, count):
    """Of `[queries, keys]`, whose queries are the last keys."""
    lists = []
    for query, row in enumerate(scores):
        seen = row[: scores.shape[1] - len(scores) + query + 1]
        chosen = sorted(seen.argsort(descending=True, stable=True)[:count].tolist())
        lists.append(chosen + [-1] * (count - len(chosen)))
    return lists


def test_the_indexer_finds_the_best_keys_of_ragged_requests():
    cache, _ = filled(6, 16, 132)
    q, weights = normal(5, 32, 128).to(E4M3), uniform(5, 32, low=-1)
    table, lengths, offsets = ints([[4, 0, 2], [1, 5, 3]]), [45, 9], [0, 2, 4]
    found = cubinet.select_keys(
        q, cache, 10, ints(lengths), table, weights=weights, q_offsets=ints(offsets)
    )
    keys, wanted = decode_rows(cache).view(6, 16, 128), []
    for row, length, first in zip(table, lengths, offsets, strict=False):
        own = slice(first, first + 2)
        products = q[own].double() @ keys[row].flatten(0, 1)[:length].T
        wanted += best((weights[own, :, None] * products.relu()).sum(1), 10)
    assert found.tolist() == [*wanted, [-1] * 10]


def test_packed_keys_with_scales():
    q, k, scales = normal(4, 2, 32).to(E4M3), normal(50, 32).to(E4M3), uniform(50)
    scores = torch.zeros(4, 50, device=DEVICE)
    found = cubinet.select_keys(
        q, k, 7, kv_offsets=ints([0, 20, 50]), k_scales=scales, scores=scores, relu=False
    )
    wanted = (q.double() @ k.double().T).sum(1) * scales
    assert found.tolist() == best(wanted[:2, :20], 7) + best(wanted[2:, 20:], 7)
    torch.testing.assert_close(scores[3, :30].double(), wanted[3, 20:], rtol=0, atol=1e-4)


def test_a_million_equal_keys_give_the_first_ones():
    page, table = normal(1, 1, 16).expand(1, 4096, 16).contiguous(), ints([[0] * 256])
    found = cubinet.select_keys(normal(1, 1, 16), page, 5, ints([1 << 20]), table, block=4096)
    assert found.tolist() == [list(range(5))]


def test_a_nan_score_spoils_the_attention_of_its_query_alone():
    q, k = normal(2, 1, 16), normal(2, 12, 16)
    k[1, 3] = torch.nan
    lists = cubinet.select_keys(q, k, 4, ints([12, 12]))
    keys = normal(2, 12, 1, 64)
    out = cubinet.attention(normal(2, 2, 64), keys, keys, ints([12, 12]), selected=lists)
    assert out[0].isfinite().all() and out[1].isnan().all()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"selected": ints([[0]] * 3)}, "selected has shape"),
        ({"selected": ints([[0]] * 2).long()}, "selected has dtype"),
        ({"selected": None, "selected_block": 4}, "selected_block"),
        ({"selected_lens": ints([1])}, "selected_lens has shape"),
        ({"selected_slots": True}, "kv_lens is given, but the lists have slots"),
        ({"alibi_slopes": uniform(2)}, "alibi_slopes with selected"),
        ({"kv_dtype": "fp8_ds_mla"}, "v is given, but kv_dtype is fp8_ds_mla"),
    ],
)
def test_a_bad_call_is_refused_with_the_cause(change, words):
    k, options = normal(2, 8, 1, 64), {"selected": ints([[0], [1]])} | change
    with pytest.raises((TypeError, ValueError, cubinet.Error), match=words):
        cubinet.attention(normal(2, 2, 64), k, k, ints([8, 8]), **options)
