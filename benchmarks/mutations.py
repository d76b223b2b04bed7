"""Change a sign, a factor of 2 or an axis in each formula, and see whether the tests notice.

    python benchmarks/mutations.py [PATTERN ...]

Each change is made in memory, in a forked process, and faces up to `BUDGET` seconds of the tests
that run its line. A line gets one change of each kind that it has room for.
"""

import ast
import os
import pickle
import signal
import sys
import tempfile
from collections import Counter
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path

import coverage
import pytest

ROOT = Path(__file__).resolve().parent.parent
PACKAGE, BUDGET = ROOT / "laplace_hetero", 15.0
FORMULAS = [
    *("_math/[!m_]*.py", "_math/mixture.py", "_math/structures/*.py", "bayesopt.py"),
    *("_network/per_row.py", "_network/head.py", "_inference/[!_d]*.py"),
    *(f"_host/{name}.py" for name in ("base", "likelihood", "matrices")),
    *(f"_workflows/{name}.py" for name in ("comparison", "conformal", "evidence", "regressor")),
    *(f"_workflows/{name}.py" for name in ("diagnosis", "steps", "tabular", "trained")),
    *(f"_tables/{name}.py" for name in ("ensemble", "pooling", "ridge", "targets")),
    *("_lookahead.py", "_serving/variances.py"),
]
NOT_FORMULAS = {
    "require",
    "_require",
    "require_draws",
    "rows_per_chunk",
    "chunks",
    "slice",
    "range",
}
TAKE_AN_AXIS = {"sum", "mean", "var", "std", "cat", "stack", "chunk", "unbind", "cumsum", "sort"}
TAKE_AN_AXIS |= {"softmax", "logsumexp", "amax", "amin"}


def changes(node: ast.AST):
    """Yield `(kind, node, replacement source)` for this expression and those inside it."""
    text = ast.unparse
    match node:
        case ast.Raise() | ast.Slice() | ast.JoinedStr() | ast.arguments():
            return
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in NOT_FORMULAS:
            return
        case ast.BinOp(left, ast.Add() | ast.Sub() as op, right):
            yield (
                "sign",
                node,
                f"({text(left)}) {'-' if type(op) is ast.Add else '+'} ({text(right)})",
            )
        case ast.AugAssign(op=ast.Add(), value=value):
            yield "sign", value, f"-({text(value)})"
        case ast.UnaryOp(ast.USub(), value) if not text(value).isdigit():
            yield "sign", node, text(value)
        case ast.BinOp(op=ast.Mult() | ast.Div() | ast.MatMult()):
            yield "factor", node, f"2 * ({text(node)})"
        case ast.Attribute(value, "T" | "mT"):
            yield "axis", node, text(value)
        case ast.Call(ast.Attribute(attr=name), [*_, axis]) if name in TAKE_AN_AXIS:
            if text(axis).lstrip("-").isdigit():
                yield "axis", axis, "-1" if text(axis) == "0" else "0"
    for child in ast.iter_child_nodes(node):
        yield from changes(child)


def mutants(file: Path):
    source = file.read_bytes()
    lines, seen = source.splitlines(keepends=True), set()
    functions = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    for kind, node, new in (change for function in functions for change in changes(function)):
        if (node.lineno, kind) not in seen:
            seen.add((node.lineno, kind))
            start = sum(map(len, lines[: node.lineno - 1])) + node.col_offset
            stop = sum(map(len, lines[: node.end_lineno - 1])) + node.end_col_offset
            yield node.lineno, new, source[:start] + f"({new})".encode() + source[stop:]


def start(work, *args) -> int:
    """Start the work in a silent child process, whose exit status is its result."""
    if (child := os.fork()) == 0:
        for stream in 1, 2:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        try:
            os._exit(int(work(*args)))
        finally:
            os._exit(99)
    return child


def survey(path: Path) -> int:
    """Store how long each test takes, and which tests run each line."""
    tracer, seconds = coverage.Coverage(None, include=f"{PACKAGE}/*"), {}

    class Plugin:
        def pytest_runtest_setup(self, item):
            tracer.switch_context(item.nodeid)

        def pytest_runtest_logreport(self, report):
            seconds[report.nodeid] = seconds.get(report.nodeid, 0.01) + report.duration

    slow = "not (manual or distributed or registration or new_process or memory_cap)"
    with tracer.collect():
        status = pytest.main(["-k", slow], [Plugin()])
    data = tracer.get_data()
    covering = {file: data.contexts_by_lineno(file) for file in data.measured_files()}
    path.write_bytes(pickle.dumps((seconds, covering)))
    return status


def choose(tests: list[str], seconds: dict[str, float]) -> list[str]:
    """Take the cases of all test functions in turn, until the budget is spent."""
    turns, ranked, chosen, spent = Counter(), [], [], 0.0
    for test in sorted(filter(None, tests), key=lambda test: test.encode()[::-1]):
        turns[function := test.partition("[")[0]] += 1
        ranked.append((turns[function] * seconds[test], test))
    for _, test in sorted(ranked):
        if (spent := spent + seconds[test]) < BUDGET or not chosen:
            chosen.append(test)
    return chosen


def trial(file: Path, source: bytes, tests: list[str]) -> int:
    original = SourceFileLoader.get_code
    SourceFileLoader.get_code = lambda self, name: (
        compile(source, self.path, "exec") if self.path == str(file) else original(self, name)
    )
    signal.alarm(int(6 * BUDGET))
    return pytest.main(["-x", "--tb=no", "-p", "no:cacheprovider", *tests]) if tests else 0


def main() -> None:
    os.chdir(ROOT)
    for name in "laplace", "botorch", "sklearn.utils.estimator_checks", "torch._dynamo":
        import_module(name)  # Once, for all the children.
    with tempfile.TemporaryDirectory() as folder:
        if os.waitpid(start(survey, Path(folder, "survey")), 0)[1]:
            sys.exit("The tests fail without any change. Run `make test`.")
        seconds, covering = pickle.loads(Path(folder, "survey").read_bytes())
    caught = total = 0
    for file in (file for pattern in sys.argv[1:] or FORMULAS for file in PACKAGE.glob(pattern)):
        for line, new, source in mutants(file):
            tests = choose(covering[str(file)].get(line, []), seconds)
            status = os.waitstatus_to_exitcode(os.waitpid(start(trial, file, source, tests), 0)[1])
            noticed = status in (pytest.ExitCode.TESTS_FAILED, -signal.SIGALRM)
            caught, total = caught + noticed, total + 1
            if not noticed:
                print(f"Missed {file.relative_to(PACKAGE)}:{line} ({status}): {new}", flush=True)
    print(f"Caught {caught} of {total}")


if __name__ == "__main__":
    main()
