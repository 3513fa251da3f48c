"""Showing how an array is sharded."""

from collections.abc import Callable, Sequence
from typing import Any

from mini_jax._backend.emitter import Emitter, Value
from mini_jax._core import tree
from mini_jax._core.array import Array, ArrayImpl, to_array
from mini_jax._core.primitive import Effect, Primitive
from mini_jax._core.types import ShapedArray
from mini_jax._sharding.shardings import Sharding
from mini_jax._staged.callbacks import DebugEffect

_EFFECTS = frozenset([DebugEffect()])


class _InspectSharding(Primitive):
    multiple_results = True

    def effects(self, params: dict[str, Any]) -> frozenset[Effect]:
        return _EFFECTS

    def impl(self, x: ArrayImpl, *, callback: Callable) -> list[Array]:
        callback(x.sharding)
        return []

    def infer(self, x: ShapedArray, *, callback: Callable) -> list[ShapedArray]:
        return []

    def lower(self, emit: Emitter, out: Any, x: Value, *, callback: Callable) -> list[Any]:
        emit.inspect(x, callback)
        return []

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        return self.bind(*primals, **params), []

    def batch(self, args: Sequence[Any], dims: Any, **params: Any) -> tuple[Any, Any]:
        return self.bind(*args, **params), []


inspect_sharding_p = _InspectSharding("inspect_sharding")


def inspect_array_sharding(value: Any, *, callback: Callable[[Sharding], None]) -> None:
    """Calls `callback` with the sharding of each array in a pytree. Under `jit`, that is once it has been compiled."""
    for leaf in tree.leaves(value):
        inspect_sharding_p.bind(to_array(leaf, "inspect_array_sharding: each leaf"), callback=callback)


def visualize_sharding(
    shape: Sequence[int],
    sharding: Sharding,
    *,
    use_color: bool = True,
    scale: float = 1.0,
    min_width: int = 9,
    max_width: int = 80,
    color_map: Any = None,
) -> None:
    """Prints a grid with the devices that hold each block of a vector or matrix. It is plain text, without colour."""
    if len(shape) not in (1, 2):
        raise ValueError(f"visualize_sharding draws vectors and matrices, not the shape {tuple(shape)}.")
    sharding.shard_shape(shape)
    rows, columns = (1, *sharding._counts(len(shape)))[-2:]
    holders: dict[tuple[int, ...], list[int]] = {}
    for device, tile in zip(sharding._devices, sharding._tiles(len(shape))):
        holders.setdefault((0, *tile)[-2:], []).append(device.id)
    platform = sharding._devices[0].platform.upper()
    labels = {tile: f"{platform} {','.join(map(str, sorted(ids)))}" for tile, ids in holders.items()}
    width = max(min(int(min_width * scale), max_width // columns - 1), max(map(len, labels.values())) + 2)

    def rule(left: str, middle: str, right: str) -> str:
        return left + middle.join(["─" * width] * columns) + right

    lines = ["│" + "│".join(labels[i, j].center(width) for j in range(columns)) + "│" for i in range(rows)]
    print(rule(*"┌┬┐"), f"\n{rule(*'├┼┤')}\n".join(lines), rule(*"└┴┘"), sep="\n")


def visualize_array_sharding(arr: Any, **kwargs: Any) -> None:
    """`visualize_sharding` for an array, also under `jit`."""
    shape = arr.shape
    inspect_array_sharding(arr, callback=lambda sharding: visualize_sharding(shape, sharding, **kwargs))
