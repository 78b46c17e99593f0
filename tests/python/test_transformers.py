"""Small random models with real ones' heads. On the simulated driver the contexts are short."""

import pytest
import torch

from support import DEVICE, ON_GPU, whole

transformers = pytest.importorskip("transformers")

import cubinet.transformers  # noqa: E402, F401

WINDOW, PROMPT, STEPS = (128, 300, 64) if ON_GPU else (32, 70, 4)
LAYERS, WORDS = 2, 256

# Gemma's cap is far below the real 50, which random scores would never reach.
MODELS = {
    "llama": (24, 8, 128, {}),
    "qwen2": (28, 4, 128, {}),
    "gemma2": (16, 8, 256, {"sliding_window": WINDOW, "attn_logit_softcapping": 3.0}),
    "phi3": (32, 32, 96, {"sliding_window": WINDOW}),
    "gpt_oss": (
        64,
        8,
        64,
        {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    ),
}


def make_model(kind, attention, dtype=torch.bfloat16, like=None):
    heads, kv_heads, head_dim, extras = MODELS[kind]
    config = transformers.AutoConfig.for_model(
        kind,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        hidden_size=8 * heads,
        intermediate_size=256,
        num_hidden_layers=LAYERS,
        vocab_size=WORDS,
        initializer_range=(8 * heads) ** -0.5,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=None,
        **extras,
    )
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=attention, dtype=dtype
        )
    if like is not None:
        model.load_state_dict(like.state_dict())
    elif kind == "gpt_oss":
        for layer in model.model.layers:
            layer.self_attn.sinks.data.normal_(3, 1)
    return model.eval()


def left_padded():
    columns = torch.arange(PROMPT, device=DEVICE)
    return 2 + whole(WORDS - 2, 2, PROMPT), torch.stack(
        [columns >= 0, columns >= PROMPT - WINDOW // 2]
    ).long()


@torch.no_grad()
def forced_logits(model, tokens, mask):
    """Of the real tokens, through the prompt and then step by step."""
    cache, logits = transformers.DynamicCache(config=model.config), []
    positions = (mask.cumsum(1) - 1).clamp(0)
    for start, end in [(0, PROMPT), *((i, i + 1) for i in range(PROMPT, tokens.shape[1]))]:
        step = model(
            tokens[:, start:end],
            attention_mask=mask[:, :end],
            position_ids=positions[:, start:end],
            past_key_values=cache,
        )
        logits.append(step.logits.double())
    return torch.cat(logits, 1) * mask[..., None]


def assert_as_close(ours, stock, exact, name):
    errors = [float((logits - exact).norm() / exact.norm()) for logits in (ours, stock)]
    print(f"{name}: error {errors[0]:.2e}, stock {errors[1]:.2e}")
    assert errors[0] <= 2 * errors[1]


@pytest.mark.parametrize("kind", MODELS)
def test_logits_are_as_close_to_fp32_as_the_stock_ones(kind, capfd):
    model = make_model(kind, "cubinet")
    prompt, mask = left_padded()
    tokens, mask = (
        torch.cat([prompt, whole(WORDS, 2, STEPS)], 1),
        torch.nn.functional.pad(mask, (0, STEPS), value=1),
    )
    ours = forced_logits(model, tokens, mask)
    log = capfd.readouterr().err
    assert log.count("cubinet: attention") == LAYERS * (1 + STEPS)
    assert "attention_append_bf16" in log and "attention_decode_bf16" in log
    # sdpa has neither a soft cap nor sinks.
    stock = forced_logits(
        make_model(kind, "eager" if kind in ("gemma2", "gpt_oss") else "sdpa", like=model),
        tokens,
        mask,
    )
    exact = forced_logits(make_model(kind, "eager", torch.float32, model), tokens, mask)
    for name, part in (("prefill", slice(PROMPT)), ("decode", slice(PROMPT, None))):
        assert_as_close(ours[:, part], stock[:, part], exact[:, part], f"{kind} {name}")


@pytest.mark.parametrize("kind", ["qwen2", "gpt_oss"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(kind, cache):
    model = make_model(kind, "cubinet")
    prompt, mask = left_padded()
    compiling = transformers.CompileConfig(fullgraph=True)
    if DEVICE == "cpu":
        compiling.backend, compiling.mode, compiling._compile_all_devices = "aot_eager", None, True
    result = model.generate(
        prompt,
        attention_mask=mask,
        max_new_tokens=6,
        do_sample=False,
        cache_implementation=cache,
        output_logits=True,
        return_dict_in_generate=True,
        compile_config=compiling,
        disable_compile=kind != "qwen2",
    )
    tokens, mask = result.sequences[:, :-1], torch.nn.functional.pad(mask, (0, 5), value=1)
    stock, exact = (
        forced_logits(make_model(kind, "eager", dtype, model), tokens, mask)[:, PROMPT - 1 :]
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert_as_close(torch.stack(result.logits, 1), stock, exact, kind)


@torch.no_grad()
def test_right_padding_no_mask_and_no_cache():
    model = make_model("phi3", "cubinet")
    others = [
        make_model("phi3", "eager", dtype, model) for dtype in (torch.bfloat16, torch.float32)
    ]
    tokens, mask = left_padded()
    for given, real in ((mask.flip(1), mask.flip(1).bool()), (None, mask >= 0)):
        assert_as_close(
            *(
                m(tokens, attention_mask=given, use_cache=False).logits[real].double()
                for m in (model, *others)
            ),
            "phi3",
        )


@torch.no_grad()
def test_other_masks_are_refused():
    model = make_model("qwen2", "cubinet")
    tokens, mask = left_padded()
    mask[0, 3] = 0
    with pytest.raises(NotImplementedError, match="padding between"):
        model(tokens, attention_mask=mask)
    with pytest.raises(NotImplementedError, match="adds no bias"):
        model(tokens, attention_mask=torch.ones(2, 1, PROMPT, PROMPT, device=DEVICE))


def beside_eager(kind, call, name):
    model = make_model(kind, "cubinet")
    others = [make_model(kind, "eager", dtype, model) for dtype in (torch.bfloat16, torch.float32)]
    with torch.no_grad():
        assert_as_close(*(call(m).logits.double() for m in (model, *others)), name)


@pytest.mark.parametrize("kind", ["qwen2", "gemma2"])
@pytest.mark.parametrize("has_offsets", [False, True])
def test_packed_sequences(kind, has_offsets):
    lengths = [3, PROMPT - 12, 1, 8]
    tokens = whole(WORDS, 1, PROMPT)
    given = {"position_ids": torch.cat([torch.arange(n, device=DEVICE) for n in lengths])[None]}
    if has_offsets:
        offsets = torch.tensor([0, *lengths], device=DEVICE).cumsum(0)
        given |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    beside_eager(kind, lambda model: model(tokens, use_cache=False, **given), "packed")


@torch.no_grad()
def test_autocast():
    model, (tokens, _) = make_model("qwen2", "cubinet", torch.float32), left_padded()
    eager = make_model("qwen2", "eager", torch.float32, model)
    with torch.autocast(DEVICE, torch.bfloat16):
        ours, stock = model(tokens).logits.double(), eager(tokens).logits.double()
    assert_as_close(ours, stock, eager(tokens).logits.double(), "autocast")


@torch.no_grad()
def test_gemma_3_with_images():
    text = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "head_dim": 32,
        "vocab_size": WORDS,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "sliding_window": 12,
        "query_pre_attn_scalar": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "initializer_range": 0.125,
    }
    vision = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 8,
    }
    tokens, mask = left_padded()
    tokens[0, 2:18] = tokens[0, 40:56] = tokens[1, -16:] = 1
    given = {
        "attention_mask": mask,
        "token_type_ids": (tokens == 1).long(),
        "pixel_values": torch.randn(3, 3, 32, 32, device=DEVICE),
    }
    results = []
    for attention, dtype in (
        ("cubinet", torch.half),
        ("eager", torch.half),
        ("eager", torch.float),
    ):
        torch.manual_seed(0)
        config = transformers.Gemma3Config(
            text_config=text, vision_config=vision, mm_tokens_per_image=16, image_token_index=1
        )
        model = transformers.AutoModelForImageTextToText.from_config(
            config, attn_implementation=attention
        )
        model.model.multi_modal_projector.mm_input_projection_weight.normal_()
        results.append(model.to(DEVICE, dtype).eval()(tokens, **given).logits[mask.bool()].double())
    assert_as_close(*results, "images")


@pytest.mark.parametrize("kind", ["qwen2", "gemma2"])
def test_continuous_batching(kind, capfd):
    if not ON_GPU:
        pytest.importorskip("psutil")  # from which transformers learns the host's memory
    model = make_model(kind, "cubinet", torch.float16)
    exact = make_model(kind, "eager", torch.float32, model)
    prompts = [whole(WORDS, n).tolist() for n in (PROMPT, 3, WINDOW - 2, 17)]
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(block_size=16, num_blocks=64, max_batch_tokens=48),
        progress_bar=False,
    )
    assert len(results) == len(prompts) and "cubinet: attention" in capfd.readouterr().err
    assert model.config._attn_implementation == "cubinet"
    for result in results.values():
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens], device=DEVICE)
        logits = exact(tokens[:, :-1]).logits[0, len(result.prompt_ids) - 1 :]
        assert len(logits) == 5
        assert (logits.amax(-1) - logits[range(5), result.generated_tokens]).max() < 0.02


@pytest.mark.parametrize("name", ["indices", "block_indices", "something_new"])
@torch.no_grad()
def test_an_unknown_argument_is_refused(name):
    model, (tokens, _) = make_model("qwen2", "cubinet"), left_padded()
    model(tokens, **{name: None})
    with pytest.raises(NotImplementedError, match=f"does not serve {name}"):
        model(tokens, **{name: tokens})


def test_a_model_with_packed_layers_is_not_saved(tmp_path):
    model = make_model("qwen2", "cubinet")
    weight = model.lm_head.weight.to(torch.float8_e4m3fn)
    model.lm_head = cubinet.nn.FP8Linear(weight, torch.ones(1, device=DEVICE))
    with pytest.raises(NotImplementedError, match="lm_head"):
        model.save_pretrained(tmp_path)
