"""The manual builds without a warning, which a broken link is, and its C examples compile."""

import re
import sys

import pytest

from programs import ROOT, run


def test_the_site_builds(tmp_path):
    pytest.importorskip("autoapi")
    run(f"{sys.executable} -m sphinx -W -q -c docs .", tmp_path)
    assert "first_positions" in (tmp_path / "docs/python-reference.html").read_text()


def test_the_c_examples_compile():
    pages = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    examples = re.findall(r"(?ms)^```c\n(.*?)^```", pages)
    assert len(examples) >= 5
    source = "".join(f"void example_{i}(void) {{\n{code}}}\n" for i, code in enumerate(examples))
    run(
        "cc -std=c11 -Wall -Wextra -Werror -Wno-unused-variable -Wno-missing-field-initializers "
        "-fsyntax-only -I include -include tests/docs/surroundings.h -x c -",
        input=source,
    )
