"""``add_error_bars`` and the parts of its result. ``trained.py`` lists the steps: start there.

In shapes, ``N`` counts rows and ``K`` targets, as in ``_math``. There are also ``F`` covariates,
``H`` log magnitudes of each target's output and gradient, ``A`` values that labels take exactly
(such as 0), ``Q`` parameters of the errors' Gaussian mixture and ``C`` parts of the mean's
variance. ``M`` also counts networks, and ``P`` the outputs of a noise network for each target.

A *position* is one index of the output apart from the targets' axis: a row of a table, a pixel or a
time step. The *covariates* of a position are the layer activations and outputs of the user's
network there (its *readout*), which are all that the noise may depend on. A *variation* is the part
of a mixture's parameter that depends on the covariates.
"""
