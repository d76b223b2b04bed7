"""The mathematics, in plain torch.

Axis letters, used throughout the package:

- ``B`` rows of a batch; ``N`` output positions (``B`` times any sequence or pixel axes)
- ``K`` targets; ``R`` directions per position and target
- ``I`` inputs and ``O`` output units of a layer; ``P`` parameters
- ``S`` draws; ``M`` mixture components
- ``D`` features; ``A`` point masses; ``G`` nodes of a grid or a quadrature

Terms, used throughout the package:

- A *row* is one example, a *target* one predicted quantity, and a *label* its observed value.
- A *position* is one row of a table, or one pixel or time step of a row's output.
- The *covered* weights are those that the posterior is over. The others stay fixed.
- A *root* of a covariance is any matrix ``C`` for which it equals ``C C^T``.
- A *direction* is a cotangent of the model's output, whose backward pass gives a gradient.
- The *readout* is the vector of a network's features from which the noise is predicted.
- A *normal score* is a value's quantile level, mapped through the standard normal's inverse CDF.
- The *local error* is the epistemic error that draws of the weights do not produce.
"""
