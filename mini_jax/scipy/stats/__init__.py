"""Probability distributions, one module each, and statistics of samples. Each loads when it is first used."""

import importlib as _importlib
from typing import Any as _Any

_DISTRIBUTIONS = """bernoulli beta betabinom binom cauchy chi2 dirichlet expon gamma gennorm geom gumbel_l gumbel_r
    laplace logistic multinomial multivariate_normal nbinom norm pareto poisson t truncnorm uniform vonmises
    wrapcauchy""".split()
_HOMES = {"gaussian_kde": "_kde", "mode": "_samples", "rankdata": "_samples", "sem": "_samples"}

__all__ = [*_DISTRIBUTIONS, *_HOMES]


def __getattr__(name: str) -> _Any:
    if name not in __all__:
        raise AttributeError(f"{__name__} has no attribute {name!r}")
    module = _importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
    return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
