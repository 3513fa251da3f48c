"""The user's side of differentiation: `jvp`, `linearize`, `vjp`, `grad` and `linear_transpose`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._base.context import state
from mini_jax._base.source import function_name
from mini_jax._base.tracebacks import api_boundary
from mini_jax._base.util import cut, like, merge, omit, pick
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array, to_array, typeof
from mini_jax._core.functions import Call, as_argnums, check_callable, flatten_result
from mini_jax._core.jaxpr import ClosedJaxpr, eval_jaxpr
from mini_jax._core.refs import has_refs
from mini_jax._core.sharing import apart, distinct
from mini_jax._core.staging import trace_to_jaxpr
from mini_jax._core.tree_nodes import Partial
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import UndefinedPrimal, Zero
from mini_jax._transforms import jvp as forward
from mini_jax._transforms import partial_eval
from mini_jax._transforms.discharge import jvp_with_refs, values_of
from mini_jax._transforms.own_mesh import mesh_for, own_mesh
from mini_jax._transforms.pullback import Linearized, Pullback
from mini_jax._transforms.transpose import backward_pass, transpose


def for_user(tangent: Any) -> Any:
    """Returns a tangent as users get it: an array, which for float0 is NumPy's."""
    return np.zeros(tangent.aval.shape, dtypes.float0) if tangent.aval.kind == "0" else ops.instantiate(tangent)


class WithAux:
    """A call's flat function, which sets the auxiliary half of its result aside."""

    def __init__(self, call: Call, has_aux: bool) -> None:
        self.call, self.has_aux = call, has_aux
        self.aux: tuple[Any, ...] = ()

    def __call__(self, *leaves: Array) -> list[Array]:
        call, trace = self.call, state.trace
        result = call.apply(leaves)
        if self.has_aux:
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise TypeError(f"{call.title}: with has_aux=True the function must return a pair, (output, aux).")
            result, aux = result
            self.aux = (tree.map(lambda x: trace.unpair([x])[0][0] if isinstance(x, Array) else x, aux),)
        outputs, call.out_tree = flatten_result(result, call)
        return outputs


def matching_tangents(
    values: Any, treedef: Any, avals: Sequence[ShapedArray], caller: str, what: str, error: type = TypeError
) -> list[Array]:
    """Flattens users' tangents or cotangents, which must have this structure and these types."""
    leaves, found = tree.flatten(values)
    if found != treedef:
        raise error(f"{caller}: {tree.difference(found, treedef, f'the {what}', 'its primal')}.")
    for i, (x, aval) in enumerate(zip(leaves, avals)):
        leaves[i] = x = to_array(x, f"{caller}: each {what}")
        if aval.kind == "0" and x.aval.kind in dtypes.BITS and what == "cotangent":
            leaves[i] = x = ops.zeros(aval.update(x.shape))  # It is ignored, so the output itself may stand in.
        if x.aval.weak_type and x.aval.kind == aval.kind:
            leaves[i] = x = ops.convert(x, aval.dtype, True)
        if not x.aval.matches(aval) or x.aval.mesh_type.beyond(aval.mesh_type):
            advice = " An integer's tangent is np.zeros(shape, dtypes.float0)." if aval.kind == "0" else ""
            problem = ValueError if x.shape != aval.shape else error
            raise problem(f"{caller}: the {tree.leaf_paths(treedef, what)[i]} is {x.aval}, but must be {aval}.{advice}")
    return leaves


def _tangent_types(values: Sequence[Array]) -> list[ShapedArray]:
    return [x.aval.to_tangent_aval() for x in values]


@api_boundary
def jvp(fun: Callable, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> tuple:
    """Returns `fun(*primals)` and its derivative in the direction `tangents`, and then any auxiliary output."""
    check_callable(fun, "jvp")
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError(
            "jvp takes its primals and tangents as tuples, one entry for each argument: jvp(f, (x,), (v,))."
        )
    call = Call("jvp", fun, primals)
    flat, inputs = WithAux(call, has_aux), call.arrays()
    fun, tangents = flat, tuple(tangents)
    if has_refs(inputs):
        leaves, treedef = tree.flatten(tangents)
        fun = jvp_with_refs(flat, inputs, leaves, call.title)
        inputs, tangents = values_of(inputs), treedef.unflatten(values_of(leaves))
    directions = matching_tangents(tangents, call.in_tree.children()[0], _tangent_types(inputs), call.title, "tangent")
    with own_mesh(inputs):
        outputs, out_tangents = forward.jvp(fun, inputs, directions, call.title)
        results = [*outputs, *map(for_user, out_tangents)]
    outputs, out_tangents = cut(apart(results, [*inputs, *directions]), len(outputs))
    return call.out_tree.unflatten(outputs), call.out_tree.unflatten(out_tangents), *flat.aux


class _Derivative:
    """A function's derivative at a point: a linear program, whose residuals are passed in as leaves."""

    def __init__(self, call: Call, linear: ClosedJaxpr, nonzero: Sequence[bool], outputs: Sequence[Array]) -> None:
        self.title, self.in_tree, self.out_tree = call.title, call.in_tree.children()[0], call.out_tree
        self.jaxpr, self.nonzero, self.out_avals = linear.jaxpr, nonzero, _tangent_types(outputs)
        self.mesh = mesh_for(linear, [*call.leaves, *outputs])

    @property
    def out_nzs(self) -> Any:
        return _as_containers(self.out_tree, iter(self.nonzero))

    @api_boundary
    def push(self, residuals: Sequence[Array], *tangents: Any) -> Any:
        avals = [var.aval for var in self.jaxpr.invars]
        leaves = matching_tangents(tangents, self.in_tree, avals, self.title, "tangent", ValueError)
        zeros = map(Zero, omit(self.nonzero, self.out_avals))
        with self.mesh:
            results = merge(self.nonzero, zeros, eval_jaxpr(self.jaxpr, residuals, *leaves))
            return self.out_tree.unflatten(map(for_user, results))

    @api_boundary
    def pull(self, residuals: Sequence[Array], *cotangent: Any) -> tuple:
        if len(cotangent) != 1:
            raise TypeError(
                f"The pullback from {self.title} takes one argument, shaped like the function's whole result."
            )
        leaves = matching_tangents(cotangent[0], self.out_tree, self.out_avals, self.title, "cotangent", ValueError)
        with self.mesh:
            cotangents, _ = backward_pass(self.jaxpr, list(map(to_array, residuals)), pick(self.nonzero, leaves))
            return self.in_tree.unflatten(apart(map(for_user, cotangents), residuals))


def _marks(marks: Any, treedef: Any, caller: str) -> list[bool]:
    """Returns a boolean for each leaf, from a prefix of the tree in which a tuple may stand for any container."""
    if isinstance(marks, bool | np.bool_):
        return [bool(marks)] * treedef.num_leaves
    children, structure = tree.flatten(marks, lambda node: node is not marks)
    if structure.node_data() is None or treedef.node_data() is None or len(children) != len(treedef.children()):
        raise ValueError(
            f"{caller}: in_nzs holds booleans, arranged like the primals, but has {marks!r} for {treedef}."
        )
    return [mark for child, subtree in zip(children, treedef.children()) for mark in _marks(child, subtree, caller)]


def _as_containers(treedef: Any, leaves: Iterator[Any]) -> Any:
    """Arranges leaves like a tree, with a tuple for each node that is no list or dict."""
    if (data := treedef.node_data()) is None:
        return next(leaves)
    children = [_as_containers(child, leaves) for child in treedef.children()]
    return dict(zip(data[1], children)) if data[0] is dict else children if data[0] is list else tuple(children)


def _linearized(kind: str, fun: Callable, primals: Sequence[Any], has_aux: bool, in_nzs: Any) -> tuple:
    check_callable(fun, kind)
    call = Call(kind, fun, primals)
    flat, inputs = WithAux(call, has_aux), call.arrays()
    fun = jvp_with_refs(flat, inputs, (), call.title)
    varying = None if in_nzs is None else _marks(in_nzs, call.in_tree.children()[0], call.title)
    with own_mesh(inputs):
        outputs, nonzero, linear = partial_eval.linearize(fun, values_of(inputs), call.title, varying)
    derivative = _Derivative(call, linear, nonzero, outputs)
    saved = list(map(distinct, linear.consts))
    function = Pullback(derivative.pull, saved) if kind == "vjp" else Linearized(derivative.push, saved)
    return call.out_tree.unflatten(outputs), function, *flat.aux


@api_boundary
def linearize(fun: Callable, *primals: Any, has_aux: bool = False, in_nzs: Any = None) -> tuple:
    """Returns `fun(*primals)` and the linear function from tangents of the arguments to that of the result.

    Unlike repeated `jvp`s, it computes `fun` once and keeps its intermediate values. `in_nzs` has booleans arranged
    like the primals; those marked False are treated as constants.
    """
    return _linearized("linearize", fun, primals, has_aux, in_nzs)


def _refuse_reduce_axes(reduce_axes: Sequence[Any]) -> None:
    if reduce_axes:
        raise NotImplementedError("reduce_axes is retired; apply lax.psum to the result instead.")


@api_boundary
def vjp(
    fun: Callable, *primals: Any, has_aux: bool = False, reduce_axes: Sequence[Any] = (), in_nzs: Any = None
) -> tuple:
    """Returns `fun(*primals)` and its pullback, from a cotangent of the result to a tuple of the arguments'.

    The pullback is a pytree whose leaves are the saved values, so it can pass in and out of `jit`. Its method
    `with_refs` makes it add the gradients to refs. `in_nzs` is as for `linearize`.
    """
    _refuse_reduce_axes(reduce_axes)
    return _linearized("vjp", fun, primals, has_aux, in_nzs)


class Differentiated(Call):
    """A call whose leaves are those of the arguments that `argnums` chooses."""

    __slots__ = ("argnums", "single")

    def __init__(self, kind: str, fun: Callable, args: Sequence[Any], kwargs: dict[str, Any], argnums: Any) -> None:
        wanted, self.single = as_argnums(argnums, f"{kind}: argnums"), not isinstance(argnums, Sequence)
        if not all(-len(args) <= i < len(args) for i in wanted):
            raise TypeError(
                f"{kind}({function_name(fun)}): argnums is {argnums}, "
                f"but the call has {len(args)} positional arguments. "
                "Pass those to differentiate by position."
            )
        self.argnums = [i % len(args) for i in wanted]
        if len(set(self.argnums)) < len(wanted):
            raise ValueError(f"{kind}: argnums names an argument twice in {argnums}.")
        super().__init__(kind, fun, args, kwargs, [i for i in range(len(args)) if i not in self.argnums], list(kwargs))

    def arrange(self, leaves: Sequence[Any]) -> Any:
        """Returns one value for each leaf, shaped like the chosen argument, or like a tuple of them."""
        by_position = dict(zip(self.positions, self.in_tree.unflatten(leaves)[0]))
        return by_position[self.argnums[0]] if self.single else tuple(by_position[i] for i in self.argnums)

    def inputs(self, kinds: str, advice: str) -> list[Array]:
        """Returns the leaves as arrays, whose dtypes must be of the given kinds."""
        arrays = self.arrays()
        for i, x in enumerate(arrays):
            if x.aval.kind not in kinds and not (x.aval.kind == "x" and x.dtype.tangent_dtype != dtypes.float0):
                raise TypeError(
                    f"{self.title} differentiates with respect to {dtypes.describe_kinds(kinds)} values, "
                    f"but the argument {self.leaf_names()[i]} is {x.aval}. {advice}"
                )
        return arrays

    def reverse_inputs(self, holomorphic: bool, allow_int: bool) -> list[Array]:
        if holomorphic:
            return self.inputs(dtypes.COMPLEX, "That is what holomorphic=True means.")
        advice = "Pass floats (1.0, not 1), choose other argnums, or set allow_int=True."
        return self.inputs(dtypes.ANY + "x" if allow_int else dtypes.INEXACT, advice)

    def check_reverse_output(self, aval: ShapedArray, holomorphic: bool) -> None:
        if aval.kind != ("c" if holomorphic else "f"):
            advice = "For a holomorphic function set holomorphic=True; for any other, use vjp."
            needed = "complex result with holomorphic=True" if holomorphic else "real floating-point result"
            raise TypeError(f"{self.title} needs a {needed}, but got {aval}. {advice * (aval.kind == 'c')}".strip())


def _value_and_grad(
    kind: str, fun: Callable, argnums: Any, has_aux: bool, holomorphic: bool, allow_int: bool
) -> Callable:
    check_callable(fun, kind)
    as_argnums(argnums, f"{kind}: argnums")

    def compute(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, tuple, Any]:
        call = Differentiated(kind, fun, args, kwargs, argnums)
        with own_mesh(call.leaves):
            return differentiate(call)

    def differentiate(call: Differentiated) -> tuple[Any, tuple, Any]:
        flat = WithAux(call, has_aux)
        outputs, nonzero, linear = partial_eval.linearize(flat, call.reverse_inputs(holomorphic, allow_int), call.title)
        if call.out_tree.node_data() is not None:
            raise TypeError(
                f"{call.title} needs one scalar result, but got {call.out_tree}. To return more, set has_aux=True."
            )
        (value,) = outputs
        if value.ndim:
            raise TypeError(
                f"{call.title} needs a scalar result, but got {value.aval}. Reduce it with .sum() or .mean(), "
                "or use jacobian."
            )
        call.check_reverse_output(value.aval, holomorphic)
        with mesh_for(linear, ()):
            cotangents, _ = backward_pass(linear.jaxpr, linear.consts, pick(nonzero, [ops.full_like(value, 1)]))
        return value, flat.aux, call.arrange(apart(map(for_user, cotangents)))

    return compute


def value_and_grad(
    fun: Callable,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Any] = (),
) -> Callable:
    """Like `grad`, but the function returns `(value, gradient)`, or `((value, aux), gradient)`."""
    _refuse_reduce_axes(reduce_axes)
    compute = _value_and_grad("value_and_grad", fun, argnums, has_aux, holomorphic, allow_int)

    @like(fun, "The value and gradient of {name}.")
    @api_boundary
    def value_and_gradient(*args: Any, **kwargs: Any) -> Any:
        value, aux, gradient = compute(args, kwargs)
        return (value, *aux) if has_aux else value, gradient

    return value_and_gradient


def grad(
    fun: Callable,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    holomorphic: bool = False,
    allow_int: bool = False,
    reduce_axes: Sequence[Any] = (),
) -> Callable:
    """Returns the function that computes the gradient of a scalar function, shaped like its argument.

    Args:
        argnums: The position of the argument to differentiate by, or a tuple of them for a tuple of gradients.
        has_aux: `fun` returns `(scalar, aux)`, and the new function returns `(gradient, aux)`.
        holomorphic: `fun` is a holomorphic function of complex arguments.
        allow_int: Integer arguments are allowed, and get gradients of dtype float0.
    """
    _refuse_reduce_axes(reduce_axes)
    compute = _value_and_grad("grad", fun, argnums, has_aux, holomorphic, allow_int)

    @like(fun, "The gradient of {name}.")
    @api_boundary
    def gradient(*args: Any, **kwargs: Any) -> Any:
        _, aux, result = compute(args, kwargs)
        return (result, *aux) if has_aux else result

    return gradient


@api_boundary
def linear_transpose(fun: Callable, *primals: Any, reduce_axes: Sequence[Any] = ()) -> Callable:
    """Returns the transpose of a linear function. Of `primals`, only the shapes and dtypes are used."""
    _refuse_reduce_axes(reduce_axes)
    check_callable(fun, "linear_transpose")
    call = Call("linear_transpose", fun, primals)
    avals = [
        ShapedArray(x.shape, dtypes.type_of(x)[0]) if not isinstance(x, Array) and hasattr(x, "shape") else typeof(x)
        for x in call.leaves
    ]
    program = trace_to_jaxpr(call.flat, avals, call.title, call.leaf_names)
    kinds = {aval.kind for aval in avals + program.out_avals}
    if not (kinds <= set(dtypes.INEXACT) or kinds <= set(dtypes.INTEGER)):
        raise TypeError(f"{call.title}: arguments and results must be all floating-point or complex, or all integer.")
    title, in_tree, out_tree = call.title, call.in_tree.children()[0], call.out_tree

    @api_boundary
    def transposed(consts: Sequence[Array], cotangent: Any) -> tuple:
        leaves = matching_tangents(cotangent, out_tree, program.out_avals, title, "cotangent")
        cotangents, _ = transpose(
            lambda *xs: eval_jaxpr(program.jaxpr, consts, *xs), list(map(UndefinedPrimal, avals)), leaves
        )
        return in_tree.unflatten(map(for_user, cotangents))

    return Partial(transposed, program.consts)
