"""``add_error_bars`` and the parts of its result. ``trained.py`` lists the steps: start there.

The axis letters are those of ``_math``, with a few more: ``F`` covariates, ``H`` log magnitudes of
each target, ``A`` exact values, ``Q`` parameters of the mixture and ``C`` parts of the mean's
variance. ``M`` also counts networks, and ``P`` the outputs of a noise network for each target.

A *position* is one index of the output apart from the targets' axis: a row of a table, a pixel or a
time step. The *covariates* of a position are the readout of the user's network there, which is all
that the noise may depend on. A *variation* is the part of a parameter that depends on them.
"""
