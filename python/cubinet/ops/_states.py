"""What linear attention and its convolution share: the batch, and the pools of states."""

import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._description import FLOATS, Description
from cubinet.ops._operator import Options

_OF_REQUESTS = {
    "slots": (torch.int32,),
    "has_state": (torch.bool, torch.uint8),
    "accepted": (torch.int32,),
    "parents": (torch.int32,),
    "save_slots": (torch.int32,),
    "first_saves": (torch.int32,),
}
COUNTED = " ".join([*_OF_REQUESTS, "q_offsets"])


def _describe_pool(call: Description, name: str, shape: tuple[int | None, ...]) -> list[int]:
    """Returns all its strides."""
    pool = call.check(name, call.tensors["states"].dtype, shape=(None, *shape))
    if any(step == 0 and size > 1 for size, step in zip(pool.shape, pool.stride(), strict=True)):
        raise ValueError(f"{name} has strides {list(pool.stride())}; its items must not overlap")
    prefix = "save_" * (name != "states")
    sizes = {f"{prefix}slot_count": len(pool), f"{prefix}slot_stride": pool.stride(0)}
    call.set(call.args.states, **sizes)
    call.point(name, call.args.states, f"{prefix}pool")
    return list(pool.stride())


def _describe_tables(call: Description) -> None:
    states = call.args.states
    call.packed("q_offsets", torch.int32, (None,), states)
    for name, dtypes in _OF_REQUESTS.items():
        if not call.has(name):
            continue
        table = call.check(name, *dtypes)
        if name == "slots":
            call.check(name, shape=(None,))
            call.set(states, slots_stride=call.strides(name, 1, dense=False)[0])
        elif name in ("parents", "save_slots"):
            width = call.check("save_slots", shape=(None, None)).shape[1]
            call.check(name, shape=(None, width))
            call.set(states, save_count=width, **{f"{name}_stride": call.strides(name, 1)[0]})
        else:
            call.packed(name, table.dtype, (None,), states)
        call.point(name, states, name)


def describe_states(
    call: Description, options: Options, shape: tuple[int | None, ...]
) -> list[int] | None:
    """`shape` is that of one state. Returns its strides, if there is a pool."""
    call.args.flags |= options.from_zero * capi.STATES_FROM_ZERO
    call.args.flags |= options.keep_states * capi.STATES_KEEP
    call.set(call.args.states, first_slot=options.first_slot, save_interval=options.save_interval)
    _describe_tables(call)
    if not call.has("states"):
        call.forbid("save_states", "states is None")
        return None
    call.args.states.dtype = call.dtype("states", FLOATS)
    strides = _describe_pool(call, "states", shape)[1:]
    shape = call.tensors["states"].shape[1:]
    if call.has("save_states") and _describe_pool(call, "save_states", shape)[1:] != strides:
        raise ValueError("save_states must lay each state out as states does")
    return strides


def count_requests(call: Description, names: list[str], row_axes: int, max_q_len: int) -> None:
    """The first of these tensors has `row_axes` axes for a token, after those of the batch."""
    first, states = call.tensors[names[0]], call.args.states
    leading = first.shape[:-row_axes]
    batch = len(call.tensors["q_offsets"]) - 1 if call.has("q_offsets") else leading[0]
    call.set(states, batch=batch, tokens=leading.numel(), max_q_len=max_q_len)
    call.count(names, leading[0])
    call.count(list(_OF_REQUESTS), batch)
    are_in_order = call.has("states") and not (call.has("slots") or call.has("accepted"))
    if are_in_order and states.slot_count < batch:
        raise ValueError(f"states has {states.slot_count} slots, for {batch} requests")
    call.is_empty = batch == 0 or states.tokens == 0


def leading_axes(call: Description, name: str, row_axes: int) -> tuple[int | None, ...]:
    """A shape for the other tensors to start with."""
    tensor: Tensor = call.require(name)
    if tensor.dim() - row_axes not in (1, 2):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; it must start with [tokens] or with "
            f"[batch, length], and have {row_axes} more axes"
        )
    return (None, *tensor.shape[1:-row_axes])


def with_aligned_rows(x: Tensor) -> Tensor:
    """A slice of a fused projection as it is, or a copy if its rows are not aligned to 16 bytes."""
    *steps, last = x.stride()
    if last == 1 and not any(count % 8 for count in (*steps, x.storage_offset())):
        return x
    return x.clone(memory_format=torch.contiguous_format)
