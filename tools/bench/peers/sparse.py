"""Sparse attention as vLLM has it: FlashMLA, DeepGEMM's scores, and its own top k."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from bench.timing import Call, copies_for, measure, named, noise

PAGE, LEAST_HEADS = 64, 64
E4M3 = torch.float8_e4m3fn

Request = dict[str, Any]

# A call on operands of its own, and how to work out the error of its result.
Trial = tuple[Call, Callable[[Tensor], float]]


def _error(found: Tensor, wanted: Tensor) -> float:
    return float((found - wanted).norm() / wanted.norm())


def _bytes(*parts: Tensor) -> Tensor:
    return torch.cat([part.flatten(1).view(torch.uint8) for part in parts], 1)


def flashmla(request: Request) -> Trial:
    """Its time includes padding the heads, as vLLM must."""
    peer = import_module("vllm.third_party.flashmla.flash_mla_interface")
    heads, count, batch = request["heads"], request["selected"], request["batch"]
    queries, slots = batch * request["q_len"], batch * request["context"]
    q, keys = noise(queries, heads, 576), noise(slots, 576, dtype=E4M3).bfloat16()
    pool = torch.randperm(slots, device="cuda", dtype=torch.int32).view(batch, -1)
    ranks = torch.rand(queries, request["context"], device="cuda").topk(count).indices
    lists = pool.repeat_interleave(request["q_len"], 0).gather(1, ranks)[:, None]
    if request["fp8"]:
        scales = torch.ones(slots, 4, device="cuda")
        cache = _bytes(keys[:, :512].to(E4M3), scales, keys[:, 512:]).view(-1, PAGE, 1, 656)
        schedule = peer.get_mla_metadata()[0]

    def call() -> Tensor:
        wide = q if heads >= LEAST_HEADS else pad(q, (0, 0, 0, LEAST_HEADS - heads))
        if not request["fp8"]:
            out: Tensor = peer.flash_mla_sparse_fwd(wide, keys[:, None], lists, 576**-0.5)[0]
            return out
        operands = wide[:, None], cache, None, None, 512, schedule
        out = peer.flash_mla_with_kvcache(*operands, is_fp8_kvcache=True, indices=lists)[0]
        return out[:, 0]

    chosen = keys[lists[0, 0]].float()
    wanted = (q[0].float() @ chosen.T * 576**-0.5).softmax(-1) @ chosen[:, :512]
    return call, lambda out: _error(out[0, :heads], wanted)


def deepgemm(request: Request) -> Trial:
    peer = import_module("vllm.third_party.deep_gemm")
    batch, context = request["batch"], request["context"]
    pages = batch * -(-context // PAGE)
    q, keys = noise(batch, 1, 64, 128, dtype=E4M3), noise(pages, PAGE, 128, dtype=E4M3)
    cache = _bytes(keys, torch.ones(pages, PAGE, device="cuda")).view(pages, PAGE, 1, 132)
    table = torch.randperm(pages, device="cuda", dtype=torch.int32).view(batch, -1)
    weights, lengths = torch.rand(batch, 64, device="cuda"), table.new_full((batch, 1), context)
    schedule = peer.get_paged_mqa_logits_metadata(lengths, PAGE, peer.get_num_sms())
    operands = (q, None), cache, weights, lengths, table, schedule, context
    wanted = (keys[int(table[0, 0])].float() @ q[0, 0].float().T).relu() @ weights[0]
    return (
        partial(peer.fp8_fp4_paged_mqa_logits, *operands, clean_logits=False),
        lambda scores: _error(scores[0, :PAGE], wanted),
    )


def top_k(kernel: str, request: Request) -> Trial:
    ops = import_module("vllm._custom_ops")
    batch, context, count = request["batch"], request["context"], request["selected"]
    scores = torch.randn(batch, context, device="cuda")
    lists = scores.new_empty((batch, count), dtype=torch.int32)
    lengths = lists.new_full((batch, 1), context)
    workspace = scores.new_zeros(1 << 20, dtype=torch.uint8)

    def call() -> Tensor:
        if kernel == "per_row":
            ops.top_k_per_row_decode(scores, 1, lengths, lists, batch, context, 1, count)
        else:
            getattr(torch.ops._C, kernel + "_topk")(
                scores, lengths, lists, workspace, count, context
            )
        return lists

    least = scores.topk(count).values[:, -1:]
    return call, lambda found: float((scores.gather(1, found.long()) < least).any())


def _time(peer: Callable[[Request], Trial], request: Request, size: int) -> dict[str, Any]:
    trials: list[Trial] = []

    def calls() -> list[Call]:
        trials.extend(peer(request) for _ in range(min(copies_for(size), 128)))
        return [call for call, _ in trials]

    return measure(calls, lambda result: trials[0][1](result))


def time_peers(request: Request, size: int, wanted: str) -> dict[str, dict[str, Any]]:
    """As in attention.py."""
    peers: dict[str, Callable[[Request], Trial]] = {"DeepGEMM": deepgemm}
    if "heads" in request:
        peers = {"FlashMLA": flashmla}
    elif request["selected"] != 0:
        kernels = ("cooperative", "persistent", "per_row")
        peers = {f"vLLM {kernel}": partial(top_k, kernel) for kernel in kernels}
    return {name: _time(peer, request, size) for name, peer in named(peers, wanted).items()}
