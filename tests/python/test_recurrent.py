"""Linear attention and its convolution on tensors, and in transformers' models."""

import pytest
import torch
from torch.nn.functional import conv1d, normalize, pad, silu, softplus

import cubinet
from support import DEVICE, ON_GPU, assert_close, ints, needs_gpu, normal

KEY_HEADS, HEADS, KEY, VALUE = 1, 2, 64, 72
RULES = ["gdn", "kda", "mamba2"]


def operands(rule, tokens):
    """q, k and v are slices of one projection, as in a model."""
    q, k, v = normal(tokens, 2 * KEY + HEADS * VALUE).split([KEY, KEY, HEADS * VALUE], 1)
    per_head = (KEY,) if rule == "kda" else ()
    inputs = {
        "q": q[:, None],
        "k": k[:, None],
        "v": v.unflatten(1, (HEADS, VALUE)),
        "a": normal(tokens, HEADS, *per_head),
    }
    gates = {"a_log": normal(HEADS).float() - 3, "dt_bias": normal(HEADS, *per_head), "rule": rule}
    if rule == "mamba2":
        return inputs, gates | {"d": normal(HEADS)}
    return inputs | {"b": normal(tokens, HEADS)}, gates


def part(inputs, rows):
    return {name: tensor[rows] for name, tensor in inputs.items()}


def recur(inputs, gates):
    """One request from zero. Returns its outputs, and the state after each token."""
    q, k, v, a = (inputs[name].double() for name in "qkva")
    steps = softplus(a + gates["dt_bias"]).view(len(a), HEADS, 1, -1)
    is_mamba = gates["rule"] == "mamba2"
    if not is_mamba:
        q, k = normalize(q, dim=-1) / KEY**0.5, normalize(k, dim=-1)
    states = [q.new_zeros(HEADS, VALUE, KEY)]
    for t in range(len(q)):
        state = states[-1] * (-gates["a_log"].exp()[:, None, None] * steps[t]).exp()
        if is_mamba:
            update = steps[t, :, 0] * v[t]
        else:
            update = inputs["b"][t, :, None].double().sigmoid() * (v[t] - state @ k[t, 0])
        states.append(state + update[..., None] * k[t, 0])
    states = torch.stack(states[1:])
    out = (states * q[:, :, None]).sum(-1)
    return (out + gates["d"][:, None] * v if is_mamba else out), states


def assert_near(found, wanted):
    """Over all of a token, since one head's output may cancel."""
    assert_close(found.flatten(1).half(), wanted.flatten(1), roundings=2)


def dirty_pool(slots, *shape):
    return torch.full((slots, *(shape or (HEADS, VALUE, KEY))), torch.nan, device=DEVICE)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("cuts", [(), (1,), (17, 18, 19, 50), (8, 40)])
def test_a_prompt_gives_the_same_however_it_is_cut(rule, cuts):
    (inputs, gates), pool, outputs = operands(rule, 70), dirty_pool(3, HEADS, KEY, VALUE).mT, []
    for start, end in zip((0, *cuts), (*cuts, 70), strict=True):
        where = {"q_offsets": ints([0, end - start]), "slots": ints([2]), "from_zero": start == 0}
        own = part(inputs, slice(start, end))
        outputs.append(cubinet.linear_attention(**own, states=pool, **where, **gates))
    wanted, states = recur(inputs, gates)
    assert_near(torch.cat(outputs), wanted)
    assert_near(pool[2:], states[-1:])
    assert pool[:2].isnan().all()


@pytest.mark.parametrize("rule", RULES)
def test_a_batch_invariant_request_keeps_its_bits(rule):
    inputs, gates = operands(rule, 700 if rule == "gdn" else 100)
    alone, gates = slice(7, None), gates | {"batch_invariant": True}
    offsets = ints([0, 1, 7, len(inputs["q"])])
    together = cubinet.linear_attention(**inputs, q_offsets=offsets, **gates)
    single = {name: tensor[None] for name, tensor in part(inputs, alone).items()}
    assert torch.equal(cubinet.linear_attention(**single, **gates)[0], together[alone])


def test_drafts_go_on_from_the_accepted_one():
    """Of three drafts, the third is rejected."""
    (inputs, gates), pool = operands("gdn", 6), dirty_pool(4)
    where = {"q_offsets": ints([0, 3]), "save_slots": ints([[3, 1, 2]]), "first_slot": 1}
    for rows, accepted in ((slice(3), 1), (slice(3, 6), 2)):
        own = part(inputs, rows) | {"accepted": ints([accepted]), "from_zero": accepted == 1}
        out = cubinet.linear_attention(**own, states=pool, **where, **gates)
    wanted, states = recur(part(inputs, [0, 1, 3, 4, 5]), gates)
    assert_near(out, wanted[2:])
    assert_near(pool[[3, 1, 2]], states[2:])


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_convolution_goes_on_from_its_state(is_transposed):
    x, weights, bias = normal(2, 45, 80), normal(80, 4), normal(80)
    pool = (dirty_pool(2, 80, 4).half().mT if is_transposed else dirty_pool(2, 3, 80)).zero_()
    parts = [
        cubinet.causal_conv(own.clone(), weights, bias, pool) for own in x.split([2, 1, 42], 1)
    ]
    wanted = conv1d(pad(x.mT.double(), (3, 0)), weights[:, None].double(), bias.double(), groups=80)
    assert_close(torch.cat(parts, 1), silu(wanted.mT))
    assert torch.equal(pool.half(), x[:, -pool.shape[1] :])


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_slot_may_lie_beyond_4_gb(tokens):
    inputs, gates = operands("gdn", tokens)
    memory = torch.empty(2, 2**31 + 64, dtype=torch.float16, device=DEVICE)
    pool = memory[:, : HEADS * VALUE * KEY].unflatten(1, (HEADS, VALUE, KEY))
    where = {"q_offsets": ints([0, tokens]), "slots": ints([1]), "from_zero": True}
    cubinet.linear_attention(**inputs, states=pool, **where, **gates)
    assert_near(pool[1:], recur(inputs, gates)[1][-1:])


@needs_gpu
def test_a_graph_serves_other_lengths():
    (inputs, gates), offsets = operands("kda", 100), ints([0, 1, 100])
    cubinet.linear_attention(**inputs, q_offsets=offsets, **gates)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = cubinet.linear_attention(**inputs, q_offsets=offsets, **gates)
    offsets[1] = 95
    graph.replay()
    assert torch.equal(out, cubinet.linear_attention(**inputs, q_offsets=offsets, **gates))


def test_both_compile_into_one_graph():
    (inputs, gates), weights = operands("gdn", 3), normal(HEADS * VALUE, 4)

    def step(windows, states):
        v = cubinet.causal_conv(inputs["v"].flatten(1), weights, None, windows)
        return cubinet.linear_attention(
            **inputs | {"v": v.view(3, HEADS, -1)}, states=states, **gates
        )

    pools = [normal(3, 3, HEADS * VALUE), normal(3, HEADS, VALUE, KEY)]
    copies = [pool.clone() for pool in pools]
    compiled = torch.compile(step, fullgraph=True, backend="inductor" if ON_GPU else "aot_eager")
    assert torch.equal(compiled(*pools), step(*copies))
    assert all(map(torch.equal, pools, copies))


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda: {"rule": "mamba"}, "rule is 'mamba'"),
        (lambda: {"rule": "mamba2"}, "b is set"),
        (lambda: {"b": None}, "b is null"),
        (lambda: {"a_log": None}, "dt_bias is set"),
        (lambda: {"a": normal(3, HEADS, KEY)}, "a has shape"),
        (lambda: {"states": dirty_pool(3, HEADS, KEY, VALUE)}, "states has shape"),
        (lambda: {"states": dirty_pool(2)}, "2 slots, for 3 requests"),
        (lambda: {"states": dirty_pool(1).expand(3, -1, -1, -1)}, "must not overlap"),
        (lambda: {"slots": ints([0, 1, 2]).long()}, "slots has dtype"),
        (lambda: {"slots": ints([0, 1])}, "slots has shape"),
        (lambda: {"accepted": ints([1, 1, 1])}, "needs save_slots"),
        (lambda: {"save_slots": ints([[0]] * 3), "parents": ints([[0]] * 3)}, "KEEP"),
        (lambda: {"gate_floor": 5.0}, "gate_floor is 5"),
    ],
)
def test_a_bad_call_names_its_cause_and_writes_nothing(change, words):
    (inputs, gates), out = operands("gdn", 3), dirty_pool(3, HEADS, VALUE).half()
    with pytest.raises((TypeError, ValueError, cubinet.Error), match=words):
        cubinet.linear_attention(
            **inputs | gates | {"states": dirty_pool(3), "out": out} | change()
        )
    assert out.isnan().all()


@pytest.fixture(params=["gdn", "gdn-experts", "kda", "mamba2"])
def models(request, tmp_path):
    transformers = pytest.importorskip("transformers")
    import cubinet.transformers  # noqa: F401
    from models import make_checkpoint

    checkpoint = make_checkpoint(tmp_path, request.param)
    ours = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, attn_implementation="cubinet", dtype=torch.float16
    )
    return ours.to(DEVICE), checkpoint.reference.to(DEVICE)


@torch.no_grad()
def test_a_model_matches_eager_transformers(models, capfd):
    """A left-padded prompt, a second chunk, and then token by token."""
    tokens, results = torch.randint(3, 256, (2, 44), device=DEVICE), []
    mask = (torch.arange(44, device=DEVICE) >= ints([[0], [5]])).long()
    for model, calls in zip(models, (5, 0), strict=True):
        cache, logits = None, []
        for start, end in ((0, 30), (30, 41), (41, 42), (42, 43), (43, 44)):
            step = model(tokens[:, start:end], attention_mask=mask[:, :end], past_key_values=cache)
            cache = step.past_key_values
            logits.append(step.logits.half())
        results.append(torch.cat(logits, 1)[mask.bool()])
        log = capfd.readouterr().err
        assert log.count("cubinet: linear_attention") == log.count("cubinet: causal_conv") == calls
    assert_close(*results, roundings=8)


@torch.no_grad()
def test_packed_sequences_stay_apart(models):
    (ours, reference), tokens = models, torch.randint(3, 256, (1, 30), device=DEVICE)
    positions, ends = torch.cat([torch.arange(12), torch.arange(18)])[None], ints([0, 12, 30])
    packing = {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": 18, "max_length_k": 18}
    found = ours(tokens, position_ids=positions.to(DEVICE), use_cache=False, **packing).logits
    assert_close(found[:, 12:].half(), reference(tokens[:, 12:]).logits, roundings=8)


@torch.no_grad()
def test_another_implementation_gets_the_stock_layers_back(models, capfd):
    models[0].set_attn_implementation("eager")
    models[0](ints([[3, 4]]))
    assert "cubinet:" not in capfd.readouterr().err
