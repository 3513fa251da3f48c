"""The primitive that every special function of our own is an instance of."""

import functools
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mini_jax import _ops as ops
from mini_jax._backend.host import program_kernel
from mini_jax._core import dtypes
from mini_jax._core.array import Array
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn
from mini_jax._core.primitive import Target
from mini_jax._core.staging import trace_rule
from mini_jax._core.types import ShapedArray
from mini_jax._core.zeros import Zero, zero_for
from mini_jax._ops.families import Elementwise
from mini_jax._transforms.derivatives import jvp

Kernel = Callable[..., Array]


def partial_derivative(kernel: Kernel, index: int) -> Kernel:
    """Returns the derivative of an elementwise function in one of its arguments, by forward mode."""

    def derivative(*args: Array) -> Array:
        x = args[index]
        return jvp(lambda x: kernel(*args[:index], x, *args[index + 1 :]), (x,), (ops.full_like(x, 1),))[1]

    return derivative


def slope_beside(kernel: Kernel, index: int, is_special: Kernel) -> Kernel:
    """Returns `partial_derivative`, taken a rounding error away where the kernel has a case for the value alone."""

    def slope(*args: Array) -> Array:
        x = args[index]
        nudge = ops.select(is_special(*args), 1e-18 + ops.stop_gradient(abs(x)) * float(np.finfo(x.dtype).eps), 0)
        return partial_derivative(kernel, index)(*args[:index], x + nudge, *args[index + 1 :])

    return slope


class Special(Elementwise):
    """An elementwise function that the CPU computes in float64 whatever its dtype is, and rounds once.

    On GPUs and TPUs, where float64 is slow or missing, narrower dtypes compute in float32.

    Its derivatives are the same primitive with the parameter `wrt`, the operands in which it is differentiated. So
    they are as accurate as the function, exist to any order, and reverse mode never enters the kernel's loops.

    Args:
        kernel: The function, of arrays of one shape and dtype. A NaN operand always gives NaN.
        slopes: Derivatives that have a formula, by operand; None is zero. For the other operands the kernel itself is
            differentiated.
        domain: Where the function is defined. It and its derivatives are NaN elsewhere.
        in_float32: The function, under `()`, and derivatives, under their `wrt`, in forms that keep five digits in
            float32. The CPU uses them for large arrays.
        is_delicate: Whether float32 can lose every digit or overflow on the way, so that GPUs use float64 too.
        scipy: What small arrays use in place of a kernel with loops: a name in `scipy.special`, or a function of that
            module and the operands. A kernel without loops runs on the host as it is.
    """

    def __init__(
        self,
        name: str,
        kernel: Kernel,
        *,
        slopes: Mapping[int, Kernel | None] | None = None,
        domain: Kernel | None = None,
        in_float32: Mapping[tuple[int, ...], Kernel] | None = None,
        is_delicate: bool = False,
        scipy: str | Callable | None = None,
        kinds: str = dtypes.FLOAT,
    ) -> None:
        super().__init__(name, kinds)
        self.kernel, self.slopes, self.domain, self.scipy = kernel, slopes or {}, domain, scipy
        self.in_float32, self.is_delicate = in_float32 or {}, is_delicate

    def _working_dtype(self, aval: ShapedArray, platform: str = "cpu") -> Any:
        is_wide = platform == "cpu" or (self.is_delicate and platform != "tpu")
        real = dtypes.float64 if is_wide else ops.accumulator(dtypes.to_real(aval.dtype))
        return dtypes.to_complex(real) if aval.kind == "c" else real

    def evaluate(self, *operands: Array, wrt: tuple[int, ...] = ()) -> Array:
        """Returns the function or a derivative, computed in the operands' own dtype."""
        shape = self.joint_shape([x.aval for x in operands])
        args = [ops.broadcast_to(ops.convert(x, x.dtype), shape) for x in operands]
        kernel = self.kernel
        for index in sorted(wrt, key=lambda index: index not in self.slopes):
            formula = self.slopes.get(index) if kernel is self.kernel else None
            kernel = formula or partial_derivative(kernel, index)
        if args[0].dtype == dtypes.float32:
            kernel = self.in_float32.get(wrt, kernel)
        defined = [ops.eq(x, x) for x in args] + ([self.domain(*args)] if self.domain else [])
        return ops.select(functools.reduce(ops.and_, defined), kernel(*args), math.nan)

    @functools.cache  # noqa: B019 (a primitive lives for ever)
    def formula(self, count: int, dtype: Any, **params: Any) -> ClosedJaxpr | None:
        """Returns the program for one element, unless it loops, branches or works on arrays."""
        program = trace_rule(functools.partial(self.evaluate, **params), [ShapedArray((), dtype)] * count)
        program = without_dead_code(program)[0]

        def is_formula(eqn: JaxprEqn) -> bool:
            if isinstance(eqn.primitive, Special):
                return eqn.primitive.formula(len(eqn.invars), dtype, **eqn.params) is not None
            return not eqn.primitive.multiple_results and not eqn.outvars[0].aval.ndim

        return program if all(map(is_formula, program.jaxpr.eqns)) else None

    def legalizer(self, target: Target, out: ShapedArray, *avals: ShapedArray, **params: Any) -> Callable:
        dtype = self._working_dtype(out, target.platform)
        if all(aval.dtype == dtype for aval in avals):
            return lambda out, *xs, **params: self.evaluate(*xs, **params)
        return lambda out, *xs, **params: ops.convert(
            self.bind(*[ops.convert(x, dtype) for x in xs], **params), out.dtype
        )

    def host_kernel(self, avals: Sequence[ShapedArray], out: ShapedArray, params: dict[str, Any]) -> Callable | None:
        dtype = self._working_dtype(out)
        if self.scipy and not params:
            module = importlib.import_module("scipy.special")
            function = (
                getattr(module, self.scipy) if isinstance(self.scipy, str) else functools.partial(self.scipy, module)
            )
            return lambda *values: function(*[np.asarray(x, dtype) for x in values])
        wide = [aval.update(dtype=dtype) for aval in avals]
        run = program_kernel(trace_rule(functools.partial(self.evaluate, **params), wide))
        return run and (lambda *values: run(*[np.asarray(x, dtype) for x in values])[0])

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        out = self.bind(*primals, **params)
        terms = [
            ops.steep_mul(tangent, self.bind(*primals, wrt=tuple(sorted((*params.get("wrt", ()), index)))))
            for index, tangent in enumerate(tangents)
            if type(tangent) is not Zero and self.slopes.get(index, ...) is not None
        ]
        return out, functools.reduce(ops.add, terms) if terms else zero_for(out)
