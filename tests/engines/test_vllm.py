"""vLLM from end to end, against transformers."""

import contextlib
import gc
import re
from importlib import import_module
from unittest import mock

import pytest
import torch

vllm = pytest.importorskip("vllm")

import cubinet  # noqa: E402
from formats import FORMATS, tolerance_of  # noqa: E402
from models import (  # noqa: E402
    EXPERT_CHECKPOINTS,
    NEW_TOKENS,
    RECURRENT_CHECKPOINTS,
    make_checkpoint,
    prompts,
    real_checkpoint,
)
from support import ON_GPU, assert_close, attend, ints, needs_gpu, normal, paged  # noqa: E402

IS_OLDEST = vllm.__version_tuple__[:2] == (0, 26)
GREEDY = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0)


@contextlib.contextmanager
def engine(checkpoint, **options):
    """A step has few tokens, so prompts are cut into chunks, and meet decodes."""
    usual = {
        "skip_tokenizer_init": True,
        "enforce_eager": not ON_GPU,
        "max_model_len": 256,
        "block_size": 16,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 24,
        "kv_cache_memory_bytes": 16 << 20,
        "gpu_memory_utilization": 0.02,
    }
    try:
        # vLLM would import each architecture in a process of its own first, which takes seconds.
        with (
            mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda f: f()),
            mock.patch.dict(vllm.config.model._FLOAT16_NOT_SUPPORTED_MODELS, clear=True),  # Gemma 2
        ):
            llm = vllm.LLM(checkpoint.folder, **usual | options)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
    finally:
        vllm.distributed.destroy_model_parallel()
        vllm.distributed.destroy_distributed_environment()
        torch._dynamo.reset()
        torch.set_default_dtype(torch.float32)  # a failed start leaves the model's
        type(vllm.platforms.current_platform)._global_graph_pool = None
        if IS_OLDEST:
            import_module("vllm.compilation.monitor").set_cudagraph_capturing_enabled(True)
        gc.collect()


def generate(llm, batch):
    results = llm.generate(
        [{"prompt_token_ids": prompt} for prompt in batch], GREEDY, use_tqdm=False
    )
    outputs = [result.outputs[0] for result in results]
    return [
        (
            out.token_ids,
            [step[token].logprob for token, step in zip(out.token_ids, out.logprobs, strict=True)],
        )
        for out in outputs
    ], results


def modules_of(llm):
    return llm.apply_model(lambda model: list(model.modules()))[0]


def check(llm, checkpoint, batch, tolerance=0.02):
    found, results = generate(llm, batch)
    for prompt, (tokens, logprobs) in zip(batch, found, strict=True):
        checkpoint.check(prompt, tokens, logprobs, tolerance)
    return results


def assert_on_cubinet(llm, is_quantised=False):
    modules = modules_of(llm)
    served = [type(module.impl).__module__ for module in modules if hasattr(module, "kv_cache")]
    assert served and all(name.startswith("cubinet.") for name in served)
    linears = [
        module
        for module in modules
        if isinstance(module, vllm.model_executor.layers.linear.LinearBase)
    ]
    assert {hasattr(module, "cubinet") for module in linears} == {is_quantised}


@pytest.mark.parametrize("name", ["one-kv-head"] if IS_OLDEST else ["mla"])
def test_tensor_and_context_parallelism(tmp_path, name):
    """Two ranks, each with half the heads, half the packed weights and every other key.

    The halves of an act-order layer have uneven groups.

    It comes first: their processes are forked, which takes one that has not started the driver.
    """
    if ON_GPU and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    weights = "gptq-act-order" if name == "one-kv-head" else None
    checkpoint = make_checkpoint(tmp_path, name, weights, num_hidden_layers=1)
    with engine(checkpoint, tensor_parallel_size=2, decode_context_parallel_size=2) as llm:
        check(llm, checkpoint, prompts(3, 37))


@pytest.mark.parametrize(
    "name, cache",
    [("llama", "auto"), ("llama", "fp8"), ("window-and-cap", "auto"), ("alibi", "auto")],
)
def test_dense_models_with_chunks_and_cached_prefixes(tmp_path, name, cache):
    checkpoint, (prompt,) = make_checkpoint(tmp_path, name, cache=cache), prompts(45)
    tolerance = tolerance_of(cache)
    with engine(checkpoint, kv_cache_dtype=cache) as llm:
        assert_on_cubinet(llm)
        check(llm, checkpoint, [prompt[:3], prompt[:37]], tolerance)
        assert check(llm, checkpoint, [prompt], tolerance)[0].num_cached_tokens >= 16


def test_16_bit_linear_layers_take_small_batches(tmp_path):
    from cubinet.plugins.vllm import dense

    checkpoint = make_checkpoint(tmp_path, "biases", num_hidden_layers=1)
    options = {"enforce_eager": True, "max_num_batched_tokens": 128}
    with (
        engine(checkpoint, **options) as llm,
        mock.patch.object(dense, "gemm", wraps=dense.gemm) as spy,
    ):
        check(llm, checkpoint, prompts(dense.MOST_TOKENS + 1))
    assert {len(call.args[0]) for call in spy.call_args_list} == {1}
    assert any(call.args[2] is not None for call in spy.call_args_list)


def test_a_real_checkpoint(monkeypatch):
    if not ON_GPU:  # its linear layers would take the simulator minutes
        monkeypatch.setattr("cubinet.plugins.vllm.dense.MOST_TOKENS", 0)
    checkpoint, prompt = real_checkpoint()
    with engine(checkpoint, max_num_batched_tokens=8, max_num_seqs=1) as llm:
        assert_on_cubinet(llm)
        check(llm, checkpoint, [prompt], 0.2)


@pytest.mark.parametrize("cache, weights", [("auto", None), ("fp8", None), ("auto", "fp8-block")])
def test_mla(tmp_path, cache, weights):
    """Over 128 new tokens take the expanded form, the second time after a cached prefix."""
    tolerance = tolerance_of(weights or cache)
    checkpoint = make_checkpoint(tmp_path, "mla", weights, num_hidden_layers=1)
    with engine(checkpoint, max_num_batched_tokens=160, kv_cache_dtype=cache) as llm:
        assert_on_cubinet(llm, weights is not None)
        check(llm, checkpoint, prompts(3, 135), tolerance)
        assert check(llm, checkpoint, prompts(150, 27), tolerance)[0].num_cached_tokens >= 16


@pytest.mark.parametrize("cache", ["fp8_ds_mla"] if IS_OLDEST else ["auto"])
def test_sparse_mla(tmp_path, monkeypatch, cache):
    """An indexer in FP8 may differ on the last winners, so transformers gets the engine's lists."""
    from cubinet.plugins.vllm import indexer

    lists, select_keys = {}, indexer.select_keys

    def record(*operands, page_table, q_offsets=None, **options):
        found = select_keys(*operands, page_table=page_table, q_offsets=q_offsets, **options)
        counts = [1] * len(found) if q_offsets is None else q_offsets.diff().tolist()
        for pages, rows in zip(page_table, found.cpu().split(counts), strict=True):
            lists.setdefault(int(pages[0]), []).append(rows.clone())

    checkpoint, batch = make_checkpoint(tmp_path, "sparse-mla"), prompts(50, 7)
    is_fp8 = cache != "auto"
    options = {"kv_cache_dtype": cache, "dtype": "bfloat16" if is_fp8 else "auto"}
    with engine(checkpoint, enforce_eager=True, **options) as llm:
        monkeypatch.setattr(indexer, "select_keys", record)
        found, _ = generate(llm, batch)
    for prompt, result, parts in zip(batch, found, lists.values(), strict=True):

        def replace(module, inputs, own, chosen=torch.cat(parts)):  # noqa: B008
            is_shared = (chosen[..., None] == own[0, :, None]).any(-1)
            assert is_shared.sum() >= 0.9 * (chosen >= 0).sum()
            return chosen.where(chosen >= 0, chosen[:, :1])[None]

        with checkpoint.reference.model.layers[0].self_attn.indexer.register_forward_hook(replace):
            checkpoint.check(prompt, *result, tolerance_of("fp8") if is_fp8 else 0.02)


@pytest.mark.parametrize("weights", FORMATS)
def test_quantised_checkpoints(tmp_path, weights):
    if weights == "gptq-act-order" and not IS_OLDEST:
        pytest.skip("newer releases of vLLM refuse act-order themselves")
    checkpoint = make_checkpoint(tmp_path, "biases", weights)
    with engine(checkpoint) as llm:
        assert_on_cubinet(llm, True)
        check(llm, checkpoint, prompts(9), tolerance_of(weights))


@pytest.mark.parametrize("name, weights", EXPERT_CHECKPOINTS)
def test_experts(tmp_path, name, weights):
    """vLLM takes MXFP4 only in bf16, which has three bits less."""
    checkpoint = make_checkpoint(tmp_path, name, weights, num_hidden_layers=1)
    with engine(checkpoint, dtype="bfloat16" if weights == "mxfp4" else "auto") as llm:
        methods = [type(getattr(each, "quant_method", None)) for each in modules_of(llm)]
        assert import_module("cubinet.plugins.vllm.experts").Method in methods
        check(llm, checkpoint, prompts(9), 0.16 if weights == "mxfp4" else tolerance_of(weights))


def test_experts_with_act_order_are_refused(tmp_path):
    if not IS_OLDEST:
        pytest.skip("this vLLM refuses act-order itself")
    checkpoint = make_checkpoint(tmp_path, "experts", "gptq-act-order", num_hidden_layers=1)
    with pytest.raises(ValueError, match="experts: .*act-order"), engine(checkpoint):
        pass


def test_an_encoder_with_a_window_on_both_sides(tmp_path):
    checkpoint = make_checkpoint(tmp_path, "encoder")
    batch = prompts(5, 37)
    pooling = {
        "skip_tokenizer_init": False,
        "runner": "pooling",
        "pooler_config": vllm.config.PoolerConfig(seq_pooling_type="MEAN"),
    }
    with engine(checkpoint, max_model_len=64, max_num_batched_tokens=64, **pooling) as llm:
        assert_on_cubinet(llm)
        results = llm.embed([{"prompt_token_ids": prompt} for prompt in batch], use_tqdm=False)
    for prompt, result in zip(batch, results, strict=True):
        wanted = checkpoint.reference(torch.tensor([prompt])).last_hidden_state[0].mean(0)
        assert (torch.tensor(result.outputs.embedding) - wanted / wanted.norm()).norm() < 5e-3


def test_speculative_decoding(tmp_path):
    """The model is its own draft, so the target verifies several tokens in a step."""
    if IS_OLDEST and not ON_GPU:
        pytest.skip("Triton's interpreter fails on this release's drafting kernels")
    checkpoint = make_checkpoint(tmp_path, "llama")
    drafts = {"method": "draft_model", "model": checkpoint.folder, "num_speculative_tokens": 2}
    with engine(checkpoint, speculative_config=drafts, disable_log_stats=False) as llm:
        check(llm, checkpoint, prompts(3, 27))
        counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    assert counts["vllm:spec_decode_num_accepted_tokens"] > 0


def hybrid_checkpoint(folder, name):
    """The oldest release has Qwen3.5 only with a vision tower. In the newest, Kimi's MLA calls
    compiled kernels of vLLM's."""
    if name == "kda" and not (IS_OLDEST or ON_GPU):
        return make_checkpoint(folder, "kda-alone")
    return make_checkpoint(folder, "gdn-experts" if name == "gdn" and IS_OLDEST else name)


def hybrid_engine(checkpoint, **options):
    """A block is as large as a state, so it has hundreds of tokens."""
    return engine(checkpoint, max_model_len=512, kv_cache_memory_bytes=64 << 20, **options)


@pytest.mark.parametrize("name", RECURRENT_CHECKPOINTS)
def test_recurrent_layers(tmp_path, name):
    checkpoint = hybrid_checkpoint(tmp_path, name)
    with hybrid_engine(checkpoint, enable_prefix_caching=False) as llm, operators_run() as calls:
        check(llm, checkpoint, prompts(3, 61, 1))
    assert calls


def test_the_replaced_recurrent_kernels_are_not_warmed_up(tmp_path):
    """A GPU's worker does this at start-up. One of them cannot compile for K and V that differ."""
    warm_up = import_module("vllm.model_executor.warmup.qwen_triton_warmup").qwen_triton_warmup
    kernels = import_module("triton.runtime.jit").KernelInterface
    with (
        hybrid_engine(hybrid_checkpoint(tmp_path, "gdn"), enforce_eager=True) as llm,
        mock.patch.object(kernels, "__getitem__", autospec=True) as launch,
    ):
        llm.collective_rpc(lambda worker: warm_up(worker.model_runner, worker.model_config))
    names = {call.args[0].fn.__name__ for call in launch.call_args_list}
    assert not [name for name in names if re.search("conv|delta_rule|states", name)]


@contextlib.contextmanager
def operators_run():
    """Yields a list of the options of each call of linear attention."""
    calls, real = [], cubinet.ops.linear_attention

    def spy(*arguments, **options):
        calls.append(options)
        return real(*arguments, **options)

    with mock.patch("cubinet.ops.linear_attention", spy):
        yield calls


@pytest.mark.skipif(IS_OLDEST, reason="only newer releases save states inside a prefill")
@pytest.mark.parametrize("name", ["kda", "mamba2"])
def test_recurrent_layers_with_cached_prefixes(tmp_path, name):
    checkpoint, (prompt,) = hybrid_checkpoint(tmp_path, name), prompts(400)
    options = {"enable_prefix_caching": True, "max_num_batched_tokens": 512}
    with hybrid_engine(checkpoint, **options) as llm, operators_run() as calls:
        check(llm, checkpoint, [prompt[:390]])
        assert check(llm, checkpoint, [prompt])[0].num_cached_tokens > 0
    assert any("first_saves" in call for call in calls)


@pytest.mark.skipif(IS_OLDEST and not ON_GPU, reason="Triton's interpreter fails on its drafting")
@pytest.mark.parametrize("name", ["gdn", "mamba2"])
def test_recurrent_layers_with_drafts(tmp_path, name):
    """Drafts come from the prompt, which has each token, so some are wrong."""
    checkpoint, prompt = hybrid_checkpoint(tmp_path, name), list(range(3, 256))
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
    options = {"speculative_config": drafts, "max_num_batched_tokens": 128}
    with hybrid_engine(checkpoint, **options) as llm, operators_run() as calls:
        check(llm, checkpoint, [prompt, prompt[::-1]])
    assert any("accepted" in call for call in calls)


def attend_by_hand(llm, lengths, queries, sinks=None, **step):
    """One step through the back end of the model's first layer. Returns its inputs and result."""
    config = llm.llm_engine.vllm_config
    layer = next(module for module in modules_of(llm) if hasattr(module, "kv_cache"))
    ends = torch.tensor([0, *queries]).cumsum(0).int()
    table = ints([[3, 0, 2], [1, 5, 4]])
    q, (k, v) = normal(sum(queries), 4, 64), normal(2, 2, 48, 2, 64)
    common = vllm.v1.attention.backend.CommonAttentionMetadata(
        query_start_loc=ints(ends),
        query_start_loc_cpu=ends,
        seq_lens=ints(lengths),
        seq_lens_cpu_upper_bound=torch.tensor(lengths),
        num_reqs=2,
        num_actual_tokens=len(q),
        max_query_len=max(queries),
        max_seq_len=max(lengths),
        block_table_tensor=table,
        slot_mapping=None,
        **step,
    )
    with vllm.config.set_current_vllm_config(config):
        builder = layer.attn_backend.get_builder_cls()(None, [], config, q.device)
        impl = layer.attn_backend.get_impl_cls()(4, 64, 0.125, 2, None, 6, sinks=sinks)
    cache = paged(torch.cat([k, v], -1), 16, table)[0].transpose(1, 2)
    out = impl.forward(layer, q, None, None, cache, builder.build(0, common), torch.empty_like(q))
    return [
        (q[ends[i] : ends[i + 1]], k[i, :n], v[i, :n], out[ends[i] : ends[i + 1]])
        for i, n in enumerate(lengths)
    ]


def test_sinks_image_spans_and_mixed_masks(tmp_path):
    """The models that have these need experts or a vision tower, so the steps are made here."""

    def near(p, k):
        return (k <= p) & (k > p - 6)

    def image(p, k):
        return near(p, k) | (p >= 10) & (p <= 35) & (k >= 10) & (k <= 35)

    sinks = normal(4)
    with engine(make_checkpoint(tmp_path, "biases", is_mm_prefix_lm=True)) as llm:
        ranges = {0: [(1, 4), (10, 35)], 1: []}
        steps = [
            (attend_by_hand(llm, [40, 9], [20, 2], sinks, mm_req_doc_ranges=ranges), [image, near]),
            (attend_by_hand(llm, [40, 9], [1, 1], sinks), [near, near]),
            (
                attend_by_hand(llm, [40, 19], [9, 9], sinks, causal=ints([1, 0])),
                [near, lambda p, k: (k - p).abs() < 6],
            ),
        ]
    for requests, rules in steps:
        for (q, k, v, out), sees in zip(requests, rules, strict=True):
            assert_close(out, attend(q, k, v, sinks=sinks, sees=sees)[0])


@needs_gpu
def test_full_graphs_for_mixed_batches(tmp_path):
    checkpoint = make_checkpoint(tmp_path, "window-and-cap")
    with engine(
        checkpoint,
        compilation_config={"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [2, 4, 24]},
    ) as llm:
        assert llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.name == "FULL"
        check(llm, checkpoint, prompts(3, 37, 2, 50, 1))


@needs_gpu
def test_batch_invariance(tmp_path, monkeypatch):
    """Among others the prompt is also cut elsewhere."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    checkpoint, batch = make_checkpoint(tmp_path, "window-and-cap"), prompts(7, 13, 200)
    with engine(checkpoint, enable_prefix_caching=False) as llm:
        check(llm, checkpoint, batch)
        assert generate(llm, batch)[0][-1] == generate(llm, batch[-1:])[0][0]


@pytest.mark.parametrize(
    "changes, options, reason",
    [
        ({}, {"dtype": "float32"}, "accepted: float16, bfloat16"),
        ({}, {"kv_cache_dtype": "fp8_e5m2"}, "the KV cache has fp8_e5m2"),
        ({"head_dim": 20}, {}, "head_dim 20"),
        ({}, {"attention_backend": "TRITON_ATTN"}, "ask for TRITON_ATTN"),
    ],
)
def test_what_is_not_served_is_refused_at_start_up(tmp_path, changes, options, reason):
    checkpoint = make_checkpoint(tmp_path, "llama", **changes)
    with (
        pytest.raises(ValueError, match=f"cubinet does not serve.*{reason}"),
        engine(checkpoint, **options),
    ):
        pass
