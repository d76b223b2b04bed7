"""A module that trains a backbone and a head, and then fits their posterior."""

import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._host import checkpoint
from .._host.backends import HeteroEF
from .._host.predicting import check_draws
from .._host.registration import our_class
from .._math.heads import ToNatural
from .._math.natural import NaturalGaussianNLLLoss
from .._math.predictive import HeteroscedasticPredictive
from .._network.batches import BatchFormat, check_finite, progress, repeatable, to_device
from .training import restored_on_failure, start_training


class _RegressorPredictive(HeteroscedasticPredictive):
    """The predictive, under torchregress's names too."""

    samples: Tensor

    @property
    def std(self) -> Tensor:
        return self.stddev

    @property
    def extra(self) -> dict[str, Tensor]:
        return {
            "epistemic_variance": self.epistemic_variance,
            "aleatoric_variance": self.aleatoric_variance,
        }


class HeteroscedasticLaplaceRegressor(nn.Module):
    """Train a backbone and a head, then fit a Laplace posterior; the interface of torchregress.

    The default posterior covers the head, with variance
    ``1 / (sum of squared per-row gradients + prior_precision + jitter)``.

    Parameters
    ----------
    base_model : nn.Module
        Maps inputs to features.
    head : nn.Module
        A ``NaturalHeteroscedasticHead``, any module that returns natural parameters, or a plain
        ``nn.Linear(hidden, 2K)``, which is read as the mean and then the log-variance.
    prior_precision : float
        Precision of the Gaussian prior on the head, in training and in the posterior.
    n_samples : int
        Default number of draws in a prediction.
    jitter : float
        Added to the posterior's prior precision.
    hessian_structure, subset_of_weights, backend
        As in ``Laplace(...)``.
    **laplace_options
        Further arguments of ``Laplace(...)``, such as ``dict_key_y``.

    Attributes
    ----------
    laplace
        The fitted Laplace object, or None before ``fit``.
    """

    def __init__(
        self,
        base_model: nn.Module,
        head: nn.Module,
        prior_precision: float = 1.0,
        n_samples: int = 30,
        jitter: float = 1e-6,
        *,
        hessian_structure: str = "diag",
        subset_of_weights: str = "last_layer",
        backend: type = HeteroEF,
        **laplace_options: Any,
    ) -> None:
        super().__init__()
        for name, value in ("prior_precision", prior_precision), ("jitter", jitter):
            if not 0 <= value < math.inf:
                raise ValueError(f"`{name}` must be finite and not negative, not {value}.")
        check_draws(n_samples)
        self.base_model = base_model
        self.head = head
        self.link = ToNatural("log_variance") if isinstance(head, nn.Linear) else nn.Identity()
        self.prior_precision = prior_precision
        self.n_samples = n_samples
        self.jitter = jitter
        self.hessian_structure = hessian_structure
        self.subset_of_weights = subset_of_weights
        self.backend = backend
        self.laplace_options = laplace_options
        self.laplace: Any = None
        self._new_laplace()  # Bad arguments fail now, not after the training.
        self.register_load_state_dict_post_hook(_load_posterior)

    def _model(self) -> nn.Module:
        return nn.Sequential(self.base_model, self.head, self.link)

    def _new_laplace(self) -> Any:
        head = {"last_layer_name": "1"} if self.subset_of_weights == "last_layer" else {}
        return our_class(self.subset_of_weights, self.hessian_structure)(
            self._model(),
            prior_precision=self.prior_precision + self.jitter,
            backend=self.backend,
            **(head | self.laplace_options),
        )

    def forward(self, x: Any) -> Tensor:
        """Return the natural parameters at the present weights."""
        return self.link(self.head(self.base_model(x)))

    def fit(
        self,
        train_loader: Iterable[Any],
        lr: float = 1e-3,
        epochs: int = 10,
        *,
        progress_bar: bool = False,
    ) -> "HeteroscedasticLaplaceRegressor":
        """Train with Adam, fit the posterior, and return ``self``.

        The objective is the loss per row plus the head's prior divided by the number of rows.
        ``epochs=0`` only fits the posterior. After a failure, the weights and the earlier
        posterior are as they were.
        """
        if epochs < 0:
            raise ValueError(f"`epochs` must not be negative, not {epochs}.")
        la = self._new_laplace()
        with restored_on_failure(self):
            if epochs and any(weight.requires_grad for weight in self.parameters()):
                train_loader = repeatable(train_loader)
                with torch.inference_mode(False), torch.enable_grad():
                    self._train(train_loader, la._batches, lr, epochs, progress_bar)
            la.fit(train_loader, progress_bar=progress_bar)
        self.laplace = la
        return self

    def _train(
        self, loader: Iterable[Any], form: BatchFormat, lr: float, epochs: int, show: bool
    ) -> None:
        n_values = sum(y.numel() for _, y in form.labelled(loader))
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        device, loss_fn = weights[0].device, NaturalGaussianNLLLoss()
        optimizer = torch.optim.Adam(weights, lr=lr)
        start_training(self)
        for epoch in progress(range(epochs), show, "Training"):
            for index, x, y in form.pairs(loader):
                optimizer.zero_grad()
                # The loss is a mean over rows and targets, so the prior is divided by both.
                penalty = sum(weight.square().sum() for weight in self.head.parameters())
                loss = loss_fn(self(to_device(x, device)), to_device(y, device))
                loss = loss + 0.5 * self.prior_precision * penalty / n_values
                remedy = f"Training diverged in epoch {epoch}: lower `lr`, or standardize the data."
                check_finite([loss], "losses", index, remedy)
                loss.backward()
                optimizer.step()

    def predict_distribution(
        self,
        x: Any,
        n_samples: int | None = None,
        *,
        method: str = "sampling",
        generator: torch.Generator | None = None,
        progress_bar: bool = False,
    ) -> HeteroscedasticPredictive:
        """Predict as the Laplace classes do, by sampling unless ``method`` says otherwise.

        The result also has ``std`` (the total), ``samples`` (targets: ``(B, S)`` for one target,
        else ``(B, S, K)``), and the two variances by name in ``extra``.
        """
        n_samples = self.n_samples if n_samples is None else n_samples
        prediction = laplace_of(self).predict_distribution(
            x, method, n_samples, generator, progress_bar=progress_bar
        )
        result = object.__new__(_RegressorPredictive)
        vars(result).update(vars(prediction))
        samples = result.sample((n_samples,), generator).movedim(0, 1)
        result.samples = samples.squeeze(-1) if samples.shape[-1] == 1 else samples
        return result

    def get_extra_state(self) -> dict[str, Any]:
        """Return the posterior, which ``state_dict()`` stores beside the weights."""
        state = None if self.laplace is None else self.laplace.state_dict()
        if state and state["identity"]["weights"] != checkpoint.weights_digest(self._model()):
            warnings.warn(
                "The weights changed after `fit`, so they are stored without a posterior. Call "
                "`fit(train_loader, epochs=0)` first to store one.",
                stacklevel=2,
            )
            state = None
        return {"format_version": checkpoint.FORMAT_VERSION, "laplace": state}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Hold a stored posterior until the weights, which load after it, are in place."""
        checkpoint.check_version(state)
        self._stored = state

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Load the weights and the posterior, or raise and change nothing."""
        if assign:
            raise ValueError("`assign=True` cannot be undone on failure. Leave it out.")
        earlier = self.laplace
        try:
            with restored_on_failure(self):
                return super().load_state_dict(state_dict, strict)
        except BaseException:
            self.laplace = earlier
            vars(self).pop("_stored", None)
            raise


def laplace_of(source: Any) -> Any:
    """Return a regressor's Laplace object, or any other source of predictions as it is."""
    if not hasattr(source, "predict_distribution"):
        raise ValueError(
            f"A {type(source).__name__} gives no split of the variance. Pass a fitted "
            '`Laplace(model, likelihood="heteroscedastic_regression")` or regressor.'
        )
    if not isinstance(source, HeteroscedasticLaplaceRegressor):
        return source
    if source.laplace is None:
        raise AttributeError("The regressor is not fitted. Run `fit(train_loader)` first.")
    return source.laplace


def _load_posterior(regressor: HeteroscedasticLaplaceRegressor, keys: Any) -> None:
    stored, la = vars(regressor).pop("_stored", {}).get("laplace"), None
    if stored is not None:
        la = regressor._new_laplace()
        la.load_state_dict(stored)
    regressor.laplace = la
