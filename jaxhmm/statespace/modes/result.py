"""What `map_path` returns, in which precision, and what it says of a failure."""

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxhmm.core.frames import Table, to_frame
from jaxhmm.core.iterate import Scalar, Status
from jaxhmm.core.notices import warn
from jaxhmm.core.records import replace
from jaxhmm.core.sequences import PerStep
from jaxhmm.runtime import devices, mapped, precision
from jaxhmm.runtime.arrays import AnyArray, is_traced
from jaxhmm.statespace.energy.problem import Problem, values_of


class MapPath(eqx.Module):
    """The result of `map_path`.

    Attributes:
        path: shape (n, d), or `Sequences` for many trials. It is NumPy's float64 if rounding it to
            float32 would exceed the tolerance.
        converged: whether the error is within the tolerance.
        error_bound: a proved bound on the Euclidean distance to the exact MAP path, over all steps
            and trials, in the state's units. It is infinite where none is proved.
        error: the root-mean-square error in the units of `tol`: the proved one if that meets the
            tolerance, and otherwise an estimate that does not allow for the worst rounding.
        steps: the solver's steps, in the window that took most.
        status: why the search stopped, as a number that `jit` can return. `reason` gives the words.

    >>> import jaxhmm as jh
    >>> white = jh.dynamics.LinearGaussian(0.0, 1.0)
    >>> model = jh.StateSpaceModel(white, jh.observations.Normal(1.0))
    >>> result = jh.map_path(model, [2.0])
    >>> round(result.path.item(), 3), bool(result.converged)
    (1.0, True)
    """

    path: PerStep
    converged: Bool[AnyArray, ""]
    error_bound: Float[AnyArray, ""]
    error: Float[AnyArray, ""]
    steps: Int[AnyArray, ""]
    status: Int[AnyArray, ""]

    def to_frame(self) -> Table:
        """The "path", in a column for each state.

        Returns:
            A pandas table. For pandas data it has that data's rows, in their order.
        """
        return to_frame(self, {"path": self.path})

    @property
    def reason(self) -> str:
        """Why the search stopped."""
        return _REASONS[Status(int(self.status))]


_REASONS = {
    Status.CONVERGED: "the tolerance was met",
    Status.RUNNING: "the windows ran once without exchange; more overlap would lower the error",
    Status.STEP_LIMIT: "it reached max_steps; raise that, or use the default solver",
    Status.STALLED: (
        "the error stopped falling. Either tol is beyond the precision of the path, the solver's "
        "step size is too large or too small, or the energy has no single minimum"
    ),
    Status.DIVERGED: (
        "the path is no longer finite. Lower the solver's step size, or check that the model's "
        "log-density is finite at init"
    ),
}


def rounded(
    result: MapPath, problem: Problem, spread: np.ndarray, tol: float, out: np.ndarray | None
) -> MapPath:
    """A float64 result in float32, if it still meets `tol` or `out` has no room for more."""
    path = values_of(result.path)
    if devices.spans_processes(path) or (out is not None and out.dtype == np.float64):
        return result
    path, squares = np.asanyarray(path), np.zeros(problem.dim)
    for rows in mapped.blocks(path):
        with np.errstate(over="ignore", invalid="ignore"):
            squares += np.sum((path[rows].astype(np.float32) - path[rows]) ** 2, 0)
    rounding = np.sqrt(np.mean(squares / spread**2) / len(path))
    error, status = result.error + rounding, result.status
    bound = result.error_bound + squares.sum() ** 0.5
    fine = error <= tol if result.converged else rounding <= (tol or precision.TOLERANCE)
    if out is None and not fine:
        return replace(result, path=problem.as_given(path))
    if out is not None:
        mapped.copy_into(out, path)
        status = status if fine else np.asarray(Status.STALLED)
    path = problem.as_given(precision.narrowed(path) if out is None else out)
    return MapPath(path, status == Status.CONVERGED.value, bound, error, result.steps, status)


def reported(result: MapPath, tol: Scalar | float) -> MapPath:
    """`result`, after an error or a warning if the search is known to have failed."""
    if is_traced(result.status):
        return result
    status, stop = Status(int(result.status)), f"map_path stopped after {result.steps} steps"
    if status == Status.DIVERGED:
        raise ValueError(f"{stop}: {result.reason}.")
    if status in (Status.STEP_LIMIT, Status.STALLED):
        warn(
            f"{stop} with error {result.error:.2g}, above tol={tol:g}: {result.reason}.",
            RuntimeWarning,
        )
    return result
