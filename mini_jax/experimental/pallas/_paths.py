"""Telling users whether a kernel runs natively or as the loop, and why."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from mini_jax._core.jaxpr import ClosedJaxpr, subprograms
from mini_jax._core.primitive import Target
from mini_jax._sharding.devices import default_placement
from mini_jax._staged.call import Staged
from mini_jax._staged.jit.dispatch import jit
from mini_jax.experimental.pallas._launch import Launch
from mini_jax.experimental.pallas._primitive import choose, pallas_call_p, pallas_loop_p


@dataclasses.dataclass(frozen=True)
class KernelPath:
    """How one `pallas_call` runs. `ir` is the text that Triton compiles, or None for the loop."""

    name: str
    reason: str
    ir: str | None = dataclasses.field(default=None, repr=False)

    @property
    def is_native(self) -> bool:
        return self.ir is not None

    def __str__(self) -> str:
        return f"{self.name} runs as {'a Triton kernel' if self.is_native else 'a loop over its grid'}. {self.reason}"


def path_of(launch: Launch, name: str, platform: str | None = None) -> KernelPath:
    native, reason = choose(launch, name, platform or default_placement().platform)
    return KernelPath(name, reason, None if native is None else native.text)


def _paths(program: ClosedJaxpr, platform: str) -> Iterator[KernelPath]:
    for eqn in program.eqns:
        if eqn.primitive is pallas_call_p:
            yield path_of(eqn.params["launch"], eqn.params["name"], platform)
        elif eqn.primitive is pallas_loop_p:
            reason = "It is differentiated without a custom_vjp, or vmap cannot make its batch an axis of the grid."
            yield KernelPath(eqn.params["name"], reason)
        else:
            chosen = isinstance(eqn.primitive, Staged) and eqn.primitive.inlined(Target(platform), **eqn.params)
            for inner in [chosen] if chosen else subprograms(eqn.params):
                yield from _paths(inner, platform)


def explain(fun: Callable, *args: Any, platform: str | None = None, **kwargs: Any) -> list[KernelPath]:
    """Returns how each kernel that `fun(*args, **kwargs)` calls would run, and why. Nothing is compiled or run.

    Args:
        args, kwargs: Arrays, or `ShapeDtypeStruct`s in their place.
        platform: "cpu", "cuda", "rocm" or "tpu", which need not be present. By default it is the default device's.
    """
    if platform not in (None, "cpu", "cuda", "rocm", "tpu"):
        raise ValueError(f"explain: platform is cpu, cuda, rocm or tpu, not {platform!r}.")
    return list(_paths(jit(fun).trace(*args, **kwargs)._spec.program, platform or default_placement().platform))
