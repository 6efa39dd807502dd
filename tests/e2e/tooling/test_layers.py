"""Imports point down the tables of layers in docs/architecture.md."""

import graphlib
import re

import pytest

from harness import ROOT
from harness.rust_abi import sources


def layers(crate):
    """Each module's row in the crate's table, counted from the top."""
    page = (ROOT / "docs/architecture.md").read_text()
    rows = page.partition(f"| in `{crate}` |")[2].partition("\n\n")[0].splitlines()[2:]
    cells = [row.split("|")[1] for row in rows]
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)`", cell)}


def imported(text):
    """The first name of each `crate::` path, and of each branch of a `crate::{...}`."""
    for path in re.finditer(r"\bcrate::", text):
        depth, is_first = 0, True
        for token in re.finditer(r"\w+|\S", text[path.end() :]):
            depth += (token[0] == "{") - (token[0] == "}")
            if is_first and token[0].isidentifier():
                yield token[0]
            if depth == 0:
                break
            is_first = depth == 1 and token[0] in "{,"


def faults(root, rows):
    graph, found = {}, []
    for source in sources(root):
        file = source.path.relative_to(root)
        module = file.parts[0].removesuffix(".rs")
        if module not in ("lib", "main"):
            others = set(imported(source.text)) - {module}
            graph.setdefault(module, set()).update(others)
            upward = [name for name in others if rows.get(name, -1) < rows.get(module, -1)]
            found += [f"{file} imports {name}" for name in upward]
    found += [f"{name} has no row" for name in graph.keys() - rows.keys()]
    found += [f"{name} is no module" for name in rows.keys() - graph.keys()]
    peers = {
        module: {name for name in others if rows.get(name) == rows.get(module)}
        for module, others in graph.items()
    }
    try:
        graphlib.TopologicalSorter(peers).prepare()
    except graphlib.CycleError as error:
        found.append(f"a cycle: {', '.join(sorted(set(error.args[1])))}")
    return sorted(found)


@pytest.mark.parametrize("crate", ["shim/src", "coordinator/src"])
def test_imports_point_down(crate):
    assert faults(ROOT / crate, layers(crate)) == []


def test_wrong_imports_are_caught(tmp_path):
    files = {
        "top": "use crate::{left::{self, new}, low};",
        "left": "fn f() { crate::right::g() } // crate::top",
        "right": "use crate::left::f;",
        "low": "use crate::{\n    low::{A, left},\n    top::B,\n};",
        "new": "",
    }
    for name, text in files.items():
        (tmp_path / f"{name}.rs").write_text(text)

    found = faults(tmp_path, {"top": 0, "left": 1, "right": 1, "low": 2, "old": 2})

    assert found == [
        "a cycle: left, right",
        "low.rs imports top",
        "new has no row",
        "old is no module",
    ]
