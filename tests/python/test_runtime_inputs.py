"""Tensors and masks as serving runtimes have them, and batches whose shapes change."""

from unittest import mock

import pytest
import torch

import cubinet
from cubinet.masks import mixed_causal_options
from cubinet.ops._operator import Operator
from support import DEVICE, E4M3, ON_GPU, assert_close, attend, ints, normal, paged, rotate, uniform


def in_span(begin, end):
    return lambda p, k: (begin <= p) & (p < end) & (begin <= k) & (k < end)


@pytest.mark.parametrize("span_window", [0, 6])
def test_spans_attend_both_ways_beyond_a_window(span_window):
    q, k, v = normal(2, 30, 4, 64), normal(2, 40, 2, 64), normal(2, 40, 2, 64)
    spans = {"spans": ints([[5, 20], [22, 31], [0, 12]]), "span_offsets": ints([0, 2, 3])}
    out = cubinet.attention(q, k, v, ints([40, 30]), window=4, span_window=span_window, **spans)

    def sees(*ranges):
        def rule(p, k):
            shared = sum(in_span(*ends)(p, k) for ends in ranges) > 0
            return (k <= p) & (k > p - 4) | shared & (k > p - (span_window or 99))

        return rule

    assert_close(out[0], attend(q[0], k[0], v[0], sees=sees((5, 20), (22, 31)))[0])
    assert_close(out[1], attend(q[1], k[1, :30], v[1, :30], sees=sees((0, 12)))[0])


def test_causal_and_other_requests_in_one_batch():
    q, k, v = normal(2, 9, 2, 64), normal(2, 20, 2, 64), normal(2, 20, 2, 64)
    masks = mixed_causal_options(ints([1, 0]), 3, 2)
    out = cubinet.attention(q, k, v, ints([20, 20]), **masks)
    assert_close(out[0], attend(q[0], k[0], v[0], window=4)[0])
    assert_close(out[1], attend(q[1], k[1], v[1], sees=lambda p, k: (k >= p - 3) & (k <= p + 2))[0])


def test_tensors_are_read_as_the_runtime_holds_them():
    """None of them is copied: the call runs no operator of torch's but its own."""
    q, k, v = normal(2, 4, 64), normal(1, 24, 2, 64), normal(1, 24, 1, 64)
    sinks, scale, lengths = normal(4, dtype=torch.bfloat16), uniform(), ints([24, 7]).long()
    out, lse = torch.empty_like(q), torch.empty(4, 2, device=DEVICE).T
    caches, rows = (k.expand(3, -1, -1, -1), v.expand(3, -1, 2, -1)), ints([2, 0]).long()
    seen = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments, keywords=None):
            seen.append(function)
            return function(*arguments, **keywords or {})

    with Recorder():
        cubinet.attention(
            q,
            *caches,
            lengths,
            page_table_rows=rows,
            sinks=sinks,
            out=out,
            lse=lse,
            out_scale=scale,
            out_scale_divides=True,
        )
    assert seen == [torch.ops.cubinet.attention.default]
    for i, n in enumerate(lengths.tolist()):
        wanted, wanted_lse = attend(q[i : i + 1], k[0, :n], v[0, :n], sinks=sinks)
        assert_close(out[i], wanted[0] / scale)
        assert (lse[i] - wanted_lse[0]).abs().max() < 1e-2


@pytest.mark.parametrize("q_len", [1, 19])
def test_queries_of_e4m3_with_a_scale_for_each_request_and_head(q_len):
    q, k, v = (normal(2, n, heads, 64, dtype=E4M3) for n, heads in ((q_len, 4), (24, 2), (24, 2)))
    scales = uniform(2, 2)
    out = cubinet.attention(q, k, v, ints([24, 24]), q_scales=scales)
    assert out.dtype == torch.bfloat16
    scaled = q.double() * scales.repeat_interleave(2, 1)[:, None, :, None]
    assert_close(out, torch.stack([attend(scaled[i], k[i], v[i])[0] for i in range(2)]))


def test_mla_queries_in_two_tensors():
    q, cache, lengths = normal(2, 3, 576), normal(2, 70, 1, 576), ints([70, 9])
    heads_first = q[..., :512].transpose(0, 1).contiguous().transpose(0, 1)
    found = cubinet.attention(
        heads_first, cache, None, lengths, head_dim_v=512, q_rope=q[..., 512:].clone()
    )
    assert torch.equal(found, cubinet.attention(q, cache, None, lengths, head_dim_v=512))


@pytest.mark.parametrize("with_queries", [False, True])
def test_fewer_slots_than_rows_and_tables_of_bf16(with_queries):
    new_q, new_k, new_v = normal(3, 5, 2, 64)
    k, v = torch.zeros(2, 2, 4, 2, 64, dtype=torch.float16, device=DEVICE)
    cos, sin = normal(2, 9, 32, dtype=torch.bfloat16)
    positions, slots = ints([8, 1, 3, 0, 2]).long(), ints([6, 1, 4, 2, 3]).long()
    q = cubinet.cache_write(
        new_q if with_queries else None,
        new_k,
        new_v,
        k,
        v,
        slots=slots[:3],
        positions=positions,
        rope_cos=cos,
        rope_sin=sin,
    )
    assert_close(
        k.flatten(0, 1)[slots[:3]], rotate(new_k, cos[positions], sin[positions], True)[:3]
    )
    assert not k.flatten(0, 1)[slots[3:]].any()
    if with_queries:
        assert_close(q, rotate(new_q, cos[positions], sin[positions], True))


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, E4M3])
@pytest.mark.parametrize("masks", [{"causal": True}, {"window": 45}])
def test_chunk_invariance(cache_dtype, masks):
    """The queries lie on both sides of key 16,384, where the sums start afresh."""
    length = 16384 + 100 if ON_GPU or "window" in masks else 200
    q = 4 * normal(1, 150, 2, 64, dtype=torch.bfloat16)
    k, v = normal(2, 1, length, 1, 64, dtype=cache_dtype)
    whole = cubinet.attention(q, k, v, ints([length]), chunk_invariant=True, **masks)
    for first, end in ((0, 1), (1, 49), (49, 51), (51, 149), (149, 150)):
        lengths = ints([length - 150 + end])
        part = cubinet.attention(q[:, first:end], k, v, lengths, chunk_invariant=True, **masks)
        assert torch.equal(part, whole[:, first:end])


@pytest.fixture
def templates_made():
    with mock.patch.object(
        Operator, "_prepare", autospec=True, side_effect=Operator._prepare
    ) as spy:
        yield spy


def test_a_new_batch_shape_needs_no_new_template(templates_made):
    k, v = normal(2, 4, 32, 2, 64)
    k_pool, table = paged(k, 16)
    v_pool, _ = paged(v, 16, table)
    for counts in ([1, 1], [3, 20, 1], [9, 2, 1, 1], [2, 1]):
        ends, batch = [0, *torch.tensor(counts).cumsum(0).tolist()], len(counts)
        q, lengths = normal(ends[-1], 4, 64), [25 + i for i in range(batch)]
        out = cubinet.attention(
            q,
            k_pool,
            v_pool,
            ints(lengths),
            table[:batch],
            q_offsets=ints(ends),
            max_q_len=max(counts),
            max_kv_len=max(lengths),
            causal=True,
            soft_cap=33.0,
        )
        for i, n in enumerate(lengths):
            rows = slice(ends[i], ends[i + 1])
            assert_close(out[rows], attend(q[rows], k[i, :n], v[i, :n], causal=True, cap=33)[0])
    assert templates_made.call_count == 1


def test_nor_does_a_new_number_of_rows(templates_made):
    w, w_scales = normal(24, 384, dtype=E4M3), uniform(1, 3)
    for m in (5, 2, 33):
        codes, scales = cubinet.quantize(normal(m, 384))
        y = cubinet.gemm(codes, w, x_scales=scales, w_scales=w_scales)
        x, weights = (
            t.double() * s.repeat_interleave(128, 1) for t, s in ((codes, scales), (w, w_scales))
        )
        assert_close(y, x @ weights.T)
    assert templates_made.call_count == 2


@pytest.mark.parametrize(
    "name", ["v", "kv_lens", "page_table", "q_offsets", "out", "lse", "first_keys"]
)
def test_counts_are_checked_with_a_warm_template(name):
    arguments = {
        "q": normal(5, 2, 64),
        "k": normal(4, 8, 2, 64),
        "v": normal(4, 8, 2, 64),
        "kv_lens": ints([8, 8, 8]),
        "page_table": ints([[0], [1], [3]]),
        "q_offsets": ints([0, 1, 2, 5]),
        "out": normal(5, 2, 64),
        "lse": uniform(5, 2),
        "first_keys": ints([0, 0, 0]),
    }
    cubinet.attention(**arguments)
    with pytest.raises(ValueError, match="has shape"):
        cubinet.attention(**arguments | {name: arguments[name][:-1]})
