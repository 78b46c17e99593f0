"""Random weights for a model's config, and the log-probabilities that they give in fp32."""

import zlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

MXFP4_EXPONENTS = 119, 121


def _skeleton(folder: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def random_weights(folder: str) -> Iterator[tuple[str, Tensor]]:
    """As a checkpoint of bf16 has them, and the same in every process."""
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in _skeleton(folder).named_parameters()}
    generator = torch.Generator("cuda").manual_seed(0)
    for name, shape in shapes.items():
        noise = torch.randn(shape, device="cuda", dtype=torch.bfloat16, generator=generator)
        yield name, noise.mul_(0.015).add_(len(shape) == 1)


def randomise_in_place(model: Any, is_quantised: bool) -> None:
    """vLLM's dummy weights are near zero, and their integers unset. Real data takes more power.

    Large embeddings keep the tokens apart, so that they choose different experts.
    """
    codes = {torch.int32, torch.uint8, torch.float8_e4m3fn}
    if is_quantised and codes.isdisjoint(tensor.dtype for tensor in model.parameters()):
        raise ValueError("vLLM has made no quantised layer from this config")
    for name, tensor in model.named_parameters():
        torch.cuda.manual_seed(zlib.crc32(name.encode()))
        if tensor.dtype == torch.int32:
            tensor.random_(-(1 << 31), 1 << 31)
        elif tensor.dtype == torch.float8_e4m3fn:
            tensor.copy_(torch.randn_like(tensor, dtype=torch.bfloat16) * 5)
        elif tensor.dtype == torch.uint8:
            tensor.random_(*(MXFP4_EXPONENTS if "scale" in name else (0, 256)))
        elif "scale" in name:
            tensor.fill_(0.003)
        else:
            tensor.normal_("norm" in name, 30 if "embed" in name else 0.015)


def mean_errors(folder: str, samples: list[list[dict[str, Any]]]) -> list[float]:
    """For each engine's sample: its requests' tokens, with the likeliest ids of the last steps."""
    with torch.device("cuda"):
        model = _skeleton(folder).eval().requires_grad_(False)
    for name, tensor in random_weights(folder):
        model.get_parameter(name).copy_(tensor)

    def errors(request: dict[str, Any]) -> Tensor:
        tokens, ids, found = (
            torch.tensor(request[key], device="cuda") for key in ("tokens", "ids", "logprobs")
        )
        logits = model(tokens[None, :-1], logits_to_keep=len(ids), use_cache=False).logits[0]
        return (logits.log_softmax(-1).gather(1, ids) - found).abs()

    return [float(torch.cat([errors(request) for request in sample]).mean()) for sample in samples]
