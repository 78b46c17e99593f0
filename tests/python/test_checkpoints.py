"""Quantised checkpoints through transformers' from_pretrained and save_pretrained."""

import json
import os
import shutil

import pytest
import torch

transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

import cubinet.transformers.quantized  # noqa: E402, F401
from formats import FORMATS, OTHER_FORMATS, tolerance_of  # noqa: E402
from models import make_checkpoint, prompts  # noqa: E402
from support import DEVICE, E4M3, assert_close, normal  # noqa: E402

LAYER = "model.layers.0.mlp.up_proj"


def load(folder, kind=transformers.AutoModelForCausalLM, **options):
    model, report = kind.from_pretrained(
        folder, attn_implementation="cubinet", output_loading_info=True, **options
    )
    assert not report["missing_keys"] and set(report["unexpected_keys"]) <= {"lm_head.weight"}
    return model.to(DEVICE)


@torch.no_grad()
def assert_matches(model, reference, weights):
    tokens = torch.tensor(prompts(9))
    found, wanted = model(tokens.to(DEVICE))[0].float().cpu(), reference(tokens)[0]
    assert (found.log_softmax(-1) - wanted.log_softmax(-1)).abs().max() <= tolerance_of(weights)


def contents(folder):
    """Of all shards, bit for bit."""
    return {
        name: (tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).tolist())
        for path in folder.glob("*.safetensors")
        for name, tensor in load_file(path).items()
    }


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())


def rewrite(folder, tensors=(), **settings):
    """A tensor of None is taken out."""
    changed = load_file(folder / "model.safetensors") | dict(tensors)
    kept = {name: t.contiguous().clone() for name, t in changed.items() if t is not None}
    save_file(kept, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    config = settings_of(folder)
    config["quantization_config"] = config.get("quantization_config", {}) | settings
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("weights", [*FORMATS, *OTHER_FORMATS])
def test_each_format_loads_and_is_saved_as_it_was(tmp_path, weights):
    first, second = tmp_path / "first", tmp_path / "second"
    checkpoint = make_checkpoint(first, "biases", weights, intermediate_size=384)
    model, stored, settings = load(first), contents(first), settings_of(first)
    assert_matches(model, checkpoint.reference, weights)
    shutil.rmtree(first)
    model.save_pretrained(second, max_shard_size="100KB")
    assert len(list(second.glob("*.safetensors"))) > 1 and contents(second) == stored
    assert settings_of(second)["quantization_config"] == settings["quantization_config"]
    assert_matches(load(second), checkpoint.reference, weights)


@pytest.mark.parametrize("weights", ["static-w8a8", "dynamic-w8a8"])
@torch.no_grad()
def test_each_w8a8_layer_rounds_as_its_format_says(tmp_path, weights):
    """In a whole model, one value that rounds the other way changes the rounding of many."""
    reference = make_checkpoint(tmp_path, "biases", weights).reference.double()
    model, x = load(tmp_path), normal(9, 256)
    x[:, 0] = 6  # a largest value that is negative would lie between two codes
    names = [name for name, _ in reference.named_modules() if name.endswith("_proj")]
    for name in names:
        wanted = reference.get_submodule(name)(x.cpu().double())
        assert_close(model.get_submodule(name)(x), wanted.to(DEVICE))
    assert len(names) >= 7


def assert_loads_and_saves(first, second, reference):
    model, stored = load(first), contents(first)
    assert_matches(model, reference, None)
    model.save_pretrained(second)
    assert contents(second) == stored


@pytest.mark.parametrize(
    "weights", ["gptq", "compressed-int4", "modelopt-nvfp4", "modelopt-blocks", "compressed-int8"]
)
def test_quantised_experts(tmp_path, weights):
    checkpoint = make_checkpoint(tmp_path / "first", "experts", weights, num_hidden_layers=1)
    assert_loads_and_saves(tmp_path / "first", tmp_path / "second", checkpoint.reference)


@pytest.mark.parametrize(
    ("weights", "tensors", "words"),
    [
        ("gptq-act-order", {}, "act-order"),
        ("modelopt-awq", {}, "input scales"),
        (
            "compressed-int8",
            {"5.up_proj.weight": None, "5.up_proj.weight_scale": None},
            "expert 5 has no up",
        ),
        ("compressed-int8", {"6.up_proj.weight": torch.ones(2, 2)}, "no up projection of expert 6"),
    ],
)
def test_experts_that_are_not_served_are_named(tmp_path, weights, tensors, words):
    make_checkpoint(tmp_path, "experts", weights, num_hidden_layers=1)
    rewrite(tmp_path, {f"model.layers.0.mlp.experts.{name}": t for name, t in tensors.items()})
    with pytest.raises(ValueError, match=f"mlp.experts: .*{words}"):
        load(tmp_path)


def test_experts_that_transformers_renames(tmp_path):
    first = tmp_path / "first"
    reference, quantised = make_checkpoint(first, "mixtral").reference, {}
    experts = reference.model.layers[0].mlp.experts
    for number in range(len(experts.down_proj)):
        own = *experts.gate_up_proj.data[number].chunk(2), experts.down_proj.data[number]
        for name, weight in zip(("w1", "w3", "w2"), own, strict=True):
            stored, value = OTHER_FORMATS["compressed-int8"][1](weight)
            weight.copy_(value)
            owner = f"model.layers.0.block_sparse_moe.experts.{number}.{name}"
            quantised |= {f"{owner}.{key}": tensor for key, tensor in stored.items()}
    rewrite(first, quantised, **OTHER_FORMATS["compressed-int8"][0])
    assert_loads_and_saves(first, tmp_path / "second", reference)


def test_gpt_oss(tmp_path):
    checkpoint = make_checkpoint(tmp_path / "first", "gpt-oss", "mxfp4")
    # transformers keeps this model's norms in fp32.
    norms = {n: own.data for n, own in checkpoint.reference.named_parameters() if "norm" in n}
    rewrite(tmp_path / "first", norms)
    assert_loads_and_saves(tmp_path / "first", tmp_path / "second", checkpoint.reference)


def test_a_layer_left_alone_a_quantised_head_and_kv_scales(tmp_path):
    reference = make_checkpoint(
        tmp_path, "llama", "compressed-int8", tie_word_embeddings=True
    ).reference
    head, value = OTHER_FORMATS["compressed-int8"][1](reference.lm_head.weight.data)
    reference.lm_head.weight = torch.nn.Parameter(value)
    plain = reference.get_submodule(LAYER).weight.data.half()
    changes = {f"lm_head.{name}": tensor for name, tensor in head.items()}
    changes |= {f"{LAYER}.weight": plain, f"{LAYER}.weight_scale": None}
    changes |= {
        f"model.layers.1.self_attn.{name}": torch.tensor(0.5)
        for name in ("k_scale", "v_proj.v_scale")
    }
    rewrite(tmp_path, changes)
    model, stored = load(tmp_path), contents(tmp_path)
    assert type(model.get_submodule(LAYER)) is torch.nn.Linear
    assert_matches(model, reference, None)
    for _ in range(2):
        model.save_pretrained(tmp_path)
        assert contents(tmp_path) == stored


def test_the_base_model_alone(tmp_path):
    checkpoint = make_checkpoint(tmp_path, "biases", "awq")
    assert_matches(load(tmp_path, transformers.AutoModel), checkpoint.reference.model, None)


def test_a_model_whose_layers_transformers_renames(tmp_path):
    text = make_checkpoint(tmp_path / "text", "llama", "gptq")
    vision = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
    }
    config = transformers.LlavaConfig(
        vision_config=vision | {"model_type": "clip_vision_model"},
        text_config=text.reference.config.to_dict(),
        image_token_index=0,
    )
    whole = transformers.LlavaForConditionalGeneration(config).half()
    whole.config.quantization_config = FORMATS["gptq"][0]
    whole.save_pretrained(tmp_path)
    changes = dict.fromkeys(
        name for name in contents(tmp_path) if name.startswith("language_model.")
    )
    quantised = load_file(tmp_path / "text/model.safetensors")
    rewrite(tmp_path, changes | {f"language_model.{name}": t for name, t in quantised.items()})
    model = load(tmp_path, transformers.AutoModelForImageTextToText)
    assert_matches(model, text.reference, None)
    model.save_pretrained(tmp_path / "again")
    assert contents(tmp_path / "again") == contents(tmp_path)


def test_modelopts_own_file_stands_for_the_config(tmp_path):
    checkpoint = make_checkpoint(tmp_path, "biases", "modelopt-nvfp4")
    config = settings_of(tmp_path)
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    own = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": own}))
    assert_matches(load(tmp_path), checkpoint.reference, None)


def test_a_file_that_was_written_to_is_not_saved_from(tmp_path):
    make_checkpoint(tmp_path, "biases", "awq")
    model = load(tmp_path)
    os.utime(tmp_path / "model.safetensors", (0, 0))
    with pytest.raises(RuntimeError, match="has been written to"):
        model.save_pretrained(tmp_path / "again")


@pytest.mark.parametrize(
    ("weights", "settings", "tensors", "words"),
    [
        ("gptq", {"quant_method": "new"}, {}, "quant_method 'new'"),
        ("gptq", {"rotation": "hadamard"}, {}, "the key 'rotation'"),
        ("gptq", {"dynamic": {"+:.*": {"bits": 3}}}, {}, "bits 3"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "checkpoint_format 'marlin'"),
        ("gptq", {"group_size": 32}, {}, "4 groups for 256 columns"),
        ("gptq", {}, {f"{LAYER}.scales": None}, f"{LAYER}: it has no tensor scales"),
        ("gptq", {}, {f"{LAYER}.hadamard": torch.ones(2)}, "it has the tensors hadamard"),
        ("awq", {"version": "gemv_fast"}, {}, "version 'gemv_fast'"),
        ("fp8-block", {"weight_block_size": [1, 32]}, {}, "weight_block_size"),
        ("fp8-block", {}, {f"{LAYER}.weight_scale_inv": None}, "no tensor weight_scale_inv"),
        (
            "fp8-block",
            {},
            {"model.layers.0.mlp.experts.0.w1.weight": torch.ones(2, 2).to(E4M3)},
            "experts interface",
        ),
        ("compressed-int4", {"transform_config": {"config_groups": {}}}, {}, "'transform_config'"),
        ("compressed-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparse-24"),
        ("compressed-fp8", {"format": "marlin-24"}, {}, "format 'marlin-24'"),
        ("modelopt-nvfp4", {"quant_algo": "W4A8_AWQ"}, {}, "quant_algo 'w4a8_awq'"),
    ],
)
def test_what_is_not_understood_is_named(tmp_path, weights, settings, tensors, words):
    make_checkpoint(tmp_path, "biases", weights)
    rewrite(tmp_path, tensors, **settings)
    with pytest.raises((ValueError, NotImplementedError), match=words):
        load(tmp_path)


def test_it_generates_from_a_compiled_graph(tmp_path):
    make_checkpoint(tmp_path, "biases", "gptq")
    model, prompt = load(tmp_path), torch.tensor(prompts(9), device=DEVICE)
    compiling = transformers.CompileConfig(fullgraph=True)
    if DEVICE == "cpu":
        compiling.backend, compiling.mode, compiling._compile_all_devices = "aot_eager", None, True
    greedy = {"max_new_tokens": 3, "do_sample": False}
    compiled = model.generate(
        prompt, cache_implementation="static", compile_config=compiling, **greedy
    )
    assert torch.equal(compiled, model.generate(prompt, **greedy))
