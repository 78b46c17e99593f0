"""The table, which needs no torch, and what the package derives from its own signatures."""

import ast
import inspect
import re
import subprocess
import sys

import pytest

import cubinet
import cubinet.flash_attn
import cubinet.nn
from cubinet import ops


@pytest.mark.parametrize(
    "name",
    [
        "attention",
        "cache_write",
        "gemm",
        "grouped_gemm",
        "pack",
        "quantize",
        "norm",
        "activation",
        "gather",
        "route",
        "moe",
        "linear_attention",
        "causal_conv",
        "select_keys",
        "write_rows",
        "sample",
    ],
)
def test_each_argument_reaches_the_op_under_its_own_name(name):
    operator = getattr(ops, f"_{name}")._OPERATOR
    call = next(
        node
        for node in ast.walk(ast.parse(inspect.getsource(getattr(ops, name))))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "_OPERATOR.run"
    )
    passed = [ast.unparse(item) for part in call.args[:2] for item in part.elts]
    names = operator._names + operator._option_names
    spread = [found for found in passed if found.startswith("*")]  # each of four options
    passed += 3 * spread
    for wanted, found in zip(names, passed, strict=True):
        assert found == wanted or found not in names


@pytest.mark.parametrize("module", [ops, cubinet.nn, cubinet.flash_attn])
def test_every_parameter_is_documented(module):
    public = [v for k, v in vars(module).items() if k[0] != "_" and callable(v)]
    own = [value for value in public if value.__module__.startswith(module.__name__)]
    assert own
    for value in own:
        documented = re.findall(r"(?m)^    (\w+): ", inspect.getdoc(value))
        assert documented == list(inspect.signature(value).parameters), value.__name__


def test_listing_and_matching_import_no_torch():
    code = "import cubinet, sys; cubinet.list_kernels(); cubinet.match('gemm')"
    code += "; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_table():
    rows = cubinet.list_kernels(op="decode", kv_dtype="fp8", head_dim=96)
    assert rows and all(row["kv_dtype"] == "e4m3" for row in rows)
    assert cubinet.match("attention", kv_dtype="fp8", head_dim=96, portable=True)["kernel"] in rows
    with pytest.raises(cubinet.Error, match="head_dim 7"):
        cubinet.match("attention", head_dim=7)
    with pytest.raises(ValueError, match="colour"):
        cubinet.list_kernels(colour="red")
    with pytest.raises(cubinet.Error, match=r"\$\(x\) --help"):
        cubinet.match("gemm", kernel="$(x) --help")
