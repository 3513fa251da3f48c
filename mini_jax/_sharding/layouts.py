"""Layouts: the order in which the elements of a block lie in its device's memory."""

import dataclasses
import enum
import operator
from typing import Any, ClassVar

from mini_jax._base import errors


class _Auto(enum.Enum):
    AUTO = "auto"

    def __repr__(self) -> str:
        return "AUTO"


AUTO = _Auto.AUTO


@dataclasses.dataclass(frozen=True)
class Layout:
    """The dimensions from that with the longest stride to that with the shortest: `(1, 0)` is column-major.

    Only a TPU has a `tiling`, and None leaves it to the compiler. `Layout.AUTO` leaves all of the layout to it.
    """

    major_to_minor: tuple[int, ...]
    tiling: tuple[tuple[int, ...], ...] | None = None
    sub_byte_element_size_in_bits: int = 0
    AUTO: ClassVar[_Auto] = AUTO

    def __post_init__(self) -> None:
        order = tuple(map(operator.index, self.major_to_minor))
        tiles = None if self.tiling is None else tuple([tuple(map(operator.index, tile)) for tile in self.tiling])
        if sorted(order) != list(range(len(order))):
            raise ValueError(f"A Layout's major_to_minor names each of the dimensions 0, 1, ... once, unlike {order}.")
        if not all(tile and min(tile) > 0 for tile in tiles or ()):
            raise ValueError(f"A Layout's tiling lists the positive sizes of each tile, unlike {tiles}.")
        vars(self).update(major_to_minor=order, tiling=tiles)

    @staticmethod
    def from_pjrt_layout(pjrt_layout: Any) -> "Layout":
        """Returns the layout that jaxlib reports."""
        layout = pjrt_layout._xla_layout()
        return Layout(layout.minor_to_major()[::-1], layout.tiling(), layout.element_size_in_bits())

    def update(self, **kwargs: Any) -> "Layout":
        """Returns this layout with other fields."""
        return dataclasses.replace(self, **kwargs)

    def check_compatible_aval(self, aval_shape: Any) -> None:
        """Raises unless an array of this shape can have the layout."""
        check_layout(self, aval_shape, "The array")

    def _allows(self, actual: "Layout") -> bool:
        return self.major_to_minor == actual.major_to_minor and self.tiling in (None, actual.tiling)


@dataclasses.dataclass(frozen=True)
class Format:
    """A sharding, and the layout of each block. A layout of None is the device's usual one."""

    layout: Any = None
    sharding: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.layout, Layout | _Auto | None):
            raise TypeError(f"A Format's layout is a Layout, Layout.AUTO or None, not {self.layout!r:.80}.")
        if isinstance(self.layout, Layout) and self.sharding is None:
            raise ValueError(f"A Format with {self.layout} needs a sharding too.")


def parted(target: Any) -> tuple[Any, Any]:
    """Returns the sharding and the layout of what a user has given where either a sharding or a `Format` may stand."""
    if isinstance(target, Layout | _Auto):
        raise ValueError(f"{target!r} cannot stand for a sharding. Pass Format(layout, sharding).")
    return (target.sharding, target.layout) if isinstance(target, Format) else (target, None)


def check_layout(layout: Any, shape: Any, what: str, platform: str = "tpu") -> None:
    """Raises unless an array of this shape, which `what` names, can have a layout on a platform."""
    if not isinstance(layout, Layout):
        return
    if len(layout.major_to_minor) != len(shape):
        problem = f"its layout orders {len(layout.major_to_minor)} dimensions: {layout.major_to_minor}"
        raise errors.located(ValueError(f"{what} has the shape {tuple(shape)}, but {problem}."))
    if layout.tiling and platform != "tpu":
        raise errors.located(ValueError(f"{what} cannot have the tiling {layout.tiling}: {platform} has no tiles."))


def layout_mode(layout: Any, aval: Any) -> str:
    """Returns XLA's spelling of a layout. The dimensions in which a key is stored stay the most minor."""
    if layout is AUTO:
        return "default" if aval.kind == "x" else "auto"
    order = ",".join(map(str, minor_to_major(layout, aval)))
    tiles = "".join(f"({','.join(map(str, tile))})" for tile in layout.tiling or ())
    bits = layout.sub_byte_element_size_in_bits
    details = f"T{tiles}" * bool(tiles) + f"E({bits})" * bool(bits)
    return f"{{{order}:{details}}}" if details else f"{{{order}}}"


def minor_to_major(layout: Layout, aval: Any) -> list[int]:
    return [*layout.major_to_minor, *range(aval.ndim, aval.storage.ndim)][::-1]


def reported(pjrt_layout: Any, aval: Any) -> Layout:
    """Returns the layout of an array of this type, given jaxlib's for its buffer."""
    layout = Layout.from_pjrt_layout(pjrt_layout)
    return layout.update(major_to_minor=[dim for dim in layout.major_to_minor if dim < aval.ndim])
