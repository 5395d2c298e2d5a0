"""The constants and bounds behind the windowed method, for models with linear normal dynamics.

They are computed in NumPy's float64, and assume that no observation is missing. `map_path` needs
none of them: they are for studying the method. The manual's page on mathematics defines the terms.
"""

from jaxhmm.statespace.theory.bounds import (
    contraction,
    convexity,
    decay_rate,
    edge_error,
    overlap,
    smoothness,
    wasserstein_bound,
    window_bound,
)

__all__ = [
    "contraction",
    "convexity",
    "decay_rate",
    "edge_error",
    "overlap",
    "smoothness",
    "wasserstein_bound",
    "window_bound",
]
