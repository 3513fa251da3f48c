"""The emitter through which lowering rules write StableHLO text."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mini_jax._backend import syntax
from mini_jax._backend.syntax import TOKEN, tensor_type
from mini_jax._core import source
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Var, join_scopes
from mini_jax._core.prune import without_dead_code
from mini_jax._core.staging import trace_rule
from mini_jax._core.tracing import Tracer, escaped
from mini_jax._core.types import ShapedArray


class Value:
    """A value in the text: its name, its type in the program, and that type's spelling."""

    __slots__ = ("aval", "name", "type")

    def __init__(self, name: str, aval: ShapedArray) -> None:
        self.name, self.aval, self.type = name, aval, tensor_type(aval)


def is_ordered(program: ClosedJaxpr) -> bool:
    return any(effect.ordered for effect in program.effects)


def _names(values: Sequence[Value]) -> str:
    return ", ".join([value.name for value in values])


def _types(values: Sequence[Value]) -> str:
    return ", ".join([value.type for value in values])


class Module:
    """What the functions of one program share."""

    def __init__(self, platform: str, with_lines: bool) -> None:
        self.platform, self.with_lines = platform, with_lines
        self.numbers = itertools.count()
        self.functions: list[str] = []
        self.callbacks: list[Callable] = []
        # For each program that has become a function: its name, and the constants that it takes.
        self.callees: dict[ClosedJaxpr, tuple[str, list[Any]]] = {}


class Emitter:
    """Writes the body of one function."""

    largest_inline_constant: float = 256  # bytes

    def __init__(self, module: Module) -> None:
        self.module, self.platform = module, module.platform
        self.token: Any = None  # The value that the next ordered effect must follow.
        self.hidden: dict[int, tuple[Any, Value]] = {}  # Large constants, which become extra arguments.
        self._lines: list[str] = []
        self._scalars: dict[tuple, Value] = {}
        self._indent, self._scope, self._location, self._isolated = "    ", "", "", False

    def fresh(self, aval: ShapedArray) -> Value:
        return Value(f"%{next(self.module.numbers)}", aval)

    def op(
        self, name: str, operands: Sequence[Value], out: Any, attributes: str = "", regions: Sequence[str] = ()
    ) -> Any:
        """Writes one operation. Returns its value, or a list of values if `out` is a list of types."""
        call = f'"{name}"({_names(operands)})'
        if regions:
            call += f" ({', '.join(regions)})"
        if attributes:
            call += f" {{{attributes}}}"
        head = f"%{next(self.module.numbers)}"
        if type(out) is ShapedArray:
            result = Value(head, out)
            self._lines.append(f"{self._indent}{head} = {call} : ({_types(operands)}) -> {result.type}{self._location}")
            return result
        results = [Value(f"{head}#{i}", aval) for i, aval in enumerate(out)]
        target = f"{head}:{len(results)} = " if results else ""
        self._lines.append(
            f"{self._indent}{target}{call} : ({_types(operands)}) -> ({_types(results)}){self._location}"
        )
        return results

    def constant(self, value: Any, dtype: Any = None) -> Value:
        """Writes a NumPy array or a scalar into the text."""
        value = np.asarray(value, dtype)
        return self._constant(value, ShapedArray(value.shape, value.dtype))

    def _constant(self, stored: np.ndarray, aval: ShapedArray) -> Value:
        key = (aval, stored.tobytes())
        if (result := self._scalars.get(key)) is None:
            result = self._scalars[key] = self.fresh(aval)
            self._lines.append(
                f"{self._indent}{result.name} = stablehlo.constant {syntax.dense(stored)} : {result.type}"
            )
        return result

    def _closed_over(self, array: Any) -> Value:
        if isinstance(array, Tracer):
            raise escaped(array)
        if self._isolated or array.aval.size * array.aval.dtype.itemsize <= self.largest_inline_constant:
            return self._constant(array._stored(), array.aval)
        if id(array) not in self.hidden:
            self.hidden[id(array)] = array, self.fresh(array.aval)
        return self.hidden[id(array)][1]

    def broadcast(self, value: Value, shape: Sequence[Any]) -> Value:
        """Broadcasts as NumPy does."""
        aval = value.aval
        if aval.shape == shape:
            return value
        dims = syntax.array(range(len(shape) - aval.ndim, len(shape) - aval.ndim + aval.storage.ndim))
        return self.op("stablehlo.broadcast_in_dim", [value], aval.update(shape), f"broadcast_dimensions = {dims}")

    def convert(self, value: Value, dtype: Any) -> Value:
        if value.aval.dtype == dtype:
            return value
        return self.op("stablehlo.convert", [value], value.aval.update(dtype=dtype))

    def custom_call(
        self,
        target: str,
        operands: Sequence[Value],
        out: Sequence[ShapedArray],
        config: str = "",
        *,
        layout: Callable[[int], Sequence[int]] = lambda ndim: range(ndim)[::-1],
        has_side_effect: bool = False,
        in_place: Sequence[int] = (),
    ) -> list[Value]:
        """Calls a typed FFI kernel. `layout` gives the axes from minor to major, for a rank.

        The first results, in order, may overwrite the operands at the positions `in_place`.
        """

        def layouts(avals: Sequence[ShapedArray]) -> str:
            return syntax.layouts(() if aval is TOKEN else layout(aval.storage.ndim) for aval in avals)

        attributes = (
            f"call_target_name = {syntax.string(target)}, api_version = 4 : i32, backend_config = {{{config}}}, "
            f"has_side_effect = {str(has_side_effect).lower()}, "
            f"operand_layouts = {layouts([value.aval for value in operands])}, result_layouts = {layouts(out)}"
        )
        if in_place:
            aliases = [
                f"#stablehlo.output_operand_alias<output_tuple_indices = {[result] * (len(out) > 1)}, "
                f"operand_index = {operand}, operand_tuple_indices = []>"
                for result, operand in enumerate(in_place)
            ]
            attributes += f", output_operand_aliases = {syntax.ints(aliases)}"
        return self.op("stablehlo.custom_call", operands, list(out), attributes)

    def block(self, avals: Sequence[ShapedArray], build: Callable[..., Sequence[Value]]) -> str:
        """Returns a control-flow region, whose body `build` writes given its arguments. It may use outer values."""
        saved = self._lines, self._scalars, self._indent, self._location
        self._lines, self._scalars, self._indent = [], {}, self._indent + "  "
        args = [self.fresh(aval) for aval in avals]
        self.op("stablehlo.return", build(*args), [])
        body = "\n".join(self._lines)
        self._lines, self._scalars, self._indent, self._location = saved
        header = ", ".join(f"{arg.name}: {arg.type}" for arg in args)
        return f"{{\n{self._indent}^bb0({header}):\n{body}\n{self._indent}}}"

    def region(self, fun: Callable, avals: Sequence[ShapedArray]) -> str:
        """Returns the region for a function of scalars, such as a reduction's, given as Python or as a program."""
        program = fun if isinstance(fun, ClosedJaxpr) else trace_rule(fun, avals)
        was_isolated, self._isolated = self._isolated, True
        text = self.block(avals, lambda *args: self.inline(program, args))
        self._isolated = was_isolated
        return text

    def apply(self, fun: Callable, *operands: Value) -> Any:
        """Writes what a Python function of arrays computes. Returns a value, or a list if it returns a sequence."""
        returned = []

        def record(*args: Any) -> Any:
            out = fun(*args)
            returned.append(isinstance(out, list | tuple))
            return out

        program = trace_rule(record, [operand.aval for operand in operands])
        results = self.inline(without_dead_code(program)[0], operands)
        return results if returned[0] else results[0]

    def inline(self, program: ClosedJaxpr, operands: Sequence[Value]) -> list[Value]:
        """Writes a program's equations here, and returns its outputs."""
        jaxpr, outer_scope, outer_location = program.jaxpr, self._scope, self._location
        env = dict(zip(jaxpr.constvars + jaxpr.invars, [*map(self._closed_over, program.consts), *operands]))

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [env[a] if type(a) is Var else self._constant(a.val, a.aval) for a in atoms]

        for eqn in jaxpr.eqns:
            self._scope, self._location = outer_scope, outer_location
            if eqn.scope or self.module.with_lines:
                self._locate(eqn)
            primitive, args = eqn.primitive, read(eqn.invars)
            if (expand := primitive.expansion([arg.aval for arg in args])) is not None:
                out = self.apply(functools.partial(expand, **eqn.params), *args)
            else:
                avals = [var.aval for var in eqn.outvars] if primitive.multiple_results else eqn.outvars[0].aval
                out = primitive.lower(self, avals, *args, **eqn.params)
            for var, value in zip(eqn.outvars, out if primitive.multiple_results else (out,)):
                # A rule may hand back an operand that is stored alike but typed differently.
                env[var] = value if value.aval is var.aval else Value(value.name, var.aval)
        self._scope, self._location = outer_scope, outer_location
        return read(jaxpr.outvars)

    def _locate(self, eqn: JaxprEqn) -> None:
        self._scope = join_scopes(self._scope, eqn.scope)
        location = syntax.string(join_scopes(self._scope, eqn.primitive.name))
        if self.module.with_lines and eqn.source_info is not None:
            filename, line = source.position(eqn.source_info)
            location += f"({syntax.string(filename)}:{line}:0)"
        self._location = f" loc({location})"

    def with_token(self, values: Sequence[Value], ordered: bool) -> list[Value]:
        """Returns what must be passed into or out of a region: the values, and the token if it is ordered."""
        return [*values, self.token] if ordered else list(values)

    def take_token(self, values: Sequence[Value], ordered: bool) -> list[Value]:
        """Undoes `with_token`."""
        if ordered:
            self.token = values[-1]
        return list(values[: len(values) - ordered])

    def call(
        self, program: ClosedJaxpr, operands: Sequence[Value], name: str, op: str = "func.call", key: str = "callee"
    ) -> list[Value]:
        """Calls a program as a function, which is written once however often it is called. `key` precedes its name."""
        if self._isolated:
            return self.inline(program, operands)
        module, ordered = self.module, is_ordered(program)
        if program not in module.callees:
            callee, symbol = type(self)(module), f"{syntax.symbol(name)}_{next(module.numbers)}"
            callee.define(f"private @{symbol}", program)
            module.callees[program] = symbol, [array for array, _ in callee.hidden.values()]
        symbol, constants = module.callees[program]
        args = self.with_token([*map(self._closed_over, constants), *operands], ordered)
        results = self.op(op, args, program.out_avals + [TOKEN] * ordered, f"{key} = @{symbol}")
        return self.take_token(results, ordered)

    def define(self, declaration: str, program: ClosedJaxpr, attributes: dict[int, str] | None = None) -> None:
        """Adds a function of the hidden constants, the program's inputs and a token if it is ordered."""
        ordered = is_ordered(program)
        args = [self.fresh(aval) for aval in program.in_avals + [TOKEN] * ordered]
        results = self.with_token(self.inline(program, self.take_token(args, ordered)), ordered)
        self.op("func.return", results, [])
        parameters = [f"{value.name}: {value.type}" for _, value in self.hidden.values()]
        parameters += [f"{arg.name}: {arg.type}{(attributes or {}).get(i, '')}" for i, arg in enumerate(args)]
        header = f"  func.func {declaration}({', '.join(parameters)}) -> ({_types(results)}) {{"
        self.module.functions.append("\n".join([header, *self._lines, "  }"]))
