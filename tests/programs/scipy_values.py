"""Prints seeded samples with SciPy's statistics of them, as JSON."""

import json

import numpy as np
from scipy import stats

rng = np.random.default_rng(0)
cases = []
for count in range(3, 33):
    x = np.sort(rng.integers(0, 60, count)) + np.arange(count) // 2
    y = rng.normal(rng.uniform(-1, 3), 1, count)
    gaps = rng.uniform(1, 3, count)
    cases.append(
        {
            "x": x.tolist(),
            "y": y.tolist(),
            "gaps": gaps.tolist(),
            "median": np.median(y),
            "slope": stats.theilslopes(y, x).slope,
            "t_test": stats.ttest_1samp(y, 0, alternative="greater").pvalue,
            "sign_test": stats.binomtest(count, count, alternative="greater").pvalue,
            # n times the least of n uniform spacings follows Beta(1, n - 1).
            "spacing": stats.beta.sf(gaps.min() / gaps.mean(), 1, count - 1),
        }
    )
print(json.dumps(cases))
