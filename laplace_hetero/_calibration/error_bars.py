"""A finished predictor: what ``add_error_bars`` and ``condition`` return."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._inference.fitted_model import FittedModel
from .._inference.prior import Prior
from .._math.predictive import HeteroscedasticPredictive
from .._network.batches import Batch
from .._network.calling import refuse_tracing
from .._network.inputs import Inputs
from .._network.learned_noise import WithLearnedNoise
from .._storage import checkpoint
from .noise import NoiseModel


class ErrorBars:
    """A network's linearized predictive, split into aleatoric and epistemic variance.

    It holds its own copy of the network and never changes. Print it to see how it was made.

    Attributes
    ----------
    correlation : Tensor or None
        That of the targets' errors, ``(K, K)``, where it was estimated.
    enable_backprop : bool
        Whether predictions are differentiable in the inputs.
    """

    def __init__(
        self,
        fitted_model: FittedModel,
        correlation: Tensor | None = None,
        enable_backprop: bool = False,
    ) -> None:
        self._fitted, self.correlation = fitted_model, correlation
        self.enable_backprop = bool(enable_backprop)

    @property
    def fitted_model(self) -> FittedModel:
        refuse_tracing()
        return self._fitted

    @property
    def subset_of_weights(self) -> str:
        """Which weights the posterior covers."""
        return self._fitted.fit.approximation.subset.name

    @property
    def hessian_structure(self) -> str:
        """How their curvature is kept."""
        return self._fitted.fit.approximation.structure

    @property
    def df(self) -> float:
        """The predictive's degrees of freedom; ``math.inf`` if it is Gaussian."""
        return self._fitted.fit.approximation.family.df

    def predict_distribution(
        self, x: object, *, progress_bar: bool = False
    ) -> HeteroscedasticPredictive:
        """Predict each target's distribution. Its draws and covariance carry the ``correlation``.

        Parameters
        ----------
        x : Tensor, mapping or DataLoader
            One input, or batches of inputs with or without targets.
        progress_bar : bool
            Whether to show progress over the batches.
        """
        result = self.fitted_model.predict(
            x, progress_bar=progress_bar, differentiable=self.enable_backprop
        )
        moments = result.mean, result.aleatoric_variance, result.epistemic_variance
        return HeteroscedasticPredictive(*moments, df=self.df, correlation=self.correlation)

    def __call__(
        self, x: object, *, joint: bool = False, diagonal_output: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return ``(mean, aleatoric, epistemic)``; the arguments are a Laplace object's."""
        mean, aleatoric, epistemic = self.fitted_model.moments(
            x, "joint" if joint else "none" if diagonal_output else "targets", self.enable_backprop
        )
        return mean, aleatoric, epistemic

    def functional_samples(
        self,
        x: object,
        *,
        n_samples: int = 100,
        generator: torch.Generator | None = None,
        joint: bool = False,
    ) -> Tensor:
        """Draw the mean function, ``(S, ..., K)``; the arguments are a Laplace object's."""
        options = n_samples, generator, self.enable_backprop, joint, True
        return self.fitted_model.linearized_draws(x, *options)[0]

    def predictive_samples(
        self, x: object, *, n_samples: int = 100, generator: torch.Generator | None = None
    ) -> Tensor:
        """Draw targets, ``(S, ..., K)``; the arguments are a Laplace object's."""
        return self.predict_distribution(x).rsample((n_samples,), generator)

    def condition(self, x: Inputs, y: Tensor, weight: Tensor | None = None) -> "ErrorBars":
        """Return a predictor that has also seen these rows; as for a Laplace object."""
        fitted = self.fitted_model.condition(Batch(x, y, weight))
        return ErrorBars(fitted, self.correlation, self.enable_backprop)

    def freeze(self) -> nn.Module:
        """Return a plain module from ``x`` to ``(mean, aleatoric, epistemic)``, for serving."""
        return self.fitted_model.freeze()

    def _extras(self) -> dict[str, Any]:
        fitted = self._fitted
        tensors = {
            "shift": fitted.shift,
            "bias": fitted.bias,
            "observations": fitted.observations,
            "correlation": self.correlation,
        }
        return {key: None if value is None else value.clone() for key, value in tensors.items()} | {
            "approximation": checkpoint.describe(fitted.fit),
            "enable_backprop": self.enable_backprop,
        }

    def _restore(self, fitted: FittedModel, state: Mapping[str, Any]) -> None:
        with torch.inference_mode(False):
            shift, bias, observations, self.correlation = (
                None if state[key] is None else state[key].to(fitted.fit.network.device, copy=True)
                for key in ("shift", "bias", "observations", "correlation")
            )
        self._fitted = replace(fitted, shift=shift, bias=bias, observations=observations)
        self.enable_backprop = state["enable_backprop"]

    def state_dict(self) -> dict[str, Any]:
        """Return everything but the model, as tensors and plain values, for ``from_state_dict``."""
        module, noise = self._fitted.fit.network.module, None
        if isinstance(module, WithLearnedNoise) and module.noise is not None:
            tensors = {name: value.clone() for name, value in module.noise.named_buffers()}
            noise = {"spread": module.spread, "layers": dict(module.layers), "tensors": tensors}
        fit = checkpoint.save(self._fitted)
        return {
            "format_version": checkpoint.FORMAT_VERSION,
            "fit": fit,
            "noise": noise,
        } | self._extras()

    @classmethod
    def from_state_dict(cls, model: nn.Module, state_dict: Mapping[str, Any]) -> Self:
        """Return the predictor that a ``state_dict()`` was taken from.

        Parameters
        ----------
        model : nn.Module
            The trained network, with the same weights; anything else is refused.
        state_dict : mapping
            What ``state_dict()`` gave.
        """
        checkpoint.check_version(state_dict)
        result = object.__new__(cls)
        try:
            approximation = checkpoint.approximation_of(state_dict["approximation"])
            if (noise := state_dict["noise"]) is not None:
                device = next(model.parameters()).device
                model = WithLearnedNoise(model, noise["spread"])
                model.layers = dict(noise["layers"])
                model.noise = NoiseModel(**noise["tensors"]).to(device)
            result._restore(checkpoint.load(state_dict["fit"], model, approximation), state_dict)
        except KeyError as error:
            raise ValueError(
                f"The checkpoint lacks {error}. Pass it whole; a Laplace object's checkpoint goes "
                "to its `load_state_dict`."
            ) from None
        return result

    def __copy__(self) -> "ErrorBars":
        return ErrorBars(self._fitted, self.correlation, self.enable_backprop)

    def __getstate__(self) -> dict[str, Any]:
        return self._extras() | {
            "fit": checkpoint.pack(self._fitted.fit),
            "prior": tuple(self._fitted.prior),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        fit = checkpoint.unpack(state["fit"], checkpoint.approximation_of(state["approximation"]))
        self._restore(FittedModel(fit, Prior(*state["prior"]).frozen()), state)

    def __repr__(self) -> str:
        fitted = self._fitted
        mean = "the network's own" if fitted.shift is None else "refitted"
        if fitted.observations is not None:
            mean += f", conditioned on {len(fitted.observations)} new values"
        subset = f"{self.subset_of_weights!r} ({fitted.fit.network.size:,} weights)"
        return (
            f"ErrorBars(subset_of_weights={subset}, hessian_structure={self.hessian_structure!r}, "
            f"df={self.df:.3g}, mean: {mean})"
        )
