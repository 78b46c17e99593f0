import pytest
import torch

import cubinet
from support import DEVICE, E4M3, assert_close, attend, ints, normal, paged, rotate, uniform, whole


def layer(q_len=1, dtype=torch.float16):
    return (
        normal(2, q_len, 6, 64, dtype=dtype),
        normal(2, 48, 2, 64, dtype=dtype),
        normal(2, 48, 2, 64, dtype=dtype),
        ints([45, 20]),
    )


def expected(q, k, v, lengths, **options):
    parts = [attend(q[i], k[i, :n], v[i, :n], **options) for i, n in enumerate(lengths.tolist())]
    return [torch.stack(part) for part in zip(*parts, strict=True)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("q_len", [1, 19])
def test_every_way_to_find_keys(dtype, q_len):
    q, k, v, lengths = layer(q_len, dtype)
    wanted, _ = expected(q, k, v, lengths, causal=True)
    (k_pool, table), (v_own, v_table) = paged(k, 16), paged(v, 16)
    v_pool, _ = paged(v, 16, table)
    heads_first = [t.transpose(1, 2).contiguous().transpose(1, 2) for t in (k_pool, v_pool)]
    flat = [torch.cat([t[0, :45], t[1, :20]]) for t in (k, v)]
    for cache, options in [
        ((k, v, lengths), {}),
        ((k.flip(0), v.flip(0), lengths), {"page_table_rows": ints([1, 0])}),
        ((k_pool, v_pool, lengths, table), {}),
        ((*heads_first, lengths, table.repeat(1, 2)[:, :3]), {}),
        ((k_pool, v_own, lengths, table), {"v_page_table": v_table}),
        ((k_pool, v_pool, lengths, table.flip(0)), {"page_table_rows": ints([1, 0])}),
        ((k_pool, v_pool, lengths, table.flatten()), {"page_table_offsets": ints([0, 3, 6])}),
        (flat, {"kv_offsets": ints([0, 45, 65])}),
    ]:
        assert_close(cubinet.attention(q, *cache, causal=True, **options), wanted)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("score", [2, 4.5, 9, 100, 1000])
def test_a_key_that_stands_out_after_many_that_do_not(dtype, score):
    """Only one row's score does. The kernel has stopped looking for larger ones by then."""
    q, k, v = (normal(1, n, 1, 64, dtype=dtype) for n in (70, 1100, 1100))
    q *= 0.125
    q[..., 0] = k[..., 0] = 0
    q[0, 21, 0, 0], k[0, 777, 0, 0] = 8, score
    lengths = ints([1100])
    out, lse = cubinet.attention(q, k, v, lengths, return_lse=True, batch_invariant=True)
    wanted, wanted_lse = expected(q, k, v, lengths)
    assert_close(out, wanted)
    assert (lse - wanted_lse).abs().max() < 1e-3


def test_options():
    q, k, v, lengths = layer(3)
    slopes, sinks = uniform(6) / 8, uniform(6) * 3
    out, lse = cubinet.attention(
        q,
        k,
        v,
        lengths,
        window=9,
        softmax_scale=0.2,
        soft_cap=2,
        alibi_slopes=slopes,
        sinks=sinks,
        first_keys=ints([12, 12]),
        return_lse=True,
    )
    wanted = expected(
        q, k, v, lengths, window=9, scale=0.2, cap=2, slopes=slopes, sinks=sinks, first=12
    )
    assert_close(out, wanted[0])
    assert (lse - wanted[1]).abs().max() < 1e-2
    tree = ints([[1, 0, 0], [1, 1, 0], [1, 0, 1]]).bool()
    out = cubinet.attention(q, k, v, lengths, tree_mask=ints([[1], [3], [5]] * 2))
    assert_close(out, expected(q, k, v, lengths, tree=tree)[0])
    shift, smooth, codes = uniform(6, 64), uniform(6, 64), torch.empty_like(q, dtype=torch.int8)
    assert (
        cubinet.attention(
            q,
            k,
            v,
            lengths,
            out=codes,
            out_shift=shift,
            out_smooth=smooth,
            out_scale=20,
            out_min=-5,
            out_max=30,
        )
        is codes
    )
    assert (
        codes - ((expected(q, k, v, lengths)[0] + shift) * smooth * 20).clamp(-5, 30)
    ).abs().max() <= 1


def test_a_warm_call_follows_its_own_tensors():
    for _ in range(3):
        q, k, v, lengths = layer()
        assert_close(cubinet.attention(q, k, v, lengths), expected(q, k, v, lengths)[0])
        assert_close(cubinet.attention(q, k, k, lengths), expected(q, k, k, lengths)[0])
        k.as_strided_(k.shape, (6144, 64, 3072, 1))
        assert_close(cubinet.attention(q, k, v, lengths), expected(q, k, v, lengths)[0])


def test_a_step_of_a_ragged_batch_from_a_fused_projection():
    _, k, v, lengths = layer()
    offsets, qkv, angles = ints([0, 7, 8]), normal(8, 10, 64), uniform(48, 16) * 3
    new_q, new_k, new_v = qkv.split([6, 2, 2], 1)
    bias, norm, positions = uniform(2, 64), uniform(64), ints([*range(38, 45), 19]).long()
    q = cubinet.cache_write(
        new_q,
        new_k,
        new_v,
        k,
        v,
        lengths,
        q_offsets=offsets,
        rope_cos=angles.cos(),
        rope_sin=angles.sin(),
        neox=True,
        v_bias=bias,
        q_norm_weights=norm,
    )
    turn = angles.cos()[positions], angles.sin()[positions], False
    assert_close(
        q, rotate(torch.nn.functional.rms_norm(new_q.double(), [64], norm.double(), 1e-6), *turn)
    )
    assert_close(torch.cat([k[0, 38:45], k[1, 19:20]]), rotate(new_k, *turn))
    assert_close(torch.cat([v[0, 38:45], v[1, 19:20]]), new_v + bias)
    out = cubinet.attention(q, k, v, lengths, q_offsets=offsets, causal=True)
    assert_close(out[:7], attend(q[:7], k[0, :45], v[0, :45], causal=True)[0])
    assert_close(out[7:], attend(q[7:], k[1, :20], v[1, :20])[0])


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (E4M3, ()),
        (E4M3, (2, 16, 2)),
        (torch.int8, (2,)),
        (torch.int8, (2, 64)),
        (torch.uint8, (2, 64)),
    ],
)
def test_quantised_caches(dtype, shape):
    is_int4 = dtype == torch.uint8
    k, v = (torch.zeros(2, 16, 2, 32 if is_int4 else 64, device=DEVICE, dtype=dtype) for _ in "kv")
    scales = {name: uniform(*shape) / (1.5 if is_int4 else 12) for name in ("k_scales", "v_scales")}
    q, new_k, new_v = normal(1, 6, 64), normal(32, 2, 64), normal(32, 2, 64)
    assert (
        cubinet.cache_write(
            None, new_k, new_v, k, v, slots=torch.arange(32, device=DEVICE), **scales
        )
        is None
    )

    def stored(codes, scale):
        if is_int4:
            codes = (torch.stack([codes & 15, codes >> 4], -1).flatten(-2).int() ^ 8) - 8
        return (codes.double() * (scale if len(shape) == 2 else scale[..., None])).flatten(0, 1)

    keys, values = stored(k, scales["k_scales"]), stored(v, scales["v_scales"])
    assert (keys - new_k).std() < (0.25 if is_int4 else 0.04)
    out = cubinet.attention(q, k, v, ints([32]), ints([[0, 1]]), **scales)
    assert_close(out, attend(q, keys, values)[0], 2 if len(shape) == 2 else 1)


def test_latent():
    cache, lengths, q = normal(1, 32, 1, 576), ints([21]), normal(1, 16, 576)
    rotary, latent = normal(1, 1, 64), normal(1, 1, 512)
    cubinet.cache_write(None, rotary, latent, cache, None, lengths, head_dim_v=512)
    assert torch.equal(cache[:, 20], torch.cat([latent, rotary], -1))
    out = cubinet.attention(q, cache, None, lengths, head_dim_v=512)
    assert_close(out, attend(q, cache[0, :21], cache[0, :21, :, :512])[0])


def test_merge():
    q, k, v, _ = layer()
    parts = [
        cubinet.attention(q, k[:, i : i + 16], v[:, i : i + 16], ints([16, 16]), return_lse=True)
        for i in (0, 16, 32)
    ]
    out, lse = cubinet.merge(*zip(*parts, strict=True))
    wanted = expected(q, k, v, ints([48, 48]))
    assert_close(out, wanted[0], 2)
    assert (lse - wanted[1]).abs().max() < 1e-2


def test_no_tokens():
    q, k, v, lengths = layer()
    assert cubinet.attention(q[:0], k, v, lengths[:0]).shape == (0, 1, 6, 64)


@pytest.mark.parametrize(
    ("name", "spoil", "error"),
    [
        ("q", lambda q: q.float(), TypeError),
        ("q", lambda q: q[..., :32], ValueError),
        ("q", lambda q: q.repeat(1, 1, 1, 2)[..., ::2], ValueError),
        ("q", lambda q: q.repeat(1, 2, 1, 1)[:, :2], ValueError),
        ("q", lambda q: q.new_zeros(q.numel() + 1)[1:].view_as(q), cubinet.Error),
        ("k", lambda k: k.to("meta"), ValueError),
        ("k", lambda k: k.as_strided(k.shape, (8, *k.stride()[1:])), ValueError),
        ("v", lambda v: v.bfloat16(), TypeError),
        ("v", lambda v: v[:, :8], ValueError),
        ("kv_lens", lambda lengths: lengths.short(), TypeError),
        ("kv_lens", lambda lengths: lengths.tolist(), TypeError),
        ("kv_lens", lambda lengths: lengths.repeat(2)[::2], ValueError),
        ("kv_lens", lambda lengths: None, TypeError),
        ("page_table", lambda _: ints([[0]]), ValueError),
        ("sinks", lambda _: uniform(5), ValueError),
        ("window", lambda _: 1 << 32, ValueError),
        ("window", lambda _: -1, cubinet.Error),
        ("softmax_scale", lambda _: 0.0, ValueError),
        ("softmax_scale", lambda _: uniform(), TypeError),
    ],
)
def test_an_error_names_the_argument_and_writes_nothing(name, spoil, error):
    arguments = dict(zip(["q", "k", "v", "kv_lens"], layer(2), strict=True))
    out = torch.full_like(cubinet.attention(**arguments), 7)
    arguments[name] = spoil(arguments.get(name))
    with pytest.raises(error, match=f"^{name} "):
        cubinet.attention(**arguments, out=out)
    assert (out == 7).all()


def test_a_backward_pass_raises():
    q, k, v, lengths = layer()
    out = cubinet.attention(q.requires_grad_(), k, v, lengths)
    with pytest.raises(NotImplementedError, match="backward"):
        (out + q).sum().backward()


def test_requests_that_share_pages_as_a_radix_cache_holds_them():
    k, v, q = normal(1500, 1, 64), normal(1500, 1, 64), normal(7, 4, 64)
    slots = torch.cat([whole(1500, 1, 1030).expand(7, -1), whole(1500, 7, 70)], 1).int()
    rows, lengths = torch.randperm(7, device=DEVICE), 1025 + whole(75, 7)
    out = cubinet.attention(
        q, k[:, None], v[:, None], lengths, slots, page_table_rows=rows, sm_budget=2
    )
    for i, own in enumerate(slots[rows].long()):
        own = own[: lengths[i]]
        assert_close(out[i : i + 1], attend(q[i : i + 1], k[own], v[own])[0])
