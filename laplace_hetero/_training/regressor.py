"""A module that trains a backbone and a head, and then fits their posterior."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._host.backends import HeteroEF
from .._host.base import HeteroLaplace
from .._host.registration import our_class
from .._inference.fit import Approximation
from .._inference.fitted_model import check_draws
from .._math.heads import NaturalHeteroscedasticHead, ToNatural
from .._math.natural import NaturalNLLLoss
from .._math.predictive import HeteroscedasticPredictive
from .._network.batches import Batch, Loader, check_finite, progress, repeatable
from .._network.calling import run, standard_modes
from .._network.copies import replicate
from .._network.inputs import to_device
from .._network.kept_batches import ERASED, erase
from .._pickles import Stored
from .._storage import checkpoint, identity
from .loop import restored_on_failure, start_training, training_copy

# The default curvature is full up to this many weights in one target's block, and this many
# elements in all the blocks. Beyond either, it is Kronecker-factored.
_MOST_FOR_FULL = 2048
_MOST_ELEMENTS = 2**25


def _count_values(batch: Batch) -> float:
    """Return the number of a batch's target values, or the sum of their weights."""
    if batch.weight is None:
        return batch.y.numel()
    return float(batch.weight.sum())


class _RegressorPredictive(HeteroscedasticPredictive):
    """A predictive that also has torchregress's attributes ``std``, ``samples`` and ``extra``."""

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


class HeteroscedasticLaplaceRegressor(Stored, nn.Module):
    """Train a backbone and a head, then fit a Laplace posterior; the interface of torchregress.

    The default posterior covers the head with the GGN. ``hessian_structure="diag"`` with
    ``backend=HeteroEF`` gives torchregress's variance,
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
    hessian_structure : str, optional
        As in ``Laplace(...)``. By default it is full, or kron beyond 2,048 covered weights for
        each target.
    subset_of_weights, backend
        As in ``Laplace(...)``.
    **laplace_options
        Further arguments of ``Laplace(...)``, such as ``likelihood`` or ``dict_key_y``.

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
        hessian_structure: str | None = None,
        subset_of_weights: str = "last_layer",
        backend: type | None = None,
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
        self.laplace: HeteroLaplace | None = None
        self._new_laplace()  # Bad arguments fail now, not after the training.
        self.register_load_state_dict_post_hook(_load_posterior)

    def _model(self) -> nn.Module:
        """Return the backbone, head and link as one module that gives natural parameters."""
        return nn.Sequential(self.base_model, self.head, self.link)

    def _affordable_structure(self) -> str:
        """Return the default Hessian structure: "full" if that is small enough, and else "kron"."""
        if self.subset_of_weights == "subnetwork":
            return "full"
        covered = self.head if self.subset_of_weights == "last_layer" else self._model()
        size = sum(weight.numel() for weight in covered.parameters())
        targets = 1
        if isinstance(covered, NaturalHeteroscedasticHead):
            targets = covered.out_features
        elif isinstance(covered, nn.Linear):
            targets = max(1, covered.out_features // 2)
        block = size // targets
        if block <= _MOST_FOR_FULL and size * block <= _MOST_ELEMENTS:
            return "full"
        return "kron"

    def _new_laplace(self, stored: Mapping[str, Any] | None = None) -> HeteroLaplace:
        """Return an unfitted Laplace object for the backbone and the head.

        A ``stored`` checkpoint supplies the structure and the backend, where the user gave none.
        """
        structure = self.hessian_structure
        backend = self.backend
        choices: Mapping[str, Any] = {}
        if stored is not None:
            choices = checkpoint.stored_choices(stored)
        if choices:
            structure = structure or choices["structure"][1]
            if backend is None and choices["curvature"] == "ef":
                backend = HeteroEF

        head: dict[str, Any] = {}
        if self.subset_of_weights == "last_layer":
            head["last_layer_name"] = "1"
        cls = our_class(self.subset_of_weights, structure or self._affordable_structure())
        return cls(
            self._model(),
            prior_precision=self.prior_precision + self.jitter,
            backend=backend,
            **(head | self.laplace_options),
        )

    def forward(self, x: object) -> Tensor:
        """Return the natural parameters at the present weights."""
        return self.link(self.head(self.base_model(x)))

    def fit(
        self,
        train_loader: Loader,
        lr: float = 1e-3,
        epochs: int = 10,
        *,
        progress_bar: bool = False,
    ) -> Self:
        """Train with Adam, fit the posterior, and return ``self``.

        The objective is the loss per row plus the head's prior divided by the number of rows.
        After a failure, the weights and the earlier posterior are as they were.

        Parameters
        ----------
        train_loader : iterable
            Batches, as for a Laplace object's ``fit``.
        lr : float
            Adam's learning rate.
        epochs : int
            The passes of training; 0 only fits the posterior.
        progress_bar : bool
            Whether to show progress.
        """
        if epochs < 0:
            raise ValueError(f"`epochs` must not be negative, not {epochs}.")
        la = self._new_laplace()
        device = next(self.parameters()).device
        with standard_modes(device, grad=True), restored_on_failure(self):
            if epochs and any(weight.requires_grad for weight in self.parameters()):
                train_loader = repeatable(train_loader)
                self._train(train_loader, la.approximation, lr, epochs, progress_bar)
            la.fit(train_loader, progress_bar=progress_bar)
        self.laplace = la
        return self

    def _train(
        self, loader: Loader, approximation: Approximation, lr: float, epochs: int, show: bool
    ) -> None:
        """Minimize the negative log-likelihood plus the head's weight penalty with Adam."""
        form = approximation.batches
        loss_fn = NaturalNLLLoss(approximation.family, reduction="sum")
        sizes = [_count_values(batch) for batch in form.read_checked(loader)]
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        device = weights[0].device
        model = training_copy(self._model(), form, None)
        optimizer = torch.optim.Adam(weights, lr=lr)
        start_training(model)

        for epoch in progress(range(epochs), show, "Training"):
            for index, (x, y, weight) in form.read(loader):
                optimizer.zero_grad()
                eta = run(model, to_device(x, device, weights[0].dtype))
                y = y.to(device, copy=y.is_inference())
                if weight is None:
                    loss = loss_fn(eta, y, None) / y.numel()
                else:
                    # Weighted batches share one divisor, so that a weight counts across them too.
                    divisor = sum(sizes) / len(sizes)
                    loss = loss_fn(eta, y, weight.to(device)) / divisor
                penalty = sum(parameter.square().sum() for parameter in self.head.parameters())
                loss = loss + 0.5 * self.prior_precision * penalty / sum(sizes)
                remedy = f"Training diverged in epoch {epoch}: lower `lr`, or standardize the data."
                check_finite([loss], "losses", index, remedy)
                loss.backward()
                optimizer.step()

    def fitted_laplace(self) -> HeteroLaplace:
        """Return the fitted Laplace object, or raise if ``fit`` has not run yet."""
        if self.laplace is None:
            raise AttributeError("The regressor is not fitted. Run `fit(train_loader)` first.")
        return self.laplace

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Move the posterior with the weights, in ``to``, ``double`` and their like."""
        moved = None
        if self.laplace is not None:
            moved = self.laplace.fitted_model.converted(fn)
        super()._apply(fn, recurse)
        if self.laplace is not None and moved is not None:
            self.laplace.fitted_model = moved
        return self

    def predict_distribution(
        self,
        x: object,
        n_samples: int | None = None,
        *,
        method: str = "sampling",
        generator: torch.Generator | None = None,
        progress_bar: bool = False,
    ) -> HeteroscedasticPredictive:
        """Predict as the Laplace classes do, by sampling unless ``method`` says otherwise.

        The result also has ``std`` (the total), ``samples`` (draws of the targets for the ``B``
        rows: ``(B, S)`` for one target, else ``(B, S, K)``), and the two variances by name in
        ``extra``.

        Parameters
        ----------
        x, method, generator, progress_bar
            As in a Laplace object's ``predict_distribution``.
        n_samples : int, optional
            The number of weight draws and of ``samples``; by default the regressor's own.
        """
        if n_samples is None:
            n_samples = self.n_samples
        prediction = self.fitted_laplace().predict_distribution(
            x, method, n_samples, generator, progress_bar=progress_bar
        )
        result = object.__new__(_RegressorPredictive)
        vars(result).update(vars(prediction))
        samples = result.sample((n_samples,), generator).movedim(0, 1)
        if samples.shape[-1] == 1:
            samples = samples.squeeze(-1)
        result.samples = samples
        return result

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without batch data that layers cached in their attributes."""
        state = super().__getstate__()
        names = self.laplace and vars(self.laplace.fitted_model.network.module).get(ERASED)
        if names:
            model = replicate(self._model())
            erase(model, names)
            state["_modules"] = dict(zip(self._modules, model.children()))
        return state

    def get_extra_state(self) -> dict[str, Any]:
        """Return the posterior, which ``state_dict()`` stores beside the weights."""
        state = None if self.laplace is None else self.laplace.state_dict()
        if state and state["identity"]["weights"] != identity.weights_digest(self._model()):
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
    ) -> tuple[list[str], list[str]]:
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


def _load_posterior(regressor: HeteroscedasticLaplaceRegressor, keys: object) -> None:
    """Rebuild the regressor's stored posterior. This hook runs after the weights have loaded."""
    stored = vars(regressor).pop("_stored", {}).get("laplace")
    la = None
    if stored is not None:
        la = regressor._new_laplace(stored)
        la.load_state_dict(stored)
    regressor.laplace = la
