"""The argument ``by``, which sorts rows into groups."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from torch import Tensor

By = Callable[[Any], Any] | str | None


def groups_of(by: By, x: Any, rows: int) -> list[Hashable]:
    """Return the group of each of an input's rows. Every kind of gap is the group None."""
    try:
        found = by(x) if callable(by) else x[by]
    except Exception as error:
        if callable(by):
            raise
        raise ValueError(
            f"The input has no column or entry {by!r}. Name one, or pass a function as `by`."
        ) from error
    values = np.asarray(found.detach().cpu() if isinstance(found, Tensor) else found)
    if values.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"`by` gave the shape {values.shape} for {rows} rows. It must give one group for each."
        )
    return [
        None if str(name) in ("nan", "NaT", "<NA>") else name for name in values.ravel().tolist()
    ]
