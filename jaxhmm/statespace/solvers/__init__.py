"""Minimisers of the energy. Each is `init` and `step` on one window, and cuts nothing itself."""

from jaxhmm.statespace.solvers.base import AbstractSolver
from jaxhmm.statespace.solvers.descent import Accelerated, GradientDescent
from jaxhmm.statespace.solvers.newton import Newton
from jaxhmm.statespace.solvers.optimiser import Optimiser

__all__ = ["AbstractSolver", "Accelerated", "GradientDescent", "Newton", "Optimiser"]
