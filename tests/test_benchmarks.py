"""Every script in `benchmarks/` runs at the tiny size of `benchmarks/sizes.py`, and prints a table.

A script is a file that has a `__main__` block, or whose docstring gives its command. If that
command names `DATA_DIR`, the script gets a folder of made-up tables.
"""

import gc
import re
import runpy
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

FOLDER = Path(__file__).resolve().parent.parent / "benchmarks"
SOURCES = {file.stem: file.read_text() for file in sorted(FOLDER.glob("*.py"))}
SCRIPTS = [
    name
    for name, source in SOURCES.items()
    if f"python benchmarks/{name}.py" in source or "__main__" in source
]
ARGUMENTS = {
    "ablation": ["--mechanisms", "logarithm of the target"],
    "mutations": ["--list"],
    "uci": ["--methods", "estimator", "paper"],
}
TABLE = re.compile(r"^\|.+\|\n(\| *:?-+:? *)+\|\n\|.*\d.*\|$", re.MULTILINE)
ROWS, TEST_ROWS, SPLITS = 160, 20, 5
WIDTHS = dict.fromkeys(["yacht", "boston", "energy", "concrete", "wine", "power", "kin8nm"], 3)
WIDTHS["naval"] = 16


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Return a folder in the layout of `benchmarks/tables.py`."""
    root, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for name, width in WIDTHS.items():
        (root / name).mkdir()
        x = random.normal(size=(ROWS, width))
        y = x[:, 0] + 0.3 * np.exp(x[:, 1] / 2) * random.normal(size=ROWS)
        np.savetxt(root / name / "data.txt", np.column_stack([x, y]))
        indices = {"features": range(width), "target": [width]}
        for split in range(SPLITS):
            test, train = np.split(random.permutation(ROWS), [TEST_ROWS])
            indices |= {f"train_{split}": train, f"test_{split}": test}
        for part, values in indices.items():
            np.savetxt(root / name / f"index_{part}.txt", values, fmt="%d")
    return root


@pytest.fixture
def tiny(monkeypatch, tmp_path):
    """Let a script run in an empty folder, and undo what it does to the process."""
    monkeypatch.setenv("TINY_BENCHMARKS", "1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(FOLDER)
    dtype, threads = torch.get_default_dtype(), torch.get_num_threads()
    validates = torch.distributions.Distribution._validate_args
    hidden = {name: sys.modules.pop(name) for name in SOURCES if name in sys.modules}
    gc.freeze()  # Each measurement of memory collects first, which is slow on a large heap.
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Barely trained models earn many warnings.
        yield
    gc.unfreeze()
    torch.set_default_dtype(dtype)
    torch.set_num_threads(threads)
    torch.distributions.Distribution.set_default_validate_args(validates)
    for name in SOURCES:
        sys.modules.pop(name, None)
    sys.modules.update(hidden)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_benchmark_prints_its_table(name, data, tiny, monkeypatch, capsys):
    source, file = SOURCES[name], str(FOLDER / f"{name}.py")
    if sys.platform != "linux" and "extra_megabytes" in source:
        pytest.skip("Memory is read from /proc.")
    has_tiny_size = name in ARGUMENTS or re.search(r"^(from|import) sizes\b", source, re.MULTILINE)
    assert has_tiny_size, f"{name}.py would run at full size. See benchmarks/sizes.py."
    folder = [str(data)] if re.search(rf"benchmarks/{name}\.py.* DATA_DIR", source) else []
    monkeypatch.setattr(sys, "argv", [file, *folder, *ARGUMENTS.get(name, [])])
    runpy.run_path(file, run_name="__main__")
    assert TABLE.search(capsys.readouterr().out)
