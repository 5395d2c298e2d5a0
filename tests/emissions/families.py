"""One small member of each family, with its log-density written independently in SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

from jaxhmm import emissions as em
from jaxhmm.core.parameters import Positive

COVARIANCES = np.array([[[1, 0.6], [0.6, 2]], [[0.5, -0.3], [-0.3, 1]]])
MEANS = np.array([[0.0, 1], [3, -2]])


class Logistic(em.AbstractEntrywise):
    """A user's family, which relies on every default."""

    location: jax.Array
    _scale: Positive

    def __init__(self, location, scale):
        self.location, self._scale = jnp.asarray(location, float), Positive(scale, "scale")

    @property
    def scale(self):
        return self._scale.value

    def log_prob(self, y):
        return jax.scipy.stats.logistic.logpdf(y, self.location, self.scale)

    def sample(self, key, states, inputs=None):
        return self.location[states] + self.scale[states] * jax.random.logistic(key, states.shape)


FAMILIES = {
    "categorical": lambda: em.Categorical([[0.7, 0.3, 0], [0.1, 0.2, 0.7]]),
    "alphabet": lambda: em.Categorical(special.softmax(np.outer([-1, 1], np.arange(40) / 9), 1)),
    "normal": lambda: em.Normal(MEANS, [[1, 2], [0.5, 1]]),
    "tied_normal": lambda: em.Normal([0, 3], 1.5, tied=True),
    "multivariate": lambda: em.MultivariateNormal(MEANS, COVARIANCES),
    "tied_multivariate": lambda: em.MultivariateNormal(MEANS, COVARIANCES[0]),
    "poisson": lambda: em.Poisson([[0.5, 3000], [6, 3100]]),
    "bernoulli": lambda: em.Bernoulli([[0.2, 0.9], [0.7, 0.1]]),
    "binomial": lambda: em.Binomial([[0.2, 0.9], [0.7, 0.4]], trials=[5, 30]),
    "negative_binomial": lambda: em.NegativeBinomial([2, 20], [1.5, 6]),
    "gamma": lambda: em.Gamma([0.4, 3], [0.8, 5], zero_probability=[0.2, 0.05]),
    "von_mises": lambda: em.VonMises([3, 0.5], [0.7, 60]),
    "regression": lambda: em.Regression([0, 3], [[1, -1], [0, 2]], [1, 0.25]),
    "vector_regression": lambda: em.Regression(MEANS, COVARIANCES[::-1], COVARIANCES),
    "mixture": lambda: em.Mixture([[0.3, 0.7], [0.5, 0.5]], em.Normal([-4, 0, 4, 9], 1.0)),
    "product": lambda: em.Product([em.Normal([0, 3], 1.0), em.Bernoulli([0.2, 0.8])]),
    "student": lambda: em.StudentT(MEANS, [[1, 2], [0.5, 1]], [[6, 9], [8, 5]]),
    "poisson_regression": lambda: em.PoissonRegression([0, 2], [[0.5, -0.3], [0, 0.4]]),
    "log_normal": lambda: em.LogNormal(MEANS, [[0.3, 0.2], [0.5, 0.4]]),
    "weibull": lambda: em.Weibull([0.5, 30], [1.2, 4]),
    "beta": lambda: em.Beta([0.2, 0.7], [4, 50]),
    "multinomial": lambda: em.Multinomial([[0.2, 0.8], [0.6, 0.4]], trials=12),
    "glm_bernoulli": lambda: em.GLM(em.Bernoulli([[0.2, 0.6], [0.7, 0.4]]), COVARIANCES / 2),
    "glm_gamma": lambda: em.GLM(em.Gamma([0.4, 3], [2, 5]), [[0.3], [-0.2]], columns=[1]),
    "glm_normal": lambda: em.GLM(
        em.Normal([0, 3], 1.0), COVARIANCES / 4, on=["mean", "scale"], origin=[1, 1]
    ),
    "own": lambda: Logistic([0, 5], [1, 0.5]),
}


def reference(e, y, inputs):
    """log p(y_t | k) in float64, of shape (T, K), from y of shape (T, D)."""
    states = range(e.num_states)
    if isinstance(e, em.Product):
        return sum(reference(part, y[:, [i]], inputs) for i, part in enumerate(e.parts))
    if isinstance(e, em.Mixture):
        terms = reference(e.components, y, inputs).reshape(len(y), e.num_states, -1)
        return special.logsumexp(terms, -1, b=np.asarray(e.weights, float))
    if isinstance(e, em.MultivariateNormal | em.Regression):
        return np.stack([_vectors(e, k, y, inputs) for k in states], 1)
    if isinstance(e, em.GLM):
        return np.concatenate(
            [reference(_at(e, x), row[None], None) for row, x in zip(y, inputs, strict=False)]
        )
    if isinstance(e, em.Multinomial):
        whole = stats.binom.logpmf(
            y[:, :1], y.sum(1, keepdims=True), np.asarray(e.probs, float)[:, 0]
        )
        return np.nan_to_num(whole)
    if isinstance(e, em.PoissonRegression):
        rates = np.exp(inputs @ np.asarray(e.coefficients, float).T + np.asarray(e.intercept))
        return np.where(np.isnan(y), 0, stats.poisson.logpmf(np.nan_to_num(y), rates))
    with np.errstate(all="ignore"):
        terms = np.stack([_entries(e, k, np.nan_to_num(y, nan=1)) for k in states], 1)
    return np.where(np.isnan(y)[:, None], 0, terms).sum(-1)


def _at(e, x):
    """A GLM's family at one row of inputs."""
    x = x[list(e.columns or range(len(x)))] - (0 if e.origin is None else np.asarray(e.origin))
    effects = np.asarray(e.coefficients, float) @ x
    links = {"probs": (special.logit, special.expit), "scale": (np.log, np.exp)}
    links["mean"] = links["scale"] if isinstance(e.base, em.Gamma) else (np.positive, np.positive)
    changes = {
        name: links[name][1](links[name][0](np.asarray(getattr(e.base, name), float)) + effect)
        for name, effect in zip(e.on, [effects] if len(e.on) == 1 else effects.T, strict=True)
    }
    return e.base.replace(**changes)


def _vectors(e, k, y, inputs):
    size, totals = y.shape[1], np.zeros(len(y))
    covariance = np.asarray(e.covariance, float).reshape(-1, size, size)[0 if e.tied else k]
    if isinstance(e, em.Regression):
        mean = np.asarray(e.intercept)[k] + inputs @ np.asarray(e.coefficients, float)[k].T
    else:
        mean = np.asarray(e.mean)[k]
    gaps = y - np.reshape(mean, (-1, size))
    for seen in filter(np.any, np.unique(~np.isnan(y), axis=0)):
        rows = np.all(np.isnan(y) != seen, 1)
        factor = np.linalg.cholesky(covariance[seen][:, seen])
        law = stats.multivariate_normal(cov=stats.Covariance.from_cholesky(factor))
        totals[rows] = law.logpdf(gaps[rows][:, seen])
    return totals


def _entries(e, k, y):
    def get(name):
        value = np.asarray(getattr(e, name), float)
        return value if name == "scale" and getattr(e, "tied", False) else value[k]

    match e:
        case em.Categorical():
            return np.log(get("probs"))[y.astype(int)]
        case em.Normal():
            return stats.norm.logpdf(y, get("mean"), get("scale"))
        case em.Poisson():
            return stats.poisson.logpmf(y, get("rate"))
        case em.Bernoulli() | em.Binomial():
            return stats.binom.logpmf(y, e.trials, get("probs"))
        case em.NegativeBinomial():
            return stats.nbinom.logpmf(y, get("shape"), get("shape") / (get("shape") + get("mean")))
        case em.Gamma():
            amount = stats.gamma.logpdf(y, get("shape"), 0, get("mean") / get("shape"))
            if e.zero_probability is None:
                return amount
            zero = get("zero_probability")
            return np.where(y == 0, np.log(zero), np.log1p(-zero) + amount)
        case em.LogNormal():
            return stats.lognorm.logpdf(y, get("scale"), 0, np.exp(get("location")))
        case em.Weibull():
            return stats.weibull_min.logpdf(y, get("shape"), 0, get("scale"))
        case em.Beta():
            return stats.beta.logpdf(
                y, *(get("concentration") * np.array([get("mean"), 1 - get("mean")]))
            )
        case em.StudentT():
            return stats.t.logpdf(y, get("df"), get("location"), get("scale"))
        case em.VonMises():
            return stats.vonmises.logpdf(y, get("concentration"), get("mean"))
    return stats.logistic.logpdf(y, get("location"), get("scale"))
