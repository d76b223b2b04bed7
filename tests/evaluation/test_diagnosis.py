"""`check_calibration`: its figures, its false alarms and its verdicts."""

import re

import pytest
import torch
from helpers import mlp
from torch import nn

from laplace_hetero import (
    HeteroscedasticPredictive,
    add_error_bars,
    check_calibration,
    conformalize,
)


class Truth:
    def __init__(self, factor=1.0):
        self.factor = factor

    def predict_distribution(self, x):
        x = torch.as_tensor(x)
        return HeteroscedasticPredictive(0 * x, self.factor * x.exp(), 0 * x)


def test_a_calibrated_predictor_is_seldom_flagged():
    flagged = 0
    for rows in [30, 100, 1000] * 100:
        x = torch.randn(rows, 2).double()
        y = (x / 2).exp() * (0.8 * torch.randn(rows, 1) + 0.6 * torch.randn(rows, 2))
        flagged += not check_calibration(Truth(), [(x, y)]).calibrated
    assert flagged <= 15


@pytest.mark.parametrize("own_noise", [0.05, 0.4])
def test_values_that_miss_together_raise_no_false_alarms(own_noise):
    flagged = 0
    for rows in [50, 100] * 50:
        x = torch.randn(rows, 1, 1).double().expand(-1, 10, -1)
        z = (1 - own_noise**2) ** 0.5 * torch.randn(rows, 1, 1) + own_noise * torch.randn(x.shape)
        flagged += not check_calibration(Truth(), [(x, (x / 2).exp() * z)]).calibrated
    assert flagged <= 5
    assert not check_calibration(Truth(0.3), [(x, (x / 2).exp() * z)]).calibrated


def test_the_reports_figures():
    class Shifted:
        def predict_distribution(self, x):
            return HeteroscedasticPredictive(x, x.exp(), 0 * x)

    # Both targets are the same, and every tenth row misses, as do all of the noisiest hundred.
    x = torch.linspace(-1, 1, 1000).double().unsqueeze(1).repeat(1, 2)
    missed = (torch.arange(1000) % 10 == 0) | (torch.arange(1000) >= 900)
    error = 3 * (x / 2).exp() * missed.unsqueeze(1)
    report = check_calibration(Shifted(), [(x, x + error)])
    rows = report.to_dataframe().query("level == 0.9")
    assert list(rows.name) == ["90%", "1", "2", "3", "4", "5", "0", "1"]
    assert list(rows.coverage) == pytest.approx([0.81, 0.9, 0.9, 0.9, 0.9, 0.45, 0.81, 0.81])
    assert list(rows.n) == [2000, 400, 400, 400, 400, 400, 1000, 1000]
    independent = [1000, 200, 200, 200, 200, 200, 1000, 1000]
    assert list(rows.standard_error) == pytest.approx([0.3 / n**0.5 for n in independent])
    assert list(rows.flagged) == [True, False, False, False, False, True, True, True]
    constant = torch.distributions.Normal(0, error.square().mean().sqrt()).log_prob(error)
    assert report.baseline["log_likelihood"] == pytest.approx(constant.mean())


def test_the_report_names_each_fault_and_its_remedy():
    x = torch.randn(4000, 2).double()
    y = (x / 2).exp() * torch.randn_like(x)
    report = check_calibration(Truth(), [(x, y)])
    main = report.to_dataframe().query("group == 'level' and level == 0.9").iloc[0]
    assert main.coverage == pytest.approx(((y / (x / 2).exp()).abs() < 1.644854).double().mean())
    assert main.standard_error == pytest.approx((0.09 / 8000) ** 0.5, rel=0.05)
    constant = torch.distributions.Normal(0, y.square().mean(0).sqrt()).log_prob(y).mean()
    assert report.baseline["log_likelihood"] == pytest.approx(constant)
    assert report.calibrated and "No fault" in str(report)
    for predictor, targets, message in [
        (Truth(0.4), y, "too narrow.*add_error_bars"),
        (Truth(3.0), y, "too wide"),
        (Truth(), 1.645 / 0.9 * (x / 2).exp() * (2 * torch.rand_like(x) - 1), "tails"),
        (Truth(), y * torch.tensor([0.8, 1.17]), "Target 0|tails"),
    ]:
        report = check_calibration(predictor, [(x, targets)])
        assert not report.calibrated and re.search(message, report.verdict)
    with pytest.warns(RuntimeWarning, match="badly calibrated"):
        conformalize(Truth(0.2), [(x, y)])


def test_many_rows_do_not_make_a_fault_of_a_trifle():
    x = torch.randn(200_000, 1).double()
    y = (x / 2).exp() * torch.randn_like(x) * (1 + 3 * (torch.rand_like(x) < 0.006))
    report = check_calibration(Truth(), [(x, y)])
    assert report.rows[4]["coverage"] < 0.9875 and report.calibrated


def test_each_sides_misses_are_reported_and_a_remedy_is_not_repeated():
    x = torch.randn(5000, 1).double()
    skewed = torch.distributions.Gamma(3.0, 3**0.5).sample((5000, 1)) - 3**0.5
    report = check_calibration(Truth(), [(x, (x / 2).exp() * skewed)])
    sides = [1 - row["coverage"] for row in report.rows if row["group"] == "side"]
    assert sides == pytest.approx(
        [int((side * skewed > 1.644854).sum()) / 5000 for side in (-1, 1)]
    )
    assert not report.calibrated and all(r["flagged"] for r in report.rows if r["group"] == "side")

    model, x = mlp(), x.float()
    mean = model(x).detach()
    bars = add_error_bars(model, None, [(x[:500], mean[:500] + torch.randn(500, 1))])
    for errors in skewed, 2 * torch.randn(5000, 1):
        report = check_calibration(bars, [(x, mean + errors)])
        assert not report.calibrated and "add_error_bars" not in report.verdict


def test_totals_are_checked():
    model, x = mlp(), torch.randn(900, 12, 1)
    mean = model(x).detach()
    apart, together = torch.randn_like(x), 0.8 * torch.randn(900, 1, 1) + 0.6 * torch.randn_like(x)
    bars = add_error_bars(model, None, [(x[:300], (mean + apart)[:300])])
    right, wrong = (
        check_calibration(bars, [(x[300:], (mean + e)[300:])]) for e in (apart, together)
    )
    assert abs(right.rows[-1]["coverage"] - 0.9) < 0.05 and not right.rows[-1]["flagged"]
    assert wrong.rows[-1]["coverage"] < 0.55 and "totals" in wrong.verdict
    independent = check_calibration(Truth(), [(0 * x, together)])
    assert "drawn independently" in independent.verdict


def test_labels_that_only_may_equal_the_output_count_towards_the_coverage():
    model, x = nn.Linear(2, 1), torch.randn(5000, 2)
    y = model(x).detach() + torch.randn(5000, 1) * (torch.rand(5000, 1) < 0.4)
    bars = add_error_bars(model, None, [(x[:3000], y[:3000])])
    report = check_calibration(bars, [(x[3000:], y[3000:])])
    assert "too narrow" not in report.verdict
