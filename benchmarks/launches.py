"""Counts the launches and the host synchronisations of a compiled GPU program, from its text."""

import re
from collections import Counter
from collections.abc import Callable

LAUNCH_PATTERN = re.compile(r" (?:fusion|dot|copy|custom-call|sort|scatter)\(")


def count_launches(hlo: str, get_trip_count: Callable[[str], float]) -> Counter:
    """Return the "launches", the tests of "loops" of unknown length, and the "branches" of `hlo`.

    The branches of a conditional count as equally likely. `get_trip_count(op_name)` returns the
    length of a loop for which XLA does not know it.
    """
    computations = dict(re.findall(r"^(?:ENTRY )?(%\S+) \(.*?\{\n(.*?)^\}", hlo, re.S | re.M))
    counts: Counter = Counter()

    def visit_computation(name: str, call_count: float) -> None:
        for line in computations[name].splitlines():
            if LAUNCH_PATTERN.search(line):
                counts["launches"] += call_count
            elif " call(" in line:
                visit_computation(_get_callee(line, "to_apply"), call_count)
            elif " while(" in line:
                visit_loop(line, call_count)
            elif " conditional(" in line:
                attributes = re.findall(r"branch_computations=\{(.*?)\}|e_computation=(\S+)", line)
                branches = re.findall(r"%[\w.-]+", str(attributes))
                for branch in branches:
                    visit_computation(branch, call_count / len(branches))
                counts["branches"] += call_count

    def visit_loop(line: str, call_count: float) -> None:
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)', line):
            visit_computation(_get_callee(line, "body"), call_count * int(known[1]))
            return
        trip_count = get_trip_count("".join(re.findall(r'op_name="([^"]*)', line)))
        visit_computation(_get_callee(line, "body"), call_count * trip_count)
        visit_computation(_get_callee(line, "condition"), call_count * (trip_count + 1))
        counts["loops"] += call_count * (trip_count + 1)

    (entry,) = re.findall(r"^ENTRY (%\S+)", hlo, re.M)
    visit_computation(entry, 1)
    return counts


def has_host_branch(thunks: str) -> bool:
    """Return whether XLA's dump of its `thunks` has a conditional outside every CUDA graph."""
    graph_indent = None
    for indent, thunk_type in re.findall(r"^( *)\d+: (k\w+)", thunks, re.M):
        if graph_indent is None or len(indent) <= graph_indent:
            graph_indent = len(indent) if thunk_type == "kCommandBuffer" else None
            if thunk_type == "kConditional":
                return True
    return False


def _get_callee(instruction: str, attribute: str) -> str:
    (name,) = re.findall(rf"{attribute}=(%[\w.-]+)", instruction)
    return name
