import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._description import FLOATS, Description
from cubinet.ops._operator import NEW, Counts, Operator, Options, parameters_of

_OF_ROWS = {
    "temperatures": torch.float32,
    "top_k": torch.int32,
    "top_p": torch.float32,
    "min_p": torch.float32,
    "seeds": torch.int64,
    "logprobs": torch.float32,
}
_INTEGERS = {
    "positions": ("positions", capi.SAMPLE_INT64_POSITIONS),
    "out": ("tokens", capi.SAMPLE_INT64_TOKENS),
}


def _describe(call: Description, options: Options) -> None:
    args, logits = call.args, call.check("logits", shape=(None, None))
    args.dtype = call.dtype("logits", FLOATS)
    call.set(args, n=logits.shape[1], logits_stride=call.strides("logits", 1)[0])
    call.point("logits", args, "logits")
    for name, dtype in _OF_ROWS.items():
        call.packed(name, dtype, (None,))
    for name, (field, flag) in _INTEGERS.items():
        if call.has(name):
            args.flags |= call.dtype(name, {torch.int32: 0, torch.int64: flag})
            call.packed(name, call.tensors[name].dtype, (None,), field=field)


def _count(call: Description) -> None:
    call.set(call.args, m=len(call.tensors["logits"]))
    call.count([*_OF_ROWS, *_INTEGERS], call.args.m)
    call.is_empty = call.args.m == 0


def _for_each_row(logits: Tensor, value: Tensor | float | None, name: str) -> Tensor | None:
    if isinstance(value, int | float):
        return logits.new_full(logits.shape[:1], value, dtype=_OF_ROWS[name])
    return value


def sample(
    logits: Tensor,
    temperatures: Tensor | float | None = None,
    *,
    top_k: Tensor | int | None = None,
    top_p: Tensor | float | None = None,
    min_p: Tensor | float | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
    return_logprobs: bool = False,
    out: Tensor | None = None,
    dependent_launch: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Chooses a token from each row. A number in place of a tensor costs a launch to fill one.

    Args:
        logits: `[m, vocabulary]` in fp32, fp16 or bf16.
        temperatures: fp32 `[m]`. 0 is greedy, and so is None, which takes none of the next five.
        top_k: int32 `[m]`: keeps the logits that reach the k-th largest; 0 keeps all.
        top_p: fp32 `[m]`: then keeps a token if likelier ones have less than p of the mass.
        min_p: fp32 `[m]`: then keeps those at least p times as likely as the likeliest.
        seeds: int64 `[m]`, required with `temperatures`.
        positions: int32 or int64 `[m]`. The same seed and position give the same draw.
        return_logprobs: Also returns each token's log-softmax, before temperature and filters.
        out: Where to write the tokens: int32 or int64 `[m]`.
        dependent_launch: The call may start under the stream's previous kernel (PDL).

    Returns:
        The tokens, in int64 unless `out` says otherwise; and their fp32 log-probabilities.
    """
    new = _OPERATOR.run(
        (
            logits,
            _for_each_row(logits, temperatures, "temperatures"),
            _for_each_row(logits, top_k, "top_k"),
            _for_each_row(logits, top_p, "top_p"),
            _for_each_row(logits, min_p, "min_p"),
            seeds,
            positions,
            NEW if out is None else out,
            NEW if return_logprobs else None,
        ),
        (return_logprobs, dependent_launch),
        lambda: {
            "out": (logits.shape[:1], torch.int64),
            "logprobs": (logits.shape[:1], torch.float32),
        },
    )
    out = new[0] if out is None else out
    return (out, new[-1]) if return_logprobs else out


_OPERATOR = Operator(
    "sample",
    capi.SampleArgs,
    parameters_of(sample) | {"logprobs": Tensor},
    "out logprobs",
    _describe,
    Counts(rows=" ".join(["logits", *_OF_ROWS, *_INTEGERS]), fill=_count),
)
