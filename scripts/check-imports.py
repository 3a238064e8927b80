#!/usr/bin/env python3
"""Fails if files import each other in a circle, and prints the imports that make each one.

An import counts against the file that defines the item, however it is re-exported. Tests and
method calls do not count.
"""
from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path

TOP = Path(__file__).resolve().parent.parent
ROOTS = ["storage/src/lib.rs", "shards/src/lib.rs", "src/lib.rs", "src/main.rs"]
TEXT = re.compile(r'//[^\n]*|\bb?r(#*)".*?"\1|"(?:\\.|[^"\\])*"|\'(?:\\.|[^\'\\])\'', re.S)
TESTS = re.compile(r"^#\[cfg\(test\)\]\n(?:pub\S* )?mod \w+(?:;| \{.*?^\})", re.S | re.M)
# An inner module names what its own file has.
INNER = re.compile(r"^ +use super::[^;]*;", re.M)
USE = re.compile(r"\b(pub(?:\([^)]*\))? )?use\s+([\w:{},*\s]+);")


def expand(tree: str) -> Iterator[tuple[str, list[str]]]:
    """Turns `a::{b, c as d}` into each name and its path."""
    prefixes: list[list[str]] = [[]]
    path: list[str] = []
    for token in re.findall(r"\w+(?:\s+as\s+\w+)?|[{},*]", tree) + [","]:
        if token == "{":
            prefixes.append(prefixes[-1] + path)
        elif token not in ",}":
            path, name = path + [token.split()[0]], token.split()[-1]
            continue
        elif path:
            whole = prefixes[-1] + path
            yield (whole[-2], whole[:-1]) if name == "self" else (name, whole)
        if token == "}":
            prefixes.pop()
        path = []


class Module:
    def __init__(self, file: Path, parent: Module | None = None) -> None:
        self.file, self.parent = file, parent
        self.root: Module = parent.root if parent else self
        code = INNER.sub("", TESTS.sub("", TEXT.sub("", file.read_text())))
        body = USE.sub("", code)
        folder = file.parent if file.stem in ("lib", "main", "mod") else file.with_suffix("")
        self.children: dict[str, Module] = {}
        for name in re.findall(r"\bmod (\w+);", code):
            flat = folder / f"{name}.rs"
            self.children[name] = Module(flat if flat.exists() else folder / name / "mod.rs", self)
        self.words = set(re.findall(r"(?<![\w.])(?<!fn )\w+", body))
        self.uses = [(*use, pub) for pub, tree in USE.findall(code) for use in expand(tree)]
        self.paths = [path.split("::") for path in re.findall(r"(?<![\w:])\w+(?:::\w+)+", body)]

    def resolve(self, path: list[str]) -> tuple[Module, str | None]:
        """The module that a path names, and no name; or the one that defines its item, and that."""
        if not path:
            return self, None
        name, rest = path[0], path[1:]
        modules = {"crate": self.root, "super": self.parent, "self": self, **self.children}
        if inner := modules.get(name):
            return inner.resolve(rest)
        for alias, target, _ in self.uses:
            if alias == name and target[0] != name:
                return self.resolve(target + rest)
        return self, name

    def imports(self) -> dict[Module, set[str]]:
        used = [path for name, path, pub in self.uses if not pub or name in self.words]
        found: dict[Module, set[str]] = {}
        for module, item in map(self.resolve, used + self.paths):
            if item and module is not self:
                found.setdefault(module, set()).add(item)
        return found

    def walk(self) -> Iterator[Module]:
        yield self
        for child in self.children.values():
            yield from child.walk()


def reachable(graph: dict[Module, dict[Module, set[str]]], start: Module) -> set[Module]:
    seen: set[Module] = set()
    queue = [start]
    while queue:
        new = graph[queue.pop()].keys() - seen
        seen |= new
        queue += new
    return seen


roots = [TOP / root for root in ROOTS]
graph = {module: module.imports() for root in roots for module in Module(root).walk()}
reach = {module: reachable(graph, module) for module in graph}
circles = {frozenset(far for far in reach[near] if near in reach[far]) for near in graph}
circles.discard(frozenset())
for circle in sorted(circles, key=lambda circle: min(module.file for module in circle)):
    print("These files import each other. Move what they share into a file of its own.")
    for module in sorted(circle, key=lambda module: module.file):
        for other, items in graph[module].items():
            if other in circle:
                near, far = module.file.relative_to(TOP), other.file.relative_to(TOP)
                print(f"  {near} -> {far}: {', '.join(sorted(items))}")
sys.exit(bool(circles))
