"""Arguments of `attention` for masks as runtimes describe them."""

from typing import Any

import torch
from torch import Tensor

from cubinet.ops._attention import UNLIMITED


def window_options(left: int, right: int) -> dict[str, Any]:
    """For so many keys on each side of a query's own; a negative number stands for all."""
    if left < 0 and right < 0:
        return {}
    lookahead = UNLIMITED if right < 0 else min(right, UNLIMITED)
    return {"causal": True, "window": min(max(left + 1, 0), UNLIMITED), "lookahead": lookahead}


def mixed_causal_options(is_causal: Tensor, left: int, right: int) -> dict[str, Any]:
    """The requests whose item of `is_causal` is 0 become one span, which has the right side."""
    ends = (is_causal == 0).int() * UNLIMITED
    causal = window_options(left, 0)
    if right == 0:
        return causal
    return causal | {
        "spans": torch.stack([torch.zeros_like(ends), ends], 1),
        "span_offsets": torch.arange(len(ends) + 1, dtype=torch.int32, device=ends.device),
        "span_window": causal["window"],
        "span_lookahead": min(max(right, 0), UNLIMITED),
    }
