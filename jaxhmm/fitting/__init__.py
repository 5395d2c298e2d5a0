"""Fitting models to data, and what can be said of the result."""

from jaxhmm.fitting.comparison import Comparison, compare_states
from jaxhmm.fitting.em import fit_em
from jaxhmm.fitting.gradient import fit_gradient
from jaxhmm.fitting.result import Fit
from jaxhmm.fitting.search import fit
from jaxhmm.hmm.priors import Prior

__all__ = ["Comparison", "Fit", "Prior", "compare_states", "fit", "fit_em", "fit_gradient"]
