"""The general convolution."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend import syntax
from mini_jax._backend.emitter import Emitter, Value
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.primitive import Target
from mini_jax._core.propagation import Correspondence, Types
from mini_jax._core.types import Shape, ShapedArray, inserted, without
from mini_jax._core.zeros import is_linear
from mini_jax._ops.contraction import Bilinear, host_dtype, multiplied_in, product_dtype
from mini_jax._ops.families import Dims, batch_size
from mini_jax._ops.precision import precision_attributes
from mini_jax._ops.sliding import HOST_WORK, Window

__all__ = ["conv_general_dilated_p"]


class ConvDimensionNumbers(NamedTuple):
    """The axes of a convolution's operands and result.

    `lhs_spec` and `out_spec` are (batch, feature, *spatial); `rhs_spec` is (output feature, input feature, *spatial).
    """

    lhs_spec: Sequence[int]
    rhs_spec: Sequence[int]
    out_spec: Sequence[int]


def in_order(shape: Shape, spec: Sequence[int]) -> Shape:
    """Returns the sizes of the axes that `spec` names."""
    return tuple([shape[axis] for axis in spec])


def inverse(spec: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(spec.index, range(len(spec))))


def _flipped(spec: Sequence[int]) -> tuple[int, ...]:
    return spec[1], spec[0], *spec[2:]


class Convolution(NamedTuple):
    """The parameters of the primitive. Calling it applies the primitive."""

    window_strides: tuple[int, ...]
    padding: tuple[tuple[Any, Any], ...]
    lhs_dilation: tuple[int, ...]
    rhs_dilation: tuple[int, ...]
    dimension_numbers: ConvDimensionNumbers
    feature_group_count: Any = 1
    batch_group_count: Any = 1
    precision: Any = None
    preferred_element_type: Any = None

    def __call__(self, x: Array, kernel: Array) -> Array:
        return conv_general_dilated_p.bind(x, kernel, **self._asdict())

    @property
    def groups(self) -> Any:
        return self.feature_group_count * self.batch_group_count

    def window(self, kernel: Shape) -> Window:
        """Returns the window over the spatial axes, for a kernel of this shape."""
        sizes = in_order(kernel, self.dimension_numbers.rhs_spec[2:])
        return Window(sizes, self.window_strides, self.padding, self.lhs_dilation, self.rhs_dilation)

    def with_window(self, window: Window, numbers: Sequence[Sequence[int]], groups: tuple[Any, Any]) -> "Convolution":
        return Convolution(*window[1:], ConvDimensionNumbers(*numbers), *groups, *self[-2:])

    def out_shape(self, x: Shape, kernel: Shape) -> Shape:
        lhs, rhs, out = self.dimension_numbers
        spatial = self.window(kernel).out_shape(in_order(x, lhs[2:]))
        return in_order((x[lhs[0]] // self.batch_group_count, kernel[rhs[0]], *spatial), inverse(out))

    def check(self, x: ShapedArray, kernel: ShapedArray) -> None:
        def refuse(why: str) -> ValueError:
            return ValueError(f"The convolution of {x} with the kernel {kernel}, laid out as {numbers}: {why}.")

        numbers, by_feature, by_batch = self.dimension_numbers, self.feature_group_count, self.batch_group_count
        if x.ndim != kernel.ndim or x.ndim < 2 or any(sorted(spec) != list(range(x.ndim)) for spec in numbers):
            raise refuse("both need the same number of axes, at least two, and each must be named once")
        (batch, features, *spatial), (outputs, inputs, *_) = map(in_order, (x.shape, kernel.shape), numbers)
        if min(by_feature, by_batch) != 1:
            raise refuse("feature_group_count and batch_group_count must be positive, and one of them must be 1")
        if features != inputs * by_feature:
            raise refuse(
                f"the input has {features} features, but the kernel takes {inputs} in each of {by_feature} groups"
            )
        if outputs % self.groups or batch % by_batch:
            examples = f" and the {batch} examples" if by_batch > 1 else ""
            raise refuse(f"the {outputs} output features{examples} must divide into {self.groups} groups")
        self.window(kernel.shape).check(tuple(spatial), "conv_general_dilated", ValueError)

    def attributes(self) -> dict[str, Any]:
        def layout(spec: Sequence[int], first: str, second: str) -> str:
            return syntax.ints(in_order((first, second, *range(len(spec) - 2)), inverse(spec)))

        lhs, rhs, out = map(layout, self.dimension_numbers, "bob", "fif")
        names = "window_strides", "lhs_dilation", "rhs_dilation", "feature_group_count", "batch_group_count"
        return {
            "dimension_numbers": f"#stablehlo.conv<{lhs}x{rhs}->{out}>",
            "padding": syntax.Padding(self.padding),
            **{name: getattr(self, name) for name in names},
            **precision_attributes(self.precision, None, None, dtypes.bool_),  # A convolution takes no algorithm.
        }


def _merged(x: Array, source: int, target: int, groups: Any = 1) -> Array:
    """Merges one axis into `target`, as counted without it: outermost within each of that axis's `groups`."""
    x = ops.moveaxis(x, source, target)
    before, (size, length), after = x.shape[:target], x.shape[target : target + 2], x.shape[target + 2 :]
    if groups != 1:
        x = ops.moveaxis(ops.reshape(x, (*before, size, groups, length // groups, *after)), target, target + 1)
    return ops.reshape(x, (*before, size * length, *after))


def _unmerged(x: Array, axis: int, size: Any, groups: Any = 1) -> Array:
    """Undoes `_merged`, leaving the new axis of this size at `axis`."""
    before, length, after = x.shape[:axis], x.shape[axis] // size, x.shape[axis + 1 :]
    if groups != 1:
        x = ops.moveaxis(ops.reshape(x, (*before, groups, size, length // groups, *after)), axis, axis + 1)
    return ops.reshape(x, (*before, size, length, *after))


def _regrouped(x: Array, source: int, target: int, groups: Any) -> Array:
    """Moves the outermost factor of one axis, of size `groups`, to another axis."""
    return x if groups == 1 else _merged(_unmerged(x, source, groups), source, target)


def _through_reals(out: ShapedArray, x: Array, kernel: Array, **params: Any) -> Array:
    """Computes a boolean or complex convolution, for which XLA has no fast kernel."""
    conv = Convolution(**params)._replace(preferred_element_type=None)
    if out.kind == "b":
        return ops.ne(conv(ops.convert(x, dtypes.float32), ops.convert(kernel, dtypes.float32)), 0)
    (a, b), (c, d) = ((ops.real(z), ops.imag(z)) for z in (x, kernel))
    return ops.complex(ops.sub(conv(a, c), conv(b, d)), ops.add(conv(a, d), conv(b, c)))


class _Conv(Bilinear):
    def infer(self, x: ShapedArray, kernel: ShapedArray, **params: Any) -> ShapedArray:
        self.require(dtypes.ANY, x)
        self.require(dtypes.ANY, kernel)
        (conv := Convolution(**params)).check(x, kernel)
        dtype = product_dtype(self.name, x, kernel, conv.preferred_element_type)
        return ShapedArray(conv.out_shape(x.shape, kernel.shape), dtype, x.weak_type and kernel.weak_type)

    def map_dims(self, position: int, avals: Types, out: ShapedArray, /, **params: Any) -> Correspondence:
        numbers = params["dimension_numbers"]
        if position:
            return [numbers.out_spec[1] if dim == numbers.rhs_spec[0] else None for dim in range(out.ndim)]
        kept = dict(zip(numbers.lhs_spec, numbers.out_spec)) | {numbers.lhs_spec[1]: None}
        return [kept[dim] for dim in range(out.ndim)]

    def legalizer(self, target: Target, out: ShapedArray, x: ShapedArray, kernel: ShapedArray, **params: Any) -> Any:
        if 0 in (x.size, kernel.size, out.size):
            return lambda out, *operands, **params: ops.zeros(out)
        chosen = multiplied_in(x, kernel, out)
        if chosen != (x.dtype, kernel.dtype, out.dtype):
            return functools.partial(self.in_dtypes, chosen)
        return _through_reals if out.kind in "bc" else None

    def lower(self, emit: Emitter, out: ShapedArray, x: Value, kernel: Value, **params: Any) -> Value:
        return emit.op("stablehlo.convolution", [x, kernel], out, Convolution(**params).attributes())

    def host_kernel(self, avals: Sequence[ShapedArray], out: ShapedArray, params: dict[str, Any]) -> Callable | None:
        conv, dtype = Convolution(**params), host_dtype(avals, out)
        (lhs, rhs, result), groups, by_batch = conv.dimension_numbers, conv.groups, conv.batch_group_count
        window = conv.window(avals[1].shape).with_axis(0).with_axis(0)
        shape = batch, features, *_ = in_order(avals[0].shape, lhs)
        positions, outputs = math.prod(window.out_shape(shape)[2:]), avals[1].shape[rhs[0]]
        if (
            dtype is None
            or batch * features * positions * window.size + math.prod(window.padded_shape(shape)) > HOST_WORK
        ):
            return None
        batch, features = batch // by_batch, features // conv.feature_group_count

        def convolve(x: np.ndarray, kernel: np.ndarray) -> np.ndarray:
            windows = window.view(x.transpose(lhs).astype(dtype, copy=False), 0)
            windows = windows.reshape(by_batch, batch, conv.feature_group_count, features, positions, window.size)
            columns = windows.transpose(1, 0, 2, 3, 5, 4).reshape(batch, groups, features * window.size, positions)
            rows = (
                kernel.transpose(rhs)
                .astype(dtype, copy=False)
                .reshape(groups, outputs // groups, features * window.size)
            )
            return np.matmul(rows, columns).reshape(in_order(out.shape, result)).transpose(inverse(result))

        return convolve

    def transpose(self, cotangent: Any, x: Any, kernel: Any, **params: Any) -> list[Any]:
        if is_linear(x) and is_linear(kernel):
            raise NotImplementedError(
                "A convolution is not linear in both operands at once, so it cannot be transposed."
            )
        conv, target = Convolution(**params), (x if is_linear(x) else kernel).aval
        (lhs, rhs, out), window = conv.dimension_numbers, conv.window(kernel.aval.shape)
        spatial = in_order(x.aval.shape, lhs[2:])
        if 0 in (cotangent.size, x.aval.size):
            ct = ops.zeros(target)
        elif is_linear(x):
            back = conv.with_window(window.adjoint(spatial), (out, _flipped(rhs), lhs), (conv.groups, 1))
            ct = back(cotangent, ops.rev(_regrouped(kernel, rhs[0], rhs[1], conv.groups), rhs[2:]))
            ct = _regrouped(ct, lhs[1], lhs[0], conv.batch_group_count)
        else:  # The examples are summed over, as features usually are.
            groups = conv.batch_group_count, conv.feature_group_count
            ct = conv.with_window(window.swapped(spatial), list(map(_flipped, (lhs, out, rhs))), groups)(x, cotangent)
        ct = ops.convert(ct, target.dtype, target.weak_type)
        return [ct, None] if is_linear(x) else [None, ct]

    def batch(self, args: Sequence[Any], dims: Dims, **params: Any) -> tuple[Any, int]:
        (x, kernel), (x_dim, kernel_dim), conv = args, dims, Convolution(**params)
        (lhs, rhs, out), size = conv.dimension_numbers, batch_size(args, dims)
        if size == 0:
            one = self.infer(*(v.aval.update(without(v.shape, [dim])) for v, dim in zip(args, dims)), **params)  # type: ignore[list-item]
            return ops.zeros(one.update(inserted(one.shape, 0, 0))), 0
        if kernel_dim is None:  # More examples.
            return _unmerged(conv(_merged(x, x_dim, lhs[0], conv.batch_group_count), kernel), out[0], size), out[0]  # type: ignore[arg-type]
        if x_dim is None:  # More output features.
            return _unmerged(conv(x, _merged(kernel, kernel_dim, rhs[0], conv.groups)), out[1], size, conv.groups), out[
                1
            ]
        if conv.batch_group_count != 1:  # More groups.
            conv, x = conv._replace(batch_group_count=size * conv.groups), _merged(x, x_dim, lhs[0])
        else:
            conv, x = conv._replace(feature_group_count=size * conv.groups), _merged(x, x_dim, lhs[1])
        return _unmerged(conv(x, _merged(kernel, kernel_dim, rhs[0])), out[1], size), out[1]


conv_general_dilated_p = _Conv("conv_general_dilated")
