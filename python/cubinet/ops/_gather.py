import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._backward import forward_only
from cubinet.ops._description import SIXTEEN_BITS, Description, nonzero
from cubinet.ops._operator import NEW, Counts, Operator, Options, parameters_of


def _describe(call: Description, options: Options) -> None:
    args, table = call.args, call.check("table", shape=(None, None))
    args.dtype = call.dtype("table", SIXTEEN_BITS)
    args.flags = call.dtype("ids", {torch.int32: 0, torch.int64: capi.GATHER_INT64_IDS})
    call.check("out", table.dtype)
    call.set(
        args,
        table_rows=table.shape[0],
        n=table.shape[1],
        table_stride=call.strides("table", 1)[0],
        out_stride=call.strides("out", 1)[0],
        first_id=options.first_id,
        scale=nonzero("scale", options.scale),
    )
    for name in ("table", "ids", "out"):
        call.point(name, args, name)


def _count(call: Description) -> None:
    ids = call.tensors["ids"]
    call.contiguous("ids", ids.shape)
    call.check("out", shape=(*ids.shape, call.args.n))
    call.set(call.args, m=ids.numel())


def gather(
    table: Tensor,
    ids: Tensor,
    *,
    scale: float = 1.0,
    first_id: int = 0,
    out: Tensor | None = None,
    dependent_launch: bool = False,
) -> Tensor:
    """The embedding lookup: `scale * table[ids - first_id]`, with zeros for an id outside.

    Args:
        table: `[rows, n]` in fp16 or bf16.
        ids: Contiguous int32 or int64, of any shape.
        scale: It is rounded to the table's dtype, as Gemma's is.
        first_id: That of the table's first row, where it is a shard of the vocabulary.
        out: Where to write the result.
        dependent_launch: The call may start under the stream's previous kernel (PDL).

    Returns:
        `[*ids.shape, n]`.
    """
    new = _OPERATOR.run(
        (table, ids, NEW if out is None else out),
        (scale, first_id, dependent_launch),
        lambda: {"out": ((*ids.shape, table.shape[-1]), table.dtype)},
    )
    return forward_only(new[0] if out is None else out, table)


_OPERATOR = Operator(
    "gather",
    capi.GatherArgs,
    parameters_of(gather),
    "out",
    _describe,
    Counts(rows="ids out", fill=_count),
)
