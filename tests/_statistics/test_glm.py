"""The kernel's fits, against a general optimiser on the same objective."""

import numpy as np
import pytest
from scipy import linalg, optimize

from scimpute_tools._statistics.responses.glm import Regression, Variances


@pytest.mark.parametrize("donor", [np.arange(8), np.array([0, 0, 1, 1, 2, 2, 3, 4])], ids=["single", "pairs"])
@pytest.mark.parametrize("level", [2, 100, 1e5])
def test_a_fit_is_the_mode_and_its_laplace_approximation(donor, level):
    rng, n = np.random.default_rng(0), len(donor)
    columns, exposure = np.c_[rng.normal(size=n), np.ones(n), np.arange(n) % 2], rng.lognormal(0, 0.5, (n, 1))
    counts = rng.poisson(level * exposure * rng.lognormal(0, 0.7, (n, 70))) + 0.125
    extra, constant = np.linspace(0, 0.1, n), np.ones(70)
    variances = Variances(0.2 * constant, extra, 0.5 * constant, np.outer([0.3, np.inf, np.inf], constant))
    fit = Regression(counts, exposure, columns, donor).fit(variances, tolerance=1e-5)

    donors = np.eye(donor.max() + 1)[donor] if donor.max() < n - 1 else np.empty((n, 0))
    matrix = np.hstack([columns, np.eye(n), donors])
    precision = np.r_[1 / 0.3, 0, 0, 1 / (0.2 + extra), np.full(donors.shape[1], 2)]
    for gene in (0, 69):
        y = counts[:, gene]

        def mean(theta):
            return exposure[:, 0] * np.exp(matrix @ theta)

        def information(theta):
            return matrix.T * mean(theta) @ matrix + np.diag(precision)

        best = optimize.minimize(
            lambda theta, y=y: (y * np.log(y / mean(theta)) - y + mean(theta)).sum() + precision @ theta**2 / 2,
            np.eye(len(precision))[1] * np.log(level),
            jac=lambda theta, y=y: matrix.T @ (mean(theta) - y) + precision * theta,
            hess=information,
            method="trust-exact",
        )
        log_determinant = np.linalg.slogdet(information(best.x))[1] - np.log(precision[precision > 0]).sum()
        assert fit.deviance[gene] == pytest.approx(2 * best.fun, abs=0.01)
        assert fit.log_determinant[gene] == pytest.approx(log_determinant, abs=0.02)
        assert fit.change[gene] == pytest.approx(best.x[2], abs=0.002)
        assert fit.variance[gene] == pytest.approx(linalg.inv(information(best.x))[2, 2], rel=0.01)
