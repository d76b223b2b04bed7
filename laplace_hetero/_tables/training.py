"""Training the tabular ensemble's narrow networks, wide networks and linear model.

Held-out rows decide which of the three are kept, and with what weights.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from joblib import Parallel, delayed
from tqdm import tqdm

from .._calibration.pooling import MemberPrediction, joined, pooled, stacked
from .._warnings import DataWarning
from .linear import train_linear
from .members import Members, TrainedKind
from .modes import estimator_settings
from .narrow import FoldNetwork, NarrowTrainer
from .rows import Rows
from .weighing import weigh
from .wide import FOLDS, train_wide

T = TypeVar("T")
# A table with fewer rows than this gets no wide networks.
_LEAST_ROWS_FOR_WIDE = 48
# Beside other kinds, the narrow networks are kept only if they would get at least this weight.
_PROMISING = 0.2
# On more rows than this the narrow networks are slow, so that weight is judged by the first alone.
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
    """Run the tasks in ``plan.n_jobs`` threads, under a progress bar with this ``title``."""

    def run_task(task: Callable[[], T]) -> T:
        with estimator_settings():
            return task()

    listed = list(tasks)
    parallel = Parallel(plan.n_jobs, require="sharedmem", return_as="generator")
    results = parallel(delayed(run_task)(task) for task in listed)
    return list(tqdm(results, title, len(listed), disable=not (plan.progress_bar and listed)))


def _common_folds(held_out: Sequence[list[MemberPrediction]]) -> MemberPrediction:
    """Stack the out-of-fold predictions of ``J`` groups of ensemble members as ``(J, N, K)``.

    ``held_out`` has each group's predictions by fold. Only the folds that all groups have are kept.
    """
    folds = min(map(len, held_out))
    return stacked([joined(predictions[:folds]) for predictions in held_out])


def _train_kinds(
    plan: Plan, narrow: NarrowTrainer, rows: Rows, n_numbers: int, seeds: list[int]
) -> list[TrainedKind]:
    """Train the ensemble's three groups: narrow networks, wide networks and a linear model.

    Beside other groups, the narrow networks are trained to the end only if their first held-out
    predictions earn them enough ensemble weight. The first ``n_numbers`` features are continuous.
    ``seeds`` has one seed for the wide networks, and then one for each narrow architecture.
    """
    narrow_tasks = [partial(narrow.train, index, seed) for index, seed in enumerate(seeds[1:])]
    tasks: list[Callable[[], TrainedKind | FoldNetwork]] = []
    if plan.extra_members:
        if len(rows.x) >= _LEAST_ROWS_FOR_WIDE:
            rounds = plan.max_rounds
            show = plan.progress_bar
            tasks.append(partial(train_wide, rows, n_numbers, rounds, seeds[0], show))
        if narrow.suitable and len(rows.x) <= _MOST_ROWS_FOR_ALL:
            tasks += narrow_tasks
        elif narrow.suitable:
            tasks += narrow_tasks[:1]
        tasks.append(partial(train_linear, rows, FOLDS))
    results = _run(plan, "First members", tasks)
    others = [result for result in results if isinstance(result, TrainedKind)]
    networks = [result for result in results if isinstance(result, FoldNetwork)]

    if others:
        if not networks:
            return others
        by_kind = [narrow.held_out(networks), *(other.held_out for other in others)]
        weights, _ = weigh(_common_folds(by_kind), rows)
        if weights[0] < _PROMISING:
            return others

    networks += _run(plan, "Narrow networks", narrow_tasks[len(networks) :])
    held_out = narrow.held_out(networks)
    spare_tasks = [
        partial(narrow.train_spare_fold, fold, seeds[0] + 2 * fold) for fold in narrow.spare_folds
    ]
    for pair in _run(plan, "Further folds", spare_tasks):
        held_out += narrow.held_out(pair)
        networks += pair

    last_tasks = [partial(narrow.finish, network) for network in networks]
    members = _run(plan, "Last rounds, on all rows", last_tasks)
    return [narrow.trained(members, held_out), *others]


def train_members(
    plan: Plan, rows: Rows, n_numbers: int, random: np.random.Generator
) -> tuple[Members, MemberPrediction | None, str]:
    """Train the ensemble's models and weigh them, and drop each type of model that gets no weight.

    Return the ensemble, its prediction of the held-out rows (None if every target is constant), and
    the narrow networks' ``hessian_structure``. The first ``n_numbers`` features are continuous, and
    the others are 0/1 flags.
    """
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
    trained = _train_kinds(plan, narrow, rows, n_numbers, seeds)
    weights, noise_weights = weigh(_common_folds([kind.held_out for kind in trained]), rows)

    used = (weights + noise_weights).nonzero().flatten().tolist()
    weights = weights[used]
    noise_weights = noise_weights[used]
    predictions = _common_folds([trained[index].held_out for index in used])
    held_out = pooled(predictions, weights, noise_weights)
    members = Members([trained[index].kind for index in used], weights, noise_weights)
    return members, held_out, narrow.route
