"""The mathematics, in plain torch.

Axis letters, used throughout the package:

- ``B`` rows of a batch; ``N`` output positions (``B`` times any sequence or pixel axes)
- ``K`` targets; ``R`` directions per position and target
- ``I`` inputs and ``O`` output units of a layer; ``P`` parameters
- ``S`` draws; ``M`` mixture components
"""
