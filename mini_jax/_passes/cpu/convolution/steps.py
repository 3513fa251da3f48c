"""What the forms of convolutions share.

Inputs and results are laid out as `[examples, *space, features]`, and kernels as `[*offsets, inputs, outputs]`.
"""

from collections.abc import Callable

from mini_jax import _ops as ops
from mini_jax._core.array import Array
from mini_jax._core.types import Shape, replaced, without
from mini_jax._ops.sliding import Window, dilated

Form = Callable[[Array, Array, Window], Array]

# The multiplications that repay a longer compilation: in place of a plain loop, and in place of Eigen's kernel.
LEAST_WORK, LEAST_DENSE_WORK = 2**17, 2**21
LANES = 8  # The shortest axis that fills a vector.
MOST_TERMS = 64  # Of a sum that is written out. Each takes 3 ms to compile.
_MOST_COPIES = 8  # Of its input that a convolution may make to lose an axis.


def kept_apart(x: Array) -> Array:
    """Keeps XLA from folding a transposition or padding into a convolution, which may then miss the fast kernel."""
    return ops.optimization_barrier([x])[0]


def padded_along(x: Array, window: Window, axis: int) -> Array:
    """Applies the window's padding and dilation along one of its axes."""
    return ops.pad(x, 0, replaced([(0, 0, 0)] * x.ndim, 1 + axis, window.pad_config[axis]))


def unpadded_along(window: Window, axis: int) -> Window:
    """Returns the window for the result of `padded_along`."""
    return window._replace(
        padding=replaced(window.padding, axis, (0, 0)), base_dilation=replaced(window.base_dilation, axis, 1)
    )


def can_fold(x: Shape, window: Window) -> bool:
    """Whether there are more than two spatial axes, and the first is cheap to fold."""
    return len(x) > 4 and window.window_dimensions[0] <= _MOST_COPIES * window.window_strides[0]


def folded(x: Array, window: Window) -> tuple[Array, Window]:
    """Takes away the first spatial axis: its positions become more examples, and its offsets more features."""
    count, stride = window.out_shape(x.shape[1:-1])[0], window.window_strides[0]
    starts, x = range(0, window.spans[0], window.window_dilation[0]), padded_along(x, window, 0)
    x = ops.concatenate([ops.slice_axis(x, i, i + dilated(count, stride), 1, stride) for i in starts], x.ndim - 1)
    return ops.reshape(x, (len(x) * count, *x.shape[2:])), Window(*[without(field, [0]) for field in window])
