"""How large the benchmarks are.

With `TINY_BENCHMARKS=1` in the environment, a script runs in seconds and its figures mean nothing.
`tests/test_benchmarks.py` runs each script that way. A script passes whatever makes it slow through
`sized`, and keeps its finished runs under `RESULTS`.
"""

import os
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
TINY = os.environ.get("TINY_BENCHMARKS") == "1"


def sized(full: T, tiny: T) -> T:
    return tiny if TINY else full


# A full run must never take up the results of a tiny one.
RESULTS = Path(sized("results", "results/tiny"))
# Arguments of `HeteroscedasticMLPRegressor`.
ESTIMATOR = sized({}, {"architectures": [(4,)], "max_rounds": 1, "extra_members": True})
