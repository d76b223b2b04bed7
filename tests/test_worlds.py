"""A quick, seeded part of `benchmarks/worlds.py`: each distribution against the true one."""

import importlib.util
from pathlib import Path

import pytest

from laplace_hetero import HeteroscedasticPredictive

FOLDER = Path(__file__).resolve().parent.parent / "benchmarks"


@pytest.fixture
def worlds(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    specification = importlib.util.spec_from_file_location("simulated", FOLDER / "worlds.py")
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    module.ESTIMATOR = {"architectures": [(4,)], "extra_members": True, "max_rounds": 12}
    return module


@pytest.mark.parametrize(
    ("method", "name", "rows"),
    [
        ("network", "log-normal", 600),
        ("network", "two modes", 1200),
        ("network", "hurdle", 1500),
        ("network", "counts", 2000),
        ("network", "spikes", 3000),
        ("network", "shares", 4000),
        ("estimator", "closed", 600),
        ("estimator", "no change", 1000),
        ("estimator", "rare level", 1500),
        ("estimator", "turning skew", 2000),
    ],
)
def test_a_world_is_right(worlds, method, name, rows):
    assert worlds.run(name, method, rows, seed=0, judged_rows=2000)["faults"] == []


def test_the_judge_faults_a_constant_width(worlds):
    class Constant:
        def predict_distribution(self, x):
            mean = worlds.signal(x)[:, None]
            return HeteroscedasticPredictive(mean, 0.135 + 0 * mean, 0 * mean)

    assert worlds.judged(worlds.WORLDS["Gaussian"], Constant(), 2000)["faults"]
