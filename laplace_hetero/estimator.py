"""A scikit-learn estimator for tables. It needs the ``sklearn`` extra."""

from copy import copy
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_array, check_is_fitted, check_random_state, validate_data
from torch import Tensor

from ._math.memory import advising
from ._math.predictive import HeteroscedasticPredictive, from_members
from ._network.calling import own_modes
from ._workflows.evidence import choose_structure, train_by_evidence
from ._workflows.tabular import Rows, TableNetwork, Units

__all__ = ["HeteroscedasticMLPRegressor"]

# Members are weighted by `softmax(_SHARPNESS * log evidence per target value)`. Exact Bayesian
# weights would pick a single one, and the approximate evidence is too rough for that.
_SHARPNESS = 5.0
_ROWS_PER_BATCH = {"full": 4096, "kron": 256}


class HeteroscedasticMLPRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """A mixture of small networks, each trained by evidence, with input-dependent error bars.

    It standardizes inside, answers in the original units, and needs no validation set.

    Parameters
    ----------
    architectures : sequence of sequence of int
        The widths of the hidden layers, for each network of the mixture.
    hessian_structure : {"auto", "full", "kron"}
        As in ``train_by_evidence``. All the networks take the route of the largest.
    max_rounds : int
        The most rounds of training for each network.
    random_state : int, numpy.random.RandomState or None
        Seeds the weights and the batches. No global generator is read or advanced.
    progress_bar : bool
        Whether to show progress.

    Attributes
    ----------
    members_ : list
        Each network's Laplace object, with its ``history``. It works in internal units, in which
        a column's sign may be flipped, so predict with ``predict_members``.
    weights_ : numpy.ndarray
        Each network's weight in the mixture.
    hessian_structure_ : str
        The route that was taken.
    """

    def __init__(
        self,
        architectures: Any = ((24,), (16, 16), (10, 10, 10), (12, 12, 12)),
        *,
        hessian_structure: str = "auto",
        max_rounds: int = 60,
        random_state: Any = None,
        progress_bar: bool = False,
    ) -> None:
        self.architectures = architectures
        self.hessian_structure = hessian_structure
        self.max_rounds = max_rounds
        self.random_state = random_state
        self.progress_bar = progress_bar

    def fit(self, X: Any, y: Any) -> Self:
        """Train on features ``(N, D)`` and targets ``(N,)`` or ``(N, K)``, and return ``self``.

        After a failure or an interruption, the earlier fit stays as it was.
        """
        twin = copy(self)
        remedy = "Use fewer features, such as `TruncatedSVD` gives, or narrower `architectures`."
        with own_modes(torch.device("cpu")), advising(remedy):
            twin._fit(X, y)
        self.__dict__ = twin.__dict__
        return self

    def _fit(self, X: Any, y: Any) -> None:
        _check_architectures(self.architectures)
        self.target_names_in_ = list(y.columns) if hasattr(y, "columns") else None
        X, y = validate_data(
            self, X, y, dtype=np.float64, multi_output=True, y_numeric=True, ensure_min_samples=2
        )
        y = check_array(
            y, dtype=np.float64, ensure_2d=False, input_name="y"
        )  # Now that it is cast.
        self._one_target = y.ndim == 1
        x, y = _tensor(X), _tensor(y).reshape(len(y), -1)
        self._x_units, self._y_units = Units(x), Units(y)
        x, y = self._x_units.for_training(x), self._y_units.for_training(y)
        y = y[:, self._y_units.varies]
        state = self.random_state
        state = np.random.RandomState() if state is None else check_random_state(state)
        generator = torch.Generator().manual_seed(int(state.randint(2**31)))
        shapes = self.architectures if y.numel() else []
        networks = [TableNetwork(x.shape[1], widths, y.shape[1], generator) for widths in shapes]
        sizes = [sum(weight.numel() for weight in network.parameters()) for network in networks]
        route = choose_structure(self.hessian_structure, max(sizes, default=0))
        loader = Rows(x, y, _ROWS_PER_BATCH[route], generator if route == "kron" else None)
        options: Any = {"max_rounds": self.max_rounds, "progress_bar": self.progress_bar}
        self.members_ = [
            train_by_evidence(network, loader, hessian_structure=route, **options)
            for network in networks
        ]
        evidence = y.new_tensor([float(la.log_marginal_likelihood()) for la in self.members_])
        self.weights_ = (_SHARPNESS * evidence / y.numel()).softmax(0).numpy()
        self.hessian_structure_ = route

    def predict_members(self, X: Any) -> list[HeteroscedasticPredictive]:
        """Return each network's own predictive, with batch shape ``(N, K)``."""
        check_is_fitted(self)
        X = validate_data(self, X, dtype=np.float64, reset=False)
        x = self._x_units.standardize(_tensor(X))
        nothing = HeteroscedasticPredictive(*[x[:, :0]] * 3)  # Every target was constant.
        parts = [la.predict_distribution(x) for la in self.members_] or [nothing]
        return [self._y_units.restore(part) for part in parts]

    def predict_distribution(self, X: Any) -> HeteroscedasticPredictive:
        """Return the mixture, with batch shape ``(N, K)``, also for one target.

        The networks' disagreement counts as epistemic variance.
        """
        members = self.predict_members(X)
        return from_members(_tensor(self.weights_ if self.members_ else [1.0]), members)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the mean, and on request the total standard deviation, in the shape of ``y``."""
        prediction = self.predict_distribution(X)
        mean, std = (
            (part.squeeze(1) if self._one_target else part).numpy()
            for part in (prediction.mean, prediction.stddev)
        )
        return (mean, std) if return_std else mean


def _tensor(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, dtype=np.float64, order="C"))


def _check_architectures(architectures: Any) -> None:
    def sound(widths: Any) -> bool:
        return np.iterable(widths) and all(isinstance(w, Integral) and int(w) > 0 for w in widths)

    listed = list(architectures) if np.iterable(architectures) else []
    if not (listed and all(map(sound, listed))):
        raise ValueError(
            "`architectures` must give positive layer widths for each network, such as "
            f"[(32,), (16, 16)], not {architectures!r}."
        )
