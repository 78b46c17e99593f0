from torch import Tensor

from cubinet import capi
from cubinet.ops._backward import forward_only
from cubinet.ops._description import FLOATS, SIXTEEN_BITS, Description, choose, nonzero
from cubinet.ops._operator import NEW, Counts, Operator, Options, parameters_of
from cubinet.ops._states import COUNTED, count_requests, describe_states, leading_axes

_RULES = {"gdn": capi.RULE_GDN, "kda": capi.RULE_KDA, "mamba2": capi.RULE_MAMBA2}
_OF_TOKENS = ["q", "k", "v", "a", "b", "out"]


def _describe_gates(call: Description, options: Options, leading: tuple[int | None, ...]) -> None:
    args = call.args
    of_head = (args.head_dim,) if options.rule == "kda" else ()
    call.require("a")
    for name, row in (("a", of_head), ("b", ())):
        if call.has(name):
            call.check(name, shape=(*leading, args.heads, *row))
            call.rows(name, args, name, dense=bool(row))
    for name, row in (("a_log", ()), ("dt_bias", of_head), ("d", ())):
        if call.has(name):
            call.packed(name, call.tensors[name].dtype, (args.heads, *row))
    for name in filter(call.has, ("a", "b", "a_log", "dt_bias", "d")):
        setattr(args, f"{name}_dtype", call.dtype(name, FLOATS))
    for name in ("scale", "beta_scale", "gate_floor", "delta_max"):
        setattr(args, name, nonzero(name, getattr(options, name)))
    args.delta_min = options.delta_min


def _describe(call: Description, options: Options) -> None:
    args, leading = call.args, leading_axes(call, "q", 2)
    q, v = call.tensors["q"], call.check("v", shape=(*leading, None, None))
    args.dtype = call.dtype("q", SIXTEEN_BITS)
    args.rule = choose("rule", options.rule, _RULES)
    args.flags = (
        options.batch_invariant * capi.LINEAR_ATTENTION_BATCH_INVARIANT
        | (not options.normalize) * capi.LINEAR_ATTENTION_NO_NORM
        | options.b_is_beta * capi.LINEAR_ATTENTION_B_IS_BETA
        | options.rates * capi.LINEAR_ATTENTION_RATES
    )
    (key_heads, head_dim), (heads, head_dim_v) = q.shape[-2:], v.shape[-2:]
    call.set(args, heads=heads, key_heads=key_heads, head_dim=head_dim, head_dim_v=head_dim_v)
    for name, like in (("q", q), ("k", q), ("v", v), ("out", v)):
        call.check(name, q.dtype, shape=(*leading, *like.shape[-2:]))
        call.rows(name, args, name)
    _describe_gates(call, options, leading)
    if strides := describe_states(call, options, (heads, head_dim_v, head_dim)):
        args.state_head_stride, args.state_value_stride, args.state_key_stride = strides


def _count(call: Description, max_q_len: int) -> None:
    count_requests(call, _OF_TOKENS, 2, max_q_len)


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor | None = None,
    states: Tensor | None = None,
    *,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    d: Tensor | None = None,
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
    rule: str = "gdn",
    scale: float | None = None,
    normalize: bool = True,
    b_is_beta: bool = False,
    beta_scale: float | None = None,
    rates: bool = False,
    gate_floor: float | None = None,
    delta_min: float = 0.0,
    delta_max: float | None = None,
    batch_invariant: bool = False,
    dependent_launch: bool = False,
) -> Tensor:
    """The gated delta rule, KDA or Mamba-2, for any mix of prefill and decode.

    Inputs start with `[tokens]`, or with `[batch, length]`. Without `q_offsets`, the first axis
    counts requests.

    Args:
        q: `[tokens, key_heads, head_dim]` in fp16 or bf16; Mamba-2's C.
        k: The same; Mamba-2's B.
        v: `[tokens, heads, head_dim_v]`; Mamba-2's x.
        a: `[tokens, heads]`, and for KDA `[tokens, heads, head_dim]`: the decay's logit, or without
            `a_log` its logarithm; Mamba-2's dt. This and the next gates are fp32, fp16 or bf16.
        b: `[tokens, heads]`, the logit of beta. None for Mamba-2.
        states: `[slots, heads, head_dim_v, head_dim]` in fp32, fp16 or bf16, with any strides;
            updated in place. None starts from zero and stores nothing.
        a_log: `[heads]`.
        dt_bias: `[heads]`, and for KDA `[heads, head_dim]`: is added to `a`.
        d: `[heads]`, Mamba-2's skip connection.
        q_offsets: int32 `[batch + 1]` (`cu_seqlens`).
        slots: int32 `[batch]`; by default request i has slot i. One outside the pool gives zeros.
        has_state: bool `[batch]`: False starts from zero, whatever the slot holds.
        save_slots: int32 `[batch, saves]`: where to store states along the way.
        first_saves: int32 `[batch]`: after how many tokens; by default `save_interval`.
        save_states: The pool of those, if it is not `states`.
        accepted: int32 `[batch]`: starts from save `accepted - 1`, in place of `slots`.
        parents: int32 `[batch, saves]`: the token that each draft of a tree follows, or -1.
        out: Where to write the result.
        max_q_len: The longest request to plan for; 0 for any.
        first_slot: Lower slots count as outside the pools.
        save_interval: Tokens between saves; 0 for 1. Long requests need a multiple of 16 for speed.
        from_zero: No request reads its slot.
        keep_states: None writes it.
        rule: "gdn", "kda" or "mamba2".
        scale: Of the output; by default `head_dim ** -0.5`, or for Mamba-2 1.
        normalize: The delta rules scale q and k to unit length.
        b_is_beta: `b` has had its sigmoid.
        beta_scale: Multiplies beta.
        rates: `a_log` holds `-exp(a_log)`, as Mamba-2's A does.
        gate_floor: A negative bound: the decay's logarithm is this times a sigmoid.
        delta_min: Mamba-2 clamps its time step to this
        delta_max: and this.
        batch_invariant: A request's bits depend on it alone.
        dependent_launch: The call may start under the stream's previous kernel (PDL).

    Returns:
        A tensor like `v`.
    """
    new = _OPERATOR.run(
        (q, k, v, a, b, states, a_log, dt_bias, d, q_offsets, slots, has_state, save_slots,
         first_saves, save_states, accepted, parents, NEW if out is None else out),
        (first_slot, save_interval, from_zero, keep_states, rule, scale, normalize, b_is_beta,
         beta_scale, rates, gate_floor, delta_min, delta_max, batch_invariant, dependent_launch),
        lambda: {"out": (v.shape, v.dtype)},
        (max_q_len,),
    )  # fmt: skip
    return forward_only(new[0], q, k, v, a, b) if out is None else out


_OPERATOR = Operator(
    "linear_attention",
    capi.LinearAttentionArgs,
    parameters_of(linear_attention),
    "out states save_states",
    _describe,
    Counts(rows=" ".join([*_OF_TOKENS, COUNTED]), bounds="max_q_len", fill=_count),
)
