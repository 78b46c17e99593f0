"""What a script written against a release relies on: signatures, flags and JSON keys."""

import inspect
import json
import pkgutil
import re
import subprocess
from pathlib import Path

import pytest
import torch

from cubinet.table import PROGRAM_PATH

RELEASED = Path(__file__).parent.parent / "released"


@pytest.fixture(params=sorted(folder.name for folder in RELEASED.iterdir()))
def release(request):
    return json.loads((RELEASED / request.param / "scripting.json").read_text())


def parameters(text):
    return inspect.signature(eval(f"lambda {text}: None", {"torch": torch})).parameters


def broken(was, now):
    """The parameters that are gone, moved, changed or newly required."""

    def describe(given):
        return {
            name: (p.kind, p.default, place if p.kind == p.POSITIONAL_OR_KEYWORD else None)
            for place, (name, p) in enumerate(given.items())
        }

    old, new = describe(was), describe(now)
    required = [
        name
        for name, p in now.items()
        if name not in was and p.default is p.empty and p.kind != p.VAR_KEYWORD
    ]
    for name, (kind, default, place) in old.items():
        if default is inspect.Parameter.empty and name in new:  # it may gain a default
            old[name] = kind, new[name][1], place
    return [name for name in old if old[name] != new.get(name)] + required


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        ("a, b=1, e=0, *, d=2, c=3", []),
        ("a=0, b=1, *, c=3, **more", []),
        ("a, b, *, c=3", ["b"]),
        ("a, e=0, b=1, *, c=3", ["b"]),
        ("a, b=2, *, c=3", ["b"]),
        ("a, *, b=1, c=3", ["b"]),
        ("a, b=1, *, d", ["c", "d"]),
    ],
)
def test_growth_passes_and_a_break_is_noticed(now, expected):
    assert broken(parameters("a, b=1, *, c=3"), parameters(now)) == expected


def test_signatures_only_grow(release):
    for name, text in release["signatures"].items():
        now = inspect.signature(pkgutil.resolve_name(name)).parameters
        assert not broken(parameters(text), now), name


def say(command):
    return subprocess.run([PROGRAM_PATH, *command.split()], capture_output=True, text=True).stdout


def test_flags_stay(release):
    assert set(release["flags"].split()) <= set(re.findall(r"--[a-z-]+", say("--help")))


def key_paths(value):
    """Such as launches.grid. A list has the keys of all its items."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item)}
    if not isinstance(value, dict):
        return set()
    return {*value, *(f"{key}.{path}" for key in value for path in key_paths(value[key]))}


def test_json_keys_stay(release):
    for command, keys in release["keys"].items():
        assert set(keys.split()) <= key_paths(json.loads(say(f"{command} --json"))), command
