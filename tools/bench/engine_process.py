"""One vLLM engine, which engine.py drives with a line of JSON for each request."""

import gc
import itertools
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from bench.random_model import random_weights, randomise_in_place

DECODE_STEPS, PREFILLS, LISTED_KERNELS = 48, 2, 14


def sizes_of(case: str) -> tuple[int, int]:
    batch, context = case.partition("/")[2].split("x")
    return int(batch), int(context)


def blocks_of(model: str, tokens: int) -> int:
    """In a model with recurrent layers, a block is as large as a state, and states take some."""
    is_hybrid = "linear_num_value_heads" in Path(model, "config.json").read_text()
    return tokens // 256 + 5 if is_hybrid else tokens // 16 + 1


@register_model_loader("random")
class Loader(DummyModelLoader):
    def load_weights(self, model: Any, model_config: Any) -> None:
        is_quantised = model_config.quantization is not None
        if not (is_quantised or model_config.is_moe or model_config.is_hybrid):
            model.load_weights(random_weights(model_config.model))
        else:
            with torch.no_grad():
                randomise_in_place(model, is_quantised)


class Runner:
    def __init__(
        self, model: str, kv_cache: str, linear_backend: str, cases: list[str], started: float
    ) -> None:
        sizes = [sizes_of(case) for case in cases]
        spare = 4 * DECODE_STEPS + 64
        self._context = max(context for _, context in sizes)
        self._llm = vllm.LLM(
            model,
            load_format="random",
            skip_tokenizer_init=True,
            kv_cache_dtype=kv_cache,
            kernel_config={"linear_backend": linear_backend},
            enable_prefix_caching=False,
            max_model_len=self._context + spare,
            max_num_seqs=max(batch for batch, _ in sizes),
            max_num_batched_tokens=8192,
            language_model_only=True,
            # With windows in every other layer, one request must fit twice.
            num_gpu_blocks_override=64
            + max(max(batch, 2) * blocks_of(model, context + spare) for batch, context in sizes),
            gpu_memory_utilization=0.01,
            kv_cache_memory_bytes=1 << 36,
            cudagraph_capture_sizes=sorted({batch for batch, _ in sizes}),
        )
        self._engine, self._names = self._llm.llm_engine, map(str, itertools.count())
        self._draws = torch.Generator().manual_seed(1)
        self._add(1, 16, 1)
        self._finish()
        self.facts = {
            "first_token_s": time.time() - started,
            "device": torch.cuda.get_device_name(),
            "version": f"vLLM {vllm.__version__}",
        }
        gc.freeze()  # as vLLM's server does

    def _add(self, batch: int, context: int, new_tokens: int) -> list[str]:
        greedy = vllm.SamplingParams(
            temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False
        )
        return [
            self._engine.add_request(next(self._names), {"prompt_token_ids": prompt}, greedy)
            for prompt in torch.randint(1000, (batch, context), generator=self._draws).tolist()
        ]

    def _finish(self) -> None:
        while self._engine.has_unfinished_requests():
            self._engine.step()

    def _timed(self, work: Any, profile: bool) -> Any:
        if not profile:
            start = time.perf_counter()
            work()
            return (time.perf_counter() - start) * 1e3
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recorded:
            work()
            torch.cuda.synchronize()
        kernels = [
            (event.key, event.count, event.device_time_total) for event in recorded.key_averages()
        ]
        return sorted(kernels, key=lambda kernel: -kernel[2])[:LISTED_KERNELS]

    def sample(self) -> list[dict[str, Any]]:
        """Some requests' tokens, and the likeliest at each step."""
        generator = torch.Generator().manual_seed(0)
        context = min(self._context, 1500)
        prompts = torch.randint(1000, (4, context), generator=generator).tolist()
        greedy = vllm.SamplingParams(
            temperature=0, max_tokens=32, ignore_eos=True, detokenize=False, logprobs=20
        )
        requests = []
        for result in self._llm.generate(
            [{"prompt_token_ids": p} for p in prompts], greedy, use_tqdm=False
        ):
            output = result.outputs[0]
            steps = [list(step.items())[:20] for step in output.logprobs]
            requests.append(
                {
                    "tokens": [*result.prompt_token_ids, *output.token_ids],
                    "ids": [[token for token, _ in step] for step in steps],
                    "logprobs": [[entry.logprob for _, entry in step] for step in steps],
                }
            )
        return requests

    def run(self, case: str, profile: bool = False) -> Any:
        """The milliseconds of each decode step or whole prefill; or else the kernels of one."""
        batch, context = sizes_of(case)
        if case.startswith("prefill"):
            results = []
            for _ in range(1 if profile else PREFILLS):
                self._add(batch, context, 1)
                results.append(self._timed(self._finish, profile))
            return results[0] if profile else results
        names = self._add(batch, context, 4 * DECODE_STEPS)
        decoding: set[str] = set()
        while len(decoding) < batch:
            decoding |= {output.request_id for output in self._engine.step()}

        def eight_steps() -> None:
            for _ in range(8):
                self._engine.step()

        eight_steps()
        results = [
            self._timed(eight_steps, profile) for _ in range(1 if profile else DECODE_STEPS // 8)
        ]
        self._engine.abort_request(names, internal=True)
        self._finish()
        self._engine.step()
        return results[0] if profile else [ms / 8 for ms in results]


def main() -> None:
    """The argument is a file descriptor for the answers, since vLLM logs to the usual ones."""
    answers = os.fdopen(int(sys.argv[1]), "w")
    runner = Runner(**json.loads(input()))
    print(json.dumps(runner.facts), file=answers, flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        print(
            json.dumps(runner.run(**request) if request else runner.sample()),
            file=answers,
            flush=True,
        )


if __name__ == "__main__":
    main()
