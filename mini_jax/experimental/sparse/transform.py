"""`sparsify`: running a function that was written for ordinary arrays on sparse ones."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax import lax
from mini_jax._base import context, errors
from mini_jax._base.context import state
from mini_jax._base.tracebacks import api_boundary
from mini_jax._base.util import cut, like, merge, omit, pick
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array
from mini_jax._core.dce import without_dead_code
from mini_jax._core.functions import check_callable
from mini_jax._core.jaxpr import ClosedJaxpr, Var
from mini_jax._core.primitive import Primitive
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.tracing import Trace, Tracer
from mini_jax._ops.families import Elementwise
from mini_jax._staged.call import CallPrimitive
from mini_jax._staged.checkpoint import checkpoint, checkpoint_p
from mini_jax._staged.control_flow.cond import cond_p
from mini_jax._staged.control_flow.scan import scan_p
from mini_jax._staged.control_flow.while_loop import while_p
from mini_jax._staged.custom.custom_call import CustomCall
from mini_jax._staged.custom.custom_jvp import custom_jvp
from mini_jax._transforms.derivatives import jvp
from mini_jax.experimental.sparse._base import Batched, JAXSparse, dense_type, is_sparse, with_own_buffers
from mini_jax.experimental.sparse._bcoo import BCOO
from mini_jax.experimental.sparse._elementwise import values_like
from mini_jax.experimental.sparse._rules import Uniform, as_dense, compact, rule_for

__all__ = ["SparseTracer", "sparsify"]


def _apply(primitive: Primitive, operands: Sequence[Any], params: dict[str, Any], out: Any) -> Any:
    """Applies a primitive to operands of which some are sparse. `out` is the type of its dense result."""
    if isinstance(primitive, CustomCall):
        return _custom_call(primitive, operands, params)
    if isinstance(primitive, CallPrimitive) and primitive is not checkpoint_p:
        return _run(params["jaxpr"], operands)
    if primitive in _PROGRAM_RULES:
        return _PROGRAM_RULES[primitive](*map(as_dense, operands), **params)
    try:
        return rule_for(primitive)(out, *operands, **params)
    except NotImplementedError as error:
        raise errors.located(error) from None


def _apply_densely(primitive: Primitive, operands: Sequence[Any], params: dict[str, Any], out: Any) -> Any:
    """Applies a primitive, but leaves a scalar that is broadcast as it is."""
    if all(isinstance(x, Uniform) or not x.aval.ndim for x in operands) and not primitive.multiple_results and out.ndim:
        if primitive in (ops.broadcast_in_dim_p, ops.reshape_p, ops.transpose_p):
            return Uniform(compact(operands[0]), out)
        if isinstance(primitive, Elementwise):
            return Uniform(primitive.bind(*map(compact, operands), **params), out)
    return primitive.bind(*map(as_dense, operands), **params)


def _run(program: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
    """Evaluates a program on arrays that may be sparse."""
    jaxpr, line = program.jaxpr, state.source
    env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*map(_held, program.consts), *args]))

    def read(atom: Any) -> Any:
        return env[atom] if isinstance(atom, Var) else atom.array()

    try:
        for eqn in jaxpr.eqns:
            operands, types = list(map(read, eqn.invars)), [var.aval for var in eqn.outvars]
            state.source, is_list = eqn.source_info or line, eqn.primitive.multiple_results
            apply = _apply if any(map(is_sparse, operands)) else _apply_densely
            results = apply(eqn.primitive, operands, eqn.params, types if is_list else types[0])
            env.update(zip(eqn.outvars, results if is_list else [results]))
    finally:
        state.source = line
    return list(map(read, jaxpr.outvars))


def _called(program: ClosedJaxpr, *args: Any) -> list[Any]:
    return list(map(as_dense, _run(program, args)))


# Primitives that hold programs.


def _plain(values: Sequence[Any]) -> list[Any]:
    """Returns sparse arrays in one format and without promises, so that both ends of a loop or branches agree."""
    mats = [x.to_bcoo() if is_sparse(x) else x for x in values]
    return [BCOO((x.data, x.indices), shape=x.shape) if is_sparse(x) else x for x in mats]


def _cond(index: Array, *args: Any, branches: Sequence[ClosedJaxpr], **params: Any) -> list[Any]:
    ways = [lambda *xs, branch=branch: _plain(_called(branch, *xs)) for branch in branches]
    if (platforms := params.get("platforms")) is None:
        return lax.switch(index, ways, *args)
    by_name = {name: way for way, names in zip(ways, platforms) for name in names or ["default"]}
    return lax.platform_dependent(*args, **by_name)


def _while(*args: Any, cond_jaxpr: ClosedJaxpr, body_jaxpr: ClosedJaxpr, num_consts: int) -> list[Any]:
    consts, start = cut(args, num_consts)
    return lax.while_loop(
        lambda carry: _called(cond_jaxpr, *consts, *carry)[0],
        lambda carry: _plain(_called(body_jaxpr, *consts, *carry)),
        _plain(start),
    )


def _scan(*args: Any, jaxpr: ClosedJaxpr, num_consts: int, num_carry: int, **params: Any) -> list[Any]:
    consts, start, xs = cut(args, num_consts, num_carry)

    def unshared(mat: JAXSparse) -> Any:
        if not (isinstance(mat, Batched) and mat.n_batch):
            raise NotImplementedError(
                f"scan can step only along a batch axis, and {mat!r} has none. See update_layout."
            )
        return tree.map(lambda x: ops.broadcast_to(x, (len(mat), *x.shape[1:])), mat)

    def step(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        new, results = cut(_plain(_called(jaxpr, *consts, *carry, *rows)), num_carry)
        return new, results

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    end, stacked = lax.scan(step, _plain(start), [unshared(x) if is_sparse(x) else x for x in xs], **options)
    return [*end, *stacked]


def _checkpoint(*args: Any, jaxpr: ClosedJaxpr, policy: Any, prevent_cse: bool, differentiated: bool) -> list[Any]:
    return checkpoint(lambda *xs: _called(jaxpr, *xs), policy=policy, prevent_cse=prevent_cse)(*args)


_PROGRAM_RULES: dict[Primitive, Callable] = {cond_p: _cond, while_p: _while, scan_p: _scan, checkpoint_p: _checkpoint}


def _custom_call(primitive: CustomCall, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """Returns the results of a function with its own derivative, which is run on sparse tangents in turn."""

    @custom_jvp
    def call(*args: Any) -> list[Any]:
        return _called(params["call_jaxpr"], *args)

    @call.defjvp
    def call_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        varies = [dense_type(x).kind in dtypes.INEXACT for x in primals]
        given = [x._with_data(t.data) if is_sparse(x) else t for x, t in pick(varies, zip(primals, tangents))]
        fixed = omit(varies, primals)

        def derivative(fixed: list, primals: list, tangents: list) -> Any:
            return jvp(lambda *xs: primitive.bind(*merge(varies, fixed, xs), **params), primals, tangents)[1]

        results, found = call(*primals), _staged(derivative, (fixed, pick(varies, primals), given))
        return results, list(map(values_like, found, results))

    return call(*map(as_dense, operands))


# Following a function.


class SparseTracer(Tracer):
    """A sparse array that a function sees as an ordinary one."""

    __slots__ = ("value",)

    def __init__(self, trace: Trace, value: JAXSparse) -> None:
        self._trace, self.value, self.aval = trace, value, dense_type(value)

    def _origin(self) -> str:
        return f"It stands for {self.value!r}. Call sparse.todense on it first."


def _held(x: Any) -> Any:
    return x.value if isinstance(x, SparseTracer) else x


class _SparseTrace(Trace):
    def wrap(self, x: Any) -> Any:
        return SparseTracer(self, x) if is_sparse(x) else as_dense(x)

    def process(self, primitive: Primitive, args: Sequence[Array], params: dict[str, Any]) -> Any:
        if not any(isinstance(x, SparseTracer) for x in args):
            return self.parent.process(primitive, args, params)
        if primitive.close is not None:
            args, params = primitive.close(args, params)
        out = primitive.result_type(args, params)
        with context.using(self.parent):
            results = _apply(primitive, list(map(_held, args)), params, out)
            return list(map(self.wrap, results)) if primitive.multiple_results else self.wrap(results)


def _followed(fun: Callable, args: Any) -> Any:
    """Returns `fun(*args)`, applying each operation as the function reaches it."""
    with _SparseTrace("sparsify") as trace:
        result = fun(*tree.map(lambda x: SparseTracer(trace, x) if is_sparse(x) else x, args, is_leaf=is_sparse))
    return tree.map(_held, result, is_leaf=is_sparse)


def _staged(fun: Callable, args: Any) -> Any:
    """Returns `fun(*args)`, by tracing the function and then evaluating what its results need."""
    leaves, structure = tree.flatten(args, is_sparse)
    flags = [is_sparse(x) or isinstance(x, SparseTracer) for x in leaves]
    returned: list[Any] = []  # The result's leaves and structure.

    def flat(*tracers: Array) -> list[Array]:
        returned.extend(tree.flatten(fun(*structure.unflatten(merge(flags, omit(flags, leaves), tracers)))))
        return [x for x in returned[0] if isinstance(x, Array)]

    mats = list(map(_held, pick(flags, leaves)))
    program = without_dead_code(trace_to_jaxpr(flat, list(map(dense_type, mats)), "sparsify"))[0]
    is_array = [isinstance(x, Array) for x in returned[0]]
    return returned[1].unflatten(merge(is_array, omit(is_array, returned[0]), _called(program, *mats)))


def sparsify(f: Callable, use_tracer: bool = False) -> Callable:
    """Returns a function that does to sparse arguments what `f` does to ordinary ones.

    An operation that would turn zeros into something else raises `NotImplementedError`. Sparse results have the format
    of the sparse arguments, if those have one that can hold them, and are otherwise `BCOO`.

    Args:
        use_tracer: Applies each operation as `f` reaches it, so that Python can branch on dense values. By default `f`
            is traced first, as under `jit`.
    """
    check_callable(f, "sparsify")

    @like(f)
    @api_boundary
    def sparsified(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = with_own_buffers((args, kwargs))
        formats = {type(x) for x in tree.leaves((args, kwargs), is_sparse) if is_sparse(x)}
        result = (_followed if use_tracer else _staged)(lambda args, kwargs: f(*args, **kwargs), (args, kwargs))
        if len(formats) != 1 or formats == {BCOO}:
            return result
        (wanted,) = formats
        return tree.map(lambda x: wanted._holding(x) if isinstance(x, BCOO) else x, result, is_leaf=is_sparse)

    return sparsified
