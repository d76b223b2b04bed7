"""The README, the manual and the examples run, and the package keeps to its layout."""

import ast
import os
import re
import runpy
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import laplace_hetero

ROOT = Path(__file__).parent.parent
UPSTREAM = ROOT / "contrib" / "upstream" / "README.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), UPSTREAM]
WITH_CODE = [page for page in PAGES if "```" in page.read_text("utf-8")]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


def assert_same_text(printed, shown):
    """Another CPU rounds otherwise, so a percentage or a decimal may be off in its last digit."""
    printed, shown = (re.split(r"(\d+(?=%)|\d+\.\d+)", text) for text in (printed, shown))
    assert printed[::2] == shown[::2]
    for found, expected in zip(printed[1::2], shown[1::2]):
        assert abs(int(found.replace(".", "")) - int(expected.replace(".", ""))) <= 2, printed


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_every_code_block_runs_and_prints_what_is_shown(page, capsys):
    if page == UPSTREAM and version("laplace-torch") != "0.5.1":
        pytest.skip("the page shows faults of laplace-torch 0.5.1, which later releases may fix")
    blocks, names = re.findall(r"```(\w*)\n(.*?)```", page.read_text("utf-8"), re.S), {}
    for language, code in blocks:
        if language == "python":
            capsys.readouterr()
            exec(compile(code, page.name, "exec"), names)
        elif language == "text":
            assert_same_text(capsys.readouterr().out, code)
        else:  # `make` installs and runs these very tests, so it only plans here.
            assert language == "sh"
            assert all(line.startswith("make ") for line in code.splitlines())
            subprocess.run(["sh", "-ec", code.replace("make ", "make -n ")], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("name", "last_row"),
    [
        ("demo", "constant noise"),
        ("rotated_digits", "predicted noise"),
        ("trained_network", "8.0"),
        ("denoiser", "of the pixels"),
        ("molecules", "CRPS"),
        ("drift", "tracker"),
        ("compare_structures", "all         full"),
        ("position_sizing", "laplace_hetero"),
        ("active_learning", "random"),
    ],
)
def test_examples(name, last_row, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--short"])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert last_row in printed and "nan" not in printed
    assert all(Path(file).exists() for file in re.findall("Saved (.*)", printed))


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_the_distributed_example():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", ROOT / "examples" / "distributed.py"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=200)
    assert result.returncode == 0, result.stderr
    first, second = re.findall(r"has 1001, evidence (-\d+\.\d\d)", result.stdout)
    assert first == second


def test_the_manual_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in laplace_hetero.__all__ if name not in page] == []


def test_the_citation_names_this_version():
    assert f"version: {laplace_hetero.__version__}\n" in (ROOT / "CITATION.cff").read_text("utf-8")


def test_imports_point_one_way():
    layers = ["_math", "_structures", "_network", "_serving", "_inference", "_storage"]
    layers += ["_calibration", "_host", "_training", "_evaluation", "_tables"]
    for number, layer in enumerate(layers):
        forbidden = {*layers[number + 1 :], *(["laplace"] if number < 7 else [])}
        for file in (ROOT / "laplace_hetero" / layer).rglob("*.py"):
            nodes = ast.walk(ast.parse(file.read_text("utf-8")))
            modules = {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)}
            assert not {module.split(".")[0] for module in modules} & forbidden, file
