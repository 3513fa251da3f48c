"""Convolutions, as neural networks define them: the kernel is not reversed."""

import math
from collections.abc import Sequence
from typing import Any

from mini_jax import _ops as ops
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.types import Shape, canonicalize_dim
from mini_jax._core.typing import ArrayLike, DTypeLike
from mini_jax._ops.convolution import ConvDimensionNumbers, Convolution, conv_general_dilated_p, in_order, inverse
from mini_jax._ops.precision import canonical_precision
from mini_jax._ops.promotion import as_array, as_arrays
from mini_jax._ops.sliding import Window, dilated, shortfall
from mini_jax._staged.spmd.axis_types import summed_at
from mini_jax.lax._products import PrecisionLike, result_dtype
from mini_jax.lax._windows import Padding, explicit_padding, integers, window_over

__all__ = [
    "ConvDimensionNumbers", "ConvGeneralDilatedDimensionNumbers", "conv", "conv_dimension_numbers",
    "conv_general_dilated", "conv_general_dilated_local", "conv_general_dilated_p", "conv_general_dilated_patches",
    "conv_general_permutations", "conv_general_shape_tuple", "conv_shape_tuple", "conv_transpose",
    "conv_transpose_shape_tuple", "conv_with_general_padding",
]  # fmt: skip

ConvGeneralDilatedDimensionNumbers = tuple[str, str, str] | ConvDimensionNumbers | None


def conv_general_permutations(dimension_numbers: Sequence[str]) -> tuple[tuple[int, ...], ...]:
    """Returns layouts such as `("NHWC", "HWIO", "NHWC")` as the three tuples of axes in `ConvDimensionNumbers`."""
    spatial = [letter for letter in dimension_numbers[1] if letter not in "OI"]
    specs = []
    for layout, roles in zip(dimension_numbers, ("NC", "OI", "NC")):
        letters = [*roles, *spatial]
        if sorted(layout) != sorted(set(letters)) or len(layout) != len(letters):
            raise TypeError(
                f"dimension_numbers {tuple(dimension_numbers)}: {layout!r} must have each of the letters "
                f"{''.join(letters)!r} once. N is the batch, C the features, O and I the kernel's outputs and inputs."
            )
        specs.append(tuple(map(layout.index, letters)))
    return tuple(specs)


def conv_dimension_numbers(
    lhs_shape: Sequence[int], rhs_shape: Sequence[int], dimension_numbers: ConvGeneralDilatedDimensionNumbers
) -> ConvDimensionNumbers:
    """Returns `dimension_numbers` as axes. None means `("NCHW", "OIHW", "NCHW")`, for any number of spatial axes."""
    if isinstance(dimension_numbers, ConvDimensionNumbers):
        return ConvDimensionNumbers(*(integers(spec, "dimension_numbers") for spec in dimension_numbers))
    ndim, shapes = len(lhs_shape), f"{tuple(lhs_shape)} and {tuple(rhs_shape)}"
    if len(rhs_shape) != ndim:
        raise TypeError(f"A convolution's input and kernel need the same number of axes, but have the shapes {shapes}.")
    if dimension_numbers is None:
        return ConvDimensionNumbers(*[tuple(range(ndim))] * 3)
    layouts = dimension_numbers if isinstance(dimension_numbers, list | tuple) else ()
    if len(layouts) != 3 or not all(isinstance(layout, str) and len(layout) == ndim for layout in layouts):
        raise TypeError(
            f"For the shapes {shapes}, dimension_numbers is three strings of {ndim} letters, in the manner of "
            f"('NHWC', 'HWIO', 'NHWC'), not {dimension_numbers!r}."
        )
    return ConvDimensionNumbers(*conv_general_permutations(layouts))


def _spatial(shape: Shape, spec: Sequence[int]) -> Shape:
    if sorted(spec) != list(range(len(shape))):
        raise ValueError(f"A convolution's dimension numbers {spec} must name each axis of the shape {shape} once.")
    return in_order(shape, spec[2:])


def _window(shape: Shape, kernel: Any, strides: Any, padding: Padding, lhs_dilation: Any, rhs_dilation: Any) -> Window:
    window = window_over(shape, kernel, strides, padding, lhs_dilation, rhs_dilation)
    if isinstance(padding, str) and any(factor != 1 for factor in window.base_dilation):
        raise ValueError(f"With lhs_dilation, padding={padding!r} is ambiguous. Give the pairs, or use conv_transpose.")
    lacking = map(shortfall, shape, window.base_dilation)
    return window._replace(padding=tuple([(low, high + more) for (low, high), more in zip(window.padding, lacking)]))


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> Array:
    """Slides the kernel `rhs` over `lhs`, and sums the products over each window and the input features.

    `padding` is "VALID", "SAME", "SAME_LOWER" or a `(before, after)` for each spatial axis. The dilations spread the
    elements of `lhs` or `rhs` apart. `dimension_numbers` names the layouts, by default `("NCHW", "OIHW", "NCHW")`.
    With `feature_group_count`, each group of output features sees only its own group of input features; with
    `batch_group_count`, only its own part of the batch.
    """
    x, kernel = as_arrays("conv_general_dilated", lhs, rhs)
    conv_general_dilated_p.require(dtypes.ANY, x.aval, kernel.aval)
    numbers = conv_dimension_numbers(x.shape, kernel.shape, dimension_numbers)
    shape, sizes = map(_spatial, (x.shape, kernel.shape), numbers)
    convolve = Convolution(
        *_window(shape, sizes, window_strides, padding, lhs_dilation, rhs_dilation)[1:],
        numbers,
        canonicalize_dim(feature_group_count, "feature_group_count"),
        canonicalize_dim(batch_group_count, "batch_group_count"),
        canonical_precision(precision),
        result_dtype(preferred_element_type, "conv_general_dilated"),
    )
    return summed_at(lambda: convolve(x, kernel), out_sharding, "conv_general_dilated")


def conv(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """`conv_general_dilated` for the layouts NCHW and OIHW, without dilation."""
    return conv_with_general_padding(lhs, rhs, window_strides, padding, None, None, precision, preferred_element_type)


def conv_with_general_padding(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int] | None,
    rhs_dilation: Sequence[int] | None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """`conv_general_dilated` for the layouts NCHW and OIHW."""
    options: Any = {"precision": precision, "preferred_element_type": preferred_element_type}
    return conv_general_dilated(lhs, rhs, window_strides, padding, lhs_dilation, rhs_dilation, **options)


def _transposed_padding(spans: Shape, strides: Shape, padding: Padding, is_forward: bool) -> list[tuple[int, int]]:
    """Returns the padding of the dilated input. A name always describes the forward convolution."""
    if not isinstance(padding, str):
        pairs = explicit_padding(padding)
        if is_forward and len(pairs) == len(spans):
            return [(span - 1 - low, span - 1 - high) for span, (low, high) in zip(spans, pairs)]
        return list(pairs)
    if padding not in ("SAME", "VALID"):
        raise ValueError(
            f"conv_transpose: padding is 'SAME', 'VALID' or a (before, after) for each axis, not {padding!r}."
        )
    overlaps = [max(span - stride, 0) * (padding == "SAME") for span, stride in zip(spans, strides)]
    return [
        (span - 1 - overlap // 2, max(span, stride) - 1 - (overlap + 1) // 2)
        for span, stride, overlap in zip(spans, strides, overlaps)
    ]


def conv_transpose(
    lhs: ArrayLike,
    rhs: ArrayLike,
    strides: Sequence[int],
    padding: Padding,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers = None,
    transpose_kernel: bool = False,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    use_consistent_padding: bool = False,
) -> Array:
    """Convolves `lhs` with its elements spread `strides` apart, which enlarges it. The default layout is NHWC, HWIO.

    With `transpose_kernel` the kernel is reversed and its inputs and outputs change places, which makes this the
    gradient of a convolution. Explicit `padding` is added to the spread input, unless `use_consistent_padding` says
    that it is the forward convolution's, as in PyTorch.
    """
    x, kernel = as_arrays("conv_transpose", lhs, rhs)
    if dimension_numbers is None:
        spatial = "".join(map(chr, range(ord("a"), ord("a") + x.ndim - 2)))
        dimension_numbers = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
    numbers = conv_dimension_numbers(x.shape, kernel.shape, dimension_numbers)
    sizes, strides = _spatial(kernel.shape, numbers.rhs_spec), integers(strides, "strides")
    spans = tuple(map(dilated, sizes, integers(rhs_dilation, "rhs_dilation", len(sizes))))
    if transpose_kernel:
        outputs, inputs, *axes = numbers.rhs_spec
        kernel, numbers = ops.rev(kernel, axes), numbers._replace(rhs_spec=(inputs, outputs, *axes))
    pads, unit = _transposed_padding(spans, strides, padding, use_consistent_padding), (1,) * len(sizes)
    return conv_general_dilated(
        x, kernel, unit, pads, strides, rhs_dilation, numbers, 1, 1, precision, preferred_element_type
    )


def conv_general_dilated_patches(
    lhs: ArrayLike,
    filter_shape: Sequence[int],
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers = None,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """Returns the windows that a convolution would read, each flattened into the feature axis.

    A window's elements are ordered by input feature, and then by the spatial axes in the kernel's order. They are
    copied exactly, whatever `precision` is.
    """
    x, sizes = as_array(lhs, "conv_general_dilated_patches"), integers(filter_shape, "filter_shape")
    canonical_precision(precision)
    numbers = conv_dimension_numbers(x.shape, (1, 1, *sizes), dimension_numbers)
    shape = _spatial(x.shape, numbers.lhs_spec)
    window = _window(shape, sizes, window_strides, padding, lhs_dilation, rhs_dilation)
    window.check(shape, "conv_general_dilated_patches", ValueError)
    x = ops.transpose(x, numbers.lhs_spec)
    patches = window.with_axis(0).with_axis(0).patches(x, ops.zeros(x.aval.update(shape=())))
    patches = ops.transpose(patches, (*range(4), *range(5, patches.ndim, 2), *range(4, patches.ndim, 2)))
    patches = ops.reshape(patches, (x.shape[0], x.shape[1] * math.prod(sizes), *window.out_shape(shape)))
    dtype = result_dtype(preferred_element_type, "conv_general_dilated_patches")
    return ops.convert(ops.transpose(patches, inverse(numbers.out_spec)), x.dtype if dtype is None else dtype)


def conv_general_dilated_local(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: Padding,
    filter_shape: Sequence[int],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: ConvGeneralDilatedDimensionNumbers = None,
    precision: PrecisionLike = None,
) -> Array:
    """A convolution with different weights at each position: a locally connected layer.

    The spatial axes of `rhs` run over the result's positions, and its input axis over a flattened window, in the order
    of `conv_general_dilated_patches`.
    """
    x, kernel = as_arrays("conv_general_dilated_local", lhs, rhs)
    numbers = conv_dimension_numbers(x.shape, kernel.shape, dimension_numbers)
    patches = conv_general_dilated_patches(
        x, filter_shape, window_strides, padding, lhs_dilation, rhs_dilation, numbers
    )
    _, (_, inputs, *positions), (_, features, *spatial) = numbers
    roles = ((features,), (inputs,)), (tuple(spatial), tuple(positions))
    product = ops.dot_general(patches, kernel, roles, canonical_precision(precision))
    return ops.transpose(product, inverse((*spatial, *numbers.out_spec[:2])))


def conv_shape_tuple(
    lhs_shape: Sequence[int],
    rhs_shape: Sequence[int],
    strides: Sequence[int],
    pads: Padding,
    batch_group_count: int = 1,
) -> tuple[int, ...]:
    """Returns the shape of a convolution's result, for the layouts NCHW and OIHW."""
    shape = integers(lhs_shape, "lhs_shape")
    window = window_over(shape[2:], rhs_shape[2:], strides, pads)
    window.check(shape[2:], "conv_shape_tuple")
    return shape[0] // batch_group_count, rhs_shape[0], *window.out_shape(shape[2:])


def conv_general_shape_tuple(
    lhs_shape: Shape, rhs_shape: Shape, window_strides: Sequence[int], padding: Padding, dimension_numbers: Any
) -> tuple[int, ...]:
    """Returns the shape of a convolution's result, for any layouts."""
    lhs, rhs, out = conv_dimension_numbers(lhs_shape, rhs_shape, dimension_numbers)
    shape = conv_shape_tuple(in_order(lhs_shape, lhs), in_order(rhs_shape, rhs), window_strides, padding)
    return in_order(shape, inverse(out))


def conv_transpose_shape_tuple(
    lhs_shape: Shape, rhs_shape: Shape, window_strides: Sequence[int], padding: Padding, dimension_numbers: Any
) -> tuple[int, ...]:
    """Returns the shape of the result of `conv_transpose`."""
    lhs, rhs, _ = numbers = conv_dimension_numbers(lhs_shape, rhs_shape, dimension_numbers)
    strides, unit = integers(window_strides, "window_strides"), (1,) * (len(lhs) - 2)
    pads = _transposed_padding(in_order(rhs_shape, rhs[2:]), strides, padding, False)
    return Convolution(unit, tuple(pads), strides, unit, numbers).out_shape(lhs_shape, rhs_shape)
