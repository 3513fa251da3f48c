"""Neural networks from combinators.

A layer is a pair of functions: `init(rng, input_shape) -> (output_shape, params)` and
`apply(params, inputs, **kwargs) -> outputs`. Shapes include the batch axis, whose size may be given as -1.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax import lax, random
from mini_jax import numpy as jnp
from mini_jax._core.array import Array
from mini_jax._core.types import Shape, ShapeDtypeStruct, canonicalize_axes, replaced, without
from mini_jax._staged.jit.inspection import eval_shape
from mini_jax.nn import elu, gelu, leaky_relu, log_softmax, relu, selu, sigmoid, softmax, softplus, standardize
from mini_jax.nn.initializers import glorot_normal, normal, ones, zeros

__all__ = [
    "AvgPool", "BatchNorm", "Conv", "Conv1DTranspose", "ConvTranspose", "Dense", "Dropout", "Elu", "Exp", "FanInConcat",
    "FanInSum", "FanOut", "Flatten", "Gelu", "GeneralConv", "GeneralConvTranspose", "Identity", "LeakyRelu",
    "LogSoftmax", "MaxPool", "Relu", "Selu", "Sigmoid", "Softmax", "Softplus", "SumPool", "Tanh", "elementwise",
    "glorot", "logsoftmax", "parallel", "randn", "serial", "shape_dependent",
]  # fmt: skip

Layer = tuple[Callable, Callable]

glorot, randn, logsoftmax = glorot_normal, normal, log_softmax
_GLOROT, _SMALL, _TINY = glorot_normal(), normal(1e-2), normal(1e-6)


def _fixed(fun: Callable, output_shape: Callable = lambda shape: shape) -> Layer:
    """Returns a layer that has no parameters."""
    return (lambda rng, input_shape: (output_shape(input_shape), ())), (lambda params, inputs, **kwargs: fun(inputs))


def _shape_after(fun: Callable, shape: Sequence[int], batch_axis: int, batch_axis_after: int) -> Shape:
    """Returns the shape that `fun` makes of float32 inputs, whose batch size need not be a real one."""
    example = ShapeDtypeStruct(replaced(shape, batch_axis, 1), jnp.float32)
    return replaced(eval_shape(fun, example).shape, batch_axis_after, shape[batch_axis])


def elementwise(fun: Callable, **fun_kwargs: Any) -> Layer:
    """Returns the layer that applies `fun`, which must keep the shape."""
    return _fixed(functools.partial(fun, **fun_kwargs))


Elu, Exp, Gelu, LeakyRelu, Relu, Selu = map(elementwise, (elu, jnp.exp, gelu, leaky_relu, relu, selu))
LogSoftmax, Sigmoid, Softmax, Softplus, Tanh = map(elementwise, (log_softmax, sigmoid, softmax, softplus, jnp.tanh))
Identity = _fixed(lambda x: x)
Flatten = _fixed(
    lambda x: jnp.reshape(x, (x.shape[0], math.prod(x.shape[1:]))), lambda shape: (shape[0], math.prod(shape[1:]))
)
FanInSum = _fixed(sum, lambda shapes: shapes[0])


def FanOut(num: int) -> Layer:
    """Returns the layer that makes a list of `num` copies of its input, for `parallel`."""
    return _fixed(lambda x: [x] * num, lambda shape: [shape] * num)


def FanInConcat(axis: int = -1) -> Layer:
    """Returns the layer that joins a list of inputs along an axis."""

    def joined(shapes: Sequence[Shape]) -> Shape:
        return replaced(shapes[0], axis % len(shapes[0]), sum(shape[axis] for shape in shapes))

    return _fixed(lambda parts: jnp.concatenate(parts, axis), joined)


def _drawn(rng: Any, initializers: Sequence[Callable | None], shapes: Sequence[Shape]) -> tuple:
    """Returns two parameters, each from its own key. One without an initializer is the empty tuple."""
    return tuple(init(key, shape) if init else () for init, key, shape in zip(initializers, random.split(rng), shapes))


def Dense(out_dim: int, W_init: Callable = _GLOROT, b_init: Callable = _SMALL) -> Layer:
    """Returns the layer `inputs @ W + b`, whose parameters are `(W, b)`."""

    def init(rng: Any, input_shape: Shape) -> tuple:
        *batch, in_dim = input_shape
        return (*batch, out_dim), _drawn(rng, (W_init, b_init), [(in_dim, out_dim), (out_dim,)])

    def apply(params: tuple, inputs: Array, **kwargs: Any) -> Array:
        product = jnp.dot(inputs, params[0])
        return product + jnp.broadcast_to(params[1], product.shape)

    return init, apply


def _convolution(
    convolve: Callable, layouts: Sequence[str], channels: int, window: Shape, W_init: Callable | None, b_init: Callable
) -> Layer:
    inputs_layout, kernel_layout, outputs_layout = layouts
    W_init = W_init or glorot_normal(kernel_layout.index("I"), kernel_layout.index("O"))

    def init(rng: Any, input_shape: Shape) -> tuple:
        sizes = dict(zip([name for name in kernel_layout if name not in "IO"], window))
        sizes |= {"I": input_shape[inputs_layout.index("C")], "O": channels}
        kernel_shape = tuple(sizes[name] for name in kernel_layout)
        bias_shape = tuple(channels if name == "C" else 1 for name in outputs_layout)
        output_shape = _shape_after(
            lambda x: convolve(x, jnp.zeros(kernel_shape, x.dtype)),
            input_shape,
            inputs_layout.index("N"),
            outputs_layout.index("N"),
        )
        return output_shape, _drawn(rng, (W_init, b_init), [kernel_shape, bias_shape])

    return init, lambda params, inputs, **kwargs: convolve(inputs, params[0]) + params[1]


def GeneralConv(
    dimension_numbers: Any,
    out_chan: int,
    filter_shape: Shape,
    strides: Shape | None = None,
    padding: Any = "VALID",
    W_init: Callable | None = None,
    b_init: Callable = _TINY,
) -> Layer:
    """Returns a convolution with a bias. `dimension_numbers` lays out its inputs, kernel and outputs, as in `lax`."""

    def convolve(x: Array, kernel: Array) -> Array:
        steps = strides or (1,) * len(filter_shape)
        return lax.conv_general_dilated(x, kernel, steps, padding, dimension_numbers=dimension_numbers)

    return _convolution(convolve, dimension_numbers, out_chan, filter_shape, W_init, b_init)


def GeneralConvTranspose(
    dimension_numbers: Any,
    out_chan: int,
    filter_shape: Shape,
    strides: Shape | None = None,
    padding: Any = "VALID",
    W_init: Callable | None = None,
    b_init: Callable = _TINY,
) -> Layer:
    """Like `GeneralConv`, but with a transposed convolution, whose strides enlarge the image."""

    def convolve(x: Array, kernel: Array) -> Array:
        steps = strides or (1,) * len(filter_shape)
        return lax.conv_transpose(x, kernel, steps, padding, dimension_numbers=dimension_numbers)

    return _convolution(convolve, dimension_numbers, out_chan, filter_shape, W_init, b_init)


Conv = functools.partial(GeneralConv, ("NHWC", "HWIO", "NHWC"))
ConvTranspose = functools.partial(GeneralConvTranspose, ("NHWC", "HWIO", "NHWC"))
Conv1DTranspose = functools.partial(GeneralConvTranspose, ("NHC", "HIO", "NHC"))


def BatchNorm(
    axis: int | Sequence[int] = (0, 1, 2),
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
    beta_init: Callable = zeros,
    gamma_init: Callable = ones,
) -> Layer:
    """Returns the layer `gamma * standardize(inputs, axis) + beta`, which always uses the statistics of its batch.

    The parameters are `(beta, gamma)`; `center=False` and `scale=False` leave them out.
    """

    def init(rng: Any, input_shape: Shape) -> tuple:
        features = without(input_shape, canonicalize_axes(axis, len(input_shape), "BatchNorm"))
        return input_shape, _drawn(rng, (beta_init if center else None, gamma_init if scale else None), [features] * 2)

    def apply(params: tuple, x: Array, **kwargs: Any) -> Array:
        y = standardize(x, axis, epsilon=epsilon)
        if scale:
            y = y * jnp.expand_dims(params[1], axis)
        return y + jnp.expand_dims(params[0], axis) if center else y

    return init, apply


def _sums(x: Array, *windows: Any) -> Array:
    return lax.reduce_window(x, 0.0, lax.add, *windows)


def _pooling(name: str, summary: str, pool: Callable) -> Callable[..., Layer]:
    def layer(
        window_shape: Shape, strides: Shape | None = None, padding: Any = "VALID", spec: str | None = None
    ) -> Layer:
        layout = spec or f"N{'S' * len(window_shape)}C"

        def for_all_axes(sizes: Shape) -> Shape:
            spatial = iter(sizes)
            return tuple(1 if letter in "NC" else next(spatial) for letter in layout)

        windows = for_all_axes(window_shape), for_all_axes(strides or (1,) * len(window_shape)), padding
        batch = layout.index("N")
        return _fixed(
            lambda x: pool(x, *windows), lambda shape: _shape_after(lambda x: pool(x, *windows), shape, batch, batch)
        )

    layer.__name__ = layer.__qualname__ = name
    layer.__doc__ = f"Returns the layer that takes the {summary} of each window. `spec` is a layout, by default NHWC."
    return layer


MaxPool = _pooling("MaxPool", "maximum", lambda x, *windows: lax.reduce_window(x, -math.inf, lax.max, *windows))
SumPool = _pooling("SumPool", "sum", _sums)
AvgPool = _pooling(
    "AvgPool", "mean, padding aside,", lambda x, *windows: _sums(x, *windows) / _sums(jnp.ones_like(x), *windows)
)


def Dropout(rate: float, mode: str = "train") -> Layer:
    """Returns the layer that, in the mode "train", keeps each input with probability `rate` and divides it by that."""

    def apply(params: tuple, inputs: Array, rng: Any = None, **kwargs: Any) -> Array:
        if mode != "train":
            return inputs
        if rng is None:
            raise ValueError("Dropout needs a key while training: call apply(params, inputs, rng=key).")
        return jnp.where(
            random.bernoulli(rng, float(rate) if type(rate) is int else rate, inputs.shape), inputs / rate, 0
        )

    return Identity[0], apply


def _keys(rng: Any, layers: Sequence[Layer]) -> Any:
    return [None] * len(layers) if rng is None else random.split(rng, len(layers))


def serial(*layers: Layer) -> Layer:
    """Returns the layer that applies `layers` one after another. Its parameters are the list of theirs."""

    def init(rng: Any, input_shape: Any) -> tuple:
        shape, params = input_shape, []
        for layer in layers:
            rng, key = random.split(rng)
            shape, own = layer[0](key, shape)
            params.append(own)
        return shape, params

    def apply(params: Sequence, inputs: Any, rng: Any = None, **kwargs: Any) -> Any:
        for layer, own, key in zip(layers, params, _keys(rng, layers), strict=True):
            inputs = layer[1](own, inputs, rng=key, **kwargs)
        return inputs

    return init, apply


def parallel(*layers: Layer) -> Layer:
    """Returns the layer that applies each of `layers` to its own item of a list. See `FanOut` and `FanInSum`."""

    def init(rng: Any, input_shape: Sequence) -> tuple:
        made = [layer[0](key, shape) for layer, key, shape in zip(layers, _keys(rng, layers), input_shape, strict=True)]
        return tuple(zip(*made))

    def apply(params: Sequence, inputs: Sequence, rng: Any = None, **kwargs: Any) -> list:
        branches = zip(layers, params, inputs, _keys(rng, layers), strict=True)
        return [layer[1](own, x, rng=key, **kwargs) for layer, own, x, key in branches]

    return init, apply


def shape_dependent(make_layer: Callable[[Shape], Layer]) -> Layer:
    """Returns the layer that `make_layer` builds once it is given the shape of the input."""
    return (
        lambda rng, input_shape: make_layer(input_shape)[0](rng, input_shape),
        lambda params, inputs, **kwargs: make_layer(inputs.shape)[1](params, inputs, **kwargs),
    )
