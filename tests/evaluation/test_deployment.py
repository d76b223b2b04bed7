"""After the fit: drift, groups, and inputs unlike any seen."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import close, fitted, mlp, problem
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from laplace_hetero import (
    CalibrationWarning,
    DataWarning,
    ErrorBars,
    HeteroscedasticPredictive,
    add_error_bars,
    check_calibration,
    conformalize,
)
from laplace_hetero._evaluation import conformal as conformal_module
from laplace_hetero._evaluation import online
from laplace_hetero.estimator import HeteroscedasticMLPRegressor


class Known:
    """Predicts the first input, with the true noise, in some unit."""

    def __init__(self, unit=1.0):
        self.unit = unit

    def predict_distribution(self, x):
        x = torch.as_tensor(x)
        return HeteroscedasticPredictive(self.unit * x, self.unit**2 * x.exp(), 0 * x)


def rows(factor, targets=1):
    x = torch.randn(len(factor), targets).double()
    return x, x + factor.view(len(x), -1) * (x / 2).exp() * torch.randn_like(x)


def tracker_for(targets=1, level=0.9, unit=1.0):
    x, y = rows(torch.ones(200), targets)
    return conformalize(Known(unit), [(x, unit * y)]).online(level)


def followed(tracker, x, y, delay, size=1):
    pairs, inside = list(zip(x.split(size), y.split(size))), []
    for now, (own, labels) in enumerate(pairs):
        lower, upper = tracker.interval(own)
        assert (lower < upper).all() and (upper - lower).isfinite().all()
        inside.append((lower <= labels) & (labels <= upper))
        if now >= delay:
            tracker.update(*pairs[now - delay])
    return torch.cat(inside).double()


def test_the_tracker_follows_noise_that_triples_and_then_halves():
    factor = torch.tensor([1, 3, 0.5]).repeat_interleave(800)
    x, y = rows(torch.stack([factor, torch.ones(2400)], 1), 2)
    inside = followed(tracker := tracker_for(2), x, y, 5)
    assert (inside.mean(0) - 0.9).abs().max() < 0.015
    assert (inside.unfold(0, 300, 1).mean(-1) - 0.9).abs().max() < 0.07
    assert tracker.coverage == pytest.approx(inside[:-5].mean())
    assert tracker.multiplier.tolist() == pytest.approx([0.5, 1], rel=0.35)


@pytest.mark.parametrize(("size", "delay", "level"), [(1, 12, 0.9), (40, 2, 0.8), (500, 0, 0.95)])
def test_late_labels_that_move_together_batches_and_gaps(size, delay, level):
    count = {1: 1500, 40: 8000, 500: 30_000}[size]
    x, z = rows(torch.ones(count))[0], torch.randn(count + 11).double()
    y = x + 4 * (x / 2).exp() * z.unfold(0, 12, 1).sum(1, True) / 12**0.5
    gaps = torch.rand(count, 1) < 0.3
    tracker = tracker_for(level=level)
    inside = followed(tracker, x, y.masked_fill(gaps, torch.nan), delay, size)
    assert inside[~gaps].mean() == pytest.approx(level, abs=0.025)


def test_units_wild_labels_failures_and_resuming(monkeypatch):
    monkeypatch.setattr(online, "_LEAST_PENDING", 1024)
    x, y = rows(2 * torch.ones(60))
    trackers = [(torch.manual_seed(0), tracker_for(unit=unit))[1] for unit in (1, 1e-9)]
    for tracker, unit in zip(trackers, (1, 1e-9)):
        followed(tracker, x, unit * y, 2)
    tracker, before = trackers[0], trackers[0].multiplier
    close(trackers[1].multiplier, before)
    for labels in y[:3].repeat(1, 2), y[:2], y[:3] / 0:
        with pytest.raises(ValueError):
            tracker.update(x[:3], labels)
    tracker.update(x[:3], y[:3] * torch.nan)
    close(tracker.multiplier, before, 0)
    tracker.update(x[:1], y[:1] + 1e30)
    assert before < tracker.multiplier < 1.15 * before
    torch.save(tracker.state_dict(), file := io.BytesIO())
    trackers[1] = (torch.manual_seed(0), tracker_for())[1]
    trackers[1].load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for twin in trackers[1], pickle.loads(pickle.dumps(tracker)), tracker:
        twin.update(x[-2:], y[-2:])
        close((twin.multiplier, twin.coverage), (trackers[1].multiplier, trackers[1].coverage))
    with pytest.raises(ValueError, match="same level"):
        tracker_for(level=0.8).load_state_dict(tracker.state_dict())
    sizes = []
    for _ in range(2):
        followed(tracker, *rows(torch.ones(3000)), 0, 250)
        sizes.append(len(pickle.dumps(tracker.state_dict())))
    assert sizes[1] < sizes[0] + 100


def site(x):
    return (x[:, 0] > 1).long()


def at_sites(count):
    x, y = rows(torch.ones(count))
    return x, x + (y - x) * (1 + 1.2 * site(x)[:, None])


def test_each_group_gets_its_own_coverage_and_the_check_names_the_one_that_is_off():
    known, (x, y) = at_sites(4000), at_sites(20_000)

    def coverages(conformal):
        lower, upper = conformal.interval(x)
        return [float(((lower <= y) & (y <= upper))[site(x) == s].double().mean()) for s in (0, 1)]

    assert coverages(conformalize(Known(), [known])) == pytest.approx([0.95, 0.64], abs=0.03)
    grouped = pickle.loads(pickle.dumps(conformalize(Known(), [known], by=site)))
    assert coverages(grouped) == pytest.approx([0.9, 0.9], abs=0.025)
    close(grouped.online().interval(x), grouped.interval(x))
    report = check_calibration(Known(), [known], by=site)
    assert [r["name"] for r in report.rows if r["group"] == "group" and r["flagged"]] == ["1"]
    assert "group 1 covers" in report.verdict and "by=" in report.verdict
    with pytest.raises(ValueError, match="one group for each"):
        conformalize(Known(), [known], by=lambda x: x[:5])


@pytest.mark.filterwarnings("ignore:The evidence had not settled", "ignore:The conformal 90%")
def test_a_column_names_the_groups_and_new_or_small_ones_get_the_widest():
    random = np.random.default_rng(0)
    X = pd.DataFrame({"x": random.normal(size=400), "site": random.choice(["a", "b"], 400)})
    y = (X.x + random.normal(size=400)).to_numpy()
    estimator = HeteroscedasticMLPRegressor([(2,)], max_rounds=2, random_state=0).fit(X[["x"]], y)

    class OnOneColumn:
        def predict_distribution(self, X):
            return estimator.predict_distribution(X[["x"]])

    X.loc[:2, "site"], y = "tiny", y + (X.site == "b") * 2 * random.normal(size=400)
    conformal = conformalize(OnOneColumn(), [(X, y)], by="site")
    query = pd.DataFrame({"x": 0.0, "site": ["a", "b", "tiny", "new"]})
    with pytest.warns(DataWarning, match=r"\['tiny', 'new'\] are new, or have too few"):
        quiet, noisy, *others = conformal.interval(query)[1].flatten().tolist()
    assert quiet < 0.7 * noisy and others == [noisy, noisy]
    tracker = conformal.online()
    tracker.update(X[5:9], pd.Series([9.0, None, 9.0, 9.0]))
    assert "0.0% of 3 labels" in repr(tracker)
    with pytest.raises(ValueError, match="no column or entry 'town'"):
        check_calibration(OnOneColumn(), [(X, y)], by="town")


def test_exact_values_do_not_narrow_the_conformal_intervals_of_others():
    model, x = nn.Sequential(nn.Linear(1, 1), nn.ReLU()), torch.randn(3000, 1)
    model[0].load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    y = x.relu() + (x > 0) * 0.1 * torch.randn_like(x)
    bars = add_error_bars(model, None, [(x[:500], y[:500])])
    lower, upper = conformalize(bars, [(x[500:1500], y[500:1500])]).interval(x)
    assert ((lower <= y) & (y <= upper))[x > 0].float().mean() == pytest.approx(0.9, abs=0.03)
    assert check_calibration(bars, [(x[1500:], y[1500:])]).rows[2]["coverage"] < 0.94


@pytest.mark.parametrize("kind", ["pooled", "per pixel", "no training rows"])
def test_unusual_images_get_small_p_values_and_usual_ones_uniform_ones(kind):
    ending = [nn.Conv2d(4, 1, 1)] if kind == "per pixel" else [nn.Flatten(), nn.Linear(64, 1)]
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), *ending)
    x = torch.rand(2800, 1, 6, 6) ** 3
    y = model(x).detach() + 0.1 * torch.randn_like(model(x))
    train = None if kind == "no training rows" else [(x[:300], y[:300])]
    bars, x = add_error_bars(model, train, [(x[300:1800], y[300:1800])]), x[1800:]
    p = bars.ood_p_value(x)
    assert p.shape == (1000,) and (p < 0.05).float().mean() < 0.08 and 0.43 < p.mean() < 0.57
    for odd in 0 * x, 1 - x, 255 * x:
        assert (bars.ood_p_value(odd) < 0.05).float().mean() > 0.95
    loaded = ErrorBars.from_state_dict(model, bars.state_dict())
    assert (loaded.to(torch.float64).ood_p_value([(x.double(),)]) - p).abs().max() < 0.02


def test_the_p_value_keeps_no_row_and_needs_validation_rows():
    model, x = mlp(5), torch.randn(100, 5)
    bars = add_error_bars(model, [(x[:50], x[:50, :1])], [(x[50:], x[50:, :1])])
    stored = pickle.dumps(bars.state_dict())
    assert all(row.numpy().tobytes() not in stored for row in (*x, *x.double()))
    ranks = (bars.ood_p_value(x[50:]) * 51).round().sort().values
    assert ranks.tolist() == list(range(2, 52)) and bars.ood_p_value(99 * x[:1]) == 1 / 51
    model, x, y = problem()
    with pytest.raises(ValueError, match="add_error_bars"):
        fitted(model, x, y).condition(x, y).ood_p_value(x)


@pytest.mark.parametrize("delay", [10, 30])
def test_very_late_labels_do_not_make_the_tracker_swing(delay):
    x, y = rows(torch.tensor([1.0, 3.0]).repeat_interleave(6000))
    inside = followed(tracker := tracker_for(), x, y, delay, 30)
    windows = inside.view(-1, 300).mean(1)
    assert (windows[:20] - 0.9).abs().max() < 0.1 and windows[24:].min() > 0.8
    assert 2.2 < tracker.multiplier < 4.5


def test_the_trackers_coverage_is_true_for_many_rows_and_late_labels():
    x, y = rows(torch.tensor([1.0, 3.0]).repeat_interleave(5000))
    inside = followed(tracker := tracker_for(), x, y, 3, 500)
    assert tracker.coverage == pytest.approx(float(inside[: -3 * 500].mean()), abs=0.002)


def test_labels_of_forgotten_rows_do_not_count_in_the_coverage(monkeypatch):
    monkeypatch.setattr(online, "_MOST_PENDING_VALUES", 100)
    (x, y), tracker = rows(torch.ones(300)), tracker_for()
    lower, upper = tracker.interval(x)
    tracker.update(x, y)
    # An earlier row can pass for a remembered one if it has nearly the same prediction.
    assert 100 <= tracker.state_dict()["seen"] < 105
    assert abs(tracker.coverage - ((lower <= y) & (y <= upper))[-100:].float().mean()) < 0.02


def test_the_work_for_labels_with_gaps_is_linear_in_the_rows():
    def multiplications(count):
        scores = torch.randn(count, 4).abs().masked_fill(torch.rand(count, 4) < 0.2, torch.nan)
        with FlopCounterMode(display=False) as counter:
            largest = conformal_module._largest_scores(scores)
        # 90% of the largest of four absolute normal scores lie below 2.23.
        assert largest.quantile(0.9) == pytest.approx(2.23, abs=0.08)
        return counter.get_total_flops()

    assert 0 < multiplications(20_000) < 11 * multiplications(2000)


def test_labels_may_be_lists():
    x, y = torch.randn(100, 1), torch.randn(100, 1)
    conformal = conformalize(add_error_bars(nn.Linear(1, 1), None, [(x, y)]), [(x, y)])
    first, second = conformal.online(), conformal.online()
    first.update(x, y)
    second.update(x, y.tolist())
    close(first.multiplier, second.multiplier, 1e-6)


def test_draws_of_larger_images_than_seen_get_a_warning():
    x, model = torch.randn(30, 1, 4, 4), nn.Conv2d(1, 1, 1)
    bars = add_error_bars(model, None, [(x, torch.randn_like(x))])
    with pytest.warns(CalibrationWarning, match="larger than the validation rows"):
        bars.predict_distribution(torch.randn(1, 1, 8, 8)).sample()
