"""First-order optimizers for pytrees of parameters.

An optimizer is three functions: `init(params) -> state`, `update(step, grads, state) -> state` and
`get_params(state) -> params`. Steps count from 0. A step size is a number, or a schedule: a function of the step.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mini_jax import lax, tree_util
from mini_jax import numpy as jnp
from mini_jax._core import tree
from mini_jax._core.array import Array
from mini_jax._core.types import without

__all__ = [
    "InitFn", "JoinPoint", "Optimizer", "OptimizerState", "Params", "ParamsFn", "Schedule", "State", "Step", "UpdateFn",
    "Updates", "adagrad", "adam", "adamax", "clip_grads", "constant", "exponential_decay", "inverse_time_decay",
    "l2_norm", "make_schedule", "momentum", "nesterov", "optimizer", "pack_optimizer_state", "piecewise_constant",
    "polynomial_decay", "rmsprop", "rmsprop_momentum", "sgd", "sm3", "unpack_optimizer_state",
]  # fmt: skip


class OptimizerState(NamedTuple):
    """An optimizer's state: a list of arrays for each parameter, and the structures that they were flattened from."""

    packed_state: Any
    tree_def: Any
    subtree_defs: Any


tree_util.register_pytree_node(
    OptimizerState,
    lambda state: (state[:1], state[1:]),
    lambda structures, children: OptimizerState(*children, *structures),
)

Params = Any
State = Any
Updates = Any
Step = Any
Schedule = Callable[[Step], Any]
InitFn = Callable[[Params], OptimizerState]
UpdateFn = Callable[[Step, Updates, OptimizerState], OptimizerState]
ParamsFn = Callable[[OptimizerState], Params]
Rules = tuple[Callable, Callable, Callable]


class Optimizer(NamedTuple):
    """The three functions of an optimizer."""

    init_fn: InitFn
    update_fn: UpdateFn
    params_fn: ParamsFn


class JoinPoint:
    """Holds one parameter's state, as a leaf of the tree that `unpack_optimizer_state` returns."""

    def __init__(self, subtree: Any) -> None:
        self.subtree = subtree

    def __iter__(self) -> Any:
        yield self.subtree


def _packed(states: Sequence[State], structure: Any) -> OptimizerState:
    flat = [tree.flatten(state) for state in states]
    return OptimizerState(tuple(leaves for leaves, _ in flat), structure, tuple(own for _, own in flat))


def _each_state(state: OptimizerState) -> list[State]:
    return [structure.unflatten(leaves) for structure, leaves in zip(state.subtree_defs, state.packed_state)]


def unpack_optimizer_state(opt_state: OptimizerState) -> Any:
    """Returns the state as a tree like the parameters', with a `JoinPoint` for each, which can be saved."""
    return opt_state.tree_def.unflatten(map(JoinPoint, _each_state(opt_state)))


def pack_optimizer_state(marked_pytree: Any) -> OptimizerState:
    """Undoes `unpack_optimizer_state`."""
    points, structure = tree.flatten(marked_pytree)
    if not all(isinstance(point, JoinPoint) for point in points):
        raise TypeError("pack_optimizer_state takes a tree of JoinPoints, as unpack_optimizer_state returns.")
    return _packed([point.subtree for point in points], structure)


def optimizer(opt_maker: Callable[..., Rules]) -> Callable[..., Optimizer]:
    """Decorates a function that returns `(init, update, get_params)` for one array, so that they take pytrees."""

    @functools.wraps(opt_maker)
    def make(*args: Any, **kwargs: Any) -> Optimizer:
        init_one, update_one, params_of_one = opt_maker(*args, **kwargs)

        def init(params: Params) -> OptimizerState:
            leaves, structure = tree.flatten(params)
            return _packed([init_one(x) for x in leaves], structure)

        def update(step: Step, grads: Updates, state: OptimizerState) -> OptimizerState:
            leaves, structure = tree.flatten(grads)
            if structure != state.tree_def:
                raise TypeError(f"{tree.difference(structure, state.tree_def, 'The gradient', 'the parameters')}.")
            new = _packed([update_one(step, g, own) for g, own in zip(leaves, _each_state(state))], structure)
            for after, before in zip(new.subtree_defs, state.subtree_defs):
                if after != before:
                    raise TypeError(f"{tree.difference(after, before, 'The state after an update', 'that before it')}.")
            return new

        return Optimizer(init, update, lambda state: state.tree_def.unflatten(map(params_of_one, _each_state(state))))

    return make


def _with_statistics(count: int, update: Callable[..., tuple]) -> Rules:
    """Returns the rules for a state of a parameter and `count` arrays like it, given `update(step, g, *state)`."""
    return (
        lambda x: (x, *[jnp.zeros_like(x) for _ in range(count)]),
        lambda step, g, state: update(step, g, *state),
        lambda state: state[0],
    )


def _average(old: Array, new: Array, decay: float) -> Array:
    return decay * old + (1 - decay) * new


def _over_root(g: Array, squares: Array) -> Array:
    """Returns `g / sqrt(squares)`, or 0 where no gradient has been seen yet."""
    return g * jnp.where(squares > 0, lax.rsqrt(squares), 0)


def _unbiased(average: Array, decay: float, step: Step) -> Array:
    """Corrects a moving average for having started at 0."""
    return average / (1 - jnp.asarray(decay, average.dtype) ** (step + 1))


@optimizer
def sgd(step_size: Any) -> Rules:
    """Returns plain gradient descent."""
    rate = make_schedule(step_size)
    return (lambda x: x), (lambda step, g, x: x - rate(step) * g), (lambda x: x)


def _heavy_ball(step_size: Any, mass: float, look_ahead: bool) -> Rules:
    rate = make_schedule(step_size)

    def update(step: Step, g: Array, x: Array, velocity: Array) -> tuple:
        velocity = g + mass * velocity
        return x - rate(step) * (g + mass * velocity if look_ahead else velocity), velocity

    return _with_statistics(1, update)


@optimizer
def momentum(step_size: Any, mass: float) -> Rules:
    """Returns gradient descent with a velocity, of which each step keeps the share `mass`."""
    return _heavy_ball(step_size, mass, look_ahead=False)


@optimizer
def nesterov(step_size: Any, mass: float) -> Rules:
    """Returns `momentum` with Nesterov's look ahead."""
    return _heavy_ball(step_size, mass, look_ahead=True)


@optimizer
def adagrad(step_size: Any, momentum: float = 0.9) -> Rules:
    """Returns Adagrad (Duchi et al., 2011), with a moving average of its steps."""
    rate = make_schedule(step_size)

    def update(step: Step, g: Array, x: Array, squares: Array, direction: Array) -> tuple:
        squares = squares + g * g
        direction = _average(direction, _over_root(g, squares), momentum)
        return x - rate(step) * direction, squares, direction

    return _with_statistics(2, update)


@optimizer
def rmsprop(step_size: Any, gamma: float = 0.9, eps: float = 1e-8) -> Rules:
    """Returns RMSProp, which divides by the root of `eps` plus a moving average of squared gradients."""
    rate = make_schedule(step_size)

    def update(step: Step, g: Array, x: Array, power: Array) -> tuple:
        power = _average(power, g * g, gamma)
        return x - rate(step) * g / jnp.sqrt(power + eps), power

    return _with_statistics(1, update)


@optimizer
def rmsprop_momentum(step_size: Any, gamma: float = 0.9, eps: float = 1e-8, momentum: float = 0.9) -> Rules:
    """Returns `rmsprop` with a velocity."""
    rate = make_schedule(step_size)

    def update(step: Step, g: Array, x: Array, power: Array, velocity: Array) -> tuple:
        power = _average(power, g * g, gamma)
        velocity = momentum * velocity + rate(step) * g / jnp.sqrt(power + eps)
        return x - velocity, power, velocity

    return _with_statistics(2, update)


@optimizer
def adam(step_size: Any, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> Rules:
    """Returns Adam (Kingma and Ba, 2015). `b1` and `b2` are the decays of the gradient's mean and mean square."""
    rate = make_schedule(step_size)

    def update(step: Step, g: Array, x: Array, mean: Array, power: Array) -> tuple:
        mean, power = _average(mean, g, b1), _average(power, g * g, b2)
        return x - rate(step) * _unbiased(mean, b1, step) / (jnp.sqrt(_unbiased(power, b2, step)) + eps), mean, power

    return _with_statistics(2, update)


@optimizer
def adamax(step_size: Any, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> Rules:
    """Returns `adam` with a decaying maximum of the gradient's magnitude in place of its root mean square."""
    rate = make_schedule(step_size)

    def update(step: Step, g: Array, x: Array, mean: Array, peak: Array) -> tuple:
        mean, peak = _average(mean, g, b1), jnp.maximum(jnp.abs(g), b2 * peak)
        return x - rate(step) * _unbiased(mean, b1, step) / (peak + eps), mean, peak

    return _with_statistics(2, update)


@optimizer
def sm3(step_size: Any, momentum: float = 0.9) -> Rules:
    """Returns SM3 (Anil et al., 2019): `adagrad` that keeps a vector for each axis rather than a whole array."""
    rate = make_schedule(step_size)

    def bounds(squares: Array) -> list[Array]:
        others = [without(range(squares.ndim), [axis]) for axis in range(squares.ndim)]
        return [jnp.max(squares, axes, keepdims=True) for axes in others] or [squares]

    def update(step: Step, g: Array, state: tuple) -> tuple:
        x, direction, by_axis = state
        squares = functools.reduce(jnp.minimum, by_axis) + g * g
        direction = _average(direction, _over_root(g, squares), momentum)
        return x - rate(step) * direction, direction, bounds(squares)

    return (lambda x: (x, jnp.zeros_like(x), bounds(jnp.zeros_like(x)))), update, (lambda state: state[0])


def constant(step_size: Any) -> Schedule:
    """Returns the schedule that never changes."""
    return lambda step: step_size


def exponential_decay(step_size: Any, decay_steps: Any, decay_rate: Any) -> Schedule:
    """Returns the schedule that shrinks smoothly, by the factor `decay_rate` every `decay_steps`."""
    return lambda step: step_size * decay_rate ** (step / decay_steps)


def inverse_time_decay(step_size: Any, decay_steps: Any, decay_rate: Any, staircase: bool = False) -> Schedule:
    """Returns the schedule `step_size / (1 + decay_rate * step / decay_steps)`; `staircase` counts whole periods."""
    return lambda step: step_size / (1 + decay_rate * (step // decay_steps if staircase else step / decay_steps))


def polynomial_decay(step_size: Any, decay_steps: Any, final_step_size: Any, power: Any = 1.0) -> Schedule:
    """Returns the schedule that reaches `final_step_size` at `decay_steps`, as a power of the time that is left."""
    return lambda step: (
        final_step_size + (step_size - final_step_size) * jnp.maximum(1 - step / decay_steps, 0) ** power
    )


def piecewise_constant(boundaries: Any, values: Any) -> Schedule:
    """Returns the schedule that has `values[i]` up to and including the step `boundaries[i]`, and then the last."""
    boundaries, values = jnp.asarray(boundaries), jnp.asarray(values)
    if boundaries.ndim != 1 or values.shape != (boundaries.size + 1,):
        raise ValueError(
            "piecewise_constant needs a list of boundaries and a list of values that is longer by one, "
            f"but their shapes are {boundaries.shape} and {values.shape}."
        )
    return lambda step: values[jnp.count_nonzero(boundaries < step)]


def make_schedule(scalar_or_schedule: Any) -> Schedule:
    """Returns a schedule as it is, and a number as a constant schedule."""
    if callable(scalar_or_schedule):
        return scalar_or_schedule
    if jnp.asarray(scalar_or_schedule).ndim:
        raise TypeError(f"A step size is one number or a function of the step, not {scalar_or_schedule!r:.60}.")
    return constant(scalar_or_schedule)


def l2_norm(tree: Any) -> Array:
    """Returns the Euclidean norm of all the arrays of a pytree, taken as one vector."""
    return jnp.sqrt(sum(jnp.real(jnp.vdot(leaf, leaf)) for leaf in tree_util.tree_leaves(tree)))


def clip_grads(grad_tree: Any, max_norm: Any) -> Any:
    """Returns gradients scaled down, if need be, so that their `l2_norm` is at most `max_norm`."""
    norm = l2_norm(grad_tree)
    factor = jnp.where(norm <= max_norm, 1, max_norm / norm)
    return tree.map(lambda g: g * factor, grad_tree)
