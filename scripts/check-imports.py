#!/usr/bin/env python3
"""Fails if files import each other in a circle, and prints the imports that make each one.

An import counts against the file that defines the item, however it is re-exported. Tests and
method calls do not count.
"""
import re
import sys
from pathlib import Path

TOP = Path(__file__).resolve().parent.parent
CRATES = ["storage/src", "shards/src", "src"]
TEXT = re.compile(r'//[^\n]*|\bb?r(#*)".*?"\1|"(?:\\.|[^"\\])*"|\'(?:\\.|[^\'\\])\'', re.S)
TESTS = re.compile(r"^#\[cfg\(test\)\]\n(?:pub\S* )?mod \w+(?:;| \{.*?^\})", re.S | re.M)
USE = re.compile(r"\b(pub(?:\([^)]*\))? )?use\s+([\w:{},*\s]+);")


def expand(tree):
    """Turns `a::{b, c as d}` into each name and its path."""
    prefixes, path = [[]], []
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
    def __init__(self, file, parent=None):
        self.file, self.parent, self.root = file, parent, parent.root if parent else self
        code = TESTS.sub("", TEXT.sub("", file.read_text()))
        body = USE.sub("", code)
        folder = file.parent if file.stem in ("lib", "main", "mod") else file.with_suffix("")
        self.children = {}
        for name in re.findall(r"\bmod (\w+);", code):
            flat = folder / f"{name}.rs"
            self.children[name] = Module(flat if flat.exists() else folder / name / "mod.rs", self)
        self.words = set(re.findall(r"(?<![\w.])(?<!fn )\w+", body))
        self.uses = [(name, path, pub) for pub, tree in USE.findall(code) for name, path in expand(tree)]
        self.paths = [path.split("::") for path in re.findall(r"(?<![\w:])\w+(?:::\w+)+", body)]

    def resolve(self, path):
        """The module that a path names, and no name; or the one that defines its item, and that."""
        if not path:
            return self, None
        name, rest = path[0], path[1:]
        if inner := {"crate": self.root, "super": self.parent, "self": self, **self.children}.get(name):
            return inner.resolve(rest)
        for alias, target, _ in self.uses:
            if alias == name and target[0] != name:
                return self.resolve(target + rest)
        return self, name

    def imports(self):
        used = [path for name, path, pub in self.uses if not pub or name in self.words]
        found = {}
        for module, item in map(self.resolve, used + self.paths):
            if item and module is not self:
                found.setdefault(module, set()).add(item)
        return found

    def walk(self):
        yield self
        for child in self.children.values():
            yield from child.walk()


def reachable(graph, start):
    seen, queue = set(), [start]
    while queue:
        new = graph[queue.pop()].keys() - seen
        seen |= new
        queue += new
    return seen


roots = [file for crate in CRATES for name in ("lib.rs", "main.rs") if (file := TOP / crate / name).exists()]
graph = {module: module.imports() for root in roots for module in Module(root).walk()}
reach = {module: reachable(graph, module) for module in graph}
circles = {frozenset(other for other in reach[module] if module in reach[other]) for module in graph} - {frozenset()}
for circle in sorted(circles, key=lambda circle: min(module.file for module in circle)):
    print("These files import each other. Move what they share into a file of its own.")
    for module in sorted(circle, key=lambda module: module.file):
        for other, items in graph[module].items():
            if other in circle:
                print(f"  {module.file.relative_to(TOP)} -> {other.file.relative_to(TOP)}: {', '.join(sorted(items))}")
sys.exit(bool(circles))
