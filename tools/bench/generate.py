"""cubinet-generate as one of engine.py's engines. Each case is a run of the program."""

import random
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from bench.programs import ROOT

DECODE_STEPS, STEP_TOKENS = 56, 2048


class Generate:
    name = "generate"

    def __init__(self, folder: Path) -> None:
        self._folder, self._case = folder, ""
        self._ms: dict[str, float] = {}

    def send(self, case: str = "", **_: Any) -> None:
        self._case = case

    def receive(self) -> Any:
        """First its facts, and then the milliseconds of each case's decode step."""
        if not self._case:
            said = self._run(1, 16, 1)
            return {
                "device": re.findall(r" s on (.*):", said)[0],
                "version": "cubinet-generate",
                "first_token_s": float(re.findall(r"came after (\S+)", said)[0]),
            }
        if self._case not in self._ms:
            batch, context = map(int, self._case.partition("/")[2].split("x"))
            said = self._run(batch, context, batch * context // STEP_TOKENS + DECODE_STEPS)
            self._ms[self._case] = float(re.findall(rf"step of {batch} took (\S+)", said)[0])
        return [self._ms[self._case]]

    def close(self) -> None:
        pass

    def _run(self, batch: int, context: int, new_tokens: int) -> str:
        prompts = [" ".join(map(str, random.choices(range(1000), k=context))) for _ in range(batch)]
        options = f"--random-weights --ignore-eos --prompts=- --batch={batch}".split()
        done = subprocess.run(
            [
                ROOT / "build/bin/cubinet-generate",
                *options,
                f"--max-tokens={new_tokens}",
                self._folder,
            ],
            input="\n".join(prompts),
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode != 0:
            sys.exit(done.stderr)
        return done.stderr
