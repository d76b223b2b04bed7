"""Test log-likelihoods of two peers on the regression tables, which `uci.py` compares with.

They were measured apart from this package, on the splits of `tables.py`, with one seed each. Each
figure is the mean over the test rows, in nats and in the target's units. A list has one figure for
each split, from split 0 on.

- The code of Immer et al. (2023), github.com/aleximmer/heteroscedastic-nn at commit 95f0bef, ran
  with its `configs/uci.yaml` and each of its two heads. That is one network of 50 GELU units, in
  float64 on standardized data. Adam trains it for 5,000 epochs in batches of 256, at a rate that
  falls from 1e-2 to 1e-5. Every 50 epochs after the first 100, a full Laplace approximation tunes
  a layerwise prior for 50 steps, and the best evidence is kept. Predictions linearize the whole
  mean. `uci.py --methods paper` runs this recipe through laplace-torch.
- NGBoost had a Normal distribution and up to 2,000 trees, and stopped early on 20% of the training
  rows.
"""

TEST_LOG_LIKELIHOOD = {
    "paper_natural": {
        "yacht": [-0.326, -0.331, -0.322],
        "boston": [-2.257, -2.495, -2.176],
        "energy": [-0.514, -0.991, -0.561],
        "concrete": [-2.924, -2.921, -2.905],
        "wine": [-0.898, -0.956, -1.126],
        "power": [-2.832],
        "kin8nm": [1.327],
        "naval": [6.302],
    },
    "paper_meanvar": {
        "yacht": [0.495, 0.215, 0.931],
        "boston": [-2.46, -2.487, -2.233],
        "energy": [-0.393, -3.865, -0.32],
        "concrete": [-2.913, -3.393, -2.885],
        "wine": [-0.868, -1.102, -1.119],
        "power": [-2.981],
        "kin8nm": [1.366],
        "naval": [7.543],
    },
    "ngboost": {
        "yacht": [-0.674, -0.411, -0.378],
        "boston": [-2.414, -2.449, -2.409],
        "energy": [-0.478, -1.321, -0.436],
        "concrete": [-3.17, -3.018, -2.797],
        "wine": [-0.896, -0.87, -1.111],
        "power": [-3.424],
        "kin8nm": [0.405],
        "naval": [4.862],
    },
}
