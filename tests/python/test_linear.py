import pytest
import torch

import cubinet
from cubinet import nn
from support import (
    DEVICE,
    E4M3,
    assert_close,
    from_fp4,
    in_words,
    ints,
    needs_gpu,
    normal,
    spread,
    uniform,
    whole,
)

N, K = 136, 384


def integers(bits, groups):
    """Unsigned codes [K, N], zero points and scales [G, N], and the weights [N, K]."""
    codes, zeros = whole(1 << bits, K, N), whole(1 << bits, int(groups.max()) + 1, N)
    scales = (uniform(*zeros.shape) / (1 << bits)).half()
    return codes, zeros, scales, ((codes - zeros[groups]) * scales.double()[groups]).T


def in_groups(size):
    return torch.arange(K, device=DEVICE) // size


def check_layer(layer, w, bias=0, dtype=torch.float16):
    assert (layer.out_features, layer.in_features) == w.shape
    for leading in [(), (2, 20), (0,)]:
        x = normal(*leading, w.shape[1], dtype=dtype)
        assert_close(layer(x), x.double() @ w.T + bias)


@pytest.mark.parametrize(
    ("bits", "version", "size", "shuffled"),
    [
        (4, 1, 128, False),
        (4, 2, 32, True),
        (8, 1, K, False),
        (8, 2, 256, True),
        (4, 1, 16, True),
        (8, 2, 48, False),
    ],
)
def test_gptq(bits, version, size, shuffled):
    groups = in_groups(size)[torch.randperm(K)] if shuffled else in_groups(size)
    (codes, zeros, scales, w), bias = integers(bits, groups), normal(N)
    tensors = {
        "qweight": in_words(codes.T, bits).T.contiguous(),
        "qzeros": in_words(zeros, bits) - (2 - version) * in_words(torch.ones_like(zeros), bits),
        "scales": scales,
        "g_idx": groups.int(),
        "bias": bias,
    }
    check_layer(nn.GPTQLinear(**tensors, bits=bits, version=version), w, bias)


@pytest.mark.parametrize(("size", "shards"), [(128, 2), (32, 4)])
def test_shards_of_an_act_order_layer(size, shards):
    groups = in_groups(size)[torch.randperm(K)]
    codes, zeros, scales, w = integers(4, groups)
    for own in torch.arange(K, device=DEVICE).chunk(shards):
        tensors = in_words(codes[own].T, 4).T.contiguous(), in_words(zeros, 4), scales
        layer = nn.GPTQLinear(*tensors, groups[own].int(), group_size=size, version=2)
        check_layer(layer, w[:, own])


def test_an_index_that_was_never_filled_in_is_refused():
    codes, zeros, scales, _ = integers(4, in_groups(128))
    tensors = in_words(codes.T, 4).T.contiguous(), in_words(zeros, 4), scales
    with pytest.raises(cubinet.Error, match="gives group 0 384 columns"):
        nn.GPTQLinear(*tensors, torch.zeros_like(in_groups(1)).int(), group_size=128)


@pytest.mark.parametrize("k", [1, 93, 380])
def test_any_k(k):
    codes, scales = whole(16, N, k), uniform(N, -(-k // 32)).half() / 16
    words = in_words(torch.nn.functional.pad(codes, (0, -k % 8)), 4)
    options = {"layout": "compressed_tensors", "dtype": torch.float16, "group_size": 32}
    layer = nn.PackedLinear(cubinet.pack(words, scales, k=k, **options))
    check_layer(layer, (codes - 8) * spread(scales, 1, 32, codes))
    with pytest.raises(ValueError, match=f"^k is {k + 8}, but codes has room"):
        cubinet.pack(words, scales, k=k + 8, **options)

    codes, scales = (normal(N, k) * 50).to(E4M3), uniform(N, 1) / 500
    layer = nn.FP8Linear(codes, scales, quantize_input=False)
    check_layer(layer, codes.double() * scales)
    with pytest.raises(ValueError, match=f"^x has {k + 1} channels"):
        layer(normal(2, k + 1))


@pytest.mark.parametrize("k", [K, 93])
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("is_symmetric", [False, True])
def test_w8a8(k, is_static, is_symmetric):
    codes, scales, bias = (whole(256, N, k) - 128).char(), uniform(N, 1) / 500, normal(N)
    # Whole numbers from one end of the range to the other, which quantise to themselves.
    point, step = 0 if is_symmetric else -20, 0.25
    x = (whole(255, 2, 20, k) - 127 - point).double()
    x[..., 0], x[..., 1] = -127.5 if is_symmetric else -128 - point, 127 - point
    layer = nn.Int8Linear(
        codes,
        scales,
        bias,
        input_scale=torch.tensor([step], device=DEVICE) if is_static else None,
        input_zero_point=ints([point]).char() if is_static and not is_symmetric else None,
        symmetric_input=is_symmetric,
        dtype=torch.float16,
    ).half()
    y = layer((x * step).half())
    assert_close(y, x.round() * step @ (codes.double() * scales).T + bias)
    assert torch.equal(
        torch.compile(layer, backend="aot_eager", fullgraph=True)((x * step).half()), y
    )
    assert layer(normal(0, k)).shape == (0, N)


def test_w8a8_sums_are_exact_at_their_limit():
    k = 1 << 16
    x, w = (torch.full((rows, k), -128, dtype=torch.int8, device=DEVICE) for rows in (1, 8))
    scale = torch.tensor(2.0**-12, device=DEVICE)
    options = {"x_scales": scale, "w_scales": scale, "dtype": torch.float16}
    y = cubinet.gemm(x, w, x_zero_points=ints([127])[0], w_sums=w.sum(1).int(), **options)
    assert y.tolist() == [[127.5] * 8]
    with pytest.raises(cubinet.Error, match="65536"):
        cubinet.gemm(x.repeat(1, 2), w.repeat(1, 2), **options)


@pytest.mark.parametrize("static", [None, 0.1])
def test_nan_reaches_the_result_of_int8_activations(static):
    x = normal(4, K, dtype=torch.bfloat16)
    x[1, 200], x[2, 7], x[3] = torch.nan, torch.inf, 0
    scale = static and torch.tensor(static, device=DEVICE)
    y = nn.Int8Linear(whole(100, N, K).char(), uniform(N), input_scale=scale)(x)
    assert y[1].isnan().all() and y[0].isfinite().all() and not y[3].any()
    assert y[2].isfinite().all() if static else y[2].isnan().all()


def test_gptq_v1_gives_a_borrow_back():
    eights = ints([0x88888888 - (1 << 32)])
    zeros = (eights - 8 - 0x11111111)[None]
    layer = nn.GPTQLinear(eights.repeat(16, 8), zeros, torch.ones(1, 8, device=DEVICE).half())
    assert layer(torch.ones(128, device=DEVICE).half()).tolist() == [1024] + 7 * [0]


@pytest.mark.parametrize(
    ("k", "size", "is_plain"),
    [(576, 192, False), (576, 256, False), (384, 96, True), (232, 128, True)],
)
def test_a_group_size_is_never_guessed(k, size, is_plain):
    codes, scales = whole(100, N, k).char(), uniform(-(-k // size), N).half() / 100
    options = {"format": "int8", "dtype": torch.float16}
    if not is_plain:
        with pytest.raises(ValueError, match="192 or 256 fit; give the group_size"):
            cubinet.pack(codes, scales, **options)
        options["group_size"] = size
    x, w = normal(3, k), codes * spread(scales.T, 1, size, codes)
    assert_close(cubinet.gemm(x, cubinet.pack(codes, scales, **options)), x.double() @ w.T)


def test_awq_under_bf16():
    codes, zeros, scales, w = integers(4, in_groups(64))
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    layer = nn.AWQLinear(
        in_words(codes, 4, order), in_words(zeros, 4, order), scales, dtype=torch.bfloat16
    )
    check_layer(layer, w, dtype=torch.bfloat16)
    with pytest.raises(TypeError, match="^x has dtype"):
        layer(normal(1, K))


def test_compressed_tensors_with_an_epilogue():
    codes, zeros, scales, w = integers(4, in_groups(128))
    packed = cubinet.pack(
        in_words(codes.T, 4),
        scales.T.contiguous(),
        in_words(zeros, 4).T.contiguous(),
        layout="compressed_tensors",
        dtype=torch.float16,
    )
    x, by, bias = normal(3, 2 * K)[:, :K], uniform(K).half(), normal(N)
    y = cubinet.gemm(x, packed, bias, input_scales=by, alpha=0.1, activation="gelu_tanh")
    assert_close(
        y, torch.nn.functional.gelu(0.1 * (x * by).double() @ w.T + bias, approximate="tanh")
    )


def test_plain_int8():
    codes, scales = (whole(256, N, K) - 128).to(torch.int8), uniform(N) / 100
    check_layer(
        nn.PackedLinear(cubinet.pack(codes, scales, format="int8", dtype=torch.float16)),
        codes * scales.double()[:, None],
    )


def test_fp4():
    codes, scales, whole_scale = (
        whole(256, N, K // 2).byte(),
        (uniform(N, K // 16) * 100).to(E4M3),
        uniform() / 1000,
    )
    w = from_fp4(codes) * scales.double().repeat_interleave(16, 1) * whole_scale
    check_layer(nn.NVFP4Linear(codes, scales, whole_scale, dtype=torch.float16), w)
    check_layer(
        nn.NVFP4Linear(
            codes, scales, weight_global_scale=1 / whole_scale[None], dtype=torch.float16
        ),
        w,
    )

    parts = torch.where(torch.arange(N, device=DEVICE) < 50, 1.0, 1.37)
    fused = nn.NVFP4Linear(codes, scales, whole_scale * parts, dtype=torch.float16)
    check_layer(fused, w * parts[:, None])

    packed = cubinet.pack(codes, scales, format="nvfp4", global_scale=whole_scale)
    x = normal(5, K, dtype=torch.bfloat16)
    x_scale = x.float().abs().max() / 2688
    x_codes, x_scales = cubinet.quantize(x, "nvfp4", global_scale=x_scale)
    stored = from_fp4(x_codes) * x_scales.double().repeat_interleave(16, 1) * x_scale
    assert (stored - x).std() < 0.12
    for layout in ("linear", "8x4", "128x4"):
        x_codes, x_scales = cubinet.quantize(x, "nvfp4", global_scale=x_scale, scale_layout=layout)
        assert_close(
            cubinet.gemm(
                x_codes, packed, x_scales=x_scales, x_global_scale=x_scale, x_scale_layout=layout
            ),
            stored @ w.T,
        )

    powers = (120 + whole(6, N, K // 32)).byte()
    w = from_fp4(codes) * (powers.double() - 127).exp2().repeat_interleave(32, 1)
    check_layer(
        nn.PackedLinear(cubinet.pack(codes, powers, format="mxfp4", dtype=torch.float16)), w
    )


@pytest.mark.parametrize(
    ("shape", "block"), [((2, 3), (128, 128)), ((N, 1), (1, K)), ((1, 1), (N, K))]
)
def test_fp8(shape, block):
    codes, scales, bias = (normal(N, K) * 50).to(E4M3), uniform(*shape) / 500, normal(N)
    w = codes.double() * spread(scales, *block, codes)
    check_layer(nn.FP8Linear(codes, scales, bias, quantize_input=False).half(), w, bias.bfloat16())
    x = normal(7, K, dtype=torch.bfloat16)
    x_codes, x_scales = cubinet.quantize(x)
    stored = x_codes.double() * spread(x_scales, 1, 128, x)
    assert (stored - x).std() < 0.03
    assert_close(nn.FP8Linear(codes, scales)(x), stored @ w.T)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_fp8_with_e8m0_scales(dtype):
    codes, powers = (normal(N, K) * 50).to(E4M3), (116 + whole(4, 2, 3)).byte()
    w = codes.double() * spread((powers.double() - 127).exp2(), 128, 128, codes)
    check_layer(nn.FP8Linear(codes, powers.view(dtype), quantize_input=False), w)
    with pytest.raises(TypeError, match="^weight_scale_inv has dtype"):
        nn.FP8Linear(codes, powers.int())


def test_nan_reaches_the_result_of_a_quantised_input():
    x = normal(3, K, dtype=torch.bfloat16)
    x[1, 200] = torch.nan
    y = nn.FP8Linear(normal(N, K).to(E4M3), uniform(2, 3))(x)
    assert y[1].isnan().all() and y[::2].isfinite().all()


def test_layers_are_never_left_out_of_a_state_dict():
    codes = whole(100, N, K).char()
    for layer in (
        nn.PackedLinear(cubinet.pack(codes, uniform(N), format="int8")),
        nn.FP8Linear(codes.to(E4M3), uniform(1)),
    ):
        model = torch.nn.ModuleDict({"up": layer})
        with pytest.raises(NotImplementedError, match="'up' holds its weights"):
            model.state_dict()
        with pytest.raises(RuntimeError, match="Missing key"):
            model.load_state_dict({})


@needs_gpu
@pytest.mark.parametrize(
    ("m", "n", "k"), [(4, 2048, 7168), (64, 4096, 7168), (128, 7168, 2048), (1024, 2048, 1536)]
)
def test_fp8_agrees_with_scaled_mm(m, n, k):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("torch has these block scales on Hopper only")
    x, x_scales = cubinet.quantize(normal(m, k, dtype=torch.bfloat16))
    w, w_scales = (normal(n, k) * 50).to(E4M3), uniform(n // 128, k // 128) / 500
    theirs = torch._scaled_mm(x, w.T, x_scales, w_scales.T, out_dtype=torch.bfloat16)
    assert_close(cubinet.gemm(x, w, x_scales=x_scales, w_scales=w_scales), theirs)


def test_errors_name_the_argument():
    codes, zeros, scales, _ = integers(4, in_groups(128))
    words = in_words(codes.T, 4).T.contiguous()
    with pytest.raises(ValueError, match="^zeros has shape"):
        cubinet.pack(words, scales, zeros.int(), layout="gptq")
    with pytest.raises(ValueError, match="^scales has shape"):
        cubinet.pack(words, scales, layout="gptq", group_size=64)
    with pytest.raises(ValueError, match="^layout is"):
        cubinet.pack(words, scales, layout="marlin", group_size=128)
    packed, x = cubinet.pack(words, scales, layout="gptq", dtype=torch.float16), normal(2, K)
    with pytest.raises(ValueError, match="^x has shape"):
        cubinet.gemm(x[:, :128], packed)
    with pytest.raises(ValueError, match="^x has strides"):
        cubinet.gemm(x.T.contiguous().T, packed)
    with pytest.raises(TypeError, match="^bias has dtype"):
        cubinet.gemm(x, packed, uniform(N))
    with pytest.raises(TypeError, match="^w_scales is None"):
        cubinet.gemm(x, normal(N, K).to(E4M3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_mxfp8_code_is_exact_and_nan_spoils_only_its_channel(dtype):
    codes = torch.arange(256, device=DEVICE).to(torch.uint8).repeat(3, 1)
    codes[:2, 127::128] = 0
    scales = torch.tensor([[127, 122, 133, 125] * 2] * 3, dtype=torch.uint8, device=DEVICE)
    weights = cubinet.pack(codes.view(E4M3), scales, format="mxfp8", dtype=dtype)
    found = cubinet.gemm(torch.eye(256, dtype=dtype, device=DEVICE), weights).T
    wanted = codes.view(E4M3).double() * 2 ** (scales.double() - 127).repeat_interleave(32, 1)
    assert torch.equal(found[:2].double(), wanted[:2]) and found[2].isnan().all()
