"""`convert`: an export inside TensorFlow's XlaCallModule operation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from mini_jax import export
from mini_jax._backend.emitter import Emitter, Module, Value
from mini_jax._base import config
from mini_jax._base.util import BoundedCache
from mini_jax._core import dtypes, tree
from mini_jax._core.types import ShapedArray, is_static
from mini_jax._ops.sizes import specs as shape_specs
from mini_jax._staged.jit.dispatch import jit
from mini_jax._staged.jit.stages import Wrapped
from mini_jax._xla import artifacts
from mini_jax.experimental.jax2tf._values import as_tensor, plain, stand_ins, tf_dtype
from mini_jax.export._exporting import Destination, exporter, module_header


def _for_all_platforms(exported: export.Exported) -> bytes:
    """Returns one module, which takes the position of the platform in `platforms` if there are several."""
    if len(exported.platforms) == 1:
        return exported.mlir_module_serialized
    emit = Emitter(Module(exported.platforms[0], False))
    index, *args = map(emit.fresh, [ShapedArray((), dtypes.int32), *exported.in_avals])
    out, prefixes = list(exported.out_avals), [f"platform_{i}_" for i in range(len(exported.platforms))]

    def call(prefix: str) -> list[Value]:
        return emit.op("func.call", args, out, {"callee": f"@{prefix}main"})

    branches = [emit.block([], functools.partial(call, prefix)) for prefix in prefixes]
    emit.op("func.return", results := emit.op("stablehlo.case", [index], out, regions=branches), [])
    first = f'{index.name}: {index.type} {{jax.global_constant = "_platform_index"}}'
    parameters = ", ".join([first, *[f"{arg.name}: {arg.type}" for arg in args]])
    lines = [
        module_header(exported.fun_name, True, exported.nr_devices),
        f"func.func public @main({parameters}) -> ({', '.join(result.type for result in results)}) {{",
        *emit._lines,
        "}",
        *map(artifacts.definitions, exported._modules, prefixes),
        "}",
    ]
    return artifacts.serialize("\n".join(lines))


def _static_shapes(exported: export.Exported, tensors: Sequence[Any]) -> list[list[int | None]]:
    """Returns what TensorFlow may know of the results' shapes. If it knows the arguments', they are checked now."""
    avals = list(exported.out_avals)
    if all(x.shape.is_fully_defined() for x in tensors):
        given = [aval.update(x.shape[: aval.ndim].as_list()) for aval, x in zip(exported.in_avals, tensors)]
        avals = shape_specs.results_for(exported, given)
    return [[size if is_static(size) else None for size in aval.storage.shape] for aval in avals]


def _operation(exported: export.Exported, with_gradient: bool) -> Callable:
    """Returns the function from a list of tensors to a list of tensors that an export computes."""
    module = _for_all_platforms(exported)
    derivative = functools.cache(lambda: _operation(exported.vjp(), True))
    anywhere = export.DisabledSafetyCheck.platform() in exported.disabled_safety_checks

    def run(*tensors: Any) -> list[Any]:
        results = xla.call_module(
            list(tensors),
            version=exported.calling_convention_version,
            module=module,
            Tout=[tf_dtype(aval.dtype) for aval in exported.out_avals],
            Sout=_static_shapes(exported, tensors),
            platforms=[platform.upper() for platform in exported.platforms],
            disabled_checks=[xla.call_module_disable_check_platform()] * anywhere,
            use_shardy_partitioner=exported.nr_devices > 1,
        )
        return list(results) if exported.out_avals else []

    def differentiable(*tensors: Any) -> tuple[list[Any], Callable]:
        results = run(*tensors)

        def gradient(*cotangents: Any) -> list[Any]:
            given = [
                tf.math.conj(tf.convert_to_tensor(cotangent))  # TensorFlow's gradients are the conjugates of ours.
                if cotangent is not None and aval.kind in dtypes.INEXACT
                else tf.zeros(tf.shape(result)[: aval.ndim], tf_dtype(aval.to_tangent_aval().dtype))
                for cotangent, result, aval in zip(cotangents, results, exported.out_avals)
            ]
            found = derivative()(*tensors, *given)
            return [tf.math.conj(x) if x.dtype != tf.bool else None for x in found]  # A float0 is stored as a bool.

        return results, gradient

    message = f"{exported.fun_name} was converted with with_gradient=False."
    if with_gradient:
        return tf.custom_gradient(differentiable)
    return lambda *tensors: [tf.raw_ops.PreventGradient(input=x, message=message) for x in run(*tensors)]


def convert(
    fun_jax: Callable,
    *,
    polymorphic_shapes: Any = None,
    polymorphic_constraints: Sequence[str] = (),
    with_gradient: bool = True,
    enable_xla: bool = True,
    native_serialization: bool = True,
    native_serialization_platforms: Sequence[str] | None = None,
    native_serialization_disabled_checks: Sequence[export.DisabledSafetyCheck] = (),
) -> Callable:
    """Returns a function of TensorFlow tensors, which works in `tf.function`, on a tape and in a SavedModel.

    Args:
        polymorphic_shapes: Text for `export.symbolic_shape`, in a tree that is a prefix of the positional arguments.
        polymorphic_constraints: See `export.SymbolicScope`.
        with_gradient: Whether TensorFlow may differentiate the result, which it then does by `vjp`.
        native_serialization_platforms, native_serialization_disabled_checks: As for `export.export`.
    """
    if not (enable_xla and native_serialization):
        raise NotImplementedError("convert only makes an XlaCallModule; leave out enable_xla and native_serialization.")
    jitted = fun_jax if isinstance(fun_jax, Wrapped) else jit(fun_jax)
    scope, operations = export.SymbolicScope(polymorphic_constraints), BoundedCache(64)
    target = Destination(native_serialization_platforms, native_serialization_disabled_checks, has_solvers=False)

    def make(args: Any, kwargs: Any) -> tuple[Callable, Any]:
        exported = exporter(jitted, target)(*args, **kwargs)
        return _operation(exported, with_gradient), exported.out_tree

    @functools.wraps(fun_jax, updated=())
    def converted(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = plain((args, kwargs))
        typed = stand_ins(args, polymorphic_shapes, scope), stand_ins(kwargs, None, scope)
        leaves, structure = tree.flatten(typed)
        key = structure, tuple(leaves), config.program_key()
        operation, out_tree = operations.get(key) or operations.store(key, make(*typed))
        return out_tree.unflatten(operation(*map(as_tensor, tree.leaves((args, kwargs)))))

    return tf.autograph.experimental.do_not_convert(converted)
