"""SGLang from end to end, against transformers."""

import contextlib
import json
import multiprocessing
import re
from unittest import mock

import pytest
import torch

sglang = pytest.importorskip("sglang")

from formats import FORMATS, tolerance_of  # noqa: E402
from models import (  # noqa: E402
    EXPERT_CHECKPOINTS,
    NEW_TOKENS,
    RECURRENT_CHECKPOINTS,
    make_checkpoint,
    prompts,
)
from support import DEVICE, ON_GPU  # noqa: E402

if not ON_GPU:
    from simulated_sglang import stand_in_for_a_gpu

    stand_in_for_a_gpu()


def fail(*signal):
    raise RuntimeError("a process of SGLang failed; its output has the reason")


@contextlib.contextmanager
def engine(checkpoint, **options):
    """Without a GPU its processes are forked, which saves importing it in each."""
    multiprocessing.set_start_method("spawn" if ON_GPU else "fork", force=True)
    usual = {"skip_tokenizer_init": True, "chunked_prefill_size": 24}
    with mock.patch("multiprocessing.set_start_method"):
        started = sglang.Engine(
            model_path=checkpoint.folder,
            device=DEVICE,
            disable_cuda_graph=not ON_GPU,
            max_total_tokens=1024,
            mem_fraction_static=0.9,  # its own guess goes below 0 on a small host
            max_running_requests=4,
            custom_sigquit_handler=fail,
            **usual | options,
        )
    try:
        yield started
    finally:
        started.shutdown()


def check(started, checkpoint, batch, tolerance):
    greedy = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    results = started.generate(input_ids=batch, sampling_params=greedy, return_logprob=True)
    for prompt, result in zip(batch, results, strict=True):
        logprobs = [step[0] for step in result["meta_info"]["output_token_logprobs"]]
        checkpoint.check(prompt, result["output_ids"], logprobs, tolerance)
    return results


@pytest.fixture
def operators(capfd, monkeypatch):
    """SGLang only logs a plug-in that fails. This tells which of the library's operators ran."""
    monkeypatch.setenv("CUBINET_LOG", "1")
    return lambda: set(re.findall(r"cubinet: (\w+),", capfd.readouterr().err))


@pytest.mark.parametrize(
    "name, cache",
    [("llama", "auto"), ("llama", "fp8_e4m3"), ("window-and-cap", "auto"), ("mla", "auto")],
)
def test_models_with_chunks_and_the_radix_cache(tmp_path, operators, name, cache):
    checkpoint, (prompt,) = make_checkpoint(tmp_path, name, cache=cache), prompts(45)
    with engine(checkpoint, kv_cache_dtype=cache) as started:
        check(started, checkpoint, [prompt[:3], prompt[:37]], tolerance_of(cache))
        (result,) = check(started, checkpoint, [prompt], tolerance_of(cache))
    assert result["meta_info"]["cached_tokens"] >= 16
    assert operators() == {"attention", "cache_write"}


@pytest.mark.parametrize("weights", FORMATS)
def test_quantised_checkpoints(tmp_path, operators, weights):
    if weights == "static-w8a8":
        pytest.skip("SGLang's own loader fails on the input scales of a fused layer")
    checkpoint = make_checkpoint(tmp_path, "biases", weights)
    with engine(checkpoint) as started:
        check(started, checkpoint, prompts(9), tolerance_of(weights))
    assert "gemm" in operators()


@pytest.mark.parametrize("name, weights", EXPERT_CHECKPOINTS)
def test_experts(tmp_path, operators, name, weights):
    """SGLang takes MXFP4 only in bf16, which has three bits less."""
    checkpoint = make_checkpoint(tmp_path, name, weights, num_hidden_layers=1)
    if weights == "mxfp4":
        config = tmp_path / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    with engine(checkpoint) as started:
        tolerance = 0.16 if weights == "mxfp4" else tolerance_of(weights)
        check(started, checkpoint, prompts(9), tolerance)
    assert "moe" in operators()


@pytest.mark.parametrize("name", RECURRENT_CHECKPOINTS)
def test_recurrent_layers_with_the_radix_cache(tmp_path, operators, name):
    checkpoint, (prompt,) = make_checkpoint(tmp_path, name), prompts(150)
    options = {"chunked_prefill_size": 96, "mamba_radix_cache_strategy": "extra_buffer"}
    with engine(checkpoint, max_mamba_cache_size=24, **options) as started:
        check(started, checkpoint, [prompt[:3], prompt[:140]], 0.02)
        (result,) = check(started, checkpoint, [prompt], 0.02)
    assert result["meta_info"]["cached_tokens"] >= 64
    assert {"linear_attention", "causal_conv"} <= operators()


def test_an_encoder(tmp_path, operators):
    """BERT, since SGLang's ModernBERT does its windows without the back end."""
    checkpoint, (prompt,) = make_checkpoint(tmp_path, "bert"), prompts(37)
    whole = {"chunked_prefill_size": -1, "disable_radix_cache": True, "skip_tokenizer_init": False}
    with engine(checkpoint, is_embedding=True, **whole) as started:
        result = started.encode(" ".join(f"w{token}" for token in prompt))
    wanted = checkpoint.reference(torch.tensor([prompt])).last_hidden_state[0, 0]
    assert (torch.tensor(result["embedding"]) - wanted / wanted.norm()).norm() < 5e-3
    assert "attention" in operators()


def test_another_back_end_is_refused(tmp_path):
    checkpoint = make_checkpoint(tmp_path, "llama")
    with (
        pytest.raises(ValueError, match="ask for triton"),
        engine(checkpoint, attention_backend="triton"),
    ):
        pass
