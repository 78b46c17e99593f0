import torch
from torch import Tensor

from cubinet import capi
from cubinet.ops._description import SIXTEEN_BITS, Description, ceil_div
from cubinet.ops._lists import row_format_of
from cubinet.ops._operator import NEW, Counts, Operator, Options, parameters_of

_DTYPES = {**SIXTEEN_BITS, torch.float8_e4m3fn: capi.E4M3}
_MOST_TOKENS = 1 << 24


def _describe_keys(call: Description) -> None:
    args, k = call.args, call.require("k")
    call.point("k", args.k, "data")
    if k.dtype == torch.uint8:
        call.forbid("k_scales", "a cache of bytes has its own")
        args.row_format, args.k.page_stride = row_format_of(call, "k").number, k.stride(0)
        return
    rows = (None,) if call.has("kv_offsets") else (None, None)
    call.check("k", call.tensors["q"].dtype, shape=(*rows, args.head_dim))
    args.k.page_stride, args.k.token_stride = call.strides("k", 2)
    if call.has("k_scales"):
        call.check("k_scales", torch.float32, shape=(None, *k.shape[1:-1]))
        args.k.scale_page_stride, args.k.scale_token_stride = call.strides("k_scales", 2, False)
        args.k.scale_mode = capi.SCALE_PER_TOKEN
        call.point("k_scales", args.k, "scales")


def _describe(call: Description, options: Options) -> None:
    args, q = call.args, call.check("q", shape=(None, None, None))
    args.dtype = call.dtype("q", _DTYPES)
    args.flags = (
        (not options.relu) * capi.SELECT_KEYS_NO_RELU
        | bool(options.each_head) * capi.SELECT_KEYS_EACH_HEAD
        | bool(options.open_group) * capi.SELECT_KEYS_OPEN_GROUP
    )
    call.set(args, q_heads=q.shape[1], head_dim=q.shape[2], selected_count=options.count)
    call.set(args, block=options.block, keep_last=options.keep_last)
    call.set(args, tokens_per_key=options.tokens_per_key)
    call.rows("q", args, "q")
    _describe_keys(call)
    for name in ("kv_lens", "q_offsets", "kv_offsets", "first_keys"):
        call.packed(name, torch.int32, (None,))
    if call.has("weights"):
        call.check("weights", torch.float32, shape=(None, args.q_heads))
        (args.weights_stride,) = call.strides("weights", 1)
        call.point("weights", args, "weights")
    if call.has("page_table"):
        call.check("page_table", torch.int32, shape=(None, None))
        (args.page_table_stride,) = call.strides("page_table", 1)
        call.set(args, page_size=call.tensors["k"].shape[1])
        call.point("page_table", args.k, "page_table")
    lists = (args.q_heads,) * bool(options.each_head)
    call.check("out", torch.int32, shape=(None, *lists, options.count))
    (args.selected_stride,) = call.strides("out", 1)
    call.point("out", args, "selected")
    if call.has("scores"):
        call.check("scores", torch.float32, shape=(None, *lists, None))
        call.point("scores", args, "scores")


def _count_room(call: Description, batch: int) -> int:
    """In keys."""
    k = call.tensors["k"]
    call.count(("k_scales",), len(k))
    if call.has("page_table"):
        call.count(("page_table",), batch)
        call.set(call.args, page_count=len(k))
        return int(call.tensors["page_table"].shape[1] * k.shape[1])
    if call.has("kv_offsets"):
        call.set(call.args, page_count=len(k))
        return len(k)
    call.count(("k",), batch)
    return int(k.shape[1])


def _count(call: Description, max_q_len: int, max_kv_len: int) -> None:
    args, tokens = call.args, len(call.tensors["q"])
    is_packed = call.has("kv_offsets")
    batch = len(call.require("kv_offsets" if is_packed else "kv_lens")) - is_packed
    call.count(("kv_lens", "first_keys"), batch)
    call.count(("q_offsets",), batch + 1)
    call.count(("weights", "out", "scores"), tokens)
    if not call.has("q_offsets"):
        max_q_len = max_q_len or tokens // max(batch, 1)
        if batch * max_q_len != tokens:
            raise ValueError(f"q has {tokens} tokens for {batch} requests; give q_offsets")
    group = args.tokens_per_key or 1
    room = min(_count_room(call, batch) * group, _MOST_TOKENS)
    call.set(args, batch=batch, q_count=tokens, max_q_len=max_q_len)
    call.set(args, max_kv_len=min(max_kv_len or room, room))
    if call.has("scores"):
        units = ceil_div(args.max_kv_len // group, args.block or 1)
        if call.tensors["scores"].shape[-1] < units:
            raise ValueError(f"scores has no room for the {units} of a query")
        (args.scores_stride,) = call.strides("scores", 1)
    call.is_empty = tokens == 0 or batch == 0
    call.blanks = {"out": -1}


def select_keys(
    q: Tensor,
    k: Tensor,
    count: int,
    kv_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    *,
    weights: Tensor | None = None,
    k_scales: Tensor | None = None,
    q_offsets: Tensor | None = None,
    kv_offsets: Tensor | None = None,
    first_keys: Tensor | None = None,
    max_q_len: int = 0,
    max_kv_len: int = 0,
    relu: bool = True,
    each_head: bool = False,
    block: int = 0,
    keep_last: int = 0,
    tokens_per_key: int = 0,
    open_group: bool = False,
    out: Tensor | None = None,
    scores: Tensor | None = None,
    dependent_launch: bool = False,
) -> Tensor:
    """The indexer of sparse attention: each query's best keys, up to its own position.

    A key scores `k_scales * sum(weights * relu(q @ k))`, with the sum over the heads.

    Args:
        q: `[tokens, heads, D]` in e4m3, fp16 or bf16, with up to 64 heads of up to 128.
        k: The keys, of the same type: `[pages, page_size, D]` with a page table, `[batch, tokens,
            D]` without one, or `[tokens, D]` with `kv_offsets`. Or the indexer's cache as uint8
            `[pages, page_size, 132]`.
        count: The length of a list.
        kv_lens: int32 `[batch]`, the tokens of each request. Its queries are the last of them.
        page_table: int32 `[batch, pages]`.
        weights: fp32 `[tokens, heads]`; by default ones.
        k_scales: fp32, shaped like e4m3 `k` without its last axis.
        q_offsets: int32 `[batch + 1]`, the varlen offsets of the queries.
        kv_offsets: int32 `[batch + 1]`, those of packed keys.
        first_keys: int32 `[batch]`; the tokens before these are hidden, as left padding is.
        max_q_len: The most queries of any request.
        max_kv_len: The same for tokens; by default, what the cache has room for.
        relu: Whether the products pass through a ReLU.
        each_head: There is no sum, and each of up to 8 heads gets its own list.
        block: Blocks of so many keys compete, by their best one: a multiple of 16, or 0 for keys.
        keep_last: So many of a query's last keys or blocks always win.
        tokens_per_key: A key stands for so many tokens, and is seen once the last of them is.
        open_group: A list's last entry is then the query's own group if that has no key yet, or -1.
        out: Where to write the lists.
        scores: fp32, shaped like the lists but with room for `max_kv_len`. It gets the scores of
            what each query sees.
        dependent_launch: The call may start under the stream's previous kernel (PDL).

    Returns:
        int32 `[tokens, count]`, or `[tokens, heads, count]` with `each_head`: positions in rising
        order, padded with -1. Ties go to the lowest position.
    """
    new = _OPERATOR.run(
        (q, k, kv_lens, page_table, weights, k_scales, q_offsets, kv_offsets, first_keys,
         NEW if out is None else out, scores),
        (count, relu, each_head, block, keep_last, tokens_per_key, open_group, dependent_launch),
        lambda: {"out": ((*q.shape[: 2 if each_head else 1], max(count, 0)), torch.int32)},
        (max_q_len, max_kv_len),
    )  # fmt: skip
    return new[0] if out is None else out


_OPERATOR = Operator(
    "select_keys",
    capi.SelectKeysArgs,
    parameters_of(select_keys),
    "out scores",
    _describe,
    Counts(
        rows="q k kv_lens page_table weights k_scales q_offsets kv_offsets first_keys out",
        loose="scores",
        bounds="max_q_len max_kv_len",
        fill=_count,
    ),
)
