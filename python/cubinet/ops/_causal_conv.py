from torch import Tensor

from cubinet import capi
from cubinet.ops._backward import forward_only
from cubinet.ops._description import FLOATS, SIXTEEN_BITS, Description, choose
from cubinet.ops._operator import NEW, Counts, Operator, Options, parameters_of
from cubinet.ops._states import COUNTED, count_requests, describe_states, leading_axes

_ACTIVATIONS = {
    None: capi.ACTIVATION_NONE,
    "silu": capi.ACTIVATION_SILU,
    "swish": capi.ACTIVATION_SILU,
}


def _describe(call: Description, options: Options) -> None:
    args, leading = call.args, leading_axes(call, "x", 1)
    x = call.tensors["x"]
    channels, width = call.check("weights", shape=(x.shape[-1], None)).shape
    args.dtype = call.dtype("x", SIXTEEN_BITS)
    args.weight_dtype = call.dtype("weights", FLOATS)
    args.activation = choose("activation", options.activation, _ACTIVATIONS)
    call.set(args, channels=channels, width=width)
    for name in ("x", "out"):
        call.check(name, x.dtype, shape=(*leading, channels))
        call.set(args, **{f"{name}_stride": call.strides(name, 1)[0]})
        call.point(name, args, name)
    call.packed("weights", call.tensors["weights"].dtype, (channels, width))
    call.packed("bias", call.tensors["weights"].dtype, (channels,))
    if strides := describe_states(call, options, (None, channels)):
        args.state_row_stride, args.state_channel_stride = strides
        call.set(args, state_len=call.tensors["states"].shape[1] or -1)


def _count(call: Description, max_q_len: int) -> None:
    count_requests(call, ["x", "out"], 1, max_q_len)


def causal_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    states: Tensor | None = None,
    *,
    q_offsets: Tensor | None = None,
    slots: Tensor | None = None,
    has_state: Tensor | None = None,
    save_slots: Tensor | None = None,
    first_saves: Tensor | None = None,
    save_states: Tensor | None = None,
    accepted: Tensor | None = None,
    parents: Tensor | None = None,
    out: Tensor | None = None,
    max_q_len: int = 0,
    first_slot: int = 0,
    save_interval: int = 0,
    from_zero: bool = False,
    keep_states: bool = False,
    activation: str | None = "silu",
    dependent_launch: bool = False,
) -> Tensor:
    """The short convolution before `linear_attention`, which takes the same batches.

    Args:
        x: `[tokens, channels]` or `[batch, length, channels]` in fp16 or bf16.
        weights: `[channels, width]` in fp32, fp16 or bf16, with a width of 2 to 4.
        bias: `[channels]`, of the same type.
        states: `[slots, rows, channels]` with any strides: the latest inputs, at least `width - 1`.
            Updated in place. None starts from zeros and stores nothing.
        q_offsets: int32 `[batch + 1]`. Without it, the first axis of `x` counts requests.
        slots: As in `linear_attention`,
        has_state: like this,
        save_slots: this,
        first_saves: this
        save_states: and this.
        accepted: int32 `[batch]`: reads from row `accepted - 1` on, and keeps all drafts in the
            state, which needs a row for each beyond `width - 1`.
        parents: int32 `[batch, saves]`: the token that each draft of a tree follows, or -1.
        out: Where to write the result; not `x`.
        max_q_len: The longest request to plan for; 0 for any.
        first_slot: Lower slots count as outside the pools.
        save_interval: Tokens between saves; 0 for 1.
        from_zero: No request reads its slot.
        keep_states: None writes it.
        activation: "silu" or None.
        dependent_launch: The call may start under the stream's previous kernel (PDL).

    Returns:
        A tensor like `x`.
    """
    new = _OPERATOR.run(
        (x, weights, bias, states, q_offsets, slots, has_state, save_slots, first_saves,
         save_states, accepted, parents, NEW if out is None else out),
        (first_slot, save_interval, from_zero, keep_states, activation, dependent_launch),
        lambda: {"out": (x.shape, x.dtype)},
        (max_q_len,),
    )  # fmt: skip
    return forward_only(new[0], x, weights, bias) if out is None else out


_OPERATOR = Operator(
    "causal_conv",
    capi.CausalConvArgs,
    parameters_of(causal_conv),
    "out states save_states",
    _describe,
    Counts(rows=f"x out {COUNTED}", bounds="max_q_len", fill=_count),
)
