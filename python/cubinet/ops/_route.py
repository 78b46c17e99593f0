import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._backward import forward_only
from cubinet.ops._description import FLOATS, Description, choose, nonzero
from cubinet.ops._operator import NEW, Counts, Operator, Options, parameters_of

_SCORES = {
    "softmax": capi.SCORE_SOFTMAX,
    "sigmoid": capi.SCORE_SIGMOID,
    "sqrt_softplus": capi.SCORE_SQRT_SOFTPLUS,
}


def _describe_lookup(call: Description) -> None:
    args = call.args
    args.flags |= call.dtype("id_table", {torch.int32: 0, torch.int64: capi.ROUTE_INT64_LOOKUP})
    table = call.tensors["id_table"]
    call.packed("id_table", table.dtype, (None, args.top_k))
    call.packed("tokens", call.check("tokens", table.dtype).dtype, (None,))
    call.set(args, table_rows=len(table))


def _describe(call: Description, options: Options) -> None:
    args, experts = call.args, call.check("logits", shape=(None, None)).shape[1]
    args.dtype, args.score = call.dtype("logits", FLOATS), choose("score", options.score, _SCORES)
    args.flags = (
        bool(options.normalize) * capi.ROUTE_NORMALIZE
        | bool(options.groups_by_max) * capi.ROUTE_GROUPS_BY_MAX
    )
    call.set(args, experts=experts, top_k=options.top_k, scale=nonzero("scale", options.scale))
    call.set(args, groups=options.groups, top_groups=options.top_groups)
    (args.logits_stride,) = call.strides("logits", 1)
    call.point("logits", args, "logits")
    call.packed("ids", torch.int32, (None, args.top_k))
    call.packed("weights", torch.float32, (None, args.top_k))
    vectors = [name for name in ("bias", "expert_scales") if call.has(name)]
    for name in vectors:
        args.vector_dtype = call.dtype(vectors[0], FLOATS)
        call.packed(name, call.tensors[vectors[0]].dtype, (experts,))
    if call.has("id_table") or call.has("tokens"):
        _describe_lookup(call)


def _count(call: Description) -> None:
    call.set(call.args, m=len(call.tensors["logits"]))
    call.count(("tokens", "ids", "weights"), call.args.m)
    call.is_empty = call.args.m == 0


def route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    normalize: bool = False,
    scale: float = 1.0,
    bias: Tensor | None = None,
    expert_scales: Tensor | None = None,
    groups: int = 0,
    top_groups: int = 0,
    groups_by_max: bool = False,
    id_table: Tensor | None = None,
    tokens: Tensor | None = None,
    dependent_launch: bool = False,
) -> tuple[Tensor, Tensor]:
    """The router of a mixture of experts.

    Args:
        logits: `[m, experts]` in fp16, bf16 or fp32.
        top_k: The experts that each token gets, up to 32.
        score: "softmax", "sigmoid" or "sqrt_softplus".
        normalize: Divides a token's weights by their sum.
        scale: Multiplies the weights.
        bias: `[experts]`, added to the scores only to choose (`e_score_correction_bias`).
        expert_scales: `[experts]`, which multiply the weights; of the bias's dtype.
        groups: Of adjacent experts (`n_group`); 0 for none.
        top_groups: Only the experts of so many groups compete (`topk_group`).
        groups_by_max: A group is ranked by its best expert, not by its best two.
        id_table: `[vocabulary, top_k]`, in which the ids are looked up instead.
        tokens: `[m]`, the rows of that table; of its dtype, int32 or int64.
        dependent_launch: The call may start under the stream's previous kernel (PDL).

    Returns:
        The ids in int32, best first, and their weights in fp32. Both are `[m, top_k]`.
    """
    shape = len(logits), max(top_k, 0)
    ids, weights = _OPERATOR.run(
        (logits, bias, expert_scales, id_table, tokens, NEW, NEW),
        (top_k, score, normalize, scale, groups, top_groups, groups_by_max, dependent_launch),
        lambda: {"ids": (shape, torch.int32), "weights": (shape, torch.float32)},
    )
    return ids, forward_only(weights, logits)


_OPERATOR = Operator(
    "route",
    capi.RouteArgs,
    parameters_of(route) | {"ids": Tensor, "weights": Tensor},
    "ids weights",
    _describe,
    Counts(rows="logits tokens ids weights", fill=_count),
)
