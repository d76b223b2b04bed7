"""What a model's output holds, and which of its axes lists the targets.

Inside the package there is one layout: rows first, then any pixels or time steps, then targets. An
output with a spread (a predicted noise level) is ``(B, ..., 2K)`` there, and one without is
``(B, ..., K)``.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import natural
from .heads import mean_and_precision_of

SPREADS = (None, "variance", "log_variance", "std", "natural")


class Layout(NamedTuple):
    """How to read a trained network's output as a mean and, if it predicts noise, a log-precision.

    Attributes
    ----------
    spread : str or None
        How the model expresses its noise, such as ``"std"``; None if it returns a mean alone.
    target_axis : int or None
        The targets' axis, counted from the end. None if the only target has no axis.
    targets : tuple of int
        ``(K,)``, or the shape that the model gives its ``K`` targets on its last axes.
    is_gradient : bool
        Whether the model calls ``torch.autograd.grad`` to compute its output.
    exact : tuple of int
        The targets that have no error, so that the weights are taken not to move them.
    key : str, optional
        The entry to read, if the model returns a mapping.
    """

    spread: str | None = None
    target_axis: int | None = -1
    targets: tuple[int, ...] = (1,)
    is_gradient: bool = False
    exact: tuple[int, ...] = ()
    key: str | None = None

    @property
    def parts(self) -> int:
        """The number of outputs for each target: 1 for a mean alone, 2 with a noise level."""
        return 1 if self.spread is None else 2

    @property
    def width(self) -> int:
        """The number of outputs per row, pixel or time step: ``K`` means, and any noise levels."""
        return self.parts * math.prod(self.targets)

    def inward(self, values: Tensor) -> Tensor:
        """Rearrange values shaped like the model's output to targets last, ``(B, ..., K)``."""
        if values.ndim < 2:  # One target, or a closing `squeeze()` has taken the only row's axis.
            single = self.target_axis is None or self.targets != (1,)
            shape = (1, -1) if single else (-1, 1)
            values = values.reshape(shape)
        if self.target_axis is None:
            return values.unsqueeze(-1)
        if len(self.targets) > 1:
            return values.flatten(-len(self.targets))
        if self.target_axis == -1:
            return values
        return values.movedim(self.target_axis, -1)

    def outward(self, values: Tensor) -> Tensor:
        """Rearrange values ``(..., K)``, with targets last, to the shape of the model's output."""
        if self.target_axis is None:
            return values.squeeze(-1)
        if len(self.targets) > 1:
            return values.unflatten(-1, self.targets)
        if self.target_axis == -1:
            return values
        return values.movedim(-1, self.target_axis)

    def per_target(self, values: Tensor) -> Tensor:
        """Reshape one value per target, ``(..., K)``, to broadcast with the model's output."""
        axes_after_targets = -1 - (self.target_axis or -1)
        return values.unflatten(-1, (*self.targets[:-1], -1, *[1] * axes_after_targets))

    def along_last_axis(self, matrix: Tensor) -> Tensor:
        """Return the diagonal blocks of ``matrix`` ``(..., K, K)`` along the targets' last axis.

        A model may arrange its ``K`` targets on several axes, and each block is for those that
        differ only in the last index. If the targets have only one axis, the result is the whole
        matrix.
        """
        if len(self.targets) == 1:
            return matrix
        sizes = math.prod(self.targets[:-1]), self.targets[-1]
        blocks = matrix.unflatten(-1, sizes).unflatten(-3, sizes).diagonal(0, -4, -2)
        return blocks.movedim(-1, -3).unflatten(-3, self.targets[:-1])

    def picked(self, output: object) -> object:
        """Return the entry ``key`` of a model's output.

        Without a ``key``, return the entry ``"logits"`` of a mapping, and any other output as it
        is.
        """
        if self.key is None:
            return natural.unwrap_logits(output)
        if not (isinstance(output, Mapping) and self.key in output):
            found = list(output) if isinstance(output, Mapping) else f"a {type(output).__name__}"
            raise ValueError(f"`dict_key_output` is {self.key!r}, but the model returns {found}.")
        return output[self.key]

    def read(self, output: object) -> Tensor:
        """Rearrange a model's raw output so that the targets are last, in at least float32.

        The last axis has the means, followed by the log-precisions if the model predicts its noise.
        """
        output = self.picked(output)
        if isinstance(output, Mapping):
            raise ValueError(
                f"The model returns the entries {list(output)}. Name one with `dict_key_output`."
            )
        if self.spread is None:
            if not isinstance(output, Tensor):
                raise ValueError(
                    f"The model returned a {type(output).__name__}, not a mean alone. Say what its "
                    'second part is: spread="variance", "log_variance" or "std".'
                )
            return self.inward(natural.widened(output))

        axis = self.target_axis or -1
        if isinstance(output, Tensor) and output.ndim and output.shape[axis] % 2 == 0:
            output = output.chunk(2, axis)
        if isinstance(output, Sequence):
            output = [self.inward(natural.widened(part)) for part in output]
        if self.spread == "natural":
            eta = torch.cat(output, -1) if isinstance(output, list) else output
            mean, precision = natural.mean_and_precision(natural.check_layout(eta))
        else:
            mean, precision = mean_and_precision_of(output, self.spread)

        limits = torch.finfo(precision.dtype)
        precision = torch.where(precision < 0, precision, precision.clamp(limits.tiny, limits.max))
        return torch.cat([mean, precision.log()], -1)

    def mean(self, output: Tensor) -> Tensor:
        """Return the mean ``(..., K)`` from an output with the means, then any log-precisions."""
        return output if self.spread is None else output.chunk(2, -1)[0]

    def mean_direction(self, output: Tensor) -> Tensor:
        """Return the cotangent of ``output`` whose backward pass gives the mean's gradient.

        ``output`` ``(N, parts K)`` has the means and, if ``parts`` is 2, the log-precisions. The
        result is ``(N, 1, parts, K)``: 1 for each mean, except for targets that have no error, and
        0 elsewhere.
        """
        ones = torch.ones_like(self.mean(output))
        if self.exact:
            ones = ones * ones.new_tensor([k not in self.exact for k in range(ones.shape[-1])])
        return torch.stack([ones, 0 * ones][: self.parts], 1).unsqueeze(1)


class NaturalLayout(Layout):
    """The layout of an output ``(..., 2K)`` that holds a Gaussian's natural parameters.

    Unlike other layouts, it leaves them as they are instead of reading means and log-precisions.
    """

    __slots__ = ()

    def inward(self, values: Tensor) -> Tensor:
        return values

    def read(self, output: object) -> Tensor:
        return natural.check_layout(output)

    def mean(self, output: Tensor) -> Tensor:
        return natural.mean_and_precision(output)[0]

    def mean_direction(self, output: Tensor) -> Tensor:
        return natural.mean_direction(*natural.mean_and_precision(output))


NATURAL = NaturalLayout("natural")
