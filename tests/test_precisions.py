"""One process may fit in both precisions."""

from functools import partial

import jax
import numpy as np

from pfr_numpyro.regression.terms.derivative import Smoothing
from pfr_numpyro.run.runner import numerics
from pfr_numpyro.spectral.spectrum import BANDS


def test_the_derivative_compiles_in_float32_while_a_float64_program_lives():
    def gains(widths):
        return jax.lax.map(lambda width: Smoothing(width / 2, width, None, np.ones(BANDS)).gains(), widths)

    found, programs = [], []
    for dtype in ("float64", "float32"):
        with numerics(dtype):
            programs.append(jax.jit(partial(gains)))
            found.append(np.asarray(programs[-1](np.ones(2, dtype))))
    np.testing.assert_allclose(*found, rtol=1e-4)
