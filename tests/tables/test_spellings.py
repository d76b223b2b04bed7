"""Columns as people type them, frames of other libraries, and the caller's settings."""

import io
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
    table = pd.DataFrame({"it": values})
    columns = Columns(table)
    first = columns.learn(table)
    return first if later is None else columns.read(pd.DataFrame({"it": later}))


def small(**options):
    return HeteroscedasticMLPRegressor([(4,)], max_rounds=1, random_state=0, **options)


@pytest.fixture(scope="module")
def fitted():
    with warnings.catch_warnings(action="ignore"):
        return small(extra_members=True).fit(TABLE, Y)


LARGE = (NUMBERS * 100).round() + RANDOM.integers(10, size=200)
TIMES = DAYS + pd.to_timedelta(RANDOM.integers(24 * 60, size=200), "m")
MINUTES = pd.Series(np.arange(200) % 63)
EARLY = pd.to_datetime({"year": 2024, "month": DAYS.dt.day % 12 + 1, "day": DAYS.dt.weekday + 1})


def european(numbers, form):
    return numbers.map(form.format).str.translate({ord(","): ".", ord("."): ","})


def assert_same(first, second):
    np.testing.assert_allclose(first, second, 1e-12, 1e-8)


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        *(
            (DAYS, DAYS.dt.strftime(form))
            for form in (
                "%d/%m/%Y",
                "%m/%d/%y",
                "%d.%m.%y",
                "%y-%m-%d",
                "%b %d, %Y",
                "%d-%b-%y",
                "%A, %d %B %Y",
            )
        ),
        *((TIMES, TIMES.dt.strftime(form)) for form in ("%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M:%S %p")),
        (DAYS, DAYS.dt.strftime("%Y%m%d").astype(int)),
        (DAYS.mask(NUMBERS < 10), DAYS.dt.strftime("%Y%m%d").astype(float).mask(NUMBERS < 10)),
        (DAYS - pd.to_timedelta(DAYS.dt.weekday, "D"), DAYS.dt.strftime("%G-W%V")),
        (EARLY.dt.to_period("Q"), EARLY.dt.to_period("Q").astype(str)),
        (TIMES - DAYS[0], (TIMES - DAYS[0]).map(str)),
        (TIMES - DAYS, TIMES.dt.strftime("%H:%M")),
        (TIMES - DAYS, TIMES.dt.strftime("%I:%M %p")),
        (TIMES - DAYS, TIMES.dt.strftime("%Hh %Mm").str.removeprefix("00h ")),
        (TIMES - DAYS, TIMES.dt.strftime("%H hours %M min")),
        (
            pd.to_timedelta(MINUTES, "m"),
            MINUTES.map(lambda n: f"1h {n - 60}m" if n > 59 else f"{n}m"),
        ),
        (NUMBERS, european(NUMBERS, "{}")),
        (DAYS.dt.day, DAYS.dt.day.map(lambda count: f"{count} year" + "s" * (count > 1))),
        (LARGE + 0.5, european(LARGE + 0.5, "{:,.2f} €")),
        (LARGE, LARGE.map("${:,.0f}".format)),
        (LARGE, LARGE.map("{:,.0f}".format).str.replace(",", "\N{NARROW NO-BREAK SPACE}")),
        *(
            (NUMBERS, NUMBERS.map(form.format))
            for form in ("{} kg", "EUR {}", "{}%", "{} m2", "{:e}")
        ),
        (NUMBERS - 12, (NUMBERS - 12).map(lambda v: f"({-v:.2f})" if v < 0 else f"{v:.2f}")),
        (NUMBERS - 12, (NUMBERS - 12).round(1).astype(str).str.replace("-", "\N{MINUS SIGN}")),
        (TOWNS, TOWNS.mask((NUMBERS > 15) & (TOWNS == "York"), "york ")),
    ],
)
def test_a_spelling_with_one_reading_gives_the_clean_values(clean, typed):
    assert_same(read(typed), read(clean))
    assert_same(read(typed, typed[:1]), read(clean)[:1])
    if not typed.astype(str).str.contains("%").any():
        assert_same(read(typed, clean), read(clean))


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (EARLY.dt.strftime("%d/%m/%Y"), "two readings.*dayfirst="),
        (european(LARGE, "{:,.0f}"), "two readings.*thousands="),
        (european(LARGE, "{:,.0f}").astype(float), "between thousands.*thousands="),
        (NUMBERS.astype(str).mask(NUMBERS > 15, european(NUMBERS, "{}")), "mixes spellings"),
        (DAYS.astype(str).mask(NUMBERS > 15, DAYS.dt.strftime("%d/%m/%Y")), "mixes spellings"),
        (NUMBERS.map("{} kg".format).mask(NUMBERS > 15, "300 g"), "mixes units"),
        (NUMBERS.map("{}%".format).mask(NUMBERS > 15, "0.15"), "mixes units"),
        (NUMBERS.map("{}k".format).mask(NUMBERS > 15, "869"), "mixes units"),
        (NUMBERS.astype(str).mask(NUMBERS > 13, "13+"), r"'13\+' among its numbers"),
        (NUMBERS.astype(str).mask(NUMBERS < 9.3, "<9.3"), "'<9.3' among its numbers"),
        (DAYS.astype(str).mask(DAYS.index == 5, "2024-02-31"), "'2024-02-31' among its dates"),
        *((EARLY.dt.strftime(form), "two readings") for form in ("%b-%y", "%y-%b")),
        (european(NUMBERS / 7, "{:.3f}"), "two readings"),
        (european(LARGE + 100, "{:,.0f}"), "two readings"),
        (DAYS.dt.strftime("%d/%m/") + RANDOM.integers(50, 99, 200).astype(str), "two readings"),
        (DAYS.dt.strftime("49:%d").mask(NUMBERS > 15, "1:02:03"), "mixes spellings"),
    ],
)
def test_a_spelling_with_two_readings_is_refused(typed, message):
    with pytest.raises(ValueError, match=f"'it'.*{message}"):
        read(typed)


@pytest.mark.parametrize(
    "form", ["A{}", "{}-{}", "{}{letter}", "1.{}.1{}", "E{}.{}", "{}/{}", "0{}{}", "{letter}"]
)
def test_real_codes_are_categories(form):
    numbers = RANDOM.integers(1, 6, (400, 3))
    codes = pd.Series([form.format(a + 5 * (b > 3), b, letter=" aAbBc"[c]) for a, b, c in numbers])
    columns = Columns(pd.DataFrame({"it": codes}))
    assert columns.categorical.all() and len(columns.columns[0].levels) == codes.nunique()


@pytest.mark.parametrize(
    "codes",
    ["1S 2S 1M 2M 1H 2H", "1s 2s 1m 2m 1h", "1M 2M 3M 4M 5M 6M 7M 8M 9M 10M 11M 1Y 2Y", "1 2 3+"],
)
def test_codes_that_look_like_durations_are_categories(codes):
    assert Columns(pd.DataFrame({"it": codes.split() * 20})).categorical.all()


@pytest.mark.parametrize("date", ["31/02/2024", "2024/13/45"])
def test_an_impossible_date_at_predict_is_refused(date):
    with pytest.raises(ValueError, match=date):
        read(DAYS.dt.strftime("%d/%m/%Y"), [date])


def test_misread_thousands_in_a_target_are_refused():
    with pytest.raises(ValueError, match="between thousands"):
        small().fit(TABLE, european(LARGE, "{:,.0f}").astype(float))


def test_measurements_with_three_decimals_are_numbers():
    drawn = pd.Series(RANDOM.lognormal(2, 1, 200).clip(1).round(3))
    for clean in drawn, drawn.mask(NUMBERS > 15, 999), drawn.mask(NUMBERS > 13, drawn.round()):
        assert_same(read(clean)[:, 0], clean)
        assert_same(read(clean, clean.astype(str)), read(clean))
        assert_same(read(clean.astype(str)), read(clean))


@pytest.mark.parametrize(
    ("clean", "mark", "rows"), [(NUMBERS, "?", 60), (NUMBERS, "#DIV/0!", 5), (DAYS, "unknown", 1)]
)
def test_marks_for_a_gap_are_gaps(clean, mark, rows):
    gap = np.arange(200) < rows
    with pytest.warns(DataWarning, match="'it'.*That is a gap"):
        assert_same(read(clean.astype(str).mask(gap, mark)), read(clean.mask(gap)))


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
        (NUMBERS, NUMBERS[:1] * 1000),
        (NUMBERS, NUMBERS * 2.54),
        (NUMBERS - 12, (NUMBERS - 12) / 100),
    ],
)
def test_another_scale_is_named(known, later):
    with pytest.warns(DataWarning, match="'it'.*thousands="):
        read(known, later)


@pytest.mark.parametrize(
    ("known", "later"),
    [
        (NUMBERS / 100, ["12%"]),
        (NUMBERS.map("{}%".format), ["0.12"]),
        (NUMBERS.map("{} kg".format), ["12 lb"]),
        (LARGE, ["1.800"]),
        (LARGE, [950, 1.8]),
        (NUMBERS, ["1,800"]),
        (european(NUMBERS, "{}"), ["12.5"]),
        (european(1000 * LARGE, "{:,.0f}"), [950.0]),
        (NUMBERS.map("{}%".format), [0.5]),
    ],
)
def test_a_doubtful_number_at_predict_is_refused(known, later):
    with pytest.raises(ValueError, match=r"'it'.*pd.read_csv"):
        read(known, later)


def test_a_csv_from_a_european_spreadsheet_gives_the_clean_result():
    table = TABLE.assign(day=DAYS.dt.strftime("%d.%m.%Y"), note=NUMBERS.astype(object))
    table.loc[3, "note"] = "call Ann tomorrow"
    typed = pd.read_csv(io.StringIO(table.to_csv(sep=";", decimal=",", index=False)), sep=";")
    with pytest.warns(DataWarning, match="'note'.*That is a gap"):
        estimator = small().fit(typed, Y.a)
    clean = TABLE.assign(note=NUMBERS.mask(NUMBERS.index == 3))
    close(estimator.predict(typed), small().fit(clean, Y.a).predict(clean))
    assert b"Ann" not in pickle.dumps(estimator)


def test_a_clear_number_at_predict_is_read():
    assert read(NUMBERS, ["12,5", "$13", "11.125"]).ravel().tolist() == [12.5, 13, 11.125]
    assert read(LARGE, [1234.5]).item() == 1234.5
    assert read(RANDOM.lognormal(3, 2, 500).round(), [2.5]).item() == 2.5


def test_rare_categories_leave_neither_their_names_nor_their_labels():
    addresses = [f"person{number}@example.org" for number in np.r_[:150, [0, 1, 2] * 30]]
    table, y = pd.DataFrame({"it": addresses}), RANDOM.normal(size=240)
    estimator = small().fit(table, y)
    stored = pickle.dumps(estimator)
    assert [number for number in range(150) if b"person%d@" % number in stored] == [0, 1, 2]
    ((_, means),) = estimator._model.features.means
    assert np.count_nonzero(means) == 3
    rare = estimator.predict(pd.DataFrame({"it": [addresses[7], addresses[8], "new"]}))
    assert np.ptp(rare) < 1e-12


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


def test_a_target_that_is_text_is_read_or_named():
    clean = (Y.a - 12).round(2)
    typed = european(clean.abs(), "{:.2f}").mask(clean < 0, european(-clean, "({:.2f})"))
    estimator = small().fit(TABLE, typed)
    assert estimator.score(TABLE, typed) == small().fit(TABLE, clean).score(TABLE, clean)
    with pytest.raises(ValueError, match=r"'a' holds 'high' in row 3.*na_values="):
        small().fit(TABLE, Y.a.astype(str).mask(Y.index == 3, "high"))
    with pytest.raises(ValueError, match=r"'a' mixes spellings.*'1,5'.*decimal="):
        small().fit(TABLE, Y.a.astype(str).mask(Y.index == 3, "1,5"))


def test_durations_and_dates_in_other_units_are_noticed():
    minutes = pd.to_timedelta(NUMBERS, "m")
    with pytest.raises(ValueError, match=r"'it'.*to_timedelta"):
        read(minutes, NUMBERS.astype(str))
    with pytest.warns(DataWarning, match="'it' seems to be on another scale"):
        read(minutes, 60 * minutes)
    with pytest.raises(ValueError, match=r"'it'.*nanoseconds"):
        read(DAYS, pd.to_datetime(DAYS.dt.strftime("%Y%m%d").astype(int)))


def test_gaps_as_text_are_gaps_and_codes_for_labels_are_noticed():
    towns = TOWNS.mask(NUMBERS < 10)
    for mark in "", "nan":
        assert (read(towns, towns.fillna(mark)) == read(towns)).all()
    with pytest.raises(ValueError, match="holds numbers, and no name"):
        read(towns, [3])


def test_the_weekday_is_that_of_the_calendar():
    assert (read(DAYS)[:, 1] == DAYS.dt.weekday).all()
