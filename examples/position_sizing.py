"""Size a position in the S&P 500 from predicted volatility, beside a constant size and GARCH.

The prices are the daily closes of 1999 to 2018 that the `arch` package ships. Every model is fitted
on the days before 2010 alone, and each later day is predicted from the days before it. The aim is
a steady risk of 10% a year. Nothing here measures or promises a profit.
"""

import argparse

import numpy as np
import pandas as pd
from arch import arch_model
from arch.data import sp500
from scipy.stats import norm

from laplace_hetero.estimator import HeteroscedasticMLPRegressor

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--short", action="store_true", help="train briefly")
args = parser.parse_args()
CUT, TARGET, DAYS = pd.Timestamp("2010-01-01"), 10.0, 252

returns = 100 * sp500.load()["Adj Close"].pct_change().dropna()
past = returns.shift(1)  # Row t holds what was known at the close of day t - 1.
features = pd.DataFrame(
    {f"volatility {span}": np.log(past.pow(2).ewm(span=span).mean()) for span in (5, 20, 60)}
    | {f"trend {span}": past.ewm(span=span).mean() for span in (5, 20)}
).iloc[60:]
returns = returns.iloc[60:]
before = returns.index < CUT
train, test = returns[before], returns[~before]

estimator = HeteroscedasticMLPRegressor(max_rounds=1 if args.short else 60, random_state=0)
ours = estimator.fit(features[before], train).predict_distribution(features[~before])

# A GARCH forecast made on one day is for the next.
garch = arch_model(returns).fit(last_obs=CUT, disp="off")
garch_std = garch.forecast(start=train.index[-1]).variance["h.1"].shift(1)[test.index] ** 0.5

forecasts = {
    "constant": (train.std(), norm.logpdf(test, train.mean(), train.std())),
    "GARCH(1, 1)": (garch_std, norm.logpdf(test, garch.params["mu"], garch_std)),
    "laplace_hetero": (ours.stddev.numpy()[:, 0], ours.log_prob(test).numpy()),
}
print(f"{len(test):,} days from 2010 to 2018; the target risk is {TARGET:.0f}% a year\n")
print(f"{'':15} log-likelihood   realized risk   by quarter: std   lowest   highest")
for name, (std, log_prob) in forecasts.items():
    yearly = test * TARGET / std  # Each day's return on the position, scaled to a year's risk.
    quarters = yearly.groupby(yearly.index.to_period("Q")).std()
    print(
        f"{name:15} {log_prob.mean():14.3f} {yearly.std():14.1f}% {quarters.std():16.1f}% "
        f"{quarters.min():7.1f}% {quarters.max():8.1f}%"
    )
