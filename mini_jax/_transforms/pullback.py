"""The functions that `linearize` and `vjp` return. The second can also accumulate gradients in refs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from mini_jax._core import tree
from mini_jax._core.refs import is_ref
from mini_jax._core.tree_nodes import Partial, register_partial, register_static
from mini_jax._ops.ref_access import addupdate_p


@dataclasses.dataclass(frozen=True)
class GradValue:
    """Asks for a gradient as an array."""


@dataclasses.dataclass(frozen=True)
class DontWant:
    """Asks for no gradient."""


@register_static
@dataclasses.dataclass(frozen=True)
class GradRef:
    """Stands for a gradient that has been added to a ref."""


@register_static
@dataclasses.dataclass(frozen=True)
class DidntWant:
    """Stands for a gradient that was not asked for."""


def _deliver(target: Any, gradient: Any) -> Any:
    if not is_ref(target):
        return DidntWant() if isinstance(target, DontWant) else gradient
    if (target.shape, target.dtype) != (gradient.shape, gradient.dtype):
        raise ValueError(f"with_refs: a gradient of {gradient.dtype}{[*gradient.shape]} does not fit a {target.aval}.")
    addupdate_p.bind(target, gradient)
    return GradRef()


def _pull_into(pull: Partial, targets: Sequence[Any], *cotangent: Any) -> tuple:
    (wanted, given), (gradients, treedef) = tree.flatten(targets), tree.flatten(pull(*cotangent))
    if given != treedef:
        raise ValueError(f"with_refs: {tree.difference(given, treedef, 'what it was given', 'the primals')}.")
    return treedef.unflatten(map(_deliver, wanted, gradients))


@register_partial
class Linearized(Partial):
    """A derivative at a point, as a function. Its leaves are the saved values."""

    @property
    def out_nzs(self) -> Any:
        """For each output, whether its tangent can be other than zero."""
        return self.func.__self__.out_nzs  # type: ignore[attr-defined]


@register_partial
class Pullback(Linearized):
    """The function from a cotangent of the result to a tuple of the arguments'. Its leaves are the saved values."""

    def with_refs(self, *targets: Any) -> Partial:
        """Returns the pullback that adds gradients to refs. It takes a ref, `GradValue()` or `DontWant()` for each."""
        return Partial(_pull_into, self, targets)
