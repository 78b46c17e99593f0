"""Times a stock vLLM, and then the same on cubinet, with random weights in a real model's shape.

Each engine runs in a process of its own, with empty compile caches.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from bench.generate import Generate
from bench.programs import ROOT, markdown_table
from bench.shapes import SHAPES, WEIGHTS

CASES = ["decode/1x256", "decode/32x2000", "decode/128x400", "prefill/1x30000"]


def case(text: str) -> str:
    if not re.fullmatch(r"(decode|prefill)/[1-9]\d*x[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not like decode/32x2000 or prefill/1x30000")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", default="llama-3-8b", help=f"{', '.join(SHAPES)}, or a config.json"
    )
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--weights", choices=WEIGHTS, default="bf16")
    parser.add_argument("--kv-cache", choices=("auto", "fp8"), default="auto")
    parser.add_argument("--cases", type=case, nargs="+", default=CASES)
    parser.add_argument(
        "--engines",
        nargs="+",
        default=["default", "cubinet"],
        help="default, cubinet, generate (cubinet-generate; decode only), or a value of vLLM's "
        "--linear-backend such as marlin",
    )
    parser.add_argument(
        "--together", action="store_true", help="start them at once; they are still timed in turns"
    )
    parser.add_argument(
        "--profile", action="store_true", help="also list each case's longest kernels"
    )
    parser.add_argument(
        "--accuracy",
        action="store_true",
        help="compare log-probabilities with fp32; for bf16 weights",
    )
    parser.add_argument("--json", type=Path, help="where to write the results")


def _config(options: argparse.Namespace) -> dict[str, Any]:
    if options.model in SHAPES:
        config = SHAPES[options.model] | {"dtype": "bfloat16", "max_position_embeddings": 1 << 17}
    elif Path(options.model).is_file():
        config = json.loads(Path(options.model).read_text())
    else:
        sys.exit(f"--model is {options.model!r}; accepted: {', '.join(SHAPES)}, or a config.json")
    if options.layers:
        config.get("text_config", config)["num_hidden_layers"] = options.layers
    if WEIGHTS[options.weights]:
        config["quantization_config"] = WEIGHTS[options.weights]
    return config


class Engine:
    """bench/engine_process.py, which answers each line of JSON with one."""

    def __init__(self, name: str, folder: Path, options: argparse.Namespace) -> None:
        self.name, own = name, folder / name
        caches = (
            "VLLM_CACHE_ROOT",
            "TRITON_CACHE_DIR",
            "TORCHINDUCTOR_CACHE_DIR",
            "CUDA_CACHE_PATH",
        )
        environment = os.environ | {variable: str(own / variable) for variable in caches}
        environment["CUBINET_PLUGIN"] = str(int(name == "cubinet"))
        environment |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
        reading, writing = os.pipe()
        self._answers = os.fdopen(reading)
        self._process = subprocess.Popen(
            [sys.executable, "-m", "bench.engine_process", str(writing)],
            cwd=ROOT / "tools",
            env=environment,
            stdin=subprocess.PIPE,
            stdout=sys.stderr,
            pass_fds=[writing],
            text=True,
        )
        os.close(writing)
        self.send(
            model=str(folder),
            kv_cache=options.kv_cache,
            linear_backend="auto" if name in ("default", "cubinet") else name,
            cases=options.cases,
            started=time.time(),
        )

    def send(self, **request: Any) -> None:
        print(json.dumps(request), file=self._process.stdin, flush=True)

    def receive(self) -> Any:
        if not (line := self._answers.readline()):
            sys.exit(f"the engine {self.name} failed; its output is above")
        return json.loads(line)

    def close(self) -> None:
        self._process.communicate()


def measure(folder: Path, options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """The engines take turns at each case, since a warm card is slower."""
    engines: list[Engine | Generate] = []
    results = {}
    for name in options.engines:
        engines.append(Generate(folder) if name == "generate" else Engine(name, folder, options))
        if not options.together:
            results[name] = engines[-1].receive()
    for engine in engines if options.together else []:
        results[engine.name] = engine.receive()
    for name in options.cases:
        for engine in [*engines, *reversed(engines)]:
            engine.send(case=name)
            results[engine.name].setdefault("ms", {}).setdefault(name, []).extend(engine.receive())
        for engine in engines if options.profile else []:
            engine.send(case=name, profile=True)
            results[engine.name].setdefault("kernels", {})[name] = engine.receive()
    samples = []
    for engine in engines:
        if options.accuracy:
            engine.send()
            samples.append(engine.receive())
        engine.close()
    if samples:
        from bench.random_model import mean_errors

        for result, error in zip(results.values(), mean_errors(str(folder), samples), strict=True):
            result["logprob_error"] = error
    return results


def report(results: dict[str, dict[str, Any]]) -> str:
    first = next(iter(results.values()))
    lines = [["ms", *results]]
    lines += [
        [name, *(f"{median(r['ms'][name]):.2f}" for r in results.values())] for name in first["ms"]
    ]
    lines += [["first token, s", *(f"{r['first_token_s']:.1f}" for r in results.values())]]
    if "logprob_error" in first:
        lines += [
            ["log-probability error", *(f"{r['logprob_error']:.4f}" for r in results.values())]
        ]
    text = [f"{first['device']}, {first['version']}", markdown_table(lines)]
    for engine, result in results.items():
        for name, kernels in result.get("kernels", {}).items():
            text.append(f"{engine}, {name}: µs in all, launches, µs each")
            text += [
                f"{us:10.0f} {count:6} {us / count:8.1f}  {kernel[:100]}"
                for kernel, count, us in kernels
            ]
    return "\n".join(text)


def run(options: argparse.Namespace) -> None:
    has_parts = _config(options).keys() & {"num_experts_per_tok", "index_topk", "text_config"}
    if options.accuracy and (options.weights != "bf16" or has_parts):
        sys.exit("--accuracy needs --weights bf16, and a model of dense layers")
    is_plain = options.kv_cache == "auto" and not (options.accuracy or options.profile)
    if "generate" in options.engines and not (is_plain and "prefill" not in str(options.cases)):
        sys.exit("generate takes only decode cases, and no --kv-cache, --accuracy or --profile")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_config(options)))
        results = measure(Path(folder), options)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    print(report(results))
