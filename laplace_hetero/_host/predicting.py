"""The host's ways to predict and to sample, and ``predict_distribution``."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from typing import Any

import torch
from laplace.utils import LinkApprox
from torch import Tensor

from .._math.linalg import cholesky
from .._math.predictive import HeteroscedasticPredictive, from_draws
from .._network.batches import progress
from .._network.prediction import Parts, Predictor, TooWideError
from .._network.running import isolated
from .prior import PriorMixin

_METHODS = ("linearized", "sampling", "exact")


def check_draws(n_samples: int) -> None:
    if not isinstance(n_samples, Integral) or n_samples < 1:
        raise ValueError(f"`n_samples` must be a positive integer, not {n_samples!r}.")


def _check_pred_type(pred_type: str, n_samples: int) -> None:
    check_draws(n_samples)
    if pred_type not in ("glm", "nn"):
        raise ValueError(f'`pred_type` must be "glm" or "nn", not {pred_type!r}.')


class PredictingMixin(PriorMixin):
    @contextmanager
    def _predictor(self, differentiable: bool = False) -> Iterator[Predictor]:
        network = self._fitted().network
        with isolated(network.device) as run:
            predictor = Predictor(network, self._posterior, run)
            with torch.set_grad_enabled(run.grad and (differentiable or self.enable_backprop)):
                yield predictor

    def _inputs(self, x: Any) -> Any:
        return self._fitted().network.batches.inputs(x)

    def _noise(self, n_samples: int, shape: tuple[int, ...], generator: Any) -> Tensor:
        check_draws(n_samples)
        self._fitted().network.require_draws(n_samples, torch.Size(shape).numel())
        empty = torch.empty((n_samples, *shape), dtype=self._dtype, device=self._device)
        return empty.normal_(generator=generator)

    def _offsets(self, n_samples: int, generator: torch.Generator | None) -> Tensor:
        return self._posterior.colour(self._noise(n_samples, (sum(self._sizes),), generator))

    def sample(self, n_samples: int = 100, generator: torch.Generator | None = None) -> Tensor:
        """Draw weights from the posterior, ``(S, P)``."""
        with isolated(self._device):
            return self._fitted().network.vector() + self._offsets(n_samples, generator)

    def predict_distribution(
        self,
        x: Any,
        method: str = "linearized",
        n_samples: int = 30,
        generator: torch.Generator | None = None,
        *,
        progress_bar: bool = False,
    ) -> HeteroscedasticPredictive:
        """Predict each target's distribution, split into aleatoric and epistemic variance.

        Parameters
        ----------
        x : Tensor, mapping or DataLoader
            One input, or batches of inputs with or without targets.
        method : {"linearized", "sampling", "exact"}
            ``"linearized"`` is a Gaussian around the trained network's prediction.
            ``"sampling"`` mixes the predictions of ``n_samples`` weight draws. ``"exact"``
            integrates over the Gaussian outputs of a ``NaturalHeteroscedasticHead``'s layer.
        n_samples : int
            Number of weight draws for ``"sampling"``; all batches get the same draws.
        generator : torch.Generator, optional
            Source of the draws.
        progress_bar : bool
            Whether to show progress over the batches, or over the draws for one input.
        """
        if method not in _METHODS:
            raise ValueError(f"`method` must be one of {_METHODS}, not {method!r}.")
        check_draws(n_samples)
        over_draws = progress_bar and method == "sampling" and isinstance(x, Tensor)
        batches = progress(self._inputs(x), progress_bar and not over_draws, "Predicting")
        with self._predictor() as predictor:
            if method == "linearized":
                return HeteroscedasticPredictive(*predictor.each(batches, predictor.marginals))
            if method == "exact":
                result = predictor.exact(batches).predictive()
            else:
                draws = partial(predictor.sampled, self._offsets(n_samples, generator), over_draws)
                result = from_draws(*predictor.each(batches, draws, axis=1))
            if not result.variance.isfinite().all():
                raise TooWideError(f'The moments of method="{method}"')
            return result

    def __call__(
        self,
        x: Any,
        pred_type: str = "glm",
        joint: bool = False,
        link_approx: str = "probit",
        n_samples: int = 100,
        diagonal_output: bool = False,
        generator: torch.Generator | None = None,
        fitting: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return ``(mean, aleatoric, epistemic)``, of shapes ``(B, K), (B, K), (B, K, K)``.

        The last is ``(B, K)`` with ``diagonal_output=True`` or ``pred_type="nn"``, which draws
        ``n_samples`` weights. With ``joint=True`` the shapes are ``(BK,), (BK,), (BK, BK)``.
        ``link_approx`` and ``fitting`` are the host's, and have no effect on a Gaussian.
        """
        _check_pred_type(pred_type, n_samples)
        if link_approx not in list(LinkApprox):
            raise ValueError(f"Unsupported `link_approx` {link_approx!r}; leave it out.")
        if pred_type == "nn":
            if joint:
                raise ValueError('`joint=True` needs pred_type="glm".')
            result = self.predict_distribution(x, "sampling", n_samples, generator)
            return result.mean, result.aleatoric_variance, result.epistemic_variance
        with self._predictor() as predictor:
            if joint:
                parts = predictor.joint(self._inputs(x))
            else:
                method = predictor.marginals if diagonal_output else predictor.covariances
                parts = predictor.each(self._inputs(x), method)
        return parts[0], parts[1], parts[2]

    def _draws(
        self, x: Any, pred_type: str, n_samples: int, diagonal: bool, generator: Any, joint: bool
    ) -> Parts:
        """Return draws of the mean function, and the noise variance that goes with them."""
        _check_pred_type(pred_type, n_samples)
        with self._predictor() as predictor:
            batches = self._inputs(x)
            if pred_type == "nn":
                draws = partial(predictor.sampled, self._offsets(n_samples, generator), False)
                return predictor.each(batches, draws, axis=1)
            if joint:
                mean, variance, rows = predictor.each(batches, predictor.whitened)
                targets, size = rows.shape[-2:]
                predictor.network.require_draws(n_samples, mean.numel())
                noise = self._noise(n_samples, (targets if diagonal else 1, size), generator)
                offsets = torch.einsum("...kp,skp->s...k", rows, noise.expand(-1, targets, -1))
                return mean + offsets, variance
            method = predictor.marginals if diagonal else predictor.covariances
            mean, variance, spread = predictor.each(batches, method)
            noise = self._noise(n_samples, mean.shape, generator)
            if diagonal:
                return mean + spread.sqrt() * noise, variance
            return mean + torch.einsum("...kl,s...l->s...k", cholesky(spread), noise), variance

    def functional_samples(
        self,
        x: Any,
        pred_type: str = "glm",
        n_samples: int = 100,
        diagonal_output: bool = False,
        generator: torch.Generator | None = None,
        joint: bool = False,
    ) -> Tensor:
        """Draw the mean function, ``(S, ..., K)``.

        With ``"glm"``, rows are drawn independently unless ``joint``, and so are targets if
        ``diagonal_output``. With ``"nn"``, each draw is one network.
        """
        return self._draws(x, pred_type, n_samples, diagonal_output, generator, joint)[0]

    def predictive_samples(
        self,
        x: Any,
        pred_type: str = "glm",
        n_samples: int = 100,
        diagonal_output: bool = False,
        generator: torch.Generator | None = None,
        joint: bool = False,
    ) -> Tensor:
        """Draw targets, ``(S, ..., K)``: ``functional_samples`` plus the noise."""
        means, variance = self._draws(x, pred_type, n_samples, diagonal_output, generator, joint)
        return means + variance.sqrt() * self._noise(n_samples, means.shape[1:], generator)

    def functional_variance(self, Js: Tensor) -> Tensor:
        """Return ``J Sigma J^T`` for each row's Jacobian: ``(..., C, P)`` to ``(..., C, C)``."""
        rows = self._posterior.whiten(Js)
        return rows @ rows.mT

    def functional_covariance(self, Js: Tensor) -> Tensor:
        """Return ``J Sigma J^T`` between all rows: ``(B, C, P)`` to ``(BC, BC)``."""
        return self.functional_variance(Js.flatten(0, -2))
