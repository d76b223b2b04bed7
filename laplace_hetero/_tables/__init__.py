"""The parts of ``HeteroscedasticMLPRegressor``, from a raw table to a calibrated ensemble.

``columns`` reads the table, ``preparation`` encodes it, ``training`` trains and weighs the members,
``errors`` fits the distribution of their errors, and ``model`` predicts.

A *member* is one model of the ensemble, and a *kind* is a group of members that are built alike:
the narrow networks, the wide networks or the linear model. A *number* is a numeric feature. A value
is *unfamiliar*, and is imputed, if it is a new or very rare category or an unexpected gap.
"""
