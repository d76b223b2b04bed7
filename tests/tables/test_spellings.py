"""Columns as people type them, frames of other libraries, and the caller's settings."""

import pickle
import warnings
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
import torch
from helpers import close
from sklearn.model_selection import cross_validate

from laplace_hetero import DataWarning, conformalize
from laplace_hetero._tables.columns import Columns, as_table
from laplace_hetero.estimator import HeteroscedasticMLPRegressor, crps_scorer

pytestmark = [
    pytest.mark.filterwarnings("ignore:The evidence had not settled"),
    pytest.mark.filterwarnings("error::laplace_hetero.DataWarning"),
]
RANDOM = np.random.default_rng(0)
DAYS = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(RANDOM.integers(60, size=200), "D"))
NUMBERS = pd.Series(RANDOM.integers(90, 160, 200) / 10)
TOWNS = pd.Series(RANDOM.choice(["York", "New Ayr", *"abcdefgh"], 200))
TABLE = pd.DataFrame({"day": DAYS, "size": NUMBERS, "town": TOWNS})
Y = pd.DataFrame({"a": NUMBERS + RANDOM.normal(size=200), "b": 50 + RANDOM.normal(size=200)})


def read(values, later=None):
    columns = Columns(table := pd.DataFrame({"it": values}))
    first = columns.learn(table)
    return first if later is None else columns.read(pd.DataFrame({"it": later}))


def small(**options):
    return HeteroscedasticMLPRegressor([(4,)], max_rounds=1, random_state=0, **options)


@pytest.fixture(scope="module")
def fitted():
    with warnings.catch_warnings(action="ignore"):
        return small(extra_members=True).fit(TABLE, Y)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        *(
            (DAYS.dt.strftime(form), "dates.*dayfirst=")
            for form in ("%d/%m/%Y", "%d.%m.%y", "%b %d, %Y", "%d-%b-%Y", "%m/%d/%Y 10:15")
        ),
        (DAYS.dt.strftime("%Y%m%d").astype(int), "dates.*format="),
        (DAYS.dt.strftime("%Y%m%d").astype(float).mask(NUMBERS < 10), "dates.*format="),
        (DAYS.dt.strftime("2023-W%d"), "weeks"),
        (DAYS.dt.strftime("20%dQ1"), "quarters"),
        ((DAYS - DAYS.min()).map(str), "durations.*to_timedelta"),
        (DAYS.dt.strftime("08:%d"), "times.*format="),
        (NUMBERS.astype(str).str.replace(".", ","), "separators.*decimal="),
        (NUMBERS.map("1.2{:05.2f}".format).str.replace(r"\.(..)$", r",\1", regex=True), "decimal="),
        (NUMBERS.map("{} kg".format), "unit.*to_numeric"),
        (NUMBERS.map("EUR {}".format), "unit.*to_numeric"),
        (TOWNS.mask(NUMBERS > 15, "york "), "'York' and 'york '.*strip"),
    ],
)
def test_another_spelling_is_named_with_what_parses_it(values, message):
    with pytest.warns(DataWarning, match=f"'it'.*{message}"):
        read(values)


@pytest.mark.parametrize(("clean", "mark", "rows"), [(NUMBERS, "?", 60), (DAYS, "unknown", 1)])
def test_marks_for_a_gap_are_gaps(clean, mark, rows):
    gap = np.arange(200) < rows
    with pytest.warns(DataWarning, match="'it'.*na_values="):
        close(
            np.nan_to_num(read(clean.astype(str).mask(gap, mark))),
            np.nan_to_num(read(clean.mask(gap))),
        )


def test_what_differs_only_in_case_spaces_or_type_is_the_same():
    close(read(DAYS.astype(str) + " "), read(DAYS))
    close(read(TOWNS, " " + TOWNS.str.upper().str.replace(" ", "  ")), read(TOWNS))
    codes = NUMBERS.astype(int) - 9
    padded, flags = codes.map("{:02}".format).astype("category"), (codes > 2).astype("category")
    for known, later in (padded, codes), (padded, 1.0 * codes), (flags, flags.astype(str)):
        close(read(known, later), read(known))
    assert np.isnan(read(pd.Categorical(["ab", "AB", "c"]), ["Ab"])).all()


@pytest.mark.parametrize(
    ("known", "later"),
    [
        (NUMBERS / 100, NUMBERS.map("{}%".format)[:1]),
        (NUMBERS * 100, ["1.800"]),
        (NUMBERS * 100, [950, 1.8]),
        (NUMBERS, NUMBERS[:1] * 1000),
        (NUMBERS, NUMBERS * 2.54),
        (NUMBERS - 12, (NUMBERS - 12) / 100),
    ],
)
def test_another_scale_is_named(known, later):
    with pytest.warns(DataWarning, match="'it'.*thousands="):
        read(known, later)


def test_ordinary_columns_get_no_warning():
    random = np.random.default_rng(0)
    for draw in random.normal, random.lognormal, random.uniform, random.poisson:
        read(draw(size=300), draw(size=3000))
    read(TOWNS + NUMBERS.astype(int).astype(str))


def test_other_dates_at_predict_are_refused_with_a_remedy():
    with pytest.raises(ValueError, match=r"'it'.*dayfirst="):
        read(DAYS, DAYS.dt.strftime("%d/%m/%Y"))
    with pytest.raises(ValueError, match=r"'it'.*to_timedelta"):
        read(DAYS - DAYS[0], NUMBERS)


def test_dates_beyond_the_range_of_nanoseconds():
    days = read(np.array(["1500-03-01", "2500-03-01"], "datetime64[s]"))[:, 0]
    assert days.tolist() == [(date(year, 3, 1) - date(1970, 1, 1)).days for year in (1500, 2500)]


def test_a_zone_of_pytz_is_stored_without_it():
    zone = pytest.importorskip("pytz").timezone("Europe/Paris")
    assert b"pytz" not in pickle.dumps(Columns(pd.DataFrame({"it": DAYS.dt.tz_localize(zone)})))


def test_rows_as_lists_keep_their_numbers():
    frame = TABLE[["size", "town"]].assign(size=NUMBERS.mask(NUMBERS > 15))
    table = as_table(frame.to_numpy().tolist())
    close(np.nan_to_num(Columns(table).read(table)), np.nan_to_num(Columns(frame).read(frame)))


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.table])
def test_frames_of_polars_and_arrow(fitted, convert):
    X, y = convert(TABLE.astype({"day": "datetime64[ms]"})), convert(Y[["b", "a"]])
    other = small(extra_members=True).fit(X, convert(Y))
    close(other.predict(convert(TABLE.astype({"day": "datetime64[us]"}))), fitted.predict(TABLE))
    assert other.score(X, y) == fitted.score(TABLE, Y[["b", "a"]]) == fitted.score(TABLE, Y)
    assert crps_scorer(other, X, y) == crps_scorer(fitted, TABLE, Y)
    close(conformalize(other, [(X, y)]).scores, conformalize(fitted, [(TABLE, Y)]).scores)


def test_the_callers_settings_do_not_reach_the_estimator(fitted):
    expected = fitted.predict_quantiles(TABLE), crps_scorer(fitted, TABLE, Y)
    torch.set_default_device("meta")
    try:
        with sklearn.config_context(transform_output="pandas"):
            other = small(extra_members=True, n_jobs=2).fit(TABLE, Y)
            other = pickle.loads(pickle.dumps(other))
            actual = other.predict_quantiles(TABLE), crps_scorer(other, TABLE, Y)
            other.predict_interval(TABLE)
    finally:
        torch.set_default_device(None)
    close(actual, expected)


def test_the_scorer_gets_its_weights_under_metadata_routing():
    weight, train, test = 1.0 * (NUMBERS > 13), np.arange(100), np.arange(100, 200)
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = small().set_fit_request(sample_weight=False)
        options = {"scoring": crps_scorer, "cv": [(train, test)], "return_estimator": True}
        result = cross_validate(estimator, TABLE, Y, params={"sample_weight": weight}, **options)
    expected = crps_scorer(result["estimator"][0], TABLE[100:], Y[100:], weight[100:])
    assert result["test_score"][0] == expected


def test_a_target_that_is_text_is_named():
    with pytest.raises(ValueError, match=r"'a' holds '1,5' in row 3.*decimal="):
        small().fit(TABLE, Y.a.astype(str).mask(Y.index == 3, "1,5"))


def test_durations_and_dates_in_other_units_are_noticed():
    minutes = pd.to_timedelta(NUMBERS, "m")
    with pytest.raises(ValueError, match=r"'it'.*to_timedelta"):
        read(minutes, NUMBERS.astype(str))
    with pytest.warns(DataWarning, match="'it' seems to be on another scale"):
        read(minutes, 60 * minutes)
    with pytest.warns(DataWarning, match=r"'it'.*nanoseconds"):
        read(DAYS, pd.to_datetime(DAYS.dt.strftime("%Y%m%d").astype(int)))


def test_gaps_as_text_are_gaps_and_codes_for_labels_are_noticed():
    towns = TOWNS.mask(NUMBERS < 10)
    for mark in "", "nan":
        assert (read(towns, towns.fillna(mark)) == read(towns)).all()
    with pytest.warns(DataWarning, match="none of its categories"):
        read(towns, [3])


def test_the_weekday_is_that_of_the_calendar():
    assert (read(DAYS)[:, 1] == DAYS.dt.weekday).all()
