"""Following keys through a program without running it.

A key that an index picks is known if the index is. Otherwise it counts as a new key, which is the same one wherever
the index is computed in the same way. So a reuse may be missed, but none is made up.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.host import on_numpy
from mini_jax._base.util import cut
from mini_jax._core import dtypes
from mini_jax._core.array import Array, ArrayImpl
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Literal, cached_on_program, subprograms
from mini_jax._core.primitive import Op, Primitive
from mini_jax._core.structure import params_key
from mini_jax._core.types import ShapedArray, is_static
from mini_jax._debug.keys.identity import Keys, Use, grouped, is_used, spend
from mini_jax._ops.families import Movement
from mini_jax._staged.call import CallPrimitive, Staged
from mini_jax._staged.control_flow.cond import cond_p
from mini_jax._staged.control_flow.scan import scan_p
from mini_jax._staged.control_flow.while_loop import while_p
from mini_jax._staged.custom.custom_call import CustomCall


class Mark(Primitive):
    """Says that its operands are used. `uses` has a mask and a `Use` for each; at most one of them happens."""

    multiple_results, propagates = True, False


class _Other(NamedTuple):
    """What is known of an array that holds no keys."""

    name: Hashable  # Equal for two arrays that are surely equal.
    value: np.ndarray | None = None


Value = Keys | _Other
Types = Sequence[ShapedArray]


def holds_keys(aval: Any) -> bool:
    """Whether a type is that of keys which can be followed, as those in a ref or of a symbolic shape cannot."""
    is_key = type(aval) is ShapedArray and aval.kind == "x" and aval.dtype.type is dtypes.prng_key
    return is_key and is_static(aval.size)


def _may_be_index(aval: Any) -> bool:
    return type(aval) is ShapedArray and aval.kind in dtypes.BITS and is_static(aval.size)


def _unknown(aval: ShapedArray) -> Value:
    return Keys.new(aval.shape) if holds_keys(aval) else _Other(object())


def _known(value: np.ndarray) -> _Other:
    return _Other((value.dtype, value.shape, value.tobytes()), value)


def has_marks(eqn: JaxprEqn) -> bool:
    return isinstance(eqn.primitive, Mark) or any(map(is_marked, subprograms(eqn.params)))


@cached_on_program
def is_marked(program: ClosedJaxpr) -> bool:
    return any(map(has_marks, program.eqns))


@cached_on_program
def _about_keys(program: ClosedJaxpr) -> list[JaxprEqn]:
    """Returns the equations that move or use keys, and the integer arithmetic behind their indices."""
    needed: set[Any] = set()
    kept = []
    for eqn in reversed(program.eqns):
        is_arithmetic = isinstance(eqn.primitive, Op) and all(_may_be_index(x.aval) for x in eqn.invars)
        is_needed = is_arithmetic and not needed.isdisjoint(eqn.outvars)
        if is_needed or has_marks(eqn) or any(holds_keys(x.aval) for x in eqn.outvars):
            kept.append(eqn)
            if is_needed or isinstance(eqn.primitive, Movement | Staged):
                needed.update([x for x in eqn.invars if _may_be_index(x.aval)])
    return kept[::-1]


def _without_values(values: Sequence[Value]) -> list[Value]:
    """Forgets the indices that code is given which may not run, or not with those."""
    return [x if isinstance(x, Keys) else _Other(x.name) for x in values]


def _with_uses(values: Sequence[Value]) -> list[tuple[Value, Any]]:
    return [(x, x.uses() if isinstance(x, Keys) else None) for x in values]


def _one_of(options: Sequence[tuple[Any, Any]]) -> Value:
    """Returns what holds of a value that is one of several, `_with_uses`. A key is used only if it is in all."""
    keys, uses = zip(*options)
    if not isinstance(keys[0], Keys):
        return _Other(object())
    agree = np.all([x.numbers == keys[0].numbers for x in keys], axis=0)
    merged = Keys.among(keys, np.where(agree, keys[0].numbers, -1))
    merged.record(uses[0], ~agree & np.all(list(map(is_used, uses)), axis=0))
    return merged


class Walk:
    """One pass over an operation and the programs in it. `identify` gives the identity of an array from outside."""

    def __init__(self, identify: Callable[[Any], Keys]) -> None:
        self.identify = identify
        self.computed: dict[Hashable, list[Value]] = {}
        self.log: list[tuple[Keys, np.ndarray, Use]] = []  # Every use so far.

    def outside(self, x: Array) -> Value:
        if holds_keys(x.aval):
            return self.identify(x)
        is_known = type(x) is ArrayImpl and _may_be_index(x.aval) and x.aval.small and x._placement.mesh is None
        return _known(x._stored()) if is_known else _Other(id(x))

    def spend(self, alternatives: Sequence[tuple[Keys, np.ndarray, Use]]) -> None:
        spend(alternatives)
        self.log += alternatives

    def run(self, program: ClosedJaxpr, args: Sequence[Value]) -> list[Value]:
        env = dict(zip(program.jaxpr.invars, args))
        consts = dict(zip(program.jaxpr.constvars, program.consts))

        def read(atom: Any) -> Value:
            if type(atom) is Literal:
                return _known(atom.val)
            if atom not in env:
                env[atom] = self.outside(consts[atom]) if atom in consts else _unknown(atom.aval)
            return env[atom]

        for eqn in _about_keys(program):
            operands = list(map(read, eqn.invars))
            if isinstance(eqn.primitive, Mark):
                pairs = zip(operands, eqn.params["uses"])
                self.spend(
                    [(x, where, use.within(eqn.source_info)) for x, (where, use) in pairs if isinstance(x, Keys)]
                )
            else:
                env.update(
                    zip(eqn.outvars, self.apply(eqn.primitive, operands, eqn.params, [x.aval for x in eqn.outvars]))
                )
        return list(map(read, program.jaxpr.outvars))

    def apply(self, primitive: Primitive, args: Sequence[Value], params: dict[str, Any], outs: Types) -> list[Value]:
        """Returns what is known of an operation's results, whose types are `outs`."""
        if primitive is scan_p:
            return self._scan(args, outs, **params)
        if primitive is while_p:
            return self._while(args, **params)
        if primitive is cond_p:
            return self._cond(args[1:], params["branches"])
        if programs := list(subprograms(params)):
            if isinstance(primitive, CallPrimitive | CustomCall):
                return self.run(programs[0], args)
            return self._in_parts(programs, args, outs)
        if primitive.mask_role == "carries" and not isinstance(primitive, Movement) and holds_keys(outs[0]):
            return list(args)  # A copy, a barrier, or a move between devices.
        if isinstance(primitive, Movement) and any(isinstance(x, Keys) for x in args):
            return self._move(primitive, args, params, outs)
        if not isinstance(primitive, Op) or not all(map(_may_be_index, outs)) or any(isinstance(x, Keys) for x in args):
            return list(map(_unknown, outs))
        others = [x for x in args if isinstance(x, _Other)]
        if values := on_numpy(primitive, [x.value for x in others], params):
            return list(map(_known, values))
        return self._opaque(primitive, args, params, outs)

    def _move(self, primitive: Primitive, args: Sequence[Value], params: dict[str, Any], outs: Types) -> list[Value]:
        sources = [x for x in args if isinstance(x, Keys)]
        if all(map(holds_keys, outs)):
            # A read out of range gives the lowest integer, and so a new key.
            if moved := on_numpy(primitive, [x.numbers if isinstance(x, Keys) else x.value for x in args], params):
                spreads = primitive is ops.broadcast_in_dim_p and moved[0].size > sources[0].numbers.size
                return [Keys.among(sources, numbers, spreads) for numbers in moved]
        return self._opaque(primitive, args, params, outs)

    def _opaque(self, primitive: Primitive, args: Sequence[Value], params: dict[str, Any], outs: Types) -> list[Value]:
        """Returns unknown results, which are the same ones whenever the operation and its operands are."""
        if not primitive.is_deterministic:
            return list(map(_unknown, outs))
        names = [(x.numbers.shape, x.numbers.tobytes()) if isinstance(x, Keys) else x.name for x in args]
        if (key := (primitive, params_key(params), *names)) not in self.computed:
            self.computed[key] = list(map(_unknown, outs))
        return self.computed[key]

    def _cond(self, args: Sequence[Value], branches: Sequence[ClosedJaxpr]) -> list[Value]:
        results, spent, start = [], [], len(self.log)
        for branch in branches:
            results.append(_with_uses(self.run(branch, _without_values(args))))
            for keys, where, _ in self.log[start:]:
                keys.record(None, where)
            spent += self.log[start:]
            del self.log[start:]
        for keys, where, use in spent:
            keys.record(use, where)
        self.log += spent
        return list(map(_one_of, zip(*results)))

    def _while(
        self, args: Sequence[Value], *, cond_jaxpr: ClosedJaxpr, body_jaxpr: ClosedJaxpr, num_consts: int
    ) -> list[Value]:
        consts, carry = cut(args, num_consts)
        states = [_without_values(carry)]
        for _ in range(_steps_to_follow(carry)):
            self.run(cond_jaxpr, consts + states[-1])
            states.append(_without_values(self.run(body_jaxpr, consts + states[-1])))
        self.run(cond_jaxpr, consts + states[-1])
        return list(map(_one_of, zip(*map(_with_uses, states))))

    def _scan(
        self,
        args: Sequence[Value],
        outs: Types,
        *,
        jaxpr: ClosedJaxpr,
        length: Any,
        num_consts: int,
        num_carry: int,
        **how: Any,
    ) -> list[Value]:
        consts, carry, xs = cut(args, num_consts, num_carry)
        steps = min(length, _steps_to_follow(carry)) if is_static(length) else _steps_to_follow(carry)
        states, ys = [carry], list(map(_unknown, outs[num_carry:]))
        for step in range(steps):
            rows = list(map(_unknown, jaxpr.in_avals[num_consts + num_carry :]))
            carry, new_rows = cut(self.run(jaxpr, consts + carry + rows), num_carry)
            states.append(carry)
            if step == 0:  # Every row is used as the first is.
                for whole, row in zip(xs + ys, rows + new_rows):
                    if isinstance(whole, Keys) and isinstance(row, Keys):
                        for where, use in grouped(row.uses()):
                            self.spend([(whole, where, use)])
        is_exact = is_static(length) and steps == length
        return (carry if is_exact else list(map(_one_of, zip(*map(_with_uses, states[1:]))))) + ys

    def _in_parts(self, programs: Sequence[ClosedJaxpr], args: Sequence[Value], outs: Types) -> list[Value]:
        """For `shard_map` and the like, whose programs see parts of the operands. One is used if all of its part is."""
        for program in programs:
            self.run(program, parts := list(map(_unknown, program.in_avals)))
            for whole, part in zip(args, parts if len(programs) == 1 and len(parts) == len(args) else ()):
                if (
                    isinstance(whole, Keys)
                    and isinstance(part, Keys)
                    and part.numbers.size
                    and is_used(part.uses()).all()
                ):
                    self.spend([(whole, np.array(True), part.uses().flat[0])])
        return list(map(_unknown, outs))


def _steps_to_follow(carry: Sequence[Value]) -> int:
    """Enough for a key to pass through every place in the carry and come back."""
    return 1 + max(1, sum(isinstance(x, Keys) for x in carry))
