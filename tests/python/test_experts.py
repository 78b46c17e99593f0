"""route, grouped_gemm and moe, and transformers' experts interface."""

import pytest
import torch
from torch.nn.functional import silu

import cubinet
from support import DEVICE, E4M3, assert_close, from_fp4, ints, normal, spread, uniform, whole

EXPERTS, HIDDEN, INNER = 5, 136, 72


def test_ties_go_to_the_lowest_expert_and_masked_groups_never_win():
    ids, weights = cubinet.route(torch.zeros(1, 70, device=DEVICE), 3)
    assert ids.tolist() == [[0, 1, 2]] and weights[0].tolist() == pytest.approx([1 / 70] * 3)
    bias = torch.tensor([-9.0, -9, -3, -2, -1, -8], device=DEVICE)
    options = {"score": "sigmoid", "bias": bias, "groups": 3, "top_groups": 1, "scale": 2.5}
    ids, weights = cubinet.route(torch.zeros(1, 6, device=DEVICE), 2, normalize=True, **options)
    assert ids.tolist() == [[3, 2]] and weights[0].tolist() == pytest.approx([1.25, 1.25])
    assert cubinet.route(torch.zeros(1, 6, device=DEVICE), 1, groups_by_max=True, **options)[0] == 4


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
def test_wild_logits_give_valid_ids(score):
    logits = normal(4, 40).float()
    logits[0, 7], logits[1], logits[2, 2:] = torch.nan, -torch.inf, -torch.inf
    logits[3, :3] = torch.tensor([300.0, 500.0, 400.0])
    ids, weights = cubinet.route(logits, 3, score=score)
    assert all(len(set(row)) == 3 and set(row) <= set(range(40)) for row in ids.tolist())
    assert ids[0, 0] == 7 and weights[0, 0].isnan()
    assert weights[2, 2] == 0 and ids[3].tolist() == [1, 2, 0] and weights[3].isfinite().all()


def test_ids_from_a_table():
    logits, table = normal(3, 8), torch.tensor([[5, 1], [0, 7]], device=DEVICE)
    tokens = torch.tensor([1, 2, 0], device=DEVICE)
    ids, weights = cubinet.route(logits, 2, score="sigmoid", id_table=table, tokens=tokens)
    assert ids.tolist() == [[0, 7], [-1, -1], [5, 1]] and not weights[1].any()
    torch.testing.assert_close(weights[2], logits[2, [5, 1]].float().sigmoid())


def matrices(format, n, k):
    """The weights, their scales, and what they stand for."""
    if format == "dense":
        w = normal(EXPERTS, n, k) / k**0.5
        return w, None, w.double()
    if format == "mxfp4":
        codes = whole(256, EXPERTS, n, k // 2).byte()
        powers = (121 + whole(2, EXPERTS, n, -(-k // 32))).byte()
        packed = [
            cubinet.pack(*own, format=format, dtype=torch.float16)
            for own in zip(codes, powers, strict=True)
        ]
        steps = (powers.double() - 127).exp2().repeat_interleave(32, 2)[..., :k]
        return (
            cubinet.PackedWeights.stack(packed),
            None,
            torch.stack([*map(from_fp4, codes)]) * steps,
        )
    shape, block = {
        "blocks": ((-(-n // 128), -(-k // 128)), (128, 128)),
        "rows": ((n, 1), (1, k)),
        "tensor": ((1, 1), (n, k)),
    }[format]
    codes, scales = (normal(EXPERTS, n, k) * 50).to(E4M3), uniform(EXPERTS, *shape) / 500
    return (
        codes,
        scales,
        codes.double() * torch.stack([spread(s, *block, codes[0]) for s in scales]),
    )


def mixture(x, ids, weights, gate, up, down):
    inner = silu(torch.einsum("md,mkid->mki", x.double(), gate[ids]))
    inner *= torch.einsum("md,mkid->mki", x.double(), up[ids])
    return torch.einsum("mki,mkdi,mk->md", inner, down[ids], weights.double())


@pytest.mark.parametrize("format", ["dense", "mxfp4", "blocks", "rows", "tensor"])
def test_moe(format):
    shapes = (INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)
    stored, scales, exact = zip(*(matrices(format, *shape) for shape in shapes), strict=True)
    named = dict(zip(("gate_scales", "up_scales", "down_scales"), scales, strict=True))
    for m in (1, 50, 0):
        x = normal(m, HIDDEN)
        ids, weights = cubinet.route(normal(m, EXPERTS), 2)
        assert_close(
            cubinet.moe(x, ids, weights, *stored, **named), mixture(x, ids, weights, *exact), 2
        )


def test_shards_add_up_in_place_and_other_experts_are_never_read():
    both, _, exact = matrices("dense", 2 * INNER, HIDDEN)
    down, _, exact_down = matrices("dense", HIDDEN, INNER)
    x, ids, weights = normal(6, HIDDEN), whole(EXPERTS - 1, 6, 3), uniform(6, 3)
    wanted = mixture(x, ids, weights, *exact.chunk(2, 1), exact_down)
    both[-1], down[-1], total = torch.nan, torch.nan, torch.zeros_like(x)
    for own, places in ((slice(2), [0, 1, -1, -1, -1]), (slice(2, None), [-1, -1, 0, 1, 2])):
        stored = *both[own].chunk(2, 1), down[own]
        cubinet.moe(x, ids, weights, *stored, expert_map=ints(places), addend=total, out=total)
    assert_close(total, wanted, 2)


def test_a_token_keeps_its_bits_in_any_batch_and_nan_stays_with_its_token():
    stored = [matrices("dense", *shape)[0] for shape in [(INNER, HIDDEN)] * 2 + [(HIDDEN, INNER)]]
    x, ids, weights = normal(200, HIDDEN), whole(EXPERTS, 200, 2), uniform(200, 2)
    x[1, 5] = torch.nan

    def run(m):
        return cubinet.moe(x[:m], ids[:m], weights[:m], *stored, batch_invariant=True)

    all_rows = run(200)
    assert all_rows[1].isnan().all() and all_rows[2:].isfinite().all()
    assert torch.equal(run(1)[0], all_rows[0]) and torch.equal(run(9)[2:], all_rows[2:9])
    assert torch.equal(
        torch.compile(run, backend="aot_eager", fullgraph=True)(9)[2:], all_rows[2:9]
    )


def test_the_layouts_of_a_grouped_gemm():
    (w, w_scales, exact), counts, room = matrices("blocks", INNER, 256), [3, 0, 16, 9, 1], 16
    codes, scales = cubinet.quantize(normal(EXPERTS * room, 256, dtype=torch.bfloat16))
    x, first = codes.double() * spread(scales, 1, 128, codes), ints(range(EXPERTS)) * room
    used = (torch.arange(room, device=DEVICE) < ints(counts)[:, None]).flatten()
    experts = torch.arange(EXPERTS, device=DEVICE).repeat_interleave(room)
    wanted = torch.einsum("mk,mnk->mn", x, exact[experts]) * used[:, None]
    ends = torch.where(ints(counts) > 0, first + ints(counts), first + room)
    options = {"w_scales": w_scales, "x_scales": scales}
    assert_close(cubinet.grouped_gemm(codes, w, experts.where(used, -1).int(), **options), wanted)
    found = cubinet.grouped_gemm(codes, w, ends, grouping="ends", alignment=room, **options)
    assert_close(found[experts != 1], wanted[experts != 1])
    options["x_scales"] = scales.unflatten(0, (EXPERTS, room))
    found = cubinet.grouped_gemm(
        codes.view(EXPERTS, room, -1), w, ints(counts), grouping="masked", **options
    )
    assert_close(found.flatten(0, 1), wanted)


def test_errors_name_the_argument():
    up, down = matrices("dense", INNER, HIDDEN)[0], matrices("dense", HIDDEN, INNER)[0]
    x, ids, weights = normal(2, HIDDEN), whole(EXPERTS, 2, 2), uniform(2, 2)
    for words, call in [
        ("^down has shape", lambda: cubinet.moe(x, ids, weights, up, up, up)),
        ("^gate must have", lambda: cubinet.moe(x, ids, weights, down, up, down)),
        (
            "^gate has strides",
            lambda: cubinet.moe(x, ids, weights, up.repeat(1, 2, 1)[:, :INNER], up, down),
        ),
        ("^weights has shape", lambda: cubinet.moe(x, ids, weights[:1], up, up, down)),
        ("^up_scales is None", lambda: cubinet.moe(x, ids, weights, None, up.to(E4M3), down)),
        ("expert's down, w_dtype", lambda: cubinet.moe(x, ids, weights, up, up, down.bfloat16())),
        ("^groups has shape", lambda: cubinet.grouped_gemm(x, up, ints([0]))),
        ("^top_k is 9", lambda: cubinet.route(normal(2, 8), 9)),
    ]:
        with pytest.raises((ValueError, TypeError, cubinet.Error), match=words):
            call()


SIZES = {
    "vocab_size": 64,
    "pad_token_id": 0,
    "hidden_size": 64,
    "intermediate_size": 40,
    "moe_intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
}
DEEPSEEK = {"n_routed_experts": 8, "first_k_dense_replace": 0, "n_group": 2, "topk_group": 1}
FAMILIES = {
    "qwen3_moe": {"num_experts": 8},
    "gpt_oss": {"num_local_experts": 8, "initializer_range": 0.6},
    "deepseek_v3": DEEPSEEK,
    "glm4_moe": DEEPSEEK,
    "mistral4": DEEPSEEK,
    "minimax_m2": {"num_local_experts": 8},
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "vocab_size_per_layer_input": 64,
    },
    "nemotron_h": {"n_routed_experts": 8, "layers_block_type": ["moe"]},
    "deepseek_v4": {"n_routed_experts": 8, "swiglu_limit": 1.0},
}


def make_model(family, **changes):
    transformers = pytest.importorskip("transformers")
    import cubinet.transformers  # noqa: F401

    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {family}")
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    options = {"attn_implementation": "eager", "experts_implementation": "cubinet"}
    model = transformers.AutoModel.from_config(config, **options).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_()
    return model.to(DEVICE, torch.float16)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_models_experts_match_eager(family, tmp_path):
    """Both get the inputs and the choices that the model made."""
    model, calls = make_model(family), []
    layers = [layer for layer in model.modules() if hasattr(layer, "has_gate")]
    hooks = [layer.register_forward_hook(lambda *call: calls.append(call)) for layer in layers]
    model(whole(64, 2, 9), use_cache=False)
    assert len(calls) == len(hooks) == 1
    hooks[0].remove()
    model.save_pretrained(tmp_path)  # with weights that were laid out anew
    layer, (x, ids, weights), found = calls[0]
    torch.compiler.reset()
    assert torch.equal(
        torch.compile(layer, backend="aot_eager", fullgraph=True)(x, ids, weights), found
    )
    model.set_experts_implementation("eager")
    assert_close(found, layer.double()(x.double(), ids, weights.double()), 2)


def test_an_unknown_activation_is_refused():
    with pytest.raises(NotImplementedError, match="Qwen3MoeExperts has an activation"):
        make_model("qwen3_moe", hidden_act="gelu")(whole(64, 1, 3))
