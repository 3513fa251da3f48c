"""Loops that compile once, however many steps they take."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mini_jax import _ops as ops
from mini_jax._base import config
from mini_jax._base.source import function_name
from mini_jax._base.tracebacks import api_boundary
from mini_jax._base.util import cut, merge, omit, pick
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array, is_array_like, to_array
from mini_jax._core.equivalence import reused
from mini_jax._core.functions import Call, trace_cache
from mini_jax._core.refs import is_ref
from mini_jax._core.tracing import concrete, concrete_value
from mini_jax._core.types import canonicalize_axis, canonicalize_dim, is_padded, is_static, replaced
from mini_jax._debug.progress import MOST_UPDATES, Progress, bar_class
from mini_jax._ops.sizes.rooms import fixed_bound
from mini_jax._staged.bodies import as_weak_as, share_constants, trace_loop_body, unchanged, with_carry_as_constants
from mini_jax._staged.control_flow.scan import scan_p
from mini_jax._staged.control_flow.while_loop import repeat, while_p
from mini_jax._staged.custom.solves import custom_linear_solve, custom_root, linear_solve_p
from mini_jax._transforms.vmap import vmap

__all__ = [
    "associative_scan", "custom_linear_solve", "custom_root", "fori_loop", "linear_solve_p", "map", "scan", "scan_p",
    "while_loop", "while_p",
]  # fmt: skip


def _require_functions(kind: str, **functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{kind}: {name} must be a function, not {function!r:.60}.")


def _sequence(kind: str, xs: Any, length: Any = None) -> tuple[list[Array], Any, Any]:
    """Returns the leaves of `xs`, its structure, and the size of their common leading axis."""
    leaves, treedef = tree.flatten(xs)
    sizes: dict[Any, Any] = {}  # Where each size first comes from.
    if length is not None:
        sizes[canonicalize_dim(concrete(length, f"{kind} needs its length."), f"{kind}: length")] = "length"
    for i, x in enumerate(leaves):
        if not (x.ndim if is_ref(x) else is_array_like(x) and (x := to_array(x)).ndim):
            raise ValueError(
                f"{kind}: {tree.leaf_paths(treedef, 'xs')[i]} has no leading axis to loop over. Close over it instead."
            )
        leaves[i] = x
        sizes.setdefault(x.shape[0], i)
    if not sizes:
        raise ValueError(f"{kind}: xs holds no array, so give the number of steps as length=.")
    if len(sizes) > 1 or min(sizes) < 0:
        paths = tree.leaf_paths(treedef, "xs")
        found = " and ".join(
            f"{size} from {where if where == 'length' else paths[where]}" for size, where in sizes.items()
        )
        raise ValueError(f"{kind} needs one non-negative number of steps, but gets {found}.")
    return leaves, treedef, next(iter(sizes))


def _carry_of_pair(out_tree: Any) -> Any:
    node = out_tree.node_data()
    if node is None or not issubclass(node[0], tuple | list) or len(out_tree.children()) != 2:
        raise TypeError(
            f"scan: the body must return a pair, (carry, y), but returns {out_tree}. If there is no y, use None."
        )
    return out_tree.children()[0]


@api_boundary
def scan(
    f: Callable,
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
    *,
    progress: bool = False,
) -> tuple[Any, Any]:
    """Loops `carry, y = f(carry, x)` over the leading axis of `xs`. Returns the last carry and the stacked `y`s.

    Args:
        length: The number of steps, which is needed only if `xs` holds no array.
        reverse: Goes from the last element to the first; the `y`s stay in the order of `xs`.
        unroll: The number of steps in one pass of the compiled loop; True or 0 unrolls it all.
        progress: Shows a progress bar while the loop runs, and another while its backward pass does.
    """
    _require_functions("scan", f=f)
    return _scan(f, init, xs, length, reverse, unroll, progress)


def _scan(
    f: Callable,
    init: Any,
    xs: Any,
    length: Any = None,
    reverse: bool = False,
    unroll: Any = 1,
    progress: bool = False,
    made_from: Callable | None = None,
) -> tuple[Any, Any]:
    """`scan`. If `f` is made anew from another function for each call, what was compiled is kept with that one."""
    rows, xs_tree, steps = _sequence("scan", xs, length)
    if isinstance(unroll, bool):
        unroll = 0 if unroll else 1
    if (unroll := canonicalize_dim(concrete(unroll, "scan needs unroll."), "scan: unroll")) < 0:
        raise ValueError(f"scan: unroll must be a boolean or a non-negative integer, not {unroll}.")
    unroll = unroll or max(steps, 1)
    if config.disable_jit.value and steps:
        carry, outputs = init, {}
        order = range(steps)[:: -1 if reverse else 1]
        for i in bar_class()(order, desc=function_name(f)) if progress else order:
            carry, outputs[i] = f(
                carry, xs_tree.unflatten([x.at[i] if is_ref(x) else ops.index_axis(x, i) for x in rows])
            )
        return carry, tree.map(
            lambda *parts: ops.stack([to_array(y) for y in parts]), *[outputs[i] for i in range(steps)]
        )
    call = Call("scan", f, (init, xs_tree.unflatten(rows)))
    carry = call.arrays()[: len(call.leaves) - len(rows)]
    step = trace_loop_body(call, carry, [x.aval.update(x.shape[1:]) for x in rows], _carry_of_pair)
    (body,), consts = share_constants([step])
    body = body if made_from is None else reused(made_from, body, consts)
    fixed = unchanged(body, len(consts), len(carry))
    consts, changing = consts + pick(fixed, carry), omit(fixed, carry)
    body = with_carry_as_constants(body, len(consts) - sum(fixed), fixed, True)
    counts = {"num_consts": len(consts), "num_carry": len(changing)}
    how = {"length": steps, "reverse": bool(reverse), "unroll": unroll}
    if progress:
        if not is_static(steps):
            raise ValueError(f"scan: a progress bar needs a number of steps that is known, not {steps}.")
        how["progress"] = Progress(function_name(f))
    last, ys = cut(scan_p.bind(*consts, *changing, *rows, jaxpr=body, **counts, **how), len(changing))
    results = as_weak_as(step.out_avals, merge(fixed, last, pick(fixed, carry))) + ys
    return tuple(call.out_tree.unflatten(results))


@api_boundary
def while_loop(cond_fun: Callable, body_fun: Callable, init_val: Any) -> Any:
    """Applies `body_fun` to the value for as long as `cond_fun` of it is true, and returns the last value.

    Reverse mode works too: it keeps 33 states whatever the number of steps, and computes the others again.
    """
    _require_functions("while_loop", cond_fun=cond_fun, body_fun=body_fun)
    while config.disable_jit.value and (going := concrete_value(cond_fun(init_val))) is not None:
        if not going:
            return init_val
        init_val = body_fun(tree.map(to_array, init_val))
    call, test = Call("while_loop", body_fun, (init_val,)), Call("while_loop", cond_fun, (init_val,))
    carry = call.arrays()
    step = trace_loop_body(call, carry, [], lambda out_tree: out_tree)
    condition = test.trace([x.aval for x in carry])
    if test.out_tree.node_data() is not None or not str(condition.out_avals[0]).startswith("bool[]"):
        found = test.out_tree if test.out_tree.node_data() is not None else condition.out_avals[0]
        raise TypeError(
            f"{test.title}: the condition must return one boolean scalar, not {found}. Reduce it with .any() or .all()."
        )
    (cond, body), consts = share_constants([condition, step])
    fixed = unchanged(body, len(consts), len(carry))
    cond, body = (
        with_carry_as_constants(p, len(consts), fixed, is_body) for p, is_body in ((cond, False), (body, True))
    )
    consts += pick(fixed, carry)
    last = repeat(cond, body, consts, omit(fixed, carry))
    return call.out_tree.unflatten(as_weak_as(step.out_avals, merge(fixed, last, pick(fixed, carry))))


class _Counted(NamedTuple):
    """The state of a `fori_loop`."""

    index: Any
    limit: Any
    value: Any


def _adapter(fun: Callable, make: Callable[[Callable[[], Any]], Callable]) -> Callable:
    """Returns `make(lambda: fun)`, the same object each time, so that programs traced from it are found again."""
    cache = trace_cache(fun, "fori_loop")
    if make not in cache:
        try:
            reference: Callable[[], Any] = weakref.ref(fun)  # The cache must not keep its function alive.
        except TypeError:
            return make(lambda: fun)
        adapter = cache.store(make, make(reference))
        adapter.__name__ = function_name(fun)
    return cache[make]


def _counting_step(body: Callable[[], Callable]) -> Callable:
    return lambda loop: _Counted(ops.add(loop.index, 1), loop.limit, body()(loop.index, loop.value))


def _counting_scan_step(body: Callable[[], Callable]) -> Callable:
    step = _counting_step(body)
    return lambda loop, _: (step(loop), None)


def _below_limit(loop: _Counted) -> Array:
    return ops.lt(loop.index, loop.limit)


def _counting_stretch(body: Callable[[], Callable]) -> Callable:
    """A step of a scan that does one hundredth of a loop whose length is not known."""
    step = _counting_step(body)

    def stretch(state: tuple[Array, _Counted], part: Array) -> tuple[Any, None]:
        def below_mark(loop: _Counted) -> Array:
            index, first, limit = (ops.convert(x, dtypes.float32) for x in (loop.index, state[0], loop.limit))
            done = ops.mul(ops.sub(index, first), MOST_UPDATES)
            is_due = ops.lt(done, ops.mul(ops.sub(limit, first), ops.add(part, 1)))
            return ops.and_(_below_limit(loop), ops.or_(is_due, ops.eq(part, MOST_UPDATES - 1)))

        return (state[0], while_loop(below_mark, step, state[1])), None

    return stretch


@api_boundary
def fori_loop(
    lower: Any,
    upper: Any,
    body_fun: Callable,
    init_val: Any,
    *,
    unroll: int | bool | None = None,
    progress: bool = False,
) -> Any:
    """Loops `value = body_fun(i, value)` for `i` in `range(lower, upper)`, and returns the last value.

    With bounds that are known while tracing it is a `scan`, which `unroll` is passed to; otherwise a `while_loop`.
    `progress` shows a progress bar, which in the second case counts hundredths instead of steps.
    """
    _require_functions("fori_loop", body_fun=body_fun)
    bounds = [to_array(x, "fori_loop: each bound") for x in (lower, upper)]
    strong = {x.dtype for x in bounds if not x.weak_type}
    if len(strong) > 1 or any(x.ndim for x in bounds) or len({x.aval.kind in dtypes.INTEGER for x in bounds}) > 1:
        raise TypeError(
            f"fori_loop: the bounds must be scalars of one dtype, not {bounds[0].aval} and {bounds[1].aval}."
        )
    dtype = next(iter(strong), bounds[0].dtype)
    first, limit = (ops.convert(x, dtype, not strong) for x in bounds)
    known = [concrete_value(x) for x in bounds]
    if any(x is None for x in known) or first.aval.kind not in dtypes.INTEGER:
        if unroll not in (None, False, 1) or unroll is True:
            raise ValueError("fori_loop can unroll only if its bounds are integers that are known while tracing.")
        start = _Counted(first, limit, init_val)
        if progress:
            parts = ops.iota(dtypes.float32, [MOST_UPDATES])
            return scan(_adapter(body_fun, _counting_stretch), (first, start), parts, progress=True)[0][1].value
        return while_loop(_below_limit, _adapter(body_fun, _counting_step), start).value
    steps = max(int(known[1]) - int(known[0]), 0)
    if config.disable_jit.value and not steps:
        return init_val
    if all(abs(int(x)) < 2**31 for x in known):  # As in JAX, the body then counts with a Python integer.
        first = to_array(int(known[0]))
    step = _adapter(body_fun, _counting_scan_step)
    start = _Counted(first, None, init_val)
    return scan(step, start, length=steps, unroll=1 if unroll is None else unroll, progress=progress)[0].value


def _each(f: Callable, xs: Any, made_from: Callable) -> Any:
    """Maps `f`, which is traced at every call, since it may read values that have been rebound."""

    def step(_: None, x: Any) -> tuple[None, Any]:
        return None, f(x)

    step.__name__ = function_name(f)
    return _scan(step, None, xs, made_from=made_from)[1]


@api_boundary
def map(f: Callable, xs: Any, *, batch_size: int | None = None) -> Any:
    """Returns `f` of each element along the leading axis, stacked. It loops, so it needs less memory than `vmap`.

    With `batch_size`, each step is a `vmap` over that many elements; 0 means all of them.
    """
    _require_functions("map", f=f)
    if batch_size is None:
        return _each(f, xs, f)
    if (batch_size := canonicalize_dim(batch_size, "map: batch_size")) < 0:
        raise ValueError(f"map: batch_size cannot be {batch_size}.")
    leaves, treedef, size = _sequence("map", xs)
    if not 0 < batch_size < size:
        return vmap(f)(treedef.unflatten(leaves))
    whole = size - size % batch_size
    batches = [
        ops.reshape(ops.slice_axis(x, 0, whole), (whole // batch_size, batch_size, *x.shape[1:])) for x in leaves
    ]
    ys = _each(vmap(f), treedef.unflatten(batches), f)
    ys = tree.map(lambda y: ops.reshape(y, (whole, *y.shape[2:])), ys)
    if whole == size:
        return ys
    rest = vmap(f)(treedef.unflatten([ops.slice_axis(x, whole, size) for x in leaves]))
    return tree.map(lambda *parts: ops.concatenate(parts), ys, rest)


def _prefixes_by_doubling(combine: Callable, values: Sequence[Array], axis: int) -> list[Array]:
    """Combines each element with the one 1, 2, 4, ... places before it. That is more work, but suits any size."""
    size, distance = values[0].shape[axis], 1
    while distance < fixed_bound(size):
        places = [ops.iota(dtypes.int32, x.shape, axis) for x in values]
        earlier = [ops.take_along(x, ops.max(ops.sub(at, distance), 0), axis) for x, at in zip(values, places)]
        merged = zip(places, combine(earlier, values), values)
        values, distance = [ops.select(ops.ge(at, distance), new, old) for at, new, old in merged], 2 * distance
    return list(values)


def _prefixes(combine: Callable, values: Sequence[Array], axis: int) -> list[Array]:
    """Combines neighbouring pairs, solves that half-length problem, and fills in the positions between."""
    size = values[0].shape[axis]
    if is_padded(size):
        return _prefixes_by_doubling(combine, values, axis)
    if size < 2:
        return list(values)

    def every(xs: Sequence[Array], start: int, limit: int, stride: int = 1) -> list[Array]:
        return [ops.slice_axis(x, start, limit, axis, stride) for x in xs]

    half = size // 2
    odd = _prefixes(combine, combine(every(values, 0, size - 1, 2), every(values, 1, size, 2)), axis)
    even = every(values, 0, 1)
    if size > 2:
        later = combine(every(odd, 0, (size - 1) // 2), every(values, 2, size, 2))
        even = [ops.concatenate(pair, axis) for pair in zip(even, later)]
    woven = [
        ops.reshape(ops.stack(pair, axis + 1), replaced(pair[0].shape, axis, 2 * half))
        for pair in zip(every(even, 0, half), odd)
    ]
    return woven if size % 2 == 0 else [ops.concatenate(pair, axis) for pair in zip(woven, every(even, half, half + 1))]


@api_boundary
def associative_scan(fn: Callable, elems: Any, reverse: bool = False, axis: int = 0) -> Any:
    """Returns the running combinations of `elems` under an associative `fn`, in logarithmic depth.

    `fn(a, b)` gets pytrees like `elems`, and must work on each position along `axis`.
    """
    _require_functions("associative_scan", fn=fn)
    leaves, treedef = tree.flatten(elems)
    values = [to_array(x, "associative_scan: each leaf of elems") for x in leaves]
    if not values:
        return elems
    axis = canonicalize_axis(axis, values[0].ndim, "associative_scan")
    if len({x.shape[axis : axis + 1] for x in values}) > 1:
        raise ValueError(
            f"associative_scan: the leaves must have one size along axis {axis}, "
            f"but are {[str(x.aval) for x in values]}."
        )

    def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
        return [to_array(x) for x in treedef.flatten_up_to(fn(treedef.unflatten(left), treedef.unflatten(right)))]

    flipped = [axis] if reverse else []
    return treedef.unflatten(
        [ops.rev(x, flipped) for x in _prefixes(combine, [ops.rev(x, flipped) for x in values], axis)]
    )
