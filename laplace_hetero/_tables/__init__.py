"""The parts of ``HeteroscedasticMLPRegressor``, from a raw table to a calibrated ensemble.

``columns`` reads the table, ``preparation`` encodes it, ``training`` trains and weighs the members,
``errors`` fits the distribution of their errors, and ``model`` predicts.
"""
