"""The kernel table, as the cubinet command gives it. Keywords are that command's flags."""

import json
import subprocess
from pathlib import Path
from typing import Any

from cubinet import capi

PROGRAM_PATH = str(Path(__file__).parent / "bin" / "cubinet")


def _ask(command: str, filters: dict[str, object]) -> Any:
    words = [PROGRAM_PATH, command, "--json"]
    for name, value in filters.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words.append(f"{flag}={str(value).removeprefix('torch.')}")
    result = subprocess.run(words, capture_output=True, encoding="utf-8", errors="replace")
    reason = result.stderr.partition("\n")[0].removeprefix("cubinet: ")
    if result.returncode == 2:
        raise ValueError(reason)
    if result.returncode != 0:
        raise capi.Error(capi.UNSUPPORTED, reason)
    return json.loads(result.stdout)


def list_kernels(**filters: object) -> list[dict[str, Any]]:
    """The rows of the kernel table.

    Args:
        filters: The flags of `cubinet list-kernels`, such as `op="gemm"` or `head_dim=128`.
    """
    return list(_ask("list-kernels", filters))


def match(op: str, **request: object) -> dict[str, Any]:
    """The kernel, launches and workspace that a request gets. Raises Error if it gets none.

    Args:
        op: The operator, such as "attention" or "gemm".
        request: The flags of `cubinet match`, such as `sm=89` or `kv_dtype="fp8"`.
    """
    return dict(_ask("match", {"op": op, **request}))
