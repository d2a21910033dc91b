"""Fits the polynomials of `opwright.ir.math`. Run it to rewrite that package's `coefficients.py`."""

import textwrap
from pathlib import Path

import mpmath as mp
import numpy as np

TARGET = Path(__file__).parents[2] / "src/opwright/ir/math/coefficients.py"


def sample(function, points):
    with mp.workprec(120):
        return np.array([float(function(mp.mpf(x))) for x in points])


def nodes(low, high):
    return (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(600) + 0.5) / 600)


def minimax(columns, target):
    """Lawson's method: least squares, with weight moved to where the error is largest."""
    weights, norms = np.ones(len(target)), np.abs(columns).max(axis=0)
    for _ in range(150):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(columns / norms * root[:, None], target * root, rcond=None)[0] / norms
        weights *= np.abs(columns @ solution - target) + 1e-30
        weights /= weights.sum()
    return solution


def rounded(columns, target):
    """Round one coefficient at a time to float32, and let the later ones make up for it."""
    found = []
    for at in range(columns.shape[1]):
        found.append(np.float32(minimax(columns[:, at:], target)[0]))
        target = target - columns[:, at] * float(found[-1])
    return found, np.abs(target).max()


def polynomial(function, low, high, head, powers):
    """`function(x)` as `head(x)` plus multiples of these powers of x, with the least relative error."""
    x = nodes(low, high)
    y = sample(function, x)
    return rounded(np.stack([x**power / y for power in powers], axis=1), (y - head(x)) / y)


def rational(function, low, high, above, below):
    """`function(x)` as a sum of the powers `above`, over 1 plus a sum of the powers `below`."""
    x = nodes(low, high)
    y, denominator = sample(function, x), np.ones(len(x))
    columns = np.stack([*(x**power / y for power in above), *(-(x**power) for power in below)], axis=1)
    for _ in range(8):
        solution = minimax(columns / denominator[:, None], 1 / denominator)
        denominator = 1 - columns[:, len(above) :] @ solution[len(above) :]
    found, error = rounded(columns / denominator[:, None], 1 / denominator)
    return (found[: len(above)], error), ([np.float32(1), *found[len(above) :]], error)


def log_gamma_without_zeros(u):
    x = mp.exp(u)
    return mp.loggamma(x) / ((x - 1) * (x - 2))


def erfinv_over_x(w):
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def whole_polynomial(function, low, high, terms):
    return polynomial(function, low, high, lambda x: 0, range(terms))


def fits():
    erf = rational(mp.erf, 0, 3.92, range(1, 12, 2), range(2, 11, 2))
    erfc = rational(lambda x: mp.erfc(x) * mp.exp(x * x), 0, 10.1, range(5), range(1, 6))
    one, same, reach, log = (lambda x: 1), (lambda x: x), 0.3467, (-0.2929, 0.4143)
    return {
        "EXP": ("exp(x) = 1 + x P(x)", polynomial(mp.exp, -reach, reach, one, range(1, 6))),
        "EXP2": ("2^x = 1 + x P(x)", polynomial(lambda x: 2**x, -0.5, 0.5, one, range(1, 6))),
        "EXPM1": ("expm1(x) = x + x^2 P(x)", polynomial(mp.expm1, -reach, reach, same, range(2, 7))),
        "LOG": ("log1p(x) = x + x^2 P(x)", polynomial(mp.log1p, *log, same, range(2, 10))),
        "LOG1P": ("log1p(x) = x + x^2 P(x)", polynomial(mp.log1p, *log, same, range(2, 11))),
        "ATANH": ("atanh(x) = x + x^3 P(x^2)", polynomial(mp.atanh, 0, 0.1716, same, range(3, 10, 2))),
        "SIN": ("sin(x) = x + x^3 P(x^2)", polynomial(mp.sin, 0, 0.81, same, range(3, 8, 2))),
        "COS": ("cos(x) = 1 + x^2 P(x^2)", polynomial(mp.cos, 0, 0.81, one, range(2, 9, 2))),
        "ASIN": ("asin(x) = x + x^3 P(x^2)", polynomial(mp.asin, 0, 0.5, same, range(3, 12, 2))),
        "ATAN": ("atan(x) = x + x^3 P(x^2)", polynomial(mp.atan, 0, 1, same, range(3, 18, 2))),
        "SINH": ("sinh(x) = x + x^3 P(x^2)", polynomial(mp.sinh, 0, 1, same, range(3, 8, 2))),
        "TANH": ("tanh(x) = x + x^3 P(x^2)", polynomial(mp.tanh, 0, 0.55, same, range(3, 10, 2))),
        "ERF_ABOVE": ("erf(x) = x P(x^2) / Q(x^2): P", erf[0]),
        "ERF_BELOW": ("erf(x) = x P(x^2) / Q(x^2): Q", erf[1]),
        "ERFC_ABOVE": ("erfc(x) = exp(-x^2) P(x) / Q(x): P", erfc[0]),
        "ERFC_BELOW": ("erfc(x) = exp(-x^2) P(x) / Q(x): Q", erfc[1]),
        "GAMMA": ("1 / gamma(1 + x) = 1 + x P(x)", polynomial(lambda x: mp.rgamma(1 + x), -0.5, 0.5, one, range(1, 9))),
        "LGAMMA_SMALL": (
            "lgamma(1 + x) = x P(x)",
            whole_polynomial(lambda x: mp.loggamma(1 + x) / x, -0.5, 0.5, 12),
        ),
        "LGAMMA": ("lgamma(x) = (x - 1) (x - 2) P(log x)", whole_polynomial(log_gamma_without_zeros, -0.7, 2.08, 10)),
        "ERFINV_CENTRE": (
            "erfinv(x) = x P(w - 2.5), with w = -log(1 - x^2) below 5",
            whole_polynomial(lambda t: erfinv_over_x(t + 2.5), -2.5, 2.5, 9),
        ),
        "ERFINV_TAIL": (
            "erfinv(x) = x P(log(w) - 2.5) sqrt(w), with w from 5 to 38",
            whole_polynomial(lambda t: erfinv_over_x(mp.exp(t + 2.5)) / mp.exp(t / 2 + 1.25), -0.9, 1.14, 10),
        ),
    }


def text():
    lines = ['"""Minimax coefficients, lowest power first, as tests/accuracy/fit_polynomials.py writes them."""', ""]
    lines.append("# fmt: off")
    for name, (meaning, (coefficients, error)) in fits().items():
        lines.append(f"#: {meaning}, to a relative error of {error:.1e}")
        lines += textwrap.wrap(f"{name} = ({', '.join(map(str, coefficients))})", 120, subsequent_indent="    ")
    return "\n".join([*lines, "# fmt: on", ""])


if __name__ == "__main__":
    TARGET.write_text(text())
