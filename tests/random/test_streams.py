"""The same key gives the same numbers as in JAX. The expected values were printed by JAX 0.10.2."""

import numpy as np
import pytest

import mini_jax as jax
from mini_jax import numpy as jnp
from mini_jax import random

KEY, SHAPE = random.key(5), (40,)
# The last word from split, from fold_in, and from bits of each width.
GENERATORS = [
    ("threefry2x32", True, [2322787544, 2137298873, 172, 28588, 4047728556, 16443225981779541317]),
    ("rbg", True, [2322787544, 2137298873, 191, 47551, 1954462143, 12031911296186394967]),
    ("unsafe_rbg", True, [2334515430, 1983638451, 191, 47551, 1954462143, 12031911296186394967]),
    ("threefry4x32", True, [2919987943, 4078753960, 122, 34426, 2264499834, 11678866546392444229]),
    ("philox2x32", True, [1387431269, 2251026901, 192, 64192, 3978296000, 138130288268363267]),
    ("philox4x32", True, [177485556, 2776974323, 158, 56222, 3794000798, 14773567900644091658]),
    ("threefry2x32", False, [3201942706, 2137298873, 9, 24302, 2160599289, 13907823953416613279]),
    ("rbg", False, [3201942706, 2137298873, 191, 47551, 1954462143, 12031911296186394967]),
]
# The last two values of each draw.
DRAWS = [
    (lambda: random.uniform(KEY, SHAPE, minval=-2.3, maxval=5.1), [-0.05428402, 0.9510753]),
    (lambda: random.normal(KEY, SHAPE), [-0.5144315, -0.1526566]),
    (lambda: random.truncated_normal(KEY, -1, jnp.linspace(0, 3, 40)), [-0.2186623, 0.06947437]),
    (lambda: random.cauchy(KEY, SHAPE), [-0.7099923, -0.1929277]),
    (lambda: random.laplace(KEY, SHAPE), [0.4993083, 0.1293469]),
    (lambda: random.logistic(KEY, SHAPE), [-0.8308038, -0.2438633]),
    (lambda: random.exponential(KEY, SHAPE), [0.3616518, 0.5786308]),
    (lambda: random.gumbel(KEY, SHAPE), [-0.1760146, 0.1954139]),
    (lambda: random.gumbel(KEY, SHAPE, mode="high"), [1.017073, 0.5470902]),
    (lambda: random.gumbel(KEY, SHAPE, mode="highest"), [1.017073, 0.5470906]),
    (lambda: random.pareto(KEY, 2.0, SHAPE), [1.198207, 1.335513]),
    (lambda: random.weibull_min(KEY, 2.0, 3.0, SHAPE), [1.42493, 1.666597]),
    (lambda: random.rayleigh(KEY, 2.0, SHAPE), [3.088631, 2.565142]),
    (lambda: random.maxwell(KEY, SHAPE), [1.274077, 0.8416314]),
    (lambda: random.double_sided_maxwell(KEY, 1.0, 2.0, SHAPE), [-1.21473, -3.541941]),
    (lambda: random.wald(KEY, 2.0, SHAPE), [0.2567506, 0.2161837]),
    (lambda: random.triangular(KEY, 0.0, 1.0, 4.0, SHAPE), [1.108928, 1.406164]),
    (lambda: random.lognormal(KEY, 0.5, SHAPE), [0.7732013, 0.926512]),
    (lambda: random.bernoulli(KEY, 0.3, SHAPE), [False, False]),
    (lambda: random.bernoulli(KEY, 0.3, SHAPE, "high"), [False, False]),
    (lambda: random.rademacher(KEY, SHAPE), [1, 1]),
    (lambda: random.randint(KEY, SHAPE, -5, 1000), [313, 895]),
    (lambda: random.randint(KEY, SHAPE, 0, 10**6), [77364, 818164]),
    (lambda: random.randint(KEY, SHAPE, 0, 256, "uint8"), [180, 116]),
    (lambda: random.randint(KEY, SHAPE, 0, 2**31 - 1), [1134593717, 1615334517]),
    (lambda: random.permutation(KEY, 2000), [834, 1748]),
    (lambda: random.choice(KEY, 9, (2, 2), False), [4, 8]),
    (lambda: random.gamma(KEY, jnp.linspace(0.1, 9, 40)), [7.244274, 5.327661]),
    (lambda: random.f(KEY, 3.0, 5.0, SHAPE), [0.5988678, 49.67975]),
    (lambda: random.ball(KEY, 3, 1.5, (5,)), [0.1243556, -0.003027536]),
    (lambda: random.poisson(KEY, jnp.linspace(0, 300, 40)), [280, 298]),
    (lambda: random.binomial(KEY, jnp.arange(40.0) * 9, 0.7), [245.0, 247.0]),
    (lambda: random.geometric(KEY, 0.1, SHAPE), [12, 8]),
    (lambda: random.orthogonal(KEY, 3, (2,), m=4), [-0.2402289, -0.595156]),
]


@pytest.mark.parametrize(("impl", "partitionable", "want"), GENERATORS)
def test_generators(impl, partitionable, want, x64):
    with jax.threefry_partitionable(partitionable):
        key = random.key(2**33 + 5, impl=impl)
        keys = [random.key_data(keys) for keys in (random.split(key, (3, 2)), random.fold_in(key, 7))]
        bits = [random.bits(key, (3, 5), f"uint{width}") for width in (8, 16, 32, 64)]
    assert [np.asarray(words).flat[-1] for words in keys + bits] == want


@pytest.mark.parametrize(("draw", "want"), DRAWS)
def test_samplers(draw, want):
    got = np.asarray(draw()).ravel()[-2:]
    assert got.tolist() == (pytest.approx(want, rel=1e-5) if got.dtype.kind == "f" else want)


def test_compiling_changes_no_uniform_sample():
    def draw(key):
        return random.uniform(key, (500,), minval=-2.3, maxval=5.1), random.randint(key, (500,), -(2**30), 2**31)

    np.testing.assert_array_equal(jax.jit(draw)(KEY), draw(KEY))
