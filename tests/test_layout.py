"""Imports run downwards, and the project stays small."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parent.parent
ROWS = [  # a file imports from the rows below its own and, one way only, from its own
    "train eval report",
    "stages session",
    "xtra pictures plots",
    "planner run_folder dataset",
    "tcsr mcts_kernel replay speed atari gyms",
    "config flags files clock terminal",
]
ROW = {module: number for number, row in enumerate(ROWS) for module in row.split()}


def imports(node):
    """What a piece of code imports when it runs, inside functions too."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return set()
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {node.module} if isinstance(node, ast.ImportFrom) else {alias.name for alias in node.names}
    return set().union(*map(imports, ast.iter_child_nodes(node)))


def test_imports_run_downwards():
    graph = {path.stem: imports(ast.parse(path.read_bytes())) & ROW.keys() for path in ROOT.glob("*.py")}
    assert graph.keys() == ROW.keys() and "plots" in graph["report"]
    assert [(module, used) for module in graph for used in graph[module] if ROW[used] < ROW[module]] == []
    graphlib.TopologicalSorter(graph).prepare()  # raises at a cycle
    assert graph["tcsr"] == graph["mcts_kernel"] == set()


def test_no_test_file_imports_another():
    used = set().union(*(imports(ast.parse(path.read_bytes())) for path in ROOT.glob("tests/*.py")))
    assert "fakes" in used and [name for name in used if name.startswith("test_")] == []


def test_it_can_be_read_in_an_afternoon():
    lines = {path.name: len(path.read_bytes().splitlines()) for path in ROOT.glob("*.py")}
    assert lines["train.py"] <= 250 and sum(lines.values()) < 4300 and len(lines) < 23
