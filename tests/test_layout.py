"""Five files at the top, and imports that run downwards."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parent.parent
ROWS = [  # a file imports from the rows below its own and, one way only, from its own
    "train eval report",
    "run",
    "xtra agent show",
    "planner store",
    "replay explore envs system",
    "config presets tcsr mcts_kernel",
]
ROW = {room: number for number, row in enumerate(ROWS) for room in row.split()}


def imports(path):
    """All that a file imports, inside functions and for types too."""
    found = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        if isinstance(node, ast.ImportFrom):
            found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return found


def row(module):
    return ROW[module.removeprefix("tcsr_lib.").split(".")[0]]


def test_imports_run_downwards():
    paths = [*ROOT.glob("*.py"), *ROOT.glob("tcsr_lib/**/[!_]*.py")]
    files = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}
    graph = {name: imports(path) & files.keys() for name, path in files.items()}
    graph = {name: graph[name] for name in graph if not files[name].is_symlink()}
    assert "tcsr_lib.show.plots" in graph["report"]
    assert [(name, used) for name in graph for used in graph[name] if row(used) < row(name)] == []
    graphlib.TopologicalSorter(graph).prepare()  # raises at a cycle
    assert graph["tcsr"] == graph["mcts_kernel"] == set()
    assert set().union(*graph.values()).isdisjoint(ROWS[0].split())  # nothing imports a command


def test_five_files_stand_at_the_top():
    top = {path.stem for path in ROOT.glob("*.py")}
    assert top == {"train", "tcsr", "mcts_kernel", "eval", "report"}


def test_no_test_file_imports_another():
    used = set().union(*map(imports, ROOT.glob("tests/*.py")))
    assert "fakes" in used and [name for name in used if name.startswith("test_")] == []
