"""Which members a table gets, and the order in which they are trained and weighed."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from joblib import Parallel, delayed
from tqdm import tqdm

from .._calibration.pooling import Opinion, joined, pooled, stacked
from .._warnings import DataWarning
from .linear import train_linear
from .members import Members, Trained
from .modes import own_settings
from .narrow import Draft, NarrowTrainer
from .rows import Rows
from .weighing import weigh
from .wide import FOLDS, train_wide

T = TypeVar("T")
_LEAST_ROWS_FOR_WIDE = 48
# Narrow networks are kept only if they would get this weight. Beyond these rows they are slow, so
# the first decides for all.
_PROMISING = 0.2
_MOST_ROWS_FOR_ALL = 2000


class Plan(NamedTuple):
    """The estimator's arguments that decide the training."""

    architectures: Sequence[Sequence[int]]
    hessian_structure: str
    max_rounds: int
    extra_members: bool
    n_jobs: int | None
    progress_bar: bool


def _run(plan: Plan, title: str, tasks: Iterable[Callable[[], T]]) -> list[T]:
    def in_own_settings(task: Callable[[], T]) -> T:
        with own_settings():
            return task()

    listed = list(tasks)
    parallel = Parallel(plan.n_jobs, require="sharedmem", return_as="generator")
    results = parallel(delayed(in_own_settings)(task) for task in listed)
    return list(tqdm(results, title, len(listed), disable=not (plan.progress_bar and listed)))


def _common_folds(held_out: Sequence[list[Opinion]]) -> Opinion:
    """Return the kinds' stacked opinions of the first rows, which all of them held out."""
    folds = min(map(len, held_out))
    return stacked([joined(opinions[:folds]) for opinions in held_out])


def _kinds(
    plan: Plan, narrow: NarrowTrainer, rows: Rows, n_numbers: int, seeds: list[int]
) -> list[Trained]:
    """Train the kinds. Beside others, the narrow networks are finished only if they are useful."""
    drafts = [partial(narrow.draft, index, seed) for index, seed in enumerate(seeds[1:])]
    tasks: list[Callable[[], Trained | Draft]] = []
    if plan.extra_members:
        if len(rows.x) >= _LEAST_ROWS_FOR_WIDE:
            rounds = plan.max_rounds
            show = plan.progress_bar
            tasks.append(partial(train_wide, rows, n_numbers, rounds, seeds[0], show))
        if narrow.suitable:
            tasks += drafts if len(rows.x) <= _MOST_ROWS_FOR_ALL else drafts[:1]
        tasks.append(partial(train_linear, rows, FOLDS))
    results = _run(plan, "First members", tasks)
    others = [result for result in results if isinstance(result, Trained)]
    done = [result for result in results if isinstance(result, Draft)]
    if others:
        held_out = [narrow.held_out(done), *(other.held_out for other in others)]
        if not done or weigh(_common_folds(held_out), rows)[0][0] < _PROMISING:
            return others
    done += _run(plan, "Narrow networks", drafts[len(done) :])
    spare = (partial(narrow.spare_drafts, fold, seeds[0] + 2 * fold) for fold in narrow.spare_folds)
    held = narrow.held_out(done)
    for pair in _run(plan, "Further folds", spare):
        held += narrow.held_out(pair)
        done += pair
    members = _run(plan, "Last rounds, on all rows", (partial(narrow.finish, d) for d in done))
    return [narrow.trained(members, held), *others]


def train_members(
    plan: Plan, rows: Rows, n_numbers: int, random: np.random.Generator
) -> tuple[Members, Opinion | None, str]:
    """Return the members, their opinion of the held-out rows, and the narrow networks' route."""
    alone = not plan.extra_members
    narrow = NarrowTrainer(rows, plan.architectures, plan.hessian_structure, plan.max_rounds, alone)
    if not rows.y.shape[1]:
        none = rows.y.new_zeros(0)
        return Members([], none, none), None, narrow.route
    if not rows.span(0).stop:
        warnings.warn(
            f"With {len(rows.x)} distinct rows none can be held out, so the band is not "
            "calibrated. Pass more rows.",
            DataWarning,
            stacklevel=2,
        )
    seeds = random.integers(2**31, size=1 + len(plan.architectures)).tolist()
    trained = _kinds(plan, narrow, rows, n_numbers, seeds)
    weights, noise_weights = weigh(_common_folds([kind.held_out for kind in trained]), rows)
    used = (weights + noise_weights).nonzero().flatten().tolist()
    weights = weights[used]
    noise_weights = noise_weights[used]
    opinions = _common_folds([trained[index].held_out for index in used])
    held_out = pooled(opinions, weights, noise_weights)
    members = Members([trained[index].kind for index in used], weights, noise_weights)
    return members, held_out, narrow.route
