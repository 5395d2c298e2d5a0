"""The figure of a series' components."""

from collections.abc import Sequence

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes

from jaxhmm.core.frames import Table
from jaxhmm.plot.canvas import own_time
from jaxhmm.plot.series import path
from jaxhmm.statespace import StateSpaceModel
from jaxhmm.statespace.dynamics import AbstractComponents


def components(
    model: StateSpaceModel, result: Table, *, axes: Sequence[Axes] | None = None
) -> Sequence[Axes]:
    """Draws each component with its 95% band, one above another.

    Args:
        model: one whose dynamics are components.
        result: that of `laplace` or of `filter`, for one sequence.
        axes: one for each component; by default, new ones.

    Returns:
        The axes.

    Raises:
        ValueError: if the model has no components, or `axes` does not match them.

    >>> from jaxhmm import dynamics, laplace, observations
    >>> model = StateSpaceModel(dynamics.Level() + dynamics.Season(2), observations.Normal(1.0))
    >>> [ax.get_ylabel() for ax in components(model, laplace(model, [1.0, 3.0, 2.0, 4.0]))]
    ['level', 'season']
    """
    if not isinstance(model.dynamics, AbstractComponents):
        raise ValueError("model has no components. Draw its states with plot.path.")
    count, time = len(columns := model.dynamics.columns), own_time(result)
    if axes is None:
        size = {"figsize": (8, 0.6 + 1.8 * count), "layout": "constrained"}
        axes = list(pyplot.subplots(count, sharex=True, squeeze=False, **size)[1][:, 0])
    if len(axes) != count:
        raise ValueError(f"axes has {len(axes)} entries, but there are {count} components.")
    mean, std = np.asarray(result.mean), np.asarray(result.std)
    for ax, (name, column) in zip(axes, columns.items(), strict=True):
        # A filter knows nothing of a flat state at first.
        known = np.where(np.isfinite(std[:, column]), 1, np.nan)
        path(known * mean[:, column], known * std[:, column], time=time, ax=ax)
        ax.set_ylabel(name, parse_math=False)
        ax.label_outer()
        if legend := ax.get_legend():
            legend.remove()
    return axes
