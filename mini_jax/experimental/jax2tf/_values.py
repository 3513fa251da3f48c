"""TensorFlow's values, containers and shapes in our terms."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from mini_jax._core import dtypes, tree
from mini_jax._core.array import ArrayImpl, typeof
from mini_jax._core.types import ShapedArray, ShapeDtypeStruct
from mini_jax._ops.sizes import specs as shape_specs
from mini_jax._ops.sizes.dimensions import SymbolicScope
from mini_jax._staged.jit.inspection import eval_shape


class PolyShape(str):
    """A symbolic shape given size by size: `PolyShape("b", 4, ...)` is `"(b, 4, ...)"`."""

    def __new__(cls, *dim_specs: Any) -> "PolyShape":
        return super().__new__(cls, f"({', '.join('...' if size is ... else str(size) for size in dim_specs)})")


def plain(value: Any) -> Any:
    """Returns a tree without the wrappers that `tf.Module` puts around its lists, tuples and dictionaries."""

    def unwrapped(leaf: Any) -> Any:
        if not type(leaf).__module__.startswith("tensorflow.") or not isinstance(leaf, list | tuple | dict):
            return leaf
        return plain(list(leaf) if isinstance(leaf, list) else leaf.__wrapped__)  # type: ignore[union-attr]

    return tree.map(unwrapped, value)


def _element_type(value: Any) -> tuple[Any, bool]:
    """Returns a value's dtype as we compute with it, and whether that is weak."""
    if tf.is_tensor(value):
        return dtypes.narrow(np.dtype(tf.as_dtype(value.dtype).as_numpy_dtype)), False
    return typeof(value).dtype, typeof(value).weak_type


def tf_dtype(dtype: Any) -> Any:
    """Returns the dtype in which TensorFlow holds ours. A key is its bits."""
    return tf.as_dtype(ShapedArray((), dtype).storage.dtype)


def dtype_of_val(val: Any) -> Any:
    """Returns the TensorFlow dtype with which a converted function takes a value: 32 bits, unless x64 is enabled."""
    return tf_dtype(_element_type(val)[0])


def stand_ins(args: Any, shapes: Any, scope: SymbolicScope) -> Any:
    """Returns a tree of tensors, variables, arrays and scalars with a `ShapeDtypeStruct` for each."""

    def stand_in(value: Any, spec: str | None) -> ShapeDtypeStruct:
        if tf.is_tensor(value) and value.shape.rank is None:
            raise ValueError(f"A converted function must know the rank of {value}. Give its TensorSpec a shape.")
        dtype, weak_type = _element_type(value)
        shape = shape_specs.symbolic_shape(spec, scope=scope, like=tuple(getattr(value, "shape", ())))
        return ShapeDtypeStruct(shape, dtype, weak_type=weak_type)

    leaves, structure = tree.flatten(args)
    return structure.unflatten(map(stand_in, leaves, shape_specs.specs_for_leaves(shapes, args)))


def as_tensor(value: Any) -> Any:
    """Returns a value as a tensor of its `dtype_of_val`."""
    dtype = dtype_of_val(value)
    if tf.is_tensor(value):
        return tf.cast(tf.convert_to_tensor(value), dtype)
    return tf.constant(np.array(value._stored() if type(value) is ArrayImpl else value, dtype.as_numpy_dtype))


def eval_polymorphic_shape(fun_jax: Callable, *, polymorphic_shapes: Any = None) -> Callable:
    """Returns a function from stand-ins to the result's stand-ins, and their shapes as `polymorphic_shapes`."""

    def evaluate(*args_specs: Any) -> tuple[Any, Any]:
        result = eval_shape(fun_jax, *stand_ins(args_specs, polymorphic_shapes, SymbolicScope()))
        return result, tree.map(lambda x: str(x.shape), result)

    return evaluate
