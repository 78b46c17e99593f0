"""Fits the numbers of the GEMM's cost model to the timings from `calibrate`.

The model only has to rank a shape's fast layouts, so it is judged by its regret: how much slower
its choice is than the best one timed. The fit starts from the numbers in costs.c. It rewrites them
only if that cuts the regret by more than the noise, on shapes that the fit has not seen.
"""

import argparse
import ctypes
import json
import re
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from bench.programs import GEMM_TIMINGS, ROOT

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

NUMBER = re.compile(r"(?<== )[0-9.e-]+(?=F)")
FOLDS = 3
NOISE = 0.01
CONTENDER = 1.4  # a layout this much slower than the best is left out of the fit
PULL = 0.1  # towards the old numbers, which holds those that the timings say little about


class Timing(ctypes.Structure):
    _fields_ = [(name, ctypes.c_char_p) for name in ("kernel", "weight", "x")] + [
        (name, ctypes.c_int) for name in ("group_size", "m", "n", "k", "parts")
    ]


class Model:
    """A contest is among all layouts of a shape, or among those of its portable kernels."""

    def __init__(self, module: Path, timings: Path) -> None:
        self.card, *kernels = map(json.loads, timings.read_text().splitlines())
        self.library = ctypes.CDLL(str(module))
        rows, facts = [], []
        for kernel, by_shape in kernels:
            for index, times in by_shape.items():
                shape = self.card["shapes"][int(index)]
                texts = [text.encode() for text in (kernel, shape["weight"], shape["x"])]
                for parts, us in enumerate(times, 1):
                    rows.append(Timing(*texts, *map(shape.get, ("group_size", *"mnk")), parts))
                    facts.append((int(index), "hopper" not in kernel, us))
        array = (Timing * len(rows))(*rows)
        if self.library.load_timings(self.card["sm"], self.card["sm_count"], array, len(rows)):
            sys.exit(
                "this build refuses a timed layout; build it for that GPU with "
                "CUBINET_SPARE_TILES=ON, or calibrate again"
            )
        shapes, portable, self.us = map(np.array, zip(*facts, strict=True))
        self.shapes = np.unique(shapes).repeat(2)
        self.contests = [
            np.flatnonzero((shapes == shape) & (portable >= i % 2))
            for i, shape in enumerate(self.shapes)
        ]

    def predict(self, numbers: Floats, rows: Indices) -> Floats:
        costs, indices = numbers.astype(np.float32), rows.astype(np.intc)
        times = np.empty(len(rows), dtype=np.float32)
        self.library.predict(costs.ctypes, indices.ctypes, len(rows), times.ctypes)
        return times.astype(np.float64) / 1e3

    def regrets(self, numbers: Floats) -> Floats:
        predicted = self.predict(numbers, np.arange(len(self.us)))
        return np.array(
            [self.us[c[predicted[c].argmin()]] / self.us[c].min() - 1 for c in self.contests]
        )

    def fit(self, start: Floats, seen: Mask) -> Floats:
        """An error that all layouts of a shape share changes no choice, so it counts for little."""
        groups = [
            c[self.us[c] < CONTENDER * self.us[c].min()]
            for c, s in zip(self.contests, seen, strict=True)
            if s
        ]
        rows, sizes = np.concatenate(groups), np.array([len(group) for group in groups])
        group_of = np.arange(len(groups)).repeat(sizes)

        def residuals(changes: Floats) -> Floats:
            errors = np.log(self.predict(start * np.exp(changes), rows) / self.us[rows])
            means = np.bincount(group_of, errors) / sizes
            spread = (errors - 0.8 * means[group_of]) / np.sqrt(sizes)[group_of]
            return np.concatenate([spread, PULL * changes])

        # The model works in single precision, so differences need a step well above its rounding.
        found = least_squares(
            lambda x: residuals(x - 1), np.ones(len(start)), diff_step=1e-2, max_nfev=12
        )
        return np.array([float(f"{number:.3g}") for number in start * np.exp(found.x - 1)])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--timings", type=Path, default=GEMM_TIMINGS)
    parser.add_argument("--costs", type=Path, default=ROOT / "loader/ops/gemm/costs.c")
    parser.add_argument(
        "--module",
        type=Path,
        default=ROOT / "build/lib/libcubinet-model.so",
        help="built by the target cubinet-model",
    )


def run(options: argparse.Namespace) -> None:
    try:
        model, source = Model(options.module, options.timings), options.costs.read_text()
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read the timings or the model ({error})")
    numbers = np.array(NUMBER.findall(source), dtype=np.float64)
    now, refitted = model.regrets(numbers), np.zeros(len(model.shapes))
    folds = np.random.default_rng(0).permutation(model.shapes.max() + 1)[model.shapes] % FOLDS
    for fold in range(FOLDS):
        unseen = folds == fold
        refitted[unseen] = model.regrets(model.fit(numbers, ~unseen))[unseen]
    print(f"{len(model.us)} timings of {len(now) // 2} shapes on an {model.card['device']}")
    for name, regrets in (("now", now), ("refitted", refitted)):
        overall, portable = regrets[::2], regrets[1::2]
        print(f"{name}: mean regret {overall.mean():.1%}, worst {overall.max():.0%}", end="; ")
        print(f"among portable kernels {portable.mean():.1%}")
    if refitted.mean() > now.mean() - NOISE:
        print("The numbers stand.")
        return
    fitted = iter(model.fit(numbers, np.full(len(now), True)).tolist())
    options.costs.write_text(NUMBER.sub(lambda _: str(next(fitted)), source))
    print(f"Rewrote {options.costs}.")
