"""Judging a predictor on held-out rows: calibration, conformal intervals, comparisons."""
