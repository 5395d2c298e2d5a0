"""The types of what the library returns, for annotations and `isinstance`."""

from jaxhmm.fitting import Comparison, Fit
from jaxhmm.fitting.tables import Estimate
from jaxhmm.hmm import Forecast
from jaxhmm.hmm.segmentation import Segments
from jaxhmm.statespace import Laplace, MapPath, Samples
from jaxhmm.statespace.kalman.prediction import FilteredPath, PathForecast
from jaxhmm.trellis import Decoded, Filtered, Smoothed

__all__ = [
    "Comparison",
    "Decoded",
    "Estimate",
    "Filtered",
    "FilteredPath",
    "Fit",
    "Forecast",
    "Laplace",
    "MapPath",
    "PathForecast",
    "Samples",
    "Segments",
    "Smoothed",
]
