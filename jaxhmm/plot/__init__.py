"""Figures. Each function draws on `ax`, or on new axes, and returns it.

Long series are reduced to about a point for each pixel, keeping their extremes, so each figure
costs O(T) and stays small. Install the extra `plot` for matplotlib.
"""

import importlib.util

if importlib.util.find_spec("matplotlib") is None:
    raise ModuleNotFoundError(
        "jaxhmm.plot needs matplotlib: install jaxhmm[plot].", name="matplotlib"
    )

from jaxhmm.plot.checks import history, residuals, window_error
from jaxhmm.plot.decomposition import components
from jaxhmm.plot.graph import transitions
from jaxhmm.plot.series import path, state_probabilities, states
from jaxhmm.plot.time_in_state import prevalence, stays

__all__ = [
    "components",
    "history",
    "path",
    "prevalence",
    "residuals",
    "state_probabilities",
    "states",
    "stays",
    "transitions",
    "window_error",
]
