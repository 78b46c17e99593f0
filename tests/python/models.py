"""Tiny checkpoints with random weights, and what transformers makes of them in fp32."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from formats import FORMATS, OTHER_FORMATS, round_input
from support import E4M3

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 5

_SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
}
_FEW_EXPERTS = _SIZES | {"num_hidden_layers": 1, "num_local_experts": 4, "num_experts_per_tok": 2}
_HYBRID = _SIZES | {"layer_types": ["linear_attention", "full_attention"]}
_SHARED = {
    "vocab_size": 256,
    "initializer_range": 0.08,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def _kimi(*layers):
    numbers = {kind: [i for i, own in enumerate(layers, 1) if own == kind] for kind in layers}
    recurrent = {
        "kda_layers": numbers["linear_attention"],
        "full_attn_layers": numbers.get("full_attention", []),
        "num_heads": 2,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
    }
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "mla_use_nope": True}
    return "kimi_linear", _SIZES | heads | {
        "first_k_dense_replace": 2,
        "linear_attn_config": recurrent,
    }


_CONFIGS = {
    "llama": ("llama", _SIZES),
    "biases": ("qwen2", _SIZES | {"num_hidden_layers": 1}),
    "mistral": ("mistral", _SIZES | {"sliding_window": 12}),
    "qwen3": ("qwen3", _SIZES | {"head_dim": 32, "tie_word_embeddings": True}),
    "experts": (
        "qwen3_moe",
        _SIZES | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    ),
    "mixtral": ("mixtral", _FEW_EXPERTS),
    "gpt-oss": ("gpt_oss", _FEW_EXPERTS | {"intermediate_size": 96}),
    "gdn": ("qwen3_5_text", _HYBRID | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}),
    "gdn-experts": (
        "qwen3_next",
        _HYBRID
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 64}
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    ),
    "kda": _kimi("linear_attention", "full_attention"),
    "kda-alone": _kimi("linear_attention", "linear_attention"),
    "mamba2": (
        "nemotron_h",
        _SIZES
        | {"hybrid_override_pattern": "M*", "mamba_num_heads": 8, "ssm_state_size": 64}
        | {"chunk_size": 64},
    ),
    "one-kv-head": ("llama", _SIZES | {"num_key_value_heads": 1}),
    "window-and-cap": (
        "gemma2",
        _SIZES
        | {
            "sliding_window": 12,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": None,
            "query_pre_attn_scalar": 64,
            "tie_word_embeddings": True,
            "hidden_act": "gelu_pytorch_tanh",
        },
    ),
    "alibi": ("bloom", {"hidden_size": 256, "n_layer": 2, "n_head": 4}),
    "mla": (
        "deepseek_v3",
        _SIZES
        | {
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "q_lora_rank": 128,
            "moe_layer_freq": 1,
            "first_k_dense_replace": 2,
            "num_nextn_predict_layers": 0,
        },
    ),
    "sparse-mla": (
        "deepseek_v32",
        _SIZES
        | {
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "q_lora_rank": 128,
            "moe_layer_freq": 1,
            "first_k_dense_replace": 2,
            "num_nextn_predict_layers": 0,
            "index_n_heads": 4,
            "index_topk": 16,
        },
    ),
    "encoder": (
        "modernbert",
        {
            "hidden_size": 256,
            "intermediate_size": 256,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "local_attention": 12,
            "max_position_embeddings": 512,
            "cls_token_id": 1,
            "sep_token_id": 2,
        },
    ),
    "bert": (
        "bert",
        {
            "hidden_size": 256,
            "intermediate_size": 256,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "position_embedding_type": "absolute",
        },
    ),
}


class RoundingCache(transformers.DynamicCache):
    def update(self, keys, values, *others, **named):
        return super().update(keys.to(E4M3).float(), values.to(E4M3).float(), *others, **named)


@dataclass
class Checkpoint:
    folder: str
    reference: torch.nn.Module
    has_fp8_cache: bool = False

    def check(self, prompt, tokens, logprobs, tolerance):
        """Each token is transformers' greedy one, or ties with it given the tolerance of both."""
        assert len(tokens) == len(logprobs) == NEW_TOKENS
        with torch.no_grad():
            cache = RoundingCache() if self.has_fp8_cache else None
            logits = self.reference(
                torch.tensor([[*prompt, *tokens[:-1]]]),
                past_key_values=cache,
                use_cache=self.has_fp8_cache,
            ).logits
        wanted = logits[0, len(prompt) - 1 :].log_softmax(-1)
        chosen = wanted[range(NEW_TOKENS), list(tokens)]
        assert (wanted.amax(-1) - chosen).max() <= 2 * tolerance, (tokens, wanted.argmax(-1))
        assert (torch.tensor(logprobs) - chosen).abs().max() <= tolerance, (logprobs, chosen)


# Those that the engines' plug-ins are tested with: each way to load experts, and each layout.
EXPERT_CHECKPOINTS = [
    ("gpt-oss", None),
    ("gpt-oss", "mxfp4"),
    *(
        ("experts", each)
        for each in (None, "awq", "compressed-int4", "fp8-block", "modelopt-nvfp4")
    ),
]


RECURRENT_CHECKPOINTS = ["gdn", "kda", "mamba2"]


def prompts(*lengths):
    """They share their first 20 tokens, for the prefix cache."""
    generator = torch.Generator().manual_seed(0)
    start = torch.randint(3, 256, (20,), generator=generator).tolist()
    return [
        (start + torch.randint(3, 256, (n,), generator=generator).tolist())[:n] for n in lengths
    ]


def _matrices_of_experts(path, layer):
    """As checkpoints name them, with views of the model's stacks."""
    for expert in range(len(layer.down_proj) if path.endswith(".experts") else 0):
        own = *layer.gate_up_proj.data[expert].chunk(2), layer.down_proj.data[expert]
        for name, weight in zip(("gate", "up", "down"), own, strict=True):
            yield f"{path}.{expert}.{name}_proj", weight


def _quantise_gpt_oss(model, tensors):
    """The model gets what transformers' own reader makes of the tensors."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    for path, weights in model.named_parameters():
        if path.endswith("_proj"):
            experts, k, n = weights.shape
            blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
            weights.data.copy_(convert_moe_packed_tensors(blocks, scales))
            del tensors[path]
            tensors |= {f"{path}_blocks": blocks, f"{path}_scales": scales}
    return {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}


def _quantise_layers(model, tensors, name):
    config, quantise = (FORMATS | OTHER_FORMATS)[name]
    for path, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and path != "lm_head":
            stored, layer.weight.data = quantise(layer.weight.data)
            layer.register_forward_pre_hook(partial(round_input, name))
            del tensors[f"{path}.weight"]
            tensors |= {f"{path}.{key}": value.contiguous() for key, value in stored.items()}
        for name_in_file, weight in _matrices_of_experts(path, layer):
            stored, value = quantise(weight)
            weight.copy_(value)
            del tensors[f"{name_in_file}.weight"]
            tensors |= {f"{name_in_file}.{key}": own.contiguous() for key, own in stored.items()}
    routers = [path for path, _ in model.named_modules() if path.endswith("mlp.gate")]
    key = "modules_to_not_convert" if config["quant_method"] == "fp8" else "ignore"
    is_listed = routers and (key in config or config["quant_method"] == "fp8")
    return config | {key: ["lm_head", *routers]} if is_listed else config


def _amend_config(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | changes))


def _quantise(folder, model, name):
    """Rewrites the checkpoint's projections, and gives the model what they then stand for."""
    tensors = load_file(folder / "model.safetensors")
    config = (
        _quantise_gpt_oss(model, tensors)
        if name == "mxfp4"
        else _quantise_layers(model, tensors, name)
    )
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    _amend_config(folder, quantization_config=config)


def make_checkpoint(folder: Path, name, weights=None, cache="auto", varies_norms=False, **changes):
    kind, sizes = _CONFIGS[name]
    torch.manual_seed(0)
    # Not AutoConfig, in which the engines register classes of their own.
    config = getattr(transformers, CONFIG_MAPPING_NAMES[kind])(**_SHARED | sizes | changes)
    maker = transformers.AutoModel if "bert" in kind else transformers.AutoModelForCausalLM
    model = maker.from_config(config, attn_implementation="eager").eval()
    for path, parameter in model.named_parameters():
        if path.endswith("bias"):
            parameter.data.normal_(0, 0.1)
        if path.endswith("A_log"):
            parameter.data.uniform_(-5, -1)  # so that a state matters for many tokens
        if varies_norms and "norm" in path:
            parameter.data.uniform_(0.5, 1.5)
        if kind == "gemma2" and "post_" in path:
            parameter.data += 4  # or else its tied head would just repeat the last token
        parameter.data = parameter.data.half()
    model.save_pretrained(folder)
    if kind.startswith(("qwen3_5", "qwen3_next")):  # as published, though transformers drops it
        _amend_config(folder, full_attention_interval=2)
    if kind == "kimi_linear":  # whose dense layers transformers saves under its experts' name
        tensors = load_file(folder / "model.safetensors")
        renamed = {key.replace("block_sparse_moe", "mlp"): value for key, value in tensors.items()}
        save_file(renamed, folder / "model.safetensors", {"format": "pt"})
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(256)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    model.float()
    if weights is not None:
        _quantise(folder, model, weights)
    return Checkpoint(str(folder), model, cache != "auto")


def real_checkpoint():
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(REAL_MODEL, allow_patterns=["*.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{REAL_MODEL} cannot be had: {error}")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    text = transformers.AutoTokenizer.from_pretrained(folder)("The capital of France is")
    return Checkpoint(folder, model.eval()), text["input_ids"]
