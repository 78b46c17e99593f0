"""The operators around attention, against torch's and transformers' own."""

import pytest
import torch
import torch.nn.functional as F

import cubinet
from support import DEVICE, assert_close, normal, uniform, whole

SHAPES = [(), (3,), (2, 5), (0,), (7,)]


def rms(x):
    return F.rms_norm(x.double(), x.shape[-1:], eps=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_norms(dtype):
    w, b = normal(256, dtype=dtype), normal(256, dtype=dtype)
    for leading in SHAPES:
        x, z = normal(*leading, 264, dtype=dtype)[..., 8:], normal(*leading, 256, dtype=dtype)
        assert_close(cubinet.norm(x), rms(x))
        assert_close(cubinet.norm(x, w.float(), offset=True), rms(x) * (1 + w.double()))
        assert_close(
            cubinet.norm(x, w, b, center=True, epsilon=0.1),
            F.layer_norm(x.double(), (256,), w.double(), b.double(), 0.1),
        )
        heads = rms(x.unflatten(-1, (4, 64))) * w[:64]
        assert_close(
            cubinet.norm(x, w[:64], group_size=64, gate=z, gate_activation="sigmoid"),
            heads.flatten(-2) * z.double().sigmoid(),
        )
        assert_close(cubinet.norm(x, w, gate=z, gate_first=True), rms(x * F.silu(z.double())) * w)


def test_a_norm_in_place_rounds_as_transformers_does():
    x, residual, w = (
        normal(*shape, dtype=torch.bfloat16) for shape in [(9, 640), (9, 640), (640,)]
    )
    total = x + residual
    cubinet.norm(x, w, residual=residual, sum_out=residual, round_first=True, out=x)
    assert torch.equal(residual, total)
    assert (x != w * rms(total).bfloat16()).float().mean() < 0.002


FUNCTIONS = {
    "gelu_tanh": ({}, lambda g, u: F.gelu(g, approximate="tanh") * u),
    "relu2": ({}, lambda g, u: g.relu().square() * u),
    "sigmoid": ({}, lambda g, u: g.sigmoid() * u),
    "silu": ({}, lambda g, u: F.silu(g) * u),
    "swiglu_oai": (
        {"gate_limit": 1.0, "up_limit": 2.0},
        lambda g, u: g.clamp(max=1) * (1.702 * g.clamp(max=1)).sigmoid() * (u.clamp(-2, 2) + 1),
    ),
    "swiglu_step": (
        {"gate_limit": 1.0, "up_limit": 2.0},
        lambda g, u: F.silu(g).clamp(max=1) * u.clamp(-2, 2),
    ),
    "situ": (
        {"gate_limit": 4.0, "up_limit": 25.0},
        lambda g, u: 4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh(),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gated_activations_alone_and_in_a_gemm(name):
    limits, function = FUNCTIONS[name]
    w = normal(272, 64) / 8
    for leading in SHAPES:
        x, wide = normal(*leading, 64), normal(*leading, 272)
        for gated, split in {
            "halves": lambda t: t.chunk(2, -1),
            "interleaved": lambda t: (t[..., ::2], t[..., 1::2]),
        }.items():
            assert_close(
                cubinet.activation(wide, name, gated=gated, **limits),
                function(*split(wide.double())),
            )
            assert_close(
                cubinet.gemm(x, w, activation=name, gated=gated, **limits),
                function(*split(x.double() @ w.double().T)),
            )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_nan_passes_through_an_activation_and_its_limits(name):
    gate, up = normal(2, 8), normal(2, 8)
    gate[0], up[1] = torch.nan, torch.nan
    assert cubinet.activation(gate, name, up=up, **FUNCTIONS[name][0]).isnan().all()


@pytest.mark.parametrize("format", ["e4m3", "nvfp4"])
def test_fused_quantisation_has_the_bits_of_two_calls(format):
    for rows in (5, 3):
        x = normal(rows, 640)
        for operator in (cubinet.norm, cubinet.activation):
            for fused, apart in zip(
                operator(x, format=format), cubinet.quantize(operator(x), format), strict=True
            ):
                assert torch.equal(
                    fused.flatten().view(torch.uint8), apart.flatten().view(torch.uint8)
                )


def test_16_bit_weights():
    w, bias = normal(136, 272)[:, :264] / 16, normal(136)
    for leading in [*SHAPES, (70,)]:
        x, h = normal(*leading, 264), normal(*leading, 136)
        product = x.double() @ w.double().T
        assert_close(cubinet.gemm(x, w, bias), product + bias)
        torch.testing.assert_close(
            cubinet.gemm(x, w, dtype=torch.float32), product.float(), rtol=0, atol=1e-4
        )
        wanted = product + h
        assert_close(cubinet.gemm(x, w, residual=h, out=h), wanted)


@pytest.mark.parametrize("tokens", [1, 9, 70])
@pytest.mark.parametrize("format", ["int4", "e4m3"])
def test_quantised_weights_take_a_gate_and_a_residual(format, tokens):
    x, h, scales = normal(tokens, 256), normal(tokens, 128), uniform(2, 2).add(1) / 32
    if format == "e4m3":
        w = normal(256, 256).to(torch.float8_e4m3fn)
        values, operands = (
            w.double() * scales.double().kron(x.new_ones(128, 128)),
            {"w_scales": scales},
        )
    else:
        codes = torch.randint(-8, 8, (256, 256), device=DEVICE)
        nibbles = (codes[:, ::2] & 15 | (codes[:, 1::2] & 15) << 4).to(torch.uint8)
        w = cubinet.pack(nibbles, x.new_full((1, 256), 1 / 64), format="int4", dtype=x.dtype)
        values, operands = codes.double() / 64, {}
    gate, up = (x.double() @ values.T).chunk(2, 1)
    fused = {"activation": "silu", "gated": "halves", "residual": h, **operands}
    assert_close(cubinet.gemm(x, w, **fused), F.silu(gate) * up + h)
    wide = cubinet.gemm(x, w, dtype=torch.float32, **operands)
    torch.testing.assert_close(wide, torch.cat([gate, up], 1).float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_a_batch_of_heads_as_mla_absorbs_them(tokens):
    q, w, out = normal(tokens, 3, 192)[..., :128], normal(3, 72, 128) / 8, normal(tokens, 3, 80)
    cubinet.gemm(q.transpose(0, 1), w, out=out[..., :72].transpose(0, 1))
    assert_close(out[..., :72], torch.einsum("thk,hnk->thn", q.double(), w.double()))


def test_gather():
    table = normal(50, 64, dtype=torch.bfloat16)
    for leading in SHAPES:
        ids = whole(50, *leading)
        assert torch.equal(cubinet.gather(table, ids), table[ids])
        shards = [
            cubinet.gather(table[i : i + 25], ids.int(), first_id=i, scale=45.25) for i in (0, 25)
        ]
        assert torch.equal(sum(shards), table[ids] * torch.tensor(45.25).bfloat16())


def test_greedy_sampling_takes_the_lowest_of_ties():
    logits = normal(6, 1001).round()
    tokens, logprobs = cubinet.sample(logits, return_logprobs=True)
    assert tokens.tolist() == [row.index(max(row)) for row in logits.tolist()]
    torch.testing.assert_close(logprobs, logits.float().log_softmax(-1).amax(-1))


def test_sampling_keeps_what_transformers_keeps():
    generation = pytest.importorskip("transformers.generation")
    logits = torch.linspace(0, -2, 40, device=DEVICE)[torch.randperm(40)].repeat(300, 1)
    kept = logits[:1]
    for warper in (
        generation.TemperatureLogitsWarper(0.5),
        generation.TopKLogitsWarper(12),
        generation.TopPLogitsWarper(0.8),
        generation.MinPLogitsWarper(0.1),
    ):
        kept = warper(None, kept)
    seeds = torch.arange(300, device=DEVICE)
    tokens = cubinet.sample(logits, 0.5, top_k=12, top_p=0.8, min_p=0.1, seeds=seeds)
    assert tokens.unique().tolist() == kept[0].isfinite().nonzero().flatten().tolist()


def test_a_draw_depends_on_its_row_alone():
    rows = {
        "logits": normal(9, 700),
        "temperatures": uniform(9),
        "top_p": uniform(9, high=1.0),
        "seeds": whole(1 << 62, 9),
        "positions": whole(1000, 9),
    }
    tokens = cubinet.sample(**rows)
    assert torch.equal(
        cubinet.sample(**{name: t[4:].flip(0) for name, t in rows.items()}), tokens[4:].flip(0)
    )
    assert not torch.equal(cubinet.sample(**rows | {"positions": rows["positions"] + 1}), tokens)


def test_a_step_compiles_whole():
    table, w = normal(64, 128), normal(256, 128) / 8

    def step(ids):
        x = cubinet.gather(table, ids)
        inner = cubinet.activation(cubinet.gemm(cubinet.norm(x), w), gated="halves")
        normed = cubinet.norm(inner, residual=x, sum_out=x)
        return cubinet.sample(
            cubinet.gemm(normed + x, table, dtype=torch.float32), return_logprobs=True
        )

    ids = whole(64, 5)
    torch.testing.assert_close(
        torch.compile(step, fullgraph=True, backend="aot_eager")(ids), step(ids), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: cubinet.norm(x, normal(32)), "weights has shape"),
        (lambda x: cubinet.norm(x, sum_out=x), "residual is null"),
        (lambda x: cubinet.norm(x, residual=x, sum_out=x, out=x), "sum is out"),
        (lambda x: cubinet.norm(x, group_size=48), "must divide n"),
        (lambda x: cubinet.norm(x, group_size=32, format="e4m3"), "multiples of 128"),
        (lambda x: cubinet.norm(x, epsilon=-1.0), "epsilon"),
        (lambda x: cubinet.norm(normal(1, 32776)), "n 32776"),
        (lambda x: cubinet.activation(x, "swish"), "function is 'swish'"),
        (lambda x: cubinet.activation(x, "swiglu_oai"), "only in gated form"),
        (lambda x: cubinet.activation(x, "relu", gate_limit=7.0), "gate_limit"),
        (lambda x: cubinet.activation(x, "situ", up=x), "gate_limit"),
        (lambda x: cubinet.activation(x, up=x[:1]), "up has shape"),
        (lambda x: cubinet.gather(x, uniform(3)), "ids has dtype"),
        (lambda x: cubinet.sample(x, top_k=3), "temperatures is null"),
        (lambda x: cubinet.sample(x, 1.0), "seeds is null"),
        (lambda x: cubinet.sample(x, uniform(3), seeds=whole(9, 2)), "temperatures has shape"),
        (lambda x: cubinet.gemm(x, normal(8, 64).bfloat16()), "w_dtype"),
        (lambda x: cubinet.gemm(x, normal(9, 64), gated="halves"), "must be even"),
        (
            lambda x: cubinet.gemm(
                x, normal(8, 64).to(torch.float8_e4m3fn), w_scales=uniform(1), gated="interleaved"
            ),
            "gates before their ups",
        ),
    ],
)
def test_refusals(call, words):
    with pytest.raises((cubinet.Error, TypeError, ValueError), match=words):
        call(normal(2, 64))


def test_rows_more_than_4_gb_apart():
    """Only the two rows of the memory are touched."""
    stride = 2**31 + 8
    far = torch.empty(stride + 128, dtype=torch.float16, device=DEVICE).as_strided(
        (2, 128), (stride, 1)
    )
    x, out, near = far[:, :64].copy_(normal(2, 64)), far[:, 64:], far[:, :64].clone()
    ids = torch.tensor([1, 0], device=DEVICE)
    assert torch.equal(
        cubinet.norm(x, residual=x, gate=x, out=out), cubinet.norm(near, residual=near, gate=near)
    )
    assert torch.equal(cubinet.activation(x, up=x, out=out), cubinet.activation(near, up=near))
    assert torch.equal(cubinet.gather(x, ids, out=out), near[ids])
    assert torch.equal(cubinet.sample(x), near.argmax(-1))
    cubinet.gemm(x, x, residual=x[:, :2], out=out[:, :2])
    assert_close(out[:, :2], near.double() @ near.double().T + near[:, :2])
