from torch import Tensor

from cubinet import capi
from cubinet.ops._backward import forward_only
from cubinet.ops._description import ACTIVATIONS, Description, choose
from cubinet.ops._operator import NEW, Counts, Operator, Options, parameters_of
from cubinet.ops._rowwise import count_rows, describe_matrix, describe_rows, new_rows

# Halves reach the operator as x and up.
_GATINGS = {None: 0, "halves": 0, "interleaved": capi.ACTIVATION_INTERLEAVED}


def _describe(call: Description, options: Options) -> None:
    args = call.args
    describe_rows(call, options)
    describe_matrix(call, "up")
    args.flags |= choose("gated", options.gated, _GATINGS)
    if options.gated == "halves":
        call.require("up")
    args.activation = choose("function", options.function, ACTIVATIONS)
    call.set(args, gate_limit=options.gate_limit, up_limit=options.up_limit)


def _count(call: Description) -> None:
    *leading, width = shape = call.tensors["x"].shape
    step = 2 if call.args.flags & capi.ACTIVATION_INTERLEAVED else 1
    call.check("x", shape=(*leading, width // step * step))
    call.set(call.args, n=width // step)
    count_rows(call, leading, width // step)
    if call.has("up"):
        call.check("up", shape=shape)


def activation(
    x: Tensor,
    function: str | None = "silu",
    *,
    up: Tensor | None = None,
    gated: str | None = None,
    gate_limit: float = 0.0,
    up_limit: float = 0.0,
    format: str | None = None,
    powers_of_two: bool = False,
    global_scale: Tensor | None = None,
    global_divides: bool = False,
    scale_layout: str = "linear",
    out: Tensor | None = None,
    dependent_launch: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`function(x) * up`, as in SwiGLU, or `function(x)` alone.

    Args:
        x: `[..., n]` in fp16 or bf16, or `[..., 2 n]` if it is `gated`.
        function: "silu", "gelu_tanh", "relu", "relu2", "sigmoid" or None. With a gate, also
            "swiglu_oai", "swiglu_step" or "situ".
        up: Like `x`.
        gated: `x` holds `up` too: "halves" if the gates come first, or "interleaved".
        gate_limit: Of "silu" and the last three functions; 0 for none.
        up_limit: The same.
        format: None, or "e4m3" or "nvfp4" to quantise the result too.
        powers_of_two: As for `quantize`.
        global_scale: The same.
        global_divides: The same.
        scale_layout: The same.
        out: Where to write the result.
        dependent_launch: The call may start under the stream's previous kernel (PDL).

    Returns:
        The result or, with a `format`, what `quantize` would return for it.
    """
    if gated is not None and up is not None:
        raise ValueError(f"up is given, but gated is {gated!r}")
    if gated == "halves":
        x, up = x.chunk(2, -1)
    new = _OPERATOR.run(
        (x, up, global_scale, NEW if out is None else out, None if format is None else NEW),
        (function, gated, gate_limit, up_limit, format, powers_of_two, global_divides,
         scale_layout, dependent_launch),
        lambda: new_rows(x, x.shape[-1] // (1 + (gated == "interleaved")), format, scale_layout),
    )  # fmt: skip
    out = new[0] if out is None else out
    return forward_only(out, x, up) if format is None else (out, new[-1])


_OPERATOR = Operator(
    "activation",
    capi.ActivationArgs,
    parameters_of(activation) | {"scales": Tensor},
    "out scales",
    _describe,
    Counts(rows="x up out", loose="scales", fill=_count),
)
