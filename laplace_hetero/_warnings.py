"""The warnings that this package gives, so that each kind can be filtered or made an error."""


class DataWarning(UserWarning):
    """Some rows, labels, weights or columns are not what they should be, or were left out."""


class CalibrationWarning(RuntimeWarning):
    """The error bars, or their split into aleatoric and epistemic variance, may be far off."""


class ConvergenceWarning(RuntimeWarning):
    """An optimization stopped before it had converged."""
