#!/usr/bin/env python3
"""Prints the C interface of a folder of headers as JSON.

The wheel's ctypes structs are made from this, and releases are compared by it.
"""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

from pycparser import CParser, c_ast, c_generator

STANDARD_TYPES = ("int32_t", "uint8_t", "uint32_t", "int64_t", "uint64_t", "size_t")


def parse(include: Path) -> Any:
    """Leaves out the standard headers, which come first, and which only a compiler can read."""
    header = include / "cubinet" / "cubinet.h"
    command = ["cc", "-E", "-P", "-D__attribute__(x)=", f"-I{include}", "-x", "c", "-"]
    source = f'#include <stddef.h>\n#include <stdint.h>\nOURS\n#include "{header.resolve()}"\n'
    source += "enum { API_VERSION = CUBINET_API_VERSION };"
    text = subprocess.run(command, input=source, stdout=subprocess.PIPE, text=True, check=True)
    typedefs = "".join(f"typedef int {name};" for name in STANDARD_TYPES)
    return CParser().parse(typedefs + text.stdout.partition("OURS")[2]).ext[len(STANDARD_TYPES) :]


def describe(include: Path) -> dict[str, dict[str, Any]]:
    constants: dict[str, int] = {}
    types: dict[str, Any] = {}
    functions: dict[str, list[str]] = {}

    def value_of(node: Any) -> int:
        if isinstance(node, c_ast.BinaryOp) and node.op == "<<":
            return value_of(node.left) << value_of(node.right)
        if isinstance(node, c_ast.UnaryOp) and node.op == "-":
            return -value_of(node.expr)
        return constants[node.name] if isinstance(node, c_ast.ID) else int(node.value, 0)

    def unnamed(node: Any) -> Any:
        if isinstance(node, c_ast.TypeDecl):
            node.declname = None
        elif isinstance(node, c_ast.ArrayDecl):
            node.dim = c_ast.Constant("int", str(value_of(node.dim)))
        for _, child in node.children():
            unnamed(child)
        return node

    def type_of(node: Any) -> str:
        return str(c_generator.CGenerator().visit(c_ast.Typename(None, [], None, unnamed(node))))

    for node in parse(include):
        if isinstance(node.type, c_ast.Enum):
            for constant in node.type.values.enumerators:
                constants[constant.name] = value_of(constant.value)
        elif isinstance(node.type, c_ast.FuncDecl):
            parameters = [parameter.type for parameter in node.type.args.params]
            functions[node.name] = [type_of(part) for part in (node.type.type, *parameters)]
        elif isinstance(node.type.type, c_ast.Struct):
            types[node.name] = {field.name: type_of(field.type) for field in node.type.type.decls}
        else:
            types[node.name] = type_of(node.type)
    constants["CUBINET_API_VERSION"] = constants.pop("API_VERSION")
    return {"constants": constants, "types": types, "functions": functions}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("include", type=Path, help="the folder that holds cubinet/cubinet.h")
    print(json.dumps(describe(parser.parse_args().include)))


if __name__ == "__main__":
    main()
