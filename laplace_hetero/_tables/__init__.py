"""The estimator's parts: from a table as it comes to a calibrated ensemble."""
