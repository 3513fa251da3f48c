"""The special functions that XLA computes itself. Those that need series or loops of our own are in `lax`."""

import math
from collections.abc import Callable

import numpy as np

from mini_jax._core.array import Array
from mini_jax._core.dtypes import FLOAT
from mini_jax._ops.arithmetic import mul, neg, square
from mini_jax._ops.families import unary
from mini_jax._ops.transcendental import exp

__all__ = ["erf", "erf_inv", "erfc"]

# The polynomials of Giles, "Approximating the erfinv function" (2010), which XLA uses too, so that a key gives the
# same normal samples on the host. With w = -log(1 - x²), each piece is (largest w, centre, coefficients from the
# highest power). The first is in w - centre and the others are in √w - centre.
# fmt: off
_ERF_INV_PIECES = {
    4: [
        (5, 2.5, [2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087, -0.00125372503,
                  -0.00417768164, 0.246640727, 1.50140941]),
        (math.inf, 3, [-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773, -0.0076224613,
                       0.00943887047, 1.00167406, 2.83297682]),
    ],
    8: [
        (6.25, 3.125, [
            -3.64441206401782e-21, -1.6850591381820166e-19, 1.28584807152564e-18, 1.1157877678025181e-17,
            -1.3331716628546209e-16, 2.0972767875968562e-17, 6.6376381343583238e-15, -4.0545662729752069e-14,
            -8.1519341976054722e-14, 2.6335093153082323e-12, -1.2975133253453532e-11, -5.4154120542946279e-11,
            1.0512122733215323e-09, -4.1126339803469837e-09, -2.9070369957882005e-08, 4.2347877827932404e-07,
            -1.3654692000834679e-06, -1.3882523362786469e-05, 0.00018673420803405714, -0.000740702534166267,
            -0.0060336708714301491, 0.24015818242558962, 1.6536545626831027]),
        (16, 3.25, [
            2.2137376921775787e-09, 9.0756561938885391e-08, -2.7517406297064545e-07, 1.8239629214389228e-08,
            1.5027403968909828e-06, -4.013867526981546e-06, 2.9234449089955446e-06, 1.2475304481671779e-05,
            -4.7318229009055734e-05, 6.8284851459573175e-05, 2.4031110387097894e-05, -0.00035503752036284748,
            0.0009532893797373805, -0.0016882755560235047, 0.0024914420961078508, -0.0037512085075692412,
            0.0053709145535900636, 1.0052589676941592, 3.0838856104922208]),
        (math.inf, 5, [
            -2.7109920616438573e-11, -2.5556418169965252e-10, 1.5076572693500548e-09, -3.789465440126737e-09,
            7.61570120807834e-09, -1.496002662714924e-08, 2.9147953450901081e-08, -6.7711997758452339e-08,
            2.2900482228026655e-07, -9.9298272942317e-07, 4.5260625972231537e-06, -1.9681778105531671e-05,
            7.5995277030017761e-05, -0.00021503011930044477, -0.00013871931833623122, 1.0103004648645344,
            4.8499064014085844]),
    ],
}
# fmt: on


def _host_erf_inv(x: np.ndarray) -> np.ndarray:
    w = -np.log1p(-x * x)
    ratio, pending = np.where(w == np.inf, w, np.nan), w < np.inf
    for index, (limit, centre, coefficients) in enumerate(_ERF_INV_PIECES[x.itemsize]):
        if (here := pending & (w < limit)).any():
            t = (np.sqrt(w[here]) if index else w[here]) - centre
            ratio[here], pending = np.polyval(np.array(coefficients, x.dtype), t), pending & ~here
    return ratio * x


def each_element(fun: Callable[[float], float]) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a host rule from a function of Python floats, which spares everyday programs the import of SciPy."""
    return lambda x: np.fromiter(map(fun, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _bell(height: float, x: Array) -> Array:
    return mul(height / math.sqrt(math.pi), exp(neg(square(x))))


erf = unary("erf", FLOAT, hlo="chlo.erf", host=each_element(math.erf), slope=lambda x, y: _bell(2, x), bounded=True)
erfc = unary(
    "erfc", FLOAT, hlo="chlo.erfc", host=each_element(math.erfc), slope=lambda x, y: _bell(-2, x), bounded=True
)
erf_inv = unary(
    "erf_inv",
    FLOAT,
    hlo="chlo.erf_inv",
    host=_host_erf_inv,
    slope=lambda x, y: mul(math.sqrt(math.pi) / 2, exp(square(y))),
)
