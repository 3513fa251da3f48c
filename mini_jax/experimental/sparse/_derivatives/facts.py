"""What holds of an array whatever the arguments are: its value if it is a constant, and where it can be non-zero.

Nothing is computed until a rule asks for it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base import config, context
from mini_jax._base.context import state
from mini_jax._base.util import merge, pick
from mini_jax._core import dtypes
from mini_jax._core.array import Array, ArrayImpl
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, Jaxpr, JaxprEqn, Var, contains
from mini_jax._core.primitive import Op, Primitive
from mini_jax._core.types import ShapedArray
from mini_jax._ops.conversion import Identity
from mini_jax._ops.families import Movement
from mini_jax._staged.call import Staged, fused_call
from mini_jax._transforms.partial_eval import partial_eval_jaxpr
from mini_jax.experimental.sparse._derivatives.patterns import most_entries
from mini_jax.experimental.sparse._segments import sparse_product_p

PRODUCTS = (ops.mul, ops.steep_mul)
CONTRACTIONS = (ops.dot_general_p, ops.conv_general_dilated_p)
_ANNOTATIONS = (ops.pvary_p, ops.reshard_p, ops.sharding_constraint_p)
_KEEP_ZEROS = (ops.neg, ops.abs, ops.square, ops.real, ops.imag, ops.conj, ops.convert_element_type_p, ops.div)
_SUMS = (ops.add, ops.sub, ops.complex)
_ADD_UP = (
    ops.scatter,
    ops.scatter_add,
    ops.scatter_sub,
    ops.reduce_sum,
    ops.cumsum,
    ops.reduce_window_sum,
    sparse_product_p,
)


class Deferred:
    """A function of other deferred values, which is called at most once."""

    def __init__(self, compute: Callable, *needs: "Deferred") -> None:
        self.compute: Callable | None = compute
        self.needs, self.result = needs, None

    def get(self) -> Any:
        pending = [self]  # A loop's chain of them is too long for recursion.
        with (
            context.using(state.eager),
            config.transfer_guard("allow"),
            config.debug_nans(False),
            config.debug_infs(False),
        ):
            while pending:
                if missing := [x for x in pending[-1].needs if x.compute is not None]:
                    pending += missing
                elif (last := pending.pop()).compute is not None:
                    last.result = last.compute(*[x.result for x in last.needs])
                    last.compute, last.needs = None, ()
        return self.result

    def numpy(self) -> np.ndarray:
        return self.get()._stored()


class Facts(NamedTuple):
    value: Deferred | None = None
    support: Deferred | None = None  # Booleans of its shape, which are false where it is surely zero.
    is_rounded: bool = False  # Whether a compiled program might get the value's last bits otherwise.

    @staticmethod
    def constant(value: Deferred, aval: ShapedArray, is_rounded: bool = False) -> "Facts":
        is_number = aval.kind in dtypes.NUMBER
        return Facts(
            value, Deferred(lambda x: ops.ne(x, 0), value) if is_number else None, is_rounded and is_inexact(aval)
        )

    @staticmethod
    def of(x: Any) -> "Facts":
        """Returns the facts of a program's constant, which may be a tracer."""
        return Facts.constant(Deferred(lambda: x), x.aval) if type(x) is ArrayImpl else Facts()

    def zeros(self) -> np.ndarray | None:
        """Returns the support, or None if no element is surely zero."""
        return None if self.support is None or self.support.numpy().all() else self.support.numpy()


def is_inexact(aval: Any) -> bool:
    return type(aval) is ShapedArray and aval.kind in dtypes.INEXACT


def is_identity(primitive: Primitive) -> bool:
    """Whether each result is an operand, as far as its pattern goes."""
    return isinstance(primitive, Identity | type(ops.optimization_barrier_p)) or primitive in _ANNOTATIONS


def data_flags(primitive: Primitive, count: int) -> list[bool]:
    """Marks the operands that are moved or added up, rather than indices or a choice among the others."""
    if primitive is ops.select_n_p:
        return [i > 0 for i in range(count)]
    if isinstance(primitive, ops.Scatter):
        return [True, False, True]
    if primitive is sparse_product_p:
        return [True, False, False, True]
    leading: dict[Primitive, int] = {ops.gather_p: 1, ops.dynamic_slice_p: 1, ops.dynamic_update_slice_p: 2}
    return [i < leading.get(primitive, count) for i in range(count)]


def _listed(primitive: Primitive, out: Any) -> list[Any]:
    return out if primitive.multiple_results else [out]


def counted(primitive: Primitive, operands: Sequence[Array], params: dict[str, Any]) -> Array:
    """Returns where a sum or a contraction of booleans has a true term."""
    numbers = [ops.convert(x, dtypes.float32) if x.aval.kind == "b" else x for x in operands]
    plain = params | {name: None for name in ("precision", "preferred_element_type") if name in params}
    return ops.gt((ops.scatter_add if isinstance(primitive, ops.Scatter) else primitive).bind(*numbers, **plain), 0.5)


def support_rule(eqn: JaxprEqn, has_support: Sequence[bool], is_known: Sequence[bool]) -> tuple[Callable, list] | None:
    """Returns a function for the supports of an equation's results, if they follow from what is had of its operands.

    With it comes what it takes of each operand: "support", "value" or None.
    """
    primitive, params, shape = eqn.primitive, eqn.params, eqn.outvars[0].aval.shape if eqn.outvars else ()
    count = len(eqn.invars)

    def elementwise(combine: Callable, read: Sequence[bool]) -> tuple[Callable, list] | None:
        def supports(*masks: Array) -> list[Array]:
            return [ops.broadcast_to(functools.reduce(combine, masks), shape)]

        return (supports, ["support" if flag else None for flag in read]) if any(read) else None

    if primitive in PRODUCTS:  # A scalar factor is a parameter, which prunes nothing even if it is zero.
        return elementwise(ops.and_, [flag and x.aval.ndim > 0 for flag, x in zip(has_support, eqn.invars)])
    if primitive in _KEEP_ZEROS or (primitive is ops.integer_pow_p and params["y"] > 0):
        return elementwise(ops.and_, [has_support[0], False][:count])
    data = data_flags(primitive, count)
    if primitive in _SUMS or (primitive is ops.select_n_p and not is_known[0]):
        return elementwise(ops.or_, data) if all(pick(data, has_support)) else None
    if is_identity(primitive):
        return ((lambda *masks: masks), ["support"] * count) if all(has_support) else None
    # Of several writes to one element any may remain.
    is_moved = isinstance(primitive, Movement) and (primitive is not ops.scatter or params["unique_indices"])
    is_enough = (any if is_moved or primitive in _ADD_UP else all)(pick(data, has_support))
    if not (is_moved or primitive in _ADD_UP + CONTRACTIONS) or not is_enough:
        return None
    if not all(flag or known for flag, known in zip(data, is_known)):
        return None
    taken = ["value" if not flag else "support" if has else None for flag, has in zip(data, has_support)]

    def applied(*given: Array) -> list[Array]:
        whole = [ops.full(x.aval.shape, True, bool) for x, what in zip(eqn.invars, taken) if what is None]
        operands = merge(taken, whole, given)
        return (
            _listed(primitive, primitive.bind(*operands, **params))
            if is_moved
            else [counted(primitive, operands, params)]
        )

    return applied, taken


def _is_uncertain(eqn: JaxprEqn) -> bool:
    """Whether an equation might give something else, or do something, when it is run apart from its program."""
    primitive = eqn.primitive
    is_plain = isinstance(primitive, Op | Staged) and primitive.is_deterministic
    return bool(eqn.effects) or not (is_plain or is_identity(primitive))


def _items(whole: Deferred, count: int) -> list[Deferred]:
    return [Deferred(lambda results, i=i: results[i], whole) for i in range(count)]


class Reasoner:
    """Derives the facts of results from those of operands.

    A mask or an index that is computed from rounded constants is known only outside loops and branches, where the
    products are given that very value.
    """

    def __init__(self) -> None:
        self.depth = 0
        self.known_parts: dict[tuple, tuple[ClosedJaxpr | None, list[bool]]] = {}

    def known_part(self, eqn: JaxprEqn, known: Sequence[bool]) -> tuple[ClosedJaxpr | None, list[bool]]:
        """Returns the program from the known operands of a loop or the like to the results that follow, and which."""
        if (key := (eqn, tuple(known))) not in self.known_parts:
            inputs = [Var(x.aval) for x in eqn.invars]
            part = ClosedJaxpr(Jaxpr([], inputs, eqn.outvars, [eqn.replace(invars=inputs)]), ())
            follows = [all(known)] * len(eqn.outvars)
            if (
                not all(known)
                and eqn.primitive.partial_eval is not None
                and all(type(x.aval) is ShapedArray for x in inputs)
            ):
                halves = partial_eval_jaxpr(part, tuple([not flag for flag in known]))
                follows, wanted = [not flag for flag in halves.unknown_outputs], range(len(halves.known.out_avals))
                part = without_dead_code(halves.known, [i < halves.num_known for i in wanted])[0]
            is_usable = any(follows) and not contains(part, _is_uncertain)
            self.known_parts[key] = (part, follows) if is_usable else (None, [False] * len(follows))
        return self.known_parts[key]

    def results(self, eqn: JaxprEqn, operands: Sequence[Facts]) -> list[Facts]:
        primitive, outs = eqn.primitive, [var.aval for var in eqn.outvars]
        values, known = [x.value for x in operands if x.value], [x.value is not None for x in operands]
        if is_identity(primitive) and primitive is not ops.reduce_precision_p:
            return list(operands)
        has_rounded = any(x.is_rounded for x in operands)
        is_doubtful = self.depth and has_rounded and not all(map(is_inexact, outs))
        if is_doubtful or any(aval.size > most_entries() for aval in outs):
            return [Facts()] * len(outs)
        if isinstance(primitive, Staged):
            part, follows = self.known_part(eqn, known)
            whole = Deferred(lambda *xs: part and fused_call(part, xs, primitive.name), *values)
            pairs = zip(_items(whole, sum(follows)), pick(follows, outs))
            return merge(follows, [Facts()] * len(outs), [Facts.constant(x, aval, True) for x, aval in pairs])
        if all(known) and not _is_uncertain(eqn):
            whole = Deferred(lambda *xs: _listed(primitive, primitive.bind(*xs, **eqn.params)), *values)
            rounds = has_rounded or not (isinstance(primitive, Movement) or primitive is ops.convert_element_type_p)
            return [Facts.constant(x, aval, rounds) for x, aval in zip(_items(whole, len(outs)), outs)]
        if (rule := support_rule(eqn, [x.support is not None for x in operands], known)) is None:
            return [Facts()] * len(outs)
        whole = Deferred(rule[0], *[getattr(x, what) for x, what in zip(operands, rule[1]) if what])
        return [Facts(None, support) for support in _items(whole, len(outs))]
