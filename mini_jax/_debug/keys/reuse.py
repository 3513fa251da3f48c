"""Where uses of keys are recorded.

A draw or a split binds a mark on its key. Eagerly, that records the use at once; while tracing, it is an equation.
Before a call, a loop or a branch is bound, the marks in its programs become marks on its operands. No transformation
therefore sees one in a program, and a draw that it repeats, as `checkpoint` does, is still one use.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax._base import config, context, source
from mini_jax._base.context import state
from mini_jax._core.array import Array, ArrayImpl, moved, to_array
from mini_jax._core.jaxpr import ClosedJaxpr, cached_on_program, map_subprograms, subprograms
from mini_jax._core.primitive import Primitive
from mini_jax._core.refs import is_ref
from mini_jax._core.sharing import keeper_of
from mini_jax._core.types import ShapedArray
from mini_jax._debug.keys.identity import Keys, Use, grouped, keys_of, spend
from mini_jax._debug.keys.walk import Mark, Walk, holds_keys, is_marked
from mini_jax._ops.families import Dims
from mini_jax._staged.control_flow.cond import cond_p

Uses = tuple[tuple[np.ndarray, Use], ...]


class _UseKeys(Mark):
    def infer(self, *avals: ShapedArray, uses: Uses) -> list[ShapedArray]:
        return []

    def lower(self, emit: Any, out: Any, *keys: Any, uses: Uses) -> list[Any]:
        return []

    def impl(self, *keys: ArrayImpl, uses: Uses) -> list[Array]:
        if config.debug_key_reuse.value and not state.keys_counted:
            spend([(keys_of(x), where, use.within(source.current())) for x, (where, use) in zip(keys, uses)])
        return []

    def batch(self, args: Sequence[Any], dims: Dims, *, uses: Uses) -> tuple[Any, Any]:
        masks = [where if dim is None else np.expand_dims(where, dim) for (where, _), dim in zip(uses, dims)]
        return self.bind(*args, uses=tuple(zip(masks, [use for _, use in uses]))), []


use_keys_p = _UseKeys("use_keys")


def using_key(draw: Callable, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function of `random`, as one use of its key whatever it does with it."""
    with config.debug_key_reuse(False):
        result = draw(key, *args, **kwargs)
    if isinstance(key, Array) and holds_keys(key.aval):
        use_keys_p.bind(key, uses=((np.array(True), Use()),))
    return result


def is_needed(program: ClosedJaxpr) -> bool:
    """Whether keys are being followed, and the program uses or returns some."""
    return config.debug_key_reuse.value and (is_marked(program) or any(map(holds_keys, program.out_avals)))


def uses_keys(params: dict[str, Any]) -> bool:
    return any(map(is_marked, subprograms(params)))


@cached_on_program
def _unmarked(program: ClosedJaxpr) -> ClosedJaxpr:
    if not is_marked(program):
        return program
    kept = [eqn for eqn in program.eqns if eqn.primitive is not use_keys_p]
    return program.with_parts(eqns=[eqn.replace(params=map_subprograms(_unmarked, eqn.params)) for eqn in kept])


def _mark(found: Sequence[tuple[Array, np.ndarray]], are_alternatives: bool = False) -> None:
    """Binds marks on arrays, given the `Use` of each of their elements."""
    marks = [(x, use) for x, uses in found for use in grouped(uses)]
    for together in [marks] if are_alternatives and marks else [[mark] for mark in marks]:
        use_keys_p.bind(*[x for x, _ in together], uses=tuple([use for _, use in together]))


def bind_counting(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> list[Array]:
    """Binds an operation whose programs have marks: first marks on its operands, and then itself without any."""
    plain = map_subprograms(_unmarked, params)
    if state.keys_counted:  # These marks come from a custom rule, which repeats what its function does.
        return primitive.bind(*args, **plain)
    args, outer = [x if is_ref(x) else to_array(x) for x in args], {}

    def identify(x: Array) -> Keys:
        if id(keeper := keeper_of(x)) not in outer:
            outer[id(keeper)] = x, Keys.new(x.shape)
        return outer[id(keeper)][1]

    walk = Walk(identify)
    found = walk.apply(primitive, list(map(walk.outside, args)), params, primitive.result_type(args, params))
    _mark([(x, keys.uses()) for x, keys in outer.values()], primitive is cond_p)
    with context.changing("keys_counted", lambda _: True):
        results = primitive.bind(*args, **plain)
    # A result that is an operand is known to be that. What remains are the used keys that were made inside.
    for _, keys in outer.values():
        keys.record(None)
    _mark([(x, keys.uses()) for x, keys in zip(results, found) if isinstance(keys, Keys)], True)
    return results


def follow(primitive: Primitive, args: Sequence[ArrayImpl], params: dict[str, Any], out: Any) -> Any:
    """Returns the result of an eager operation, having noted which keys it holds."""
    results = out if primitive.multiple_results else [out]
    if not (uses_keys(params) or any(holds_keys(x.aval) for x in results)):
        return out
    walk = Walk(keys_of)
    found = walk.apply(primitive, list(map(walk.outside, args)), params, [x.aval for x in results])

    def identified(x: ArrayImpl, keys: Any) -> ArrayImpl:
        if isinstance(keys, Keys) and keys_of(x, keys) is not keys:  # It shares its buffer with other keys.
            keys_of(x := moved(x, x._placement), keys)
        return x

    results = list(map(identified, results, found))
    return results if primitive.multiple_results else results[0]
