"""Tuning the prior: the host's search by evidence, and a grid search that NaN cannot win."""

import math
from collections.abc import Iterable, Iterator
from inspect import signature
from typing import Any

import torch
from laplace.baselaplace import ParametricLaplace
from torch import Tensor
from torchmetrics import Metric

from .._math.natural import match_targets, nll
from .._network.batches import progress, repeatable
from .._network.prediction import TooWideError, join
from .prior import PriorMixin


def _gaussian_nll(mean: Tensor, variance: Tensor, y: Tensor) -> Tensor:
    return nll(mean, 1 / variance, y).mean()


class SearchMixin(PriorMixin):
    def optimize_prior_precision(self, *args: Any, **kwargs: Any) -> None:
        """Tune the prior by evidence, or by a grid search; takes the host's arguments.

        A grid search's ``loss`` takes ``(mean, variance, y)`` with the total variance, or is a
        torchmetrics metric. The default is the Gaussian negative log-likelihood, and a loss that
        is NaN never wins. After a failure the prior is as it was.
        """
        self._fitted()
        twin = self._clone()
        call = signature(ParametricLaplace.optimize_prior_precision).bind(twin, *args, **kwargs)
        options = call.arguments
        if "val_loader" in options:
            options["val_loader"] = repeatable(options["val_loader"])
        if options.get("loss") is None:
            options["loss"] = _gaussian_nll
        if isinstance(start := options.get("init_prior_prec"), Tensor):
            options["init_prior_prec"] = start.detach()
        twin.prior_mean = twin.prior_mean.detach()
        with torch.inference_mode(False), torch.enable_grad():
            ParametricLaplace.optimize_prior_precision(*call.args, **call.kwargs)
        self.prior_precision = twin.prior_precision

    @torch.no_grad()
    def _gridsearch(
        self,
        loss: Any,
        interval: Tensor,
        val_loader: Iterable[Any],
        progress_bar: bool = False,
        **options: Any,
    ) -> Tensor:
        scores = []
        for value in progress(interval, progress_bar, "Grid search"):
            self.prior_precision = value
            try:
                score = _score(loss, *join(self._validation(val_loader, options)))
            except TooWideError:
                score = math.nan
            scores.append(math.inf if math.isnan(score) else score)
        if min(scores) == math.inf:
            raise ValueError(
                "The validation `loss` was not finite for any prior precision. Check the loss, or "
                "widen the grid with `log_prior_prec_max`."
            )
        return interval[scores.index(min(scores))]

    def _validation(
        self, loader: Iterable[Any], options: dict[str, Any]
    ) -> Iterator[tuple[Tensor, ...]]:
        for x, y in self._fitted().network.batches.labelled(loader):
            mean, aleatoric, epistemic = self(x, diagonal_output=True, **options)
            parts = mean, aleatoric + epistemic, match_targets(y, mean.shape).to(mean)
            yield tuple(part.reshape(-1, mean.shape[-1]) for part in parts)


def _score(loss: Any, mean: Tensor, variance: Tensor, y: Tensor) -> float:
    if not isinstance(loss, Metric):
        return float(loss(mean, variance, y))
    loss.reset()
    takes_variance = len(signature(loss.update).parameters) > 2
    loss.update(*((mean, variance, y) if takes_variance else (mean, y)))
    return float(loss.compute().sum())
