"""CUBINET_PLUGIN and CUBINET_SIMULATOR."""

import os
import subprocess
import sys

import pytest

from cubinet.plugins import chosen_parts

GROUPS = ["vllm.platform_plugins", "vllm.general_plugins", "sglang.srt.plugins"]


def run(program, **variables):
    others = {name: text for name, text in os.environ.items() if not name.startswith("CUBINET_")}
    command = [sys.executable, "-c", program]
    return subprocess.run(command, env=others | variables, capture_output=True, text=True)


def test_installing_alone_changes_nothing():
    done = run(
        "import sys; from importlib.metadata import entry_points\n"
        f"print([entry_points(group=group)['cubinet'].load()() for group in {GROUPS}])\n"
        "print([name for name in ('torch', 'vllm', 'sglang') if name in sys.modules])"
    )
    assert done.stdout.splitlines() == ["[None, None, None]", "[]"], done.stderr


@pytest.mark.parametrize(
    "text, parts",
    [
        ("", []),
        ("0", []),
        ("False", []),
        ("1", ["attention", "linear", "experts", "recurrent"]),
        ("TRUE", ["attention", "linear", "experts", "recurrent"]),
        ("linear", ["linear"]),
        (" Linear, attention ", ["attention", "linear"]),
    ],
)
def test_the_parts_as_people_type_them(monkeypatch, text, parts):
    monkeypatch.setenv("CUBINET_PLUGIN", text)
    assert chosen_parts() == parts


@pytest.mark.parametrize("text", ["atention", "1,linear", "0,1", "2"])
def test_other_words_stop_the_engine(monkeypatch, text):
    monkeypatch.setenv("CUBINET_PLUGIN", text)
    with pytest.raises(SystemExit, match=f"CUBINET_PLUGIN is '{text}'; accepted"):
        chosen_parts()


def test_a_folder_without_the_simulated_driver_is_refused(tmp_path):
    done = run("import cubinet.simulator", CUBINET_SIMULATOR=str(tmp_path))
    assert "holds no simulated driver" in done.stderr
