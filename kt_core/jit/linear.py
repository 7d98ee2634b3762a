"""Linear systems of a few unknowns, for which a call to LAPACK would cost more than the arithmetic."""

import numpy as np
from numpy.typing import NDArray

from kt_core.jit.kernel import kernel


@kernel
def solve_in_place(matrix: NDArray[np.float64], vector: NDArray[np.float64]) -> None:
    """Gauss-Jordan: `vector` becomes the solution, and `matrix` is spoiled. It is positive definite, so no pivoting."""
    n = vector.size
    for i in range(n):
        inverse = 1 / matrix[i, i]
        for k in range(n):
            factor = 0.0 if k == i else matrix[k, i] * inverse
            for j in range(i, n):
                matrix[k, j] -= factor * matrix[i, j]
            vector[k] -= factor * vector[i]
    for i in range(n):
        vector[i] /= matrix[i, i]
