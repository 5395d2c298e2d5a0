import numpy as np
import pytest
from scipy import stats

from tests.statespace.quick import unoptimised  # noqa: F401


@pytest.fixture
def polio_inputs():
    month = np.arange(1, 169)
    waves = [wave(2 * np.pi * month / period) for period in (12, 6) for wave in (np.cos, np.sin)]
    return np.stack([month / 1000, *waves], 1)


@pytest.fixture
def quadrature():
    """The log-likelihood, means and standard deviations for counts on an AR(1), on a grid."""

    def smooth(y, offset, a, variance):
        scale = np.sqrt(variance / (1 - a**2))
        grid, width = np.linspace(-6 * scale, 4 * scale, 120, retstep=True)
        moves = stats.norm.pdf(grid, a * grid[:, None], np.sqrt(variance)) * width
        rates = np.exp(offset + grid)
        seen = np.where(
            np.isnan(y)[:, None], 1, stats.poisson.pmf(np.nan_to_num(y)[:, None], rates)
        )
        laws, law, total, back = np.empty_like(seen), stats.norm.pdf(grid, 0, scale) * width, 0, 1
        for t in range(len(y)):
            total += np.log(law @ seen[t])
            laws[t] = law * seen[t] / (law @ seen[t])
            law = laws[t] @ moves
        for t in reversed(range(len(y))):
            laws[t] *= back / np.sum(laws[t] * back)
            back = moves @ (seen[t] * back / np.max(seen[t] * back))
        mean = laws @ grid
        return total, mean, np.sqrt(laws @ grid**2 - mean**2)

    return smooth
