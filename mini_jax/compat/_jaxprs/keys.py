"""Random keys and bits. A sampler is shown as its generator's own operations, such as `threefry2x32`."""

from collections.abc import Callable
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax, random
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Primitive
from mini_jax._core.types import broadcast_shapes
from mini_jax._ops.conversion import _reinterpret_p
from mini_jax._transforms.vmap import vmap
from mini_jax.compat._jaxprs.table import BINDINGS, SPELLINGS, JaxOnly, Spelled
from mini_jax.random._keys import random_bits


def _each(fun: Callable[..., Array], *args: Array) -> Array:
    """Applies a function of scalars to arrays that broadcast."""
    shape = broadcast_shapes([x.shape for x in args])
    for _ in shape:
        fun = vmap(fun)
    return fun(*[ops.broadcast_to(x, shape) for x in args])


def _gamma(keys: Array, a: Array, *, log_space: bool) -> Array:
    return _each(lambda key, a: (random.loggamma if log_space else random.gamma)(key, a, dtype=a.dtype), keys, a)


random_wrap_p = JaxOnly("random_wrap", lambda bits, *, impl: random.wrap_key_data(bits, impl=impl))
random_unwrap_p = JaxOnly("random_unwrap", ops.to_storage)
random_seed_p = JaxOnly("random_seed", lambda seeds, *, impl: _each(lambda seed: random.key(seed, impl=impl), seeds))
random_split_p = JaxOnly("random_split", lambda keys, *, shape: _each(lambda key: random.split(key, shape), keys))
random_fold_in_p = JaxOnly("random_fold_in", lambda keys, data: _each(random.fold_in, keys, data))
random_gamma_p = JaxOnly("random_gamma", _gamma)
random_bits_p = JaxOnly(
    "random_bits", lambda keys, *, bit_width, shape: _each(lambda key: random_bits(key, bit_width, shape), keys)
)


@SPELLINGS(_reinterpret_p)
def _reinterpret(primitive: Primitive, x: Any, *, dtype: Any) -> Spelled:
    if not dtypes.issubdtype(dtype or x.aval.dtype, dtypes.prng_key):
        return Spelled(primitive, [x], {"dtype": dtype})
    return Spelled(random_unwrap_p, [x], {}) if dtype is None else Spelled(random_wrap_p, [x], {"impl": dtype._impl})


@SPELLINGS(ops.rng_bit_generator_p)
def _rng_bit_generator(primitive: Primitive, key: Any, *, algorithm: str, **params: Any) -> Spelled:
    return Spelled(
        primitive, [key], params | {"algorithm": lax.RandomAlgorithm[f"RNG_{algorithm}"], "out_sharding": None}
    )


@BINDINGS(ops.rng_bit_generator_p)
def _bind_rng_bit_generator(_: Any, key: Array, **params: Any) -> list[Array]:
    return list(lax.rng_bit_generator(key, **params))
