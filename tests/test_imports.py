"""Imports point down the tiers of docs/development.md, with no cycle."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import scimpute_tools

ROOT = Path(scimpute_tools.__file__).parent
TIERS = [
    ["__main__", "cli"],
    ["pp", "tl", "get", "pl", "datasets", "metrics"],
    ["_evaluation"],
    ["_io"],
    ["_anndata"],
    ["_methods", "_dropouts"],
    ["_statistics"],
    ["_factors", "_network", "_panels"],
    ["_engine", "_numerics"],
    ["_docs", "_interrupts", "_jit", "_problems", "_table"],
]
TIER_OF = {name: number for number, tier in enumerate(TIERS) for name in tier}
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
    if path != ROOT / "__init__.py"
}


def imports_of(path):
    """Every module that a file names, inside functions too. Those for annotations alone do not count."""
    tree, package = ast.parse(path.read_text(encoding="utf-8")), ".".join(path.relative_to(ROOT.parent).parts[:-1])
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" if f"{base}.{alias.name}" in FILES else base for alias in node.names)


IMPORTS = {module: set(imports_of(path)) for module, path in FILES.items()}
EDGES = [(module, other) for module, others in IMPORTS.items() for other in others if other in FILES]


def part_of(module):
    return module.split(".")[1]


def test_imports_point_down():
    assert len(EDGES) > len(FILES)
    assert [edge for edge in EDGES if TIER_OF[part_of(edge[0])] > TIER_OF[part_of(edge[1])]] == []


def test_there_is_no_cycle_among_modules_or_among_packages():
    for node_of in (str, part_of):
        graph = TopologicalSorter()
        for module, other in EDGES:
            if node_of(module) != node_of(other):
                graph.add(node_of(module), node_of(other))
        graph.prepare()  # raises CycleError


def test_algorithms_see_arrays_and_no_anndata():
    low = [module for module in FILES if TIER_OF[part_of(module)] > TIER_OF["_anndata"]]
    assert [module for module in low if any(name.startswith(("anndata", "scanpy")) for name in IMPORTS[module])] == []
