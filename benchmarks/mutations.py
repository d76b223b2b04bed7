"""Change a sign, factor, axis, comparison or name in the package, and see whether tests notice.

    python benchmarks/mutations.py [PATTERN ...] [--sample N] [--budget SECONDS] [--tests PATH ...]

A survey finds the tests that run each line. Each change is then made in memory, in a forked
process, and faces up to `--budget` seconds of those tests. A line gets one sign, factor and axis
where it has room for them, and a change for each of its comparisons and names.

Each test file's survey and each verdict is kept under `--results`, so a stopped run resumes. They
are made again when the package or the tests concerned change.
"""

import argparse
import ast
import hashlib
import json
import os
import random
import signal
import sys
from collections import Counter, defaultdict
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import NamedTuple

import pytest
from sizes import RESULTS
from tables import print_table

ROOT = Path(__file__).resolve().parent.parent
PACKAGE, TESTS = ROOT / "laplace_hetero", ROOT / "tests"
FORMULAS = [
    *("_math/[!m_]*.py", "_math/mixture.py", "_network/per_row.py", "_network/head.py"),
    *(f"_{part}/[!_]*.py" for part in ("structures", "serving", "calibration", "tables")),
    *("_inference/[!_d]*.py", "_training/[!_]*.py", "bayesopt.py", "_lookahead.py"),
    *(f"_host/{name}.py" for name in ("attributes", "base", "likelihood", "matrices")),
    *(f"_evaluation/{name}.py" for name in ("comparison", "conformal", "diagnosis")),
]
QUICK = "not (manual or benchmarks or distributed or registration or new_process or memory_cap)"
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
# `is` and `is not` stay: they guard against None, so their opposites merely crash.
OPPOSITES = {ast.Lt: ast.GtE, ast.Gt: ast.LtE, ast.Eq: ast.NotEq, ast.In: ast.NotIn}
OPPOSITES |= {new: old for old, new in OPPOSITES.items()}
SWAPS = {"full": "kron", "kron": "diag", "diag": "kron", "lowrank": "diag", "gp": "diag"}
SWAPS |= {"all": "last_layer", "last_layer": "all", "subnetwork": "all"}
KINDS = "sign", "factor", "axis", "comparison", "name"
# By the exit status of a trial. Pytest is "interrupted" if a test file fails on import.
VERDICTS = {
    pytest.ExitCode.OK: "Missed",
    pytest.ExitCode.TESTS_FAILED: "Caught",
    pytest.ExitCode.INTERRUPTED: "Caught",
    -signal.SIGALRM: "Timed out",
}
OUTCOMES = "Caught", "Timed out", "Missed", "Not reached", "Crashed"


class Mutant(NamedTuple):
    """A file, with `new` in place of the bytes of `span`."""

    file: Path
    line: int
    statement_line: int
    kind: str
    span: tuple[int, int]
    new: str

    @property
    def name(self) -> str:
        return str(self.file.relative_to(PACKAGE))

    def source(self) -> bytes:
        old, (first, last) = self.file.read_bytes(), self.span
        return old[:first] + f"({self.new})".encode() + old[last:]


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
        case ast.Compare(left, [op, *ops], rights) if type(op) in OPPOSITES:
            yield "comparison", node, text(ast.Compare(left, [OPPOSITES[type(op)](), *ops], rights))
        case ast.Constant(str(name)) if name in SWAPS:
            yield "name", node, repr(SWAPS[name])
    for child in ast.iter_child_nodes(node):
        yield from changes(child)


def mutants(file: Path):
    source = file.read_bytes()
    lines, nodes, seen = source.splitlines(keepends=True), list(ast.walk(ast.parse(source))), set()
    statement_lines = {  # The walk meets inner statements last.
        line: node.lineno
        for node in nodes
        if isinstance(node, ast.stmt)
        for line in range(node.lineno, node.end_lineno + 1)
    }
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    for kind, node, new in (change for function in functions for change in changes(function)):
        line, column = node.lineno, node.col_offset if kind in ("comparison", "name") else None
        if (line, column, kind) not in seen:
            seen.add((line, column, kind))
            first = sum(map(len, lines[: line - 1])) + node.col_offset
            last = sum(map(len, lines[: node.end_lineno - 1])) + node.end_col_offset
            yield Mutant(file, line, statement_lines[line], kind, (first, last), new)


def digest(*parts) -> str:
    """Return a short name for these values, and for the contents of the paths among them."""
    values = [part.read_bytes() if isinstance(part, Path) else part for part in parts]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def in_child(log: Path, work, *args) -> int:
    """Do the work in a child process that prints to `log`, and return its exit status."""
    for name in "laplace", "botorch", "sklearn.utils.estimator_checks", "torch._dynamo":
        import_module(name)  # Once, for all the children.
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        try:
            output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
            for stream in 1, 2:
                os.dup2(output, stream)
            status = int(work(*args))
            sys.stdout.flush()
            os._exit(status)
        except Exception as error:
            print(repr(error), flush=True)
        finally:
            os._exit(99)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def survey(tests: Path, path: Path) -> int:
    """If a file's tests pass, store how long each takes, and which of them run each line."""
    import coverage

    tracer, seconds = coverage.Coverage(None, include=f"{PACKAGE}/*"), {}

    class Plugin:
        def pytest_runtest_setup(self, item):
            tracer.switch_context(item.nodeid)

        def pytest_runtest_logreport(self, report):
            seconds[report.nodeid] = seconds.get(report.nodeid, 0.01) + report.duration

    with tracer.collect():
        status = pytest.main(["-x", "-k", QUICK, str(tests)], [Plugin()])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        return status
    data, numbers = tracer.get_data(), {test: number for number, test in enumerate(seconds)}
    covering = {
        f"{Path(file).relative_to(PACKAGE)}:{line}": [numbers[test] for test in own if test]
        for file in data.measured_files()
        for line, own in data.contexts_by_lineno(file).items()
    }
    (draft := path.with_suffix(".part")).write_text(json.dumps([seconds, covering]))
    draft.replace(path)
    return 0


def surveys(files: list[Path], folder: Path):
    """Return each test's seconds, and the tests of each "file:line"."""
    seconds, covering, log = {}, defaultdict(list), folder / "survey.log"
    for file in files:
        path = folder / f"{file.stem}_{digest(str(file.relative_to(ROOT)), file, QUICK)}.json"
        if not path.exists():
            print(f"Surveying {file.relative_to(ROOT)}", flush=True)
            if in_child(log, survey, file, path):
                sys.exit(f"{file.name} fails without any change. See {log}.")
        times, lines = json.loads(path.read_text())
        seconds, tests = seconds | times, list(times)
        for place, numbers in lines.items():
            covering[place] += [tests[number] for number in numbers]
    return seconds, covering


def choose(tests: list[str], seconds: dict[str, float], budget: float) -> list[str]:
    """Take the cases of all test functions in turn, until the budget is spent."""
    turns, ranked, chosen, spent = Counter(), [], [], 0.0
    for test in sorted(tests, key=lambda test: test.encode()[::-1]):
        turns[function := test.partition("[")[0]] += 1
        ranked.append((turns[function] * seconds[test], test))
    for _, test in sorted(ranked):
        if (spent := spent + seconds[test]) < budget or not chosen:
            chosen.append(test)
    return chosen


def trial(mutant: Mutant, tests: list[str], limit: float) -> int:
    original, source = SourceFileLoader.get_code, mutant.source()
    SourceFileLoader.get_code = lambda self, name: (
        compile(source, self.path, "exec")
        if self.path == str(mutant.file)
        else original(self, name)
    )
    signal.alarm(int(limit))
    return pytest.main(["-x", "--tb=no", "-p", "no:cacheprovider", *tests])


def verdicts(chosen: list[Mutant], files: list[Path], budget: float, results: Path):
    """Yield each mutant's file and outcome, and print those that no test caught."""
    shared = [file for file in TESTS.rglob("*.py") if not file.name.startswith("test_")]
    folder = results / digest(*sorted([*PACKAGE.rglob("*.py"), *shared]))
    folder.mkdir(parents=True, exist_ok=True)
    seconds, covering = surveys(files, folder)
    (kept := folder / "verdicts.jsonl").touch()
    done = {row["key"]: row["verdict"] for row in map(json.loads, kept.read_text().splitlines())}
    for mutant in chosen:
        place = f"{mutant.name}:{mutant.line}"
        tests = covering[place]
        if not tests and mutant.kind == "name":  # A line of constants is never run by itself.
            tests = covering[f"{mutant.name}:{mutant.statement_line}"]
        tests = choose(tests, seconds, budget)
        sources = sorted({ROOT / test.partition("::")[0] for test in tests})
        key = digest(place, mutant.span, mutant.new, tests, *sources)
        if (verdict := done.get(key) if tests else "Not reached") is None:
            limit = 60 + 6 * sum(seconds[test] for test in tests)
            status = in_child(folder / "trial.log", trial, mutant, tests, limit)
            if (verdict := VERDICTS.get(status, "Crashed")) != "Crashed":
                row = {"key": key, "place": place, "new": mutant.new, "verdict": verdict}
                with kept.open("a") as file:
                    print(json.dumps(row), file=file)
        if verdict != "Caught":
            print(f"{verdict} {place} ({mutant.kind}): {mutant.new}", flush=True)
        yield mutant.name, verdict


def report(pairs, columns) -> None:
    """Print how often each file is paired with each column."""
    counts = Counter(pairs)
    names = sorted({name for name, _ in counts})
    rows = [[name, *(counts[name, column] for column in columns)] for name in names]
    rows.append(["All", *(sum(counts[name, column] for name in names) for column in columns)])
    print_table(["File", *columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("patterns", nargs="*", default=FORMULAS, help="files, relative to the package")
    add("--sample", type=int, metavar="N", help="try a random N; a larger N includes a smaller")
    add("--seed", type=int, default=0, help="of the sample")
    add("--budget", type=float, default=15.0, metavar="SECONDS", help="of tests, for each change")
    add("--tests", nargs="+", type=Path, default=[TESTS], metavar="PATH", help="files or folders")
    add("--results", type=Path, default=ROOT / RESULTS / "mutations")
    add("--list", action="store_true", help="count the changes, and run no test")
    args = parser.parse_args()
    if args.sample is not None and args.sample < 1:
        parser.error("--sample must be at least 1.")
    files, tests = set(), set()
    for pattern in args.patterns:
        if not (found := {*PACKAGE.glob(pattern)} & {*PACKAGE.rglob("*.py")}):
            parser.error(f"No Python file in {PACKAGE} matches {pattern}.")
        files |= found
    for path in map(Path.resolve, args.tests):
        found = {path} if path.is_file() else {*path.rglob("test_*.py")}
        if not found or not path.is_relative_to(TESTS):
            parser.error(f"{path} holds no test file of {TESTS}.")
        tests |= found
    chosen = [mutant for file in sorted(files) for mutant in mutants(file)]
    if args.sample:
        random.Random(args.seed).shuffle(chosen)
        chosen = chosen[: args.sample]
    if args.list:
        report(((mutant.name, mutant.kind) for mutant in chosen), KINDS)
        return
    results = args.results.resolve()
    os.chdir(ROOT)
    sys.path.insert(0, str(ROOT))  # This checkout, whichever one is installed.
    report(verdicts(chosen, sorted(tests), args.budget, results), OUTCOMES)


if __name__ == "__main__":
    main()
