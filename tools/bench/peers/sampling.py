"""Sampling: the steps of vLLM's own sampler, in a CUDA graph and without a log-probability."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.timing import Call, copies_for, measure, named, noise


def _sample(logits: Tensor, temperatures: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p, random_sample

    kept = apply_top_k_top_p(logits / temperatures, k, p)
    tokens: Tensor = random_sample(kept.softmax(-1), {})
    return tokens


def time_peers(request: dict[str, Any], size: int, wanted: str) -> dict[str, dict[str, Any]]:
    """As in attention.py. The error is the share of tokens that the options rule out."""
    m, n, option = request["m"], request["n"], request["option"]
    all_logits = [3 * noise(m, n, dtype=torch.float32) for _ in range(min(copies_for(size), 64))]
    rank = 1 if option == "greedy" else 50 if "k50" in option else n
    least = all_logits[0].topk(rank).values[:, -1:]
    k = torch.full((m,), rank, dtype=torch.int32, device="cuda") if "k50" in option else None
    p = torch.full((m,), 0.9, device="cuda") if "p90" in option else None

    def calls() -> list[Call]:
        if option == "greedy":
            return [partial(torch.argmax, logits, -1) for logits in all_logits]
        return [partial(_sample, logits, torch.ones_like(least), k, p) for logits in all_logits]

    def error_of(tokens: Tensor) -> float:
        return float((all_logits[0].gather(1, tokens[:, None]) < least).float().mean())

    return {name: measure(peer, error_of) for name, peer in named({"vLLM": calls}, wanted).items()}
