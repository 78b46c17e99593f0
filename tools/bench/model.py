"""Times the installed Python package: a warm call on the host, and a model's decode beside sdpa.

The model has the shape of Llama 3.2 3B, with random weights and a cache of random keys.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import cubinet
import cubinet.transformers
from bench.timing import noise

STEPS = 12


def host_microseconds(call: Callable[[], object]) -> float:
    """A round fits the driver's queue, so no launch waits."""
    rounds = []
    for _ in range(51):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            call()
        rounds.append((time.perf_counter() - start) * 1e4)
    return statistics.median(rounds)


def time_calls() -> None:
    q, x, many = noise(8, 32, 128), noise(1, 4096), noise(64, 4096)
    (new_k, new_v), (k, v), out = noise(2, 8, 8, 128), noise(2, 512, 16, 8, 128), noise(8, 32, 128)
    table = torch.arange(512, device="cuda").int().view(8, 64)
    cache = k, v, torch.full_like(table[:, 0], 16), table
    w = cubinet.pack(noise(4096, 1024).view(torch.uint8), noise(32, 4096))
    ends = torch.arange(9, device="cuda").int()
    steps = itertools.cycle(
        [(q[:n], k, v, cache[2][:n], table[:n], ends[: n + 1], out[:n]) for n in range(2, 9)]
    )
    bounds, one_step = itertools.cycle(range(1, 1001)), next(steps)

    def mixed_step(step: Any, bound: int) -> None:
        *tensors, offsets, result = step
        cubinet.attention(
            *tensors,
            q_offsets=offsets,
            max_q_len=bound % 4 + 1,
            max_kv_len=bound,
            out=result,
            causal=True,
        )

    rows = itertools.cycle([many[:m] for m in range(17, 64)])
    calls: dict[str, Callable[[], object]] = {
        "attention, two launches": lambda: cubinet.attention(q, *cache),
        "the same, with out": lambda: cubinet.attention(q, *cache, out=out),
        "attention, one launch": lambda: cubinet.attention(q, *cache, max_kv_len=16),
        "attention, a mixed step": lambda: mixed_step(one_step, 503),
        "the same, a new shape": lambda: mixed_step(next(steps), next(bounds)),
        "cache_write": lambda: cubinet.cache_write(q, new_k, new_v, *cache, rope_theta=1e4),
        "gemm, 1 token": lambda: cubinet.gemm(x, w),
        "gemm, 64 tokens": lambda: cubinet.gemm(many, w),
        "gemm, a new shape": lambda: cubinet.gemm(next(rows), w),
        "quantize": lambda: cubinet.quantize(x),
        "torch.add, for scale": lambda: torch.add(x, x),
    }
    for name, call in calls.items():
        print(f"{name:24} {host_microseconds(call):6.1f} us of host time", flush=True)


def tokens_per_second(model: Any, batch: int, context: int, mode: str) -> float:
    config, room = model.config, context + 4 * STEPS
    is_static = mode == "static cache in a graph"
    cache = (
        transformers.StaticCache(config, room)
        if is_static
        else transformers.DynamicCache(config=config)
    )
    keys = noise(batch, config.num_key_value_heads, context, config.head_dim)
    for layer in range(config.num_hidden_layers):
        cache.update(keys, keys, layer)
    tokens = torch.ones(batch, 1, dtype=torch.long, device="cuda")
    mask = torch.ones(batch, room, dtype=torch.long, device="cuda")
    mask[0, :8] = mode != "left-padded"

    def step() -> None:
        end = room if is_static else cache.get_seq_length() + 1
        model(tokens, attention_mask=mask[:, :end], past_key_values=cache)

    run = step
    step()
    if is_static:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        run = graph.replay
    times = []
    for _ in range(STEPS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return batch / statistics.median(times)


def time_model(batch: int, context: int) -> None:
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=3072,
        intermediate_size=8192,
        num_hidden_layers=28,
        num_attention_heads=24,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for mode in ("unpadded", "left-padded", "static cache in a graph"):
        for attention in ("cubinet", "sdpa"):
            model.set_attn_implementation(attention)
            speed = tokens_per_second(model, batch, context, mode)
            print(f"{mode:24} {attention:8} {speed:7.0f} tokens a second", flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--context", type=int, default=8192)


def run(options: argparse.Namespace) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU")
    print(torch.cuda.get_device_name())
    with torch.no_grad():
        time_calls()
        time_model(options.batch, options.context)
