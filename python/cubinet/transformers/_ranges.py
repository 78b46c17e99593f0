"""Arguments of `attention` for any mask in which each query sees one range of keys.

The kernels take no mask. But each of a batch's rows can be cut into requests that share its keys,
each with a first key, an end, and a position that moves a causal or sliding window along them. A
packed sequence, a chunk or an image becomes one such request. At worst every query is its own.
"""

from typing import Any

import torch
from torch import Tensor

from cubinet.ops import _gpu
from cubinet.ops._attention import UNLIMITED

Options = dict[str, Any]


def can_read_back() -> bool:
    return not (torch.compiler.is_compiling() or _gpu.is_capturing())


def require(condition: Tensor, message: str) -> None:
    if not can_read_back():
        torch._assert_async(condition.all(), message)
    elif not condition.all():
        raise NotImplementedError(message)


def rows_of(mask: Tensor, keys: int) -> Tensor:
    """A finished mask without its axis of heads."""
    if mask.dim() != 4 or mask.shape[1] != 1 or mask.shape[3] != keys:
        raise NotImplementedError(
            f"this mask has the shape {list(mask.shape)}; cubinet takes [batch, 1, queries, {keys}]"
        )
    return mask[:, 0]


def is_shown(mask: Tensor) -> Tensor:
    """Of a mask of booleans, or of one that is added to the scores."""
    if mask.dtype == torch.bool:
        return mask
    require(
        (mask == 0) | (mask <= -9984), "cubinet adds no bias to the scores, and this mask is one"
    )
    return mask == 0


def find_ranges(is_seen: Tensor) -> Tensor:
    """Along the last axis: the first item and the end, stacked. An empty range is at 0."""
    first, count = is_seen.to(torch.uint8).argmax(-1), is_seen.sum(-1)
    columns = torch.arange(is_seen.shape[-1], device=is_seen.device)
    require(
        is_seen <= (columns < (first + count)[..., None]),
        "cubinet serves masks in which a query sees one range of keys, and this one has gaps, "
        "such as padding between tokens; pad on the left to generate",
    )
    return torch.stack([first, first + count])


def _usual(values: Tensor, absent: int) -> int:
    return int(values.mode().values) if len(values) else absent


def _cut_into_runs(first: Tensor, end: Tensor) -> Options:
    """Neighbours share a request if that gives both their ranges, so any window would be right.

    The most usual one makes the fewest requests. Queries that see more than it allows share one
    only if they see the same keys, and a span then shows them all of those.
    """
    batch, queries = first.shape
    index = torch.arange(queries)
    shift = _usual((end - 1 - index)[:, 1:][end.diff() == 1], int(end.max()))
    position = (index + shift).expand_as(first)
    window = max(_usual((position + 1 - first)[:, 1:][first.diff() == 1], 0), 0)
    left = position + 1 - window if window else torch.zeros_like(first)
    is_inside = (first >= left) & (end <= position + 1)
    slides_on = (first[:, 1:] == first[:, :-1].maximum(left[:, 1:])) & (
        end[:, :-1] == end[:, 1:].minimum(position[:, :-1] + 1)
    )
    stays = (first.diff() == 0) & (end.diff() == 0)
    goes_on = ~is_inside.diff() & torch.where(is_inside[:, 1:], slides_on, stays)
    starts = torch.nn.functional.pad(~goes_on, (1, 0), value=True).flatten().nonzero()[:, 0]
    offsets = torch.cat([starts, torch.tensor([batch * queries])])
    is_whole = ~is_inside.flatten()[starts]
    options = {
        "causal": True,
        "window": window,
        "max_q_len": int(offsets.diff().max()),
        "q_offsets": offsets,
        "page_table_rows": starts // queries,
        "first_keys": first.flatten()[starts],
        "kv_lens": end.flatten()[offsets[1:] - 1],
        "first_positions": position.flatten()[starts] * ~is_whole,
    }
    if is_whole.any():
        options["spans"] = is_whole[:, None] * torch.tensor([0, UNLIMITED])
        options["span_offsets"] = torch.arange(len(offsets))
    return options


def options_for(ranges: Tensor) -> Options:
    """`ranges` is [2, batch, queries], from find_ranges. The queries are then given as one axis."""
    _, batch, queries = ranges.shape
    if queries > 1 and can_read_back():
        options = _cut_into_runs(*ranges.cpu())
    else:
        rows = torch.arange(batch * queries, device=ranges.device) // queries
        first, end = ranges.flatten(1).unbind()
        options = {"first_keys": first, "kv_lens": end, "page_table_rows": rows}
    return {
        name: value.to(ranges.device, torch.int32) if isinstance(value, Tensor) else value
        for name, value in options.items()
    }
