"""The layers import in one direction, and keep out of one another's private attributes."""

import ast
from pathlib import Path

import pytest

import rlspi

ROOT = Path(rlspi.__file__).parent
LAYERS = ["task", "data", "model", "policy", "design", "agents"]
SOURCES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in ROOT.rglob("*.py")}
# Those of NumPy, the standard library and other packages.
FOREIGN = {"_replace", "_CFuncPtr"}


def part_of(path):
    return path.relative_to(ROOT).parts[0].removesuffix(".py")


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_none_that_comes_after_it(layer):
    later = {f"rlspi.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :]}
    for path, tree in SOURCES.items():
        if part_of(path) == layer:
            modules = [node.module for node in tree.body if isinstance(node, ast.ImportFrom)]
            assert not {".".join(module.split(".")[:2]) for module in modules} & later, path


def test_no_module_reaches_into_another_subpackages_private_attributes():
    own, reached = set(), set()
    for path, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                own.add((part_of(path), node.name))
            elif isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[-1]:
                is_self = isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")
                (own if is_self else reached).add((part_of(path), node.attr))
    assert {pair for pair in reached - own if pair[1] not in FOREIGN} == set()
