"""`call_tf`: a TensorFlow function, run by TensorFlow when eager and compiled into the program when staged."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mini_jax import _ops as ops
from mini_jax._backend.syntax import tensor_type
from mini_jax._base.context import state
from mini_jax._base.source import function_name
from mini_jax._core import dtypes, tree
from mini_jax._core.array import Array, ArrayImpl, from_numpy, to_array, typeof
from mini_jax._core.types import ShapedArray, is_static
from mini_jax._staged.call import or_none
from mini_jax._staged.custom.custom_vjp import custom_vjp
from mini_jax._xla import artifacts
from mini_jax.experimental.jax2tf._values import as_tensor, plain, tf_dtype
from mini_jax.export import DisabledSafetyCheck, default_export_platform
from mini_jax.export._calling import call_exported_p
from mini_jax.export._exported import Side, assemble
from mini_jax.export._exporting import flat_trees


def _flat_side(structure: Any, tensors: Sequence[Any]) -> Side:
    """Returns the types of tensors as they are, 64 bits included."""
    avals = [ShapedArray(x.shape.as_list(), x.dtype.as_numpy_dtype) for x in tensors]
    return Side(structure, avals, [None] * len(avals))


def _staged(flat: Callable, name: str, arrays: Sequence[Array], declared: Any, has_side_effects: bool) -> list[Array]:
    """Has TensorFlow compile the function to HLO, and calls that as an export."""
    if not all(is_static(*x.shape) for x in arrays):
        raise NotImplementedError(f"call_tf: TensorFlow compiles {name} for fixed shapes, so none can be symbolic.")
    specs = [tf.TensorSpec(x.aval.storage.shape, tf_dtype(x.dtype)) for x in arrays]
    function = tf.function(flat, autograph=False, jit_compile=True)
    concrete = function.get_concrete_function(*specs)
    results = concrete.structured_outputs
    if declared is not None:
        results = [tf.TensorSpec(want.shape, got.dtype) for want, got in zip(declared, results, strict=True)]
    if not all(x.shape.is_fully_defined() for x in results):
        shapes = ", ".join(str(x.shape) for x in results)
        raise ValueError(f"call_tf: {name} returns the shapes {shapes}. If they are fixed, pass output_shape_dtype.")
    variables = {id(variable.handle): variable for variable in concrete.variables}
    captured = [tf.convert_to_tensor(variables.get(id(x), x)) for x in concrete.captured_inputs]
    try:
        artifact = artifacts.from_hlo(function.experimental_get_compiler_ir(*specs)(stage="hlo_serialized"))
    except (ValueError, tf.errors.OpError) as error:
        raise ValueError(
            f"call_tf: TensorFlow cannot compile {name}, so it can only be called eagerly: {error}"
        ) from None
    in_tree, out_tree = flat_trees(len(specs) + len(captured), len(results))
    sides = _flat_side(in_tree, [*specs, *captured]), _flat_side(out_tree, results)
    if (found := artifacts.signature(artifact)) != tuple(list(map(tensor_type, side.avals)) for side in sides):
        raise ValueError(
            f"call_tf: compiled, {name} takes {found[0]} and returns {found[1]}. It either assigns to a variable, "
            "which can only be done eagerly, or does not return the shapes that were expected."
        )
    exported = assemble(
        name,
        *sides,
        {default_export_platform(): artifact},
        effects=["TensorFlow"] * has_side_effects,
        disabled_checks=[DisabledSafetyCheck.platform()],
    )
    constants = [from_numpy(x.numpy(), x.dtype.as_numpy_dtype) for x in captured]
    return [
        ops.convert(x, dtypes.narrow(x.dtype)) for x in call_exported_p.bind(*arrays, *constants, exported=exported)
    ]


def _pull_back(flat: Callable, args: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    """Returns the cotangents of a TensorFlow function's inexact arguments, given those of its inexact results."""

    def inexact(tensors: Sequence[Any]) -> list[Any]:
        return [x for x in tensors if x.dtype.is_floating or x.dtype.is_complex]

    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources := inexact(args))
        results = inexact(flat(*args))
    seeds = [tf.cast(cotangent, x.dtype) for cotangent, x in zip(map(tf.math.conj, cotangents), results)]
    found = tape.gradient(results, sources, seeds, unconnected_gradients=tf.UnconnectedGradients.ZERO)
    return [tf.math.conj(tf.convert_to_tensor(x)) for x in found]  # TensorFlow's are the conjugates of ours.


def call_tf(
    callable_tf: Callable,
    has_side_effects: bool = True,
    ordered: bool = False,
    output_shape_dtype: Any = None,
    call_tf_graph: bool = False,
) -> Callable:
    """Returns a function of our arrays that calls one of tensors. It works under `jit`, `vmap` and `grad`.

    Under `jit` and `vmap`, XLA must be able to compile it, and its variables are read once, while it is traced.

    Args:
        has_side_effects: Keeps a call whose results are not used.
        ordered: Changes nothing, as a compiled function has no effect whose order could be seen.
        output_shape_dtype: A `ShapeDtypeStruct` for each result, where TensorFlow cannot infer its shape.
    """
    if call_tf_graph:
        raise NotImplementedError("call_tf compiles the function; call_tf_graph is not supported.")
    name = function_name(callable_tf)
    declared = None if output_shape_dtype is None else tree.leaves(output_shape_dtype)

    @functools.wraps(callable_tf, updated=())
    def call(*args: Any) -> Any:
        leaves, in_tree = tree.flatten(args)
        out_trees = []

        def flat(*tensors: Any) -> list[Any]:
            results, out_tree = tree.flatten(plain(callable_tf(*in_tree.unflatten(tensors))))
            out_trees.append(out_tree)
            return list(map(tf.convert_to_tensor, results))

        @custom_vjp
        def run(*arrays: Array) -> list[Array]:
            if state.trace.stages or not all(type(x) is ArrayImpl for x in arrays):
                results = _staged(flat, name, arrays, declared, has_side_effects)
            else:
                results = [to_array(x.numpy(), f"A result of {name}") for x in flat(*map(as_tensor, arrays))]
            found, wanted = (
                [(tuple(x.shape), dtypes.narrow(np.dtype(x.dtype))) for x in xs]
                for xs in (results, declared or results)
            )
            if found != wanted:
                raise ValueError(f"call_tf: {name} returns {list(map(typeof, results))}, not {output_shape_dtype}.")
            return results

        def backward(arrays: Sequence[Array], cotangents: Sequence[Any]) -> tuple[Any, ...]:
            moving = [x.aval.kind in dtypes.INEXACT for x in arrays]
            seeds = [x for x in cotangents if x.dtype != dtypes.float0]
            found = call_tf(functools.partial(_pull_back, flat), has_side_effects)(arrays, seeds)
            return tuple(or_none(moving, found))

        run.defvjp(lambda *arrays: (run(*arrays), arrays), backward)
        results = run(*[to_array(x, f"Each argument of {name}") for x in leaves])
        return out_trees[0].unflatten(results)

    return call
