"""Builds each model type of the installed transformers tiny, with random weights, and runs it with
attn_implementation="cubinet" beside "eager".

usage: survey.py [MODEL_TYPE...]    Exits with 1 if any is wrong or crashed.
"""

import collections
import inspect
import multiprocessing
import os
import re
import sys
import traceback
import warnings
from functools import partial

import torch
import transformers
from transformers.models.auto import modeling_auto

import cubinet
from cubinet.transformers import _attention
from support import DEVICE

MATCHES, REFUSED, WRONG, CRASHED = "matches eager", "refused", "wrong", "crashed"
UNUSED = "matches eager, but never calls cubinet"
UNBUILT = "does not run tiny with eager attention"

WIDTH, HEADS, HEAD_DIM, WORDS, TOKENS, PADDING = 64, 2, 32, 256, 24, 5
FILLER, MOST_PARAMETERS = 9, 70_000_000

# Windows and sparse selections are shorter than the input, so that ignoring one shows. Every token
# takes all experts, lest a rounding change its route.
SIZES = {
    r"(.*_)?(hidden_size|d_model|n_embd|embed_dim|embedding_size|hidden_dim|dim_model)"
    r"|dim|emb_dim|hidden_size_per_layer_input": WIDTH,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|_size_mlp)|d_ff|n_inner|dff|mlp_dim": 2 * WIDTH,
    r"(.*_)?(attention_heads|key_value_heads)|n_heads?|num_heads|num_kv_heads": HEADS,
    r"(global_|swa_|attention_|v_|swa_v_)?head_dim|d_kv|kv_channels|(q|kv|o)_lora_rank": HEAD_DIM,
    r"qk_(rope|nope)_head_dim|rotary_dim": HEAD_DIM // 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts|num_experts_per_tok|moe_top_?k|moe_k"
    r"|top_k_experts": 2,
    r"n_group|topk_group": 1,
    r"(text_|src_|tgt_|decoder_)?vocab_size(_per_layer_input)?": WORDS,
    r"sliding_window(_size)?|index_topk|local_attention|attention_chunk_size": 8,
    r"index_(block_size|topk_blocks)": 2,
    r"(mamba_)?chunk_size|mamba_d_state|(ssm_)?state_size": 16,
    r"mamba_(n|num)_heads|n_mamba_heads": 4,
    r"mamba_(d_head|head_dim|headdim)": WIDTH // 2,
    r"mamba_d_ssm": 2 * WIDTH,
    r"(mamba_)?n_?groups|n_shared_experts": 1,
    r"(en|de)coder_layers": 2,
}

# What some configurations leave unset and yet need, or need otherwise when they are tiny.
NEEDED = ["n_routed_experts", "n_shared_experts", "num_experts_per_tok", "vocab_size"]
ROPE = {"rope_type": "default", "rope_theta": 1e4}
PARTICULAR = {
    "codegen": {"n_head": 4},
    "hunyuan_v1.*|ministral": {"head_dim": HEAD_DIM},
    "nemotron": {"num_key_value_heads": HEADS},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 3},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 3},
    "gemma3n_text": {"num_kv_shared_layers": 1},
    "falcon_h1": {"mamba_d_head": WIDTH // 2},
    "kimi_linear": {"num_experts_per_token": 2},
    "mimo_v2_flash": {"num_attention_heads": 2 * HEADS},
    "glm5_next_text": {"index_kpool": 2},
    "qwen2(_5)?_vl_text|glm(4v|_image|_ocr)_text": {
        "rope_parameters": ROPE | {"mrope_section": [8, 4, 4]}
    },
    "textnet": {"image_size": [64, 64]},
    "sam3_vit_model": {"image_size": 336},
}
LAYERS = r"(num_|n_)(hidden_|decoder_|encoder_)?layers?|depth"
MOST_LAYERS = 6


def shrunk(settings, keep_layers):
    """A configuration's settings, and those of the ones inside it, for a tiny model."""
    layers = max(
        (v for k, v in settings.items() if re.fullmatch(LAYERS, k) and type(v) is int), default=0
    )
    small = {}
    for name, value in settings.items():
        if name in ("_name_or_path", "output_attentions"):
            continue
        if value is None and name in NEEDED:
            value = WORDS
        if isinstance(value, dict):
            value = shrunk(value, keep_layers) if all(isinstance(k, str) for k in value) else value
        elif type(value) is int and re.fullmatch(r".*token_(id|index)|pad_index", name):
            value = value if value < WORDS else 1
        elif type(value) is int and re.fullmatch(LAYERS, name) and not keep_layers:
            value = min(value, MOST_LAYERS)
        elif type(value) is int:
            limits = [size for names, size in SIZES.items() if re.fullmatch(names, name)]
            value = min([value, *limits])
        elif name == "mrope_section" and value:
            value = [HEAD_DIM // 4, HEAD_DIM // 8, HEAD_DIM // 8]
        elif isinstance(value, list) and len(value) == layers and not keep_layers:
            value = value[:MOST_LAYERS]
        small[name] = value
    if "qk_head_dim" in small:
        small["qk_head_dim"] = HEAD_DIM
    if "head_dim" in small and settings["head_dim"] == settings.get("qk_rope_head_dim", 0):
        small["head_dim"] = small["qk_rope_head_dim"]
    for kinds, particular in PARTICULAR.items():
        if re.fullmatch(kinds, str(small.get("model_type"))):
            small |= particular
    return small


def configurations(kind):
    """Some models have settings that go by the layer, and so need all their layers."""
    usual = transformers.AutoConfig.for_model(kind)
    for keep_layers in (False, True):
        yield lambda keep=keep_layers: type(usual).from_dict(shrunk(usual.to_dict(), keep))


def build(kind, configure, attention):
    is_causal = kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    maker = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    return maker.from_config(configure(), attn_implementation=attention, dtype=torch.float32).eval()


def with_weights(model):
    """Large enough for attention to be far from uniform, and with no gate closed."""
    generator = torch.Generator().manual_seed(0)
    for _, weight in sorted(model.named_parameters()):
        noise = torch.randn(weight.shape, generator=generator)
        if weight.dim() > 1 and weight.is_floating_point():
            fan_in = weight[0].numel() if weight.dim() != 3 else weight.shape[-1]
            weight.copy_((noise * max(fan_in, WIDTH) ** -0.5).half())
        elif weight.is_floating_point() and (weight.abs() < 1e-3).all():
            weight.copy_((noise / 4).half())
    return model.to(DEVICE)


def inputs_for(model, filler):
    """Two requests. Unless `filler` is None, the second is padded with that token."""
    generator = torch.Generator().manual_seed(1)
    accepted, config, given = inspect.signature(model.forward).parameters, model.config, {}

    def noise(*shape):
        return torch.randn(shape, generator=generator).half().to(DEVICE, model.dtype)

    def words():
        return torch.randint(8, WORDS // 8, (2, TOKENS), generator=generator).to(DEVICE)

    if "input_ids" in accepted:
        given = {
            "input_ids": words(),
            "attention_mask": torch.ones(2, TOKENS, device=DEVICE).long(),
        }
        if filler is not None:
            padding = slice(PADDING) if model.can_generate() else slice(-PADDING, None)
            given["input_ids"][1, padding], given["attention_mask"][1, padding] = filler, 0
    vision = getattr(config, "vision_config", config)
    if "grid_thw" in accepted:
        patch = 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
        grids = torch.tensor([[1, 4, 4], [1, 2, 4]], device=DEVICE)
        return {next(iter(accepted)): noise(24, patch), "grid_thw": grids}
    if "pixel_values" in accepted and not (given and hasattr(config, "image_token_id")):
        side = getattr(vision, "image_size", 64)
        sides = side if isinstance(side, list | tuple) else (side, side)
        given["pixel_values"] = noise(2, getattr(vision, "num_channels", 3), *sides)
    if "input_values" in accepted and not given:
        given["input_values"] = noise(2, 4000)
    if "input_features" in accepted and not given:
        if hasattr(config, "max_source_positions"):
            given["input_features"] = noise(2, config.num_mel_bins, 2 * config.max_source_positions)
        else:
            given["input_features"] = noise(
                2, 160, getattr(config, "encoder_config", config).num_mel_bins
            )
    if "decoder_input_ids" in accepted:
        given["decoder_input_ids"] = words()
    return given


def run(model, filler):
    """The results for real tokens: of the whole input and, if there is a cache, one more step."""
    given = inputs_for(model, filler)
    torch.manual_seed(2)
    output = model(**given)
    values = output.values() if hasattr(output, "values") else output
    first = next(
        value for value in values if isinstance(value, torch.Tensor) and value.is_floating_point()
    )
    mask = given.get("attention_mask")
    if mask is not None and first.shape[:2] == mask.shape and "decoder_input_ids" not in given:
        first = first[mask.bool()]
    results = [first.flatten()]
    cache = getattr(output, "past_key_values", None)
    if cache is not None and model.can_generate() and set(given) == {"input_ids", "attention_mask"}:
        longer = torch.nn.functional.pad(mask, (0, 1), value=1)
        step = model(given["input_ids"][:, -2:-1], attention_mask=longer, past_key_values=cache)
        results.append(step.logits.flatten())
    return [result.double() for result in results]


def errors(found, exact):
    return [float((a - b).norm() / b.norm()) for a, b in zip(found, exact, strict=True)]


def run_eager(kind, configure, choices):
    """Returns the results in fp32, the errors of those in fp16, and the filler. Where padding
    reaches real tokens, as through a recurrent layer, no two back ends agree, so there is none."""
    with torch.device("meta"):
        count = build(kind, configure, "eager").num_parameters()
    if count > MOST_PARAMETERS:
        raise MemoryError(f"it still has {count} parameters")
    model, filler = seeded(kind, configure, "eager", torch.float32, choices), FILLER
    exact = run(model, filler)
    if max(errors(run(model, filler + 1), exact)) > 1e-4:
        choices.clear()
        exact, filler = run(model, None), None
    stock = run(model.half(), filler)
    if not all(error < 0.05 for error in errors(stock, exact)):
        raise FloatingPointError("its results in fp16 are far from those in fp32")
    return exact, errors(stock, exact), filler


def seeded(kind, configure, attention, dtype, choices):
    """Indexers repeat the `choices` of the first run, lest a rounding change their last winners."""
    torch.manual_seed(0)
    model = with_weights(build(kind, configure, attention)).to(dtype)
    for name, module in model.named_modules():
        if name.endswith(".indexer"):
            module.register_forward_hook(partial(first_choice, choices, name))
    return model


def first_choice(choices, name, module, inputs, output):
    is_list = isinstance(output, torch.Tensor) and not output.is_floating_point()
    return choices.setdefault((name, output.shape), output) if is_list else None


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:140]}"


def is_refusal(error):
    """cubinet raised it on purpose."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    return last.filename.startswith(os.path.dirname(cubinet.__file__)) and last.line.startswith(
        "raise "
    )


def run_cubinet(kind, configure, filler, choices):
    """Returns the results, and how often they called for attention."""
    attend, calls = _attention.attention, []
    _attention.attention = lambda *args, **kwargs: calls.append(1) or attend(*args, **kwargs)
    try:
        return run(seeded(kind, configure, "cubinet", torch.float16, choices), filler), len(calls)
    finally:
        _attention.attention = attend


@torch.no_grad()
def classify(kind):
    """Returns the class, and a few words on why."""
    try:
        candidates, obstacle = list(configurations(kind)), None
    except Exception as error:
        return UNBUILT, describe(error)
    for configure in candidates:
        try:
            choices = {}
            exact, stock, filler = run_eager(kind, configure, choices)
            break
        except Exception as error:
            obstacle = obstacle or describe(error)
    else:
        return UNBUILT, obstacle
    try:
        found, calls = run_cubinet(kind, configure, filler, choices)
    except Exception as error:
        return REFUSED if is_refusal(error) else CRASHED, describe(error)
    ours = errors(found, exact)
    words = f"error {max(ours):.1e}, eager's {max(stock):.1e}"
    if not all(own <= 3 * other + 1e-3 for own, other in zip(ours, stock, strict=True)):
        return WRONG, words
    return MATCHES if calls else UNUSED, words


def classify_quietly(kind):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    return kind, *classify(kind)


def main(kinds):
    every = {*modeling_auto.MODEL_MAPPING_NAMES, *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
    counts = collections.Counter()
    os.environ["HF_HUB_OFFLINE"] = "1"  # some configurations would fetch a backbone's
    with multiprocessing.get_context("spawn").Pool(min(os.cpu_count(), 8)) as pool:
        for kind, verdict, words in pool.imap(classify_quietly, kinds or sorted(every)):
            counts[verdict] += 1
            print(f"{kind:40} {verdict}: {words}", flush=True)
    for verdict in (MATCHES, UNUSED, REFUSED, WRONG, CRASHED, UNBUILT):
        print(f"{counts[verdict]:4} {verdict}")
    return int(counts[WRONG] + counts[CRASHED] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
