"""A finished predictor: what ``add_error_bars`` and ``condition`` return."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._inference.fitted_model import FittedModel
from .._math.coupling import Coupling
from .._math.predictive import HeteroscedasticPredictive
from .._network.batches import Batch, progress
from .._network.calling import refuse_tracing, standard_modes
from .._network.inputs import Inputs, map_inputs
from .._pickles import Stored, opened
from .._storage import error_bars as storage
from .._storage.error_bars_3 import StudentTNoise
from .conditioning import conditioned
from .frozen import freeze
from .networks import NetworkAverage
from .noise_model import NoiseModel
from .novelty import Novelty


class ErrorBars(Stored):
    """The predictive distribution of one or more networks, with aleatoric and epistemic variance.

    It holds its own copy of each network and never changes. Print it to see how it was made.
    Results have the shape of the model's own output.

    Attributes
    ----------
    enable_backprop : bool
        Whether predictions are differentiable in the inputs.
    """

    def __init__(
        self,
        networks: NetworkAverage,
        novelty: Novelty | None = None,
        sampled: float = 1.0,
        enable_backprop: bool = False,
    ) -> None:
        self._networks = networks
        self._novelty = novelty
        self._sampled = sampled  # The least share of a loader's positions that the fit has seen.
        self.enable_backprop = bool(enable_backprop)

    @property
    def networks(self) -> NetworkAverage:
        # Every prediction starts here, so this is where an attempt to trace one is refused.
        refuse_tracing()
        return self._networks

    @property
    def fitted_model(self) -> FittedModel:
        return self.networks.members[0]

    @property
    def subset_of_weights(self) -> str:
        """The weights in the posterior: ``"all"``, ``"last_layer"`` or ``"subnetwork"``."""
        return self.fitted_model.fit.approximation.subset.name

    @property
    def hessian_structure(self) -> str:
        """The structure of the posterior's curvature, such as ``"full"`` or ``"kron"``."""
        return self.fitted_model.fit.approximation.structure

    @property
    def df(self) -> float:
        """The degrees of freedom of the predictive's components; ``math.inf`` for Gaussians."""
        return self._networks.df

    @property
    def correlation(self) -> Tensor | None:
        """The copula's correlation ``(K, K)`` between the targets, or None if none was estimated.

        It is the correlation of the errors' normal scores.
        """
        return self._networks.coupling.along_last_axis(self._networks.network.layout)

    def predict_distribution(
        self, x: object, *, progress_bar: bool = False
    ) -> HeteroscedasticPredictive:
        """Predict each target's distribution. Its draws move together as the errors do.

        Parameters
        ----------
        x : Tensor, mapping, graph or DataLoader
            One input, or batches of inputs with or without targets.
        progress_bar : bool
            Whether to show progress over the batches.
        """
        batches = progress(
            self._networks.network.batches.read_inputs(x), progress_bar, "Predicting"
        )
        return self.networks.predictive(batches, self.enable_backprop)

    def __call__(
        self, x: object, *, joint: bool = False, diagonal_output: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean, the aleatoric variance and the epistemic variance or covariance.

        Parameters
        ----------
        x : Tensor, mapping, graph or DataLoader
            As for ``predict_distribution``.
        joint : bool
            Whether to return the epistemic covariance of all the values. The mean and the aleatoric
            variance are then flat.
        diagonal_output : bool
            Whether to return epistemic variances, shaped like the mean. Without this or ``joint``,
            the result is the covariance between the targets, with the axes of rows and of any
            pixels or time steps first, and then ``(K, K)``.
        """
        networks = self.networks
        layout = self._networks.network.layout
        if not (joint or diagonal_output) and layout.target_axis is None:
            batches = self._networks.network.batches.read_inputs(x)
            # Without an axis of targets, the last one stands in.
            mean, noise, epistemic = networks.along_last_positions(batches, self.enable_backprop)
            return layout.outward(mean), layout.outward(noise), epistemic
        if joint:
            mean, noise, epistemic = networks.moments(x, "joint", self.enable_backprop)
            return mean, noise, epistemic
        if diagonal_output:
            mean, noise, epistemic = networks.moments(x, "none", self.enable_backprop)
            return layout.outward(mean), layout.outward(noise), layout.outward(epistemic)
        mean, noise, epistemic = networks.moments(x, "targets", self.enable_backprop)
        return layout.outward(mean), layout.outward(noise), layout.along_last_axis(epistemic)

    def functional_samples(
        self,
        x: object,
        *,
        n_samples: int = 100,
        generator: torch.Generator | None = None,
        joint: bool = True,
    ) -> Tensor:
        """Draw the mean function at ``x``, without the labels' noise, as ``(n_samples, ...)``.

        With ``joint``, the rows of a draw share their epistemic error. Otherwise the rows are drawn
        independently.
        """
        draws, _ = self.networks.linearized_draws(
            x, n_samples, generator, self.enable_backprop, across_rows=joint, across_targets=True
        )
        return self._networks.network.layout.outward(draws)

    def predictive_samples(
        self,
        x: object,
        *,
        n_samples: int = 100,
        generator: torch.Generator | None = None,
        joint: bool = True,
    ) -> Tensor:
        """Draw labels at ``x`` from the predictive distribution, as ``(n_samples, ...)``.

        With ``joint``, the rows of a draw share their epistemic error. Otherwise the rows are drawn
        independently.
        """
        return self.predict_distribution(x).rsample((n_samples,), generator, joint=joint)

    def ood_p_value(self, x: object) -> Tensor:
        """Return the conformal p-value of how unusual each row's input is, ``(N,)``.

        Of rows like the validation rows, about 5% get under 0.05, and no more on average. The least
        value is ``1 / (n + 1)``, for the ``n`` validation rows that were scored (at most 2,000).

        Parameters
        ----------
        x : Tensor, mapping, graph or DataLoader
            As for ``predict_distribution``.
        """
        network = self._networks.network
        noise = self._networks.noise
        if self._novelty is None or noise is None:
            raise ValueError(
                "This predictor holds no scores of validation rows: it comes from a Laplace object "
                "or from an earlier release. Call `add_error_bars`."
            )
        (rows,) = self.fitted_model.over(network.batches.read_inputs(x), "summaries", False)
        with standard_modes(network.device):
            return self._novelty.p_values(rows, noise.average_log_variance(rows))

    def condition(self, x: Inputs, y: Tensor, weight: Tensor | None = None) -> "ErrorBars":
        """Return a predictor whose posterior is conditioned on new rows, without any training.

        The linearized mean and its epistemic variance are updated, and the noise model stays.
        Labels that are plainly errors are left out, with a warning.

        Parameters
        ----------
        x : Tensor, mapping or graph
            One batch of inputs.
        y : Tensor
            Their labels.
        weight : Tensor, optional
            The weights of the rows or of the labels, as in a ``Batch``.
        """
        network = self._networks.network
        (batch,) = network.batches.read_checked([Batch(x, y, weight)])
        with standard_modes(network.device):
            networks = conditioned(self.networks, batch)
        return type(self)(networks, self._novelty, self._sampled, self.enable_backprop)

    def freeze(self, quantiles: Any = None) -> nn.Module:
        """Return a plain module from ``x`` to ``(mean, aleatoric, epistemic)``, for serving.

        Parameters
        ----------
        quantiles : sequence of float, optional
            With these, the module returns the predictive's quantiles, on a new first axis.
        """
        return freeze(self, quantiles)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Return a copy on another device or of another dtype, as ``Tensor.to`` does."""
        network = self.networks.network
        like = network.empty().to(*args, **kwargs)
        if not like.is_floating_point():
            raise TypeError(f"`ErrorBars.to` takes a floating-point dtype, not {like.dtype}.")

        def moved(value: Any) -> Any:
            return value.to(like.device) if isinstance(value, Tensor) else value

        novelty = map_inputs(moved, self._novelty)
        return type(self)(self.networks.to(like), novelty, self._sampled, self.enable_backprop)

    def _parts(self) -> dict[str, Any]:
        """Return a copy of the state other than the networks' Laplace fits, in storable form."""
        networks = self._networks
        novelty = self._novelty
        parts = {
            "disagreement": networks.disagreement,
            "inflation": networks.inflation,
            "noise": networks.noise and networks.noise.state(),
            "coupling": dict(zip(storage.COUPLING, networks.coupling)),
            "novelty": novelty and dict(zip(storage.NOVELTY, novelty)),
            "sampled": self._sampled,
            "enable_backprop": self.enable_backprop,
        }
        return deepcopy(parts)

    @classmethod
    def _from_parts(cls, members: list[FittedModel], parts: Mapping[str, Any]) -> Self:
        """Rebuild the predictor from each network's fit and the rest of its state, ``parts``."""
        noise = parts["noise"]
        novelty = parts["novelty"]
        if noise is not None:
            noise_class = NoiseModel if "mixture" in noise else StudentTNoise
            noise = noise_class.from_state(noise)
        coupling = Coupling._make(map(parts["coupling"].get, storage.COUPLING))
        return cls(
            NetworkAverage(
                tuple(members), parts["disagreement"], noise, coupling, parts["inflation"]
            ),
            novelty and Novelty._make(novelty[key] for key in storage.NOVELTY),
            parts["sampled"],
            parts["enable_backprop"],
        )

    def state_dict(self) -> dict[str, Any]:
        """Return everything but the model, as tensors and plain values, for ``from_state_dict``."""
        return storage.save(self._networks.members, self._parts())

    @classmethod
    def from_state_dict(
        cls, model: nn.Module | list[nn.Module], state_dict: Mapping[str, Any]
    ) -> Self:
        """Return the predictor that a ``state_dict()`` was taken from.

        Parameters
        ----------
        model : nn.Module or list of nn.Module
            What ``add_error_bars`` got, with the same weights; anything else is refused.
        state_dict : mapping
            What ``state_dict()`` gave.
        """
        return cls._from_parts(*storage.load(networks_in(model), state_dict))

    def __getstate__(self) -> dict[str, Any]:
        return storage.pack(self._networks.members, self._parts())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(self._from_parts(*storage.unpack(opened(state)))))

    def __repr__(self) -> str:
        fitted = self.fitted_model
        count = len(self._networks.members)
        noise = self._networks.noise
        if fitted.shift is not None:
            mean = "refitted"
        elif isinstance(noise, NoiseModel) and not noise.keeps_mean:
            mean = "that of the bounded distribution"
        elif count == 1:
            mean = "the network's own"
        else:
            mean = f"that of {count} networks"
        if fitted.observations is not None:
            mean += f", conditioned on {len(fitted.observations)} new values"
        if self._sampled < 1:
            mean += f"; learned from a random {self._sampled:.1%} of a loader's positions"

        description = noise.description if noise else f"df={self.df:.3g}"
        subset = f"{self.subset_of_weights!r} ({fitted.network.size:,} weights)"
        return (
            f"ErrorBars(subset_of_weights={subset}, hessian_structure={self.hessian_structure!r}, "
            f"noise: {description}, mean: {mean})"
        )


def networks_in(model: Any) -> list[nn.Module]:
    """Return ``model``, one module or several, as a list. Refuse any that has no parameters."""
    several = isinstance(model, list | tuple) or type(model) is nn.ModuleList
    models = list(model) if several else [model]
    if not models or not all(isinstance(m, nn.Module) and [*m.parameters()] for m in models):
        raise ValueError("`model` must be an nn.Module that has parameters, or a list of such.")
    return models
