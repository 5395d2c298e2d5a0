"""Centred and orthogonal covariates, in which a year or its square is as easy to fit as any."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jaxhmm.core.linalg import einsum
from jaxhmm.runtime.arrays import AnyArray, is_traced
from jaxhmm.runtime.devices import spans_processes

# Covariates are left alone if their Gram matrix, with a constant, has a condition below this.
_WELL_CONDITIONED = 400
# A column is a combination of the earlier ones if what they leave of it is this much of rounding.
_ROUNDINGS = 1e3


class Basis(NamedTuple):
    """New columns z for old ones x, where x - origin = matrix @ (z - centre)."""

    origin: Float[np.ndarray, " F"]
    centre: Float[np.ndarray, " F"]
    matrix: Float[np.ndarray, "F F"]
    inverse: Float[np.ndarray, "F F"]

    @classmethod
    def of(
        cls,
        sample: Float[np.ndarray, "N F"],
        origin: np.ndarray | None = None,
        diagonal: bool = False,
    ) -> Self | None:
        """By Gram-Schmidt on a `sample`, about its mean or a given `origin`. `None` if needless.

        A column that is constant, or a combination of others, stays so: the data leaves it open.
        A `diagonal` basis only centres and scales, so that each coefficient keeps its meaning.
        """
        count, width = sample.shape
        sizes = np.sqrt(np.mean(sample**2, 0)) if count else np.zeros(width)
        design = np.column_stack([np.ones(count), sample[:, sizes > 0] / sizes[sizes > 0]])
        if not sizes.any() or np.linalg.cond(design.T @ design) < _WELL_CONDITIONED:
            return None
        if origin is None:
            origin = np.where(np.ptp(sample, 0) > 0, sample.mean(0), 0)
        matrix, orthonormal = np.zeros((width, width)), np.zeros((count, width))
        for index, column in enumerate((sample - origin[None]).T):
            rest, loadings = column, np.zeros(width)
            # A second pass removes what rounding leaves of the first.
            for _ in range(0 if diagonal else 2):
                loadings += (shares := rest @ orthonormal / count)
                rest = rest - orthonormal @ shares
            size = np.sqrt(np.mean(rest**2))
            if size > _ROUNDINGS * np.finfo(float).eps * sizes[index]:
                matrix[index], orthonormal[:, index] = loadings, rest / size
            else:
                size = np.sqrt(np.mean(column**2)) or 1
            matrix[index, index] = size
        # The transpose is upper triangular, so NumPy exchanges no rows and only substitutes.
        return cls(origin, np.zeros(width), matrix, np.linalg.inv(matrix.T).T)

    def reversed(self) -> "Basis":
        return Basis(self.centre, self.origin, self.inverse, self.matrix)

    def apply(self, x: Float[AnyArray, "N F"]) -> Float[AnyArray, "N F"]:
        """The new columns z, given the old ones."""
        x = x if is_traced(x) or spans_processes(x) else np.asarray(x)
        return self.centre[None] + _product(x - self.origin[None], self.inverse.T)

    def slopes(self, coefficients: Float[AnyArray, "... F"]) -> Float[AnyArray, "... F"]:
        """The coefficients of z, given those of x."""
        return _product(coefficients, self.matrix)

    def shift(self, coefficients: Float[AnyArray, "... F"]) -> Float[AnyArray, "..."]:
        """What the intercept gains, given the coefficients of x."""
        return dot(coefficients, self.origin) - dot(self.slopes(coefficients), self.centre)


def dot(coefficients: Float[AnyArray, "... F"], x: Float[AnyArray, " F"]) -> Float[AnyArray, "..."]:
    return _product(coefficients, x[:, None])[..., 0]


def _product(rows: AnyArray, matrix: AnyArray) -> AnyArray:
    if is_traced(rows, matrix) or spans_processes(rows):
        return einsum("...f,fg->...g", rows, matrix)
    return np.asarray(rows) @ np.asarray(matrix)
