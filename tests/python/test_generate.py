"""cubinet-generate, against transformers."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

from formats import FORMATS  # noqa: E402
from models import make_checkpoint, prompts, real_checkpoint  # noqa: E402
from support import ON_GPU  # noqa: E402

PROGRAM = Path(__file__).parents[2] / "build/bin/cubinet-generate"
pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="needs build/bin/cubinet-generate")


def run(folder, *words, batch=None, status=0):
    environment = os.environ | {"CUBINET_LOG": "0"}
    if not ON_GPU:
        environment["LD_LIBRARY_PATH"] = environment["CUBINET_SIMULATOR"]
        environment.pop("CUBINET_SIM_HOST_MEMORY", None)
    done = subprocess.run(
        [PROGRAM, folder, *map(str, words), *(["--prompts", "-"] if batch else [])],
        input="\n".join(map(str, batch or [])),
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stderr
    if status != 0:
        return done.stderr
    assert "tokens a second" in done.stderr
    return [list(map(int, line.split())) for line in done.stdout.splitlines()]


def check_logits(checkpoint, scratch, batch, *words, count=3, tolerance=5e-3):
    """Returns the last request's new tokens, and the reference's logits for them.

    The tolerance is that of five operators in fp16; bf16 has three bits less.
    """
    path = scratch / "logits"
    news = run(
        checkpoint.folder,
        "--max-tokens",
        count,
        "--ignore-eos",
        "--logits",
        path,
        *words,
        batch=batch,
    )
    found = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.float32)
    for prompt, new, logits in zip(batch, news, found.view(len(batch), count, -1), strict=True):
        with torch.no_grad():
            wanted = checkpoint.reference(torch.tensor([prompt + new[:-1]])).logits[0, -count:]
        assert new == logits.argmax(-1).tolist()
        assert ((logits - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max() < tolerance
    return new, wanted


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


SHORT = {"original_max_position_embeddings": 64, "factor": 8.0}
FAMILIES = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "linear rope": ("one-kv-head", rope("linear", factor=3.0)),
    "mistral": ("mistral", {}),
    "qwen2 with windows": (
        "biases",
        {
            "num_hidden_layers": 2,
            "use_sliding_window": True,
            "sliding_window": 9,
            "max_window_layers": 1,
        },
    ),
    "experts in one layer": ("experts", {"norm_topk_prob": True, "mlp_only_layers": [0]}),
    "experts in every layer": ("experts", {}),
    "qwen3 with yarn": ("qwen3", rope("yarn", **SHORT)),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_families(tmp_path, family):
    name, changes = FAMILIES[family]
    check_logits(
        make_checkpoint(tmp_path, name, varies_norms=True, **changes), tmp_path, prompts(29)
    )


@pytest.mark.parametrize(
    "weights", [name for name in FORMATS if name.startswith(("gptq", "awq")) or "fp8" in name]
)
@pytest.mark.parametrize("name", ["biases", "qwen3"])
def test_formats(tmp_path, name, weights):
    """Qwen3's K and V are half a block of FP8's scales, so they cannot share a GEMM."""
    checkpoint = make_checkpoint(tmp_path, name, weights)
    for layer in checkpoint.reference.modules():
        layer._forward_pre_hooks.clear()  # the program does not quantise activations
    check_logits(checkpoint, tmp_path, prompts(19))


@pytest.mark.parametrize("weights", ["awq", "fp8-block", "fp8-tensor"])
def test_quantised_experts(tmp_path, weights):
    test_formats(tmp_path, "experts", weights)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("llama"), "llama", varies_norms=True)


@pytest.fixture
def folder(llama, tmp_path):
    return Path(shutil.copytree(llama.folder, tmp_path / "a model"))


def test_requests_wait_for_places_and_pages(llama, tmp_path):
    batch = prompts(1, 40, 3, 17, 2, 33, 1)
    check_logits(llama, tmp_path, batch, "--batch=4", "--step-tokens=16", "--cache-tokens=80")


def test_steps_that_are_queued_ahead_give_the_same_tokens(folder, tmp_path):
    """With --logits the host waits for every step. A request may end amid the others' steps."""
    batch, words = prompts(5, 22, 9), ("--max-tokens=11", "--temperature=1", "--step-tokens=16")
    whole = run(folder, *words, "--ignore-eos", "--logits", tmp_path / "logits", batch=batch)
    assert run(folder, *words, "--ignore-eos", batch=batch) == whole
    end = whole[1][2]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
    wanted = [new[: new.index(end) + 1] if end in new else new for new in whole]
    assert run(folder, *words, batch=batch) == wanted


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_shards_and_an_older_config(llama, tmp_path, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        llama.folder,
        dtype=dtype,
        rope_parameters={"rope_type": "linear", "rope_theta": 90.0, "factor": 2.0},
    )
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    edit_json(
        tmp_path / "config.json",
        rope_parameters=None,
        dtype=None,
        head_dim=None,
        rope_theta=90,
        rope_scaling={"type": "linear", "factor": 2},
        torch_dtype=str(dtype).removeprefix("torch."),
    )
    check_logits(type(llama)(str(tmp_path), model.float()), tmp_path, prompts(9), tolerance=4e-2)


def test_it_stops_at_the_end_of_a_text(folder):
    (tokens,) = run(folder, 1, 2, 3, "--max-tokens=4", "--ignore-eos")
    edit_json(folder / "generation_config.json", eos_token_id=[255, tokens[2]])
    assert run(folder, "[1,", "2, 3]") == [tokens[: tokens.index(tokens[2]) + 1]]


def test_a_seed_decides_the_draws_whatever_the_batch(llama):
    words, batch = (
        ["--temperature=1.5", "--top-p=0.9", "--max-tokens=4", "--ignore-eos"],
        [[7], [7]],
    )
    first, second = run(llama.folder, *words, "--seed=5", batch=batch)
    assert first != second
    assert run(llama.folder, *words, "--seed=5", "--batch=1", batch=batch) == [first, second]
    assert run(llama.folder, *words, "--seed=6", 7) != [first]


@pytest.mark.parametrize("weights", [None, "awq", "gptq", "fp8-block", "fp8-tensor"])
def test_random_weights_need_only_the_config(llama, tmp_path, weights):
    config = shutil.copy(Path(llama.folder, "config.json"), tmp_path)
    edit_json(Path(config), quantization_config=weights and FORMATS[weights][0])
    run(tmp_path, 5, 6, "--random-weights", "--max-tokens=2", "--logits", tmp_path / "logits")
    logits = torch.frombuffer(bytearray((tmp_path / "logits").read_bytes()), dtype=torch.float32)
    assert logits.isfinite().all() and logits.std() > 0


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gemma3"}, 'model_type is "gemma3"'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClassification"),
        (rope("longrope"), 'rope_type is "longrope"'),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2.input_layernorm.weight"),
        ({"intermediate_size": 128}, "mlp.gate_proj.weight is"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "bits is 3"),
    ],
)
def test_a_config_that_is_not_served_is_named(folder, changes, words):
    edit_json(folder / "config.json", **changes)
    assert words in run(folder, 1, status=1)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_named(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    assert f"{path} is truncated" in run(folder, 1, status=1)


def test_a_missing_tensor_is_named(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {name: t.clone() for name, t in tensors.items() if name != "lm_head.weight"}, folder / "new"
    )
    (folder / "new").replace(folder / "model.safetensors")
    assert "no tensor lm_head.weight" in run(folder, 1, status=1)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("1 256", "id 256 is outside the vocabulary"),
        ("1 -17", "id -17 is outside the vocabulary"),
        ("hello", '"hello" is no token id'),
        ("", "the prompt is empty"),
        ("1 --top-k 5", "--top-k needs a --temperature"),
        ("1 --batch 1.5", "whole number"),
        ("1 --cache-tokens 20", "room for 16 tokens"),
        ("1 --fast", "--fast"),
    ],
)
def test_bad_arguments_are_named(llama, words, message):
    assert message in run(llama.folder, *words.split(), status=1)


def test_a_real_checkpoint_gives_transformers_greedy_tokens(tmp_path):
    checkpoint, prompt = real_checkpoint()
    new, wanted = check_logits(
        checkpoint, tmp_path, [prompt], count=40 if ON_GPU else 3, tolerance=4e-2
    )
    assert (wanted.amax(-1) - wanted[range(len(new)), new]).max() < 0.2
