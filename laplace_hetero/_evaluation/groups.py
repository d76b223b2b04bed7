"""Reads the argument ``by``, which assigns each row to a group."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from torch import Tensor

By = Callable[[Any], Any] | str | None
# How numpy and pandas print their missing values.
_MISSING = ("nan", "NaT", "<NA>")


def groups_of(by: By, x: Any, rows: int) -> list[Hashable]:
    """Return the group of each row of the input ``x``. Missing values form the group None.

    ``by`` is a function of ``x``, or the name of the column or entry that holds the groups.
    """
    try:
        found = by(x) if callable(by) else x[by]
    except Exception as error:
        if callable(by):
            raise
        raise ValueError(
            f"The input has no column or entry {by!r}. Name one, or pass a function as `by`."
        ) from error

    if isinstance(found, Tensor):
        found = found.detach().cpu()
    values = np.asarray(found)
    if values.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"`by` gave the shape {values.shape} for {rows} rows. It must give one group for each."
        )
    return [None if str(name) in _MISSING else name for name in values.ravel().tolist()]
