"""The emitter through which lowering rules write StableHLO text."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mini_jax._backend import shardy, syntax
from mini_jax._backend.sites import Site, sharding_with_tiles
from mini_jax._backend.syntax import TOKEN, Attributes, tensor_type
from mini_jax._base import source
from mini_jax._core.jaxpr import ClosedJaxpr, JaxprEqn, Var, join_scopes
from mini_jax._core.tracing import Tracer, escaped
from mini_jax._core.types import ShapedArray, is_static
from mini_jax._sharding.mesh import NO_MESH, AbstractMesh, AxisType
from mini_jax._sharding.partition_spec import PartitionSpec
from mini_jax._sharding.shardings import NamedSharding
from mini_jax._xla import buffers, compiler, kernels


class Value:
    """A value in the text: its name, its type in the program, and that type's spelling."""

    __slots__ = ("aval", "name", "type")

    def __init__(self, name: str, aval: ShapedArray) -> None:
        self.name, self.aval, self.type = name, aval, tensor_type(aval)


class Region(NamedTuple):
    """The body of a loop, a branch or a reduction, as it has been written."""

    args: Sequence[Value]
    lines: Sequence[str]
    results: Sequence[Value]


class Function(NamedTuple):
    """A function that has been written, with the attributes of its parameters and results by position."""

    declaration: str
    args: Sequence[Value]
    lines: Sequence[str]
    results: Sequence[Value]
    arg_attributes: dict[int, list[str]]
    result_attributes: dict[int, list[str]]

    def text(self) -> str:
        parameters, types = [f"{x.name}: {x.type}" for x in self.args], [x.type for x in self.results]
        for texts, attributes in ((parameters, self.arg_attributes), (types, self.result_attributes)):
            for i, own in attributes.items():
                texts[i] += f" {{{', '.join(own)}}}" if own else ""
        header = f"  func.func {self.declaration}({', '.join(parameters)}) -> ({', '.join(types)}) {{"
        ending = f'    "func.return"({syntax.names(self.results)}) : ({syntax.types(self.results)}) -> ()'
        return "\n".join([header, *self.lines, ending, "  }"])


def is_ordered(program: ClosedJaxpr) -> bool:
    return any(effect.ordered for effect in program.effects)


class Module:
    """What the functions of one program share."""

    def __init__(self, platform: str, with_lines: bool, site: Site | None = None) -> None:
        self.platform, self.with_lines = platform, with_lines
        self.site: Any = site  # None only for a program that is not partitioned.
        self.partitioned, self.meshes = site is not None and site.size > 1, shardy.Meshes()
        self.inspectors: list[Callable] = []  # What XLA calls with shardings while it compiles.
        self.failures: list[Exception] = []  # What those have raised, of which XLA passes on only the text.
        self.numbers = itertools.count()
        self.functions: list[str] = []
        self.callbacks: list[Any] = []
        # For each program that has become a function: its name, and the constants that it takes.
        self.callees: dict[tuple, tuple[str, list[Any]]] = {}

    def add_function(self, name: str, body: Region) -> str:
        """Defines a private function with the body of a region, and returns its symbol."""
        symbol = f"@{name}_{next(self.numbers)}"
        self.functions.append(Function(f"private {symbol}", *body, {}, {}).text())
        return symbol

    def text(self, name: str, main: Function) -> str:
        partitions = f" attributes {{mhlo.num_partitions = {self.site.size} : i32}}" if self.partitioned else ""
        lines = [*self.meshes.declarations(), main.text(), *reversed(self.functions)]
        return "\n".join([f"module @{syntax.symbol(name)}{partitions} {{", *lines, "}", ""])


class Emitter:
    """Writes the body of one function."""

    largest_inline_constant: float = 256  # bytes
    can_name_axes = True  # Whether a collective may name mesh axes, instead of listing devices.

    def __init__(self, module: Module, mesh: AbstractMesh = NO_MESH) -> None:
        self.module, self.platform = module, module.platform
        self.mesh = mesh  # That of the enclosing `shard_map`.
        self.marks: dict[str, str] = {}  # The frontend attributes that each operation gets.
        self.token: Any = None  # The value that the next ordered effect must follow.
        self.hidden: dict[int, tuple[Any, Value]] = {}  # Large constants, which become extra arguments.
        self._lines: list[str] = []
        self._written: dict[tuple, Value] = {}  # The constants and broadcasts of this block.
        self._indent, self._scope, self._location, self._isolated = "    ", "", "", False
        self._position = ""  # The user's line, which library code inherits from the equation that it implements.

    def fresh(self, aval: ShapedArray) -> Value:
        return Value(f"%{next(self.module.numbers)}", aval)

    def op(
        self,
        name: str,
        operands: Sequence[Value],
        out: Any,
        attributes: Attributes | None = None,
        regions: Sequence[Region] = (),
    ) -> Any:
        """Writes one operation. Returns its value, or a list of values if `out` is a list of types."""
        if len(operands) == 2:  # Most are, and lists cost more than the rest of this.
            x, y = operands
            call, types = f'"{name}"({x.name}, {y.name})', f"{x.type}, {y.type}"
        elif len(operands) == 1:
            call, types = f'"{name}"({operands[0].name})', operands[0].type
        else:
            call, types = f'"{name}"({syntax.names(operands)})', syntax.types(operands)
        if regions:
            ending = "sdy.return" if name.startswith("sdy.") else "stablehlo.return"
            call += f" ({', '.join([self._spelled(region, ending) for region in regions])})"
        if self.marks and not name.startswith("sdy."):
            attributes = syntax.with_frontend_attributes(attributes or {}, self.marks)
        if attributes:
            call += f" {syntax.attributes(attributes)}"
        head = f"%{next(self.module.numbers)}"
        if type(out) is ShapedArray:
            result = Value(head, out)
            self._lines.append(f"{self._indent}{head} = {call} : ({types}) -> {result.type}{self._location}")
            return result
        results = [Value(f"{head}#{i}", aval) for i, aval in enumerate(out)]
        target = f"{head}:{len(results)} = " if results else ""
        self._lines.append(f"{self._indent}{target}{call} : ({types}) -> ({syntax.types(results)}){self._location}")
        return results

    def _spelled(self, region: Region, ending: str) -> str:
        last = f'{self._indent}  "{ending}"({syntax.names(region.results)}) : ({syntax.types(region.results)}) -> ()'
        return "\n".join(
            [f"{{\n{self._indent}^bb0({syntax.declared(region.args)}):", *region.lines, last, f"{self._indent}}}"]
        )

    def constant(self, value: Any, dtype: Any = None) -> Value:
        """Writes a NumPy array or a scalar into the text."""
        value = np.asarray(value, dtype)
        return self._constant(value, ShapedArray(value.shape, value.dtype))

    def _constant(self, stored: np.ndarray, aval: ShapedArray) -> Value:
        key = (aval, stored.tobytes())
        if (result := self._written.get(key)) is None:
            result = self._written[key] = self.fresh(aval)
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
        # A copy that several operations use would tie their shardings together.
        if (key := (value, tuple(shape))) not in self._written or self.module.partitioned:
            first = len(shape) - aval.ndim
            dims = {"broadcast_dimensions": tuple(range(first, first + aval.storage.ndim))}
            self._written[key] = self.op("stablehlo.broadcast_in_dim", [value], aval.update(shape), dims)
        return self._written[key]

    def zeros(self, aval: ShapedArray) -> Value:
        return self.broadcast(self.constant(np.zeros((), aval.storage.dtype)), aval.storage.shape)

    def fence(self, *values: Value) -> list[Value]:
        """Passes values through a call that XLA may not inline, and so cannot fuse across. Nothing is copied."""
        # A function with symbolic sizes can be worked out for only one caller.
        key, callees = tuple([x.type if is_static(*x.aval.shape) else x for x in values]), self.module.callees
        if key not in callees:
            args = [self.fresh(x.aval) for x in values]
            callees[key] = self.module.add_function("fence", Region(args, [], args)), []
        return self.opaque_call(callees[key][0], values, [x.aval for x in values])

    def opaque_call(self, symbol: str, operands: Sequence[Value], out: Any) -> Any:
        """Calls a function that XLA may not inline."""
        attributes = {"callee": symbol, "mhlo.frontend_attributes": '{inlineable = "false"}'}
        return self.op("func.call", operands, out, attributes)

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
        pinned_to: int | None = None,
        batch: int = 0,
    ) -> list[Value]:
        """Calls a typed FFI kernel. `layout` gives the axes from minor to major, for a rank.

        The first results, in order, may overwrite the operands at the positions `in_place`. Devices may share out the
        first `batch` axes, which all operands and results have.
        """
        ins, outs = (
            [() if aval is TOKEN else layout(aval.storage.ndim) for aval in avals]
            for avals in ([value.aval for value in operands], out)
        )
        aliases = [(operand, result) for result, operand in enumerate(in_place)]
        attributes = syntax.custom_call(target, f"{{{config}}}", ins, outs, aliases, has_side_effect)
        if batch and self.module.partitioned:
            attributes |= shardy.batch_rule(batch, [value.aval for value in operands], out)
            kernels.register_batch_partitionable(target)
        if pinned_to is not None:
            return self.pinned("stablehlo.custom_call", operands, list(out), attributes, pinned_to)
        return self.op("stablehlo.custom_call", operands, list(out), attributes)

    def pinned(
        self, name: str, operands: Sequence[Value], out: list[ShapedArray], attributes: Attributes, position: int = 0
    ) -> list[Value]:
        """Writes an operation that the device at `position` runs on whole arrays, or inside `shard_map` each device."""
        if not self.module.partitioned:
            return self.op(name, operands, out, attributes)
        layouts_out = syntax.ints(self.module.meshes.pinned(not self.mesh.empty, x, position) for x in out or [TOKEN])
        attributes = {**attributes, "sdy.sharding": f"#sdy.sharding_per_value<{layouts_out}>"}
        results = self.on_each_device(lambda emit, *xs: emit.op(name, xs, out, attributes), operands, out)
        return [x if x.aval is TOKEN or not self.mesh.empty else self._on_all_devices(x) for x in results]

    def _on_all_devices(self, value: Value) -> Value:
        """Sends what one device made to the others, to which jaxlib 0.12.2 gives zeros if the program returns it."""
        layout = self.module.meshes.pinned(True, value.aval)
        return self.op("sdy.sharding_constraint", [value], value.aval, {"sharding": f"#sdy.sharding{layout}"})

    def constrain(self, value: Value, sharding: NamedSharding, is_open: bool = False) -> Value:
        """Fixes how a value is laid out. If `is_open`, the compiler may split it further."""
        if not self.module.partitioned or self._isolated or self.mesh.are_all_axes_manual:
            return value
        layout = self.module.meshes.sharding(sharding, value.aval, is_open, self.mesh.manual_axes)
        return self.op("sdy.sharding_constraint", [value], value.aval, {"sharding": f"#sdy.sharding{layout}"})

    def manual(
        self,
        mesh: AbstractMesh,
        axes: Sequence[Any],
        write: Callable[..., Sequence[Value]],
        inputs: Sequence[tuple[Value, PartitionSpec, ShapedArray]],
        outputs: Sequence[tuple[ShapedArray, PartitionSpec]],
    ) -> list[Value]:
        """Writes what each device along `axes` does, by `write(emitter, *blocks)`. `mesh` is as it looks inside.

        Each input comes with its spec and the type of a block, and each output's whole type with its spec.
        """
        if mesh.size == 1:
            outer, self.mesh = self.mesh, mesh
            results = write(self, *[Value(value.name, aval) for value, _, aval in inputs])
            self.mesh = outer
            return list(results)
        inner = type(self)(self.module, mesh)
        inner._indent, inner._scope, inner._location = self._indent + "  ", self._scope, self._location
        inner._position, inner.marks = self._position, self.marks
        blocks = [self.fresh(aval) for _, _, aval in inputs]
        results = write(inner, *blocks)
        given = [(value, spec) for value, spec, _ in inputs]
        for array, value in inner.hidden.values():
            given.append((self._closed_over(array), PartitionSpec()))
            blocks.append(value)

        def layouts(pairs: Sequence[tuple[ShapedArray, PartitionSpec]]) -> str:
            spell, is_open = self.module.meshes.sharding, not mesh.are_all_axes_manual
            return (
                f"#sdy.sharding_per_value<{syntax.ints(spell(NamedSharding(mesh, s), a, is_open) for a, s in pairs)}>"
            )

        attributes = {
            "in_shardings": layouts([(x.aval, spec) for x, spec in given]),
            "out_shardings": layouts(outputs),
            "manual_axes": f"#sdy<manual_axes{{{', '.join(map(shardy.axis, axes))}}}>",
        }
        operands, types = [value for value, _ in given], [aval for aval, _ in outputs]
        return self.op("sdy.manual_computation", operands, types, attributes, [Region(blocks, inner._lines, results)])

    def on_each_device(self, write: Callable, operands: Sequence[Value], out: Sequence[ShapedArray]) -> list[Value]:
        """Writes `write(emitter, *operands)` so that no axis of an enclosing `shard_map` is left to the compiler."""
        free, whole = [name for name in self.mesh.axis_names if name not in self.mesh.manual_axes], PartitionSpec()
        if not free:
            return write(self, *operands)
        mesh = self.mesh.update_axis_types(dict.fromkeys(free, AxisType.Manual))
        return self.manual(mesh, free, write, [(x, whole, x.aval) for x in operands], [(aval, whole) for aval in out])

    def inspect(self, value: Value, callback: Callable) -> None:
        """Has `callback` told the sharding that a value ends up with."""
        site = self.module.site
        if not self.module.partitioned or not self.mesh.empty:
            callback(site.home.sharding if self.mesh.empty else value.aval.sharding)
            return
        self.module.inspectors.append(
            lambda layout: callback(sharding_with_tiles(buffers.tiles_of(layout, site.size, value.aval.ndim), site))
        )
        config = "".join(f"\\{byte:02X}" for byte in compiler.sharding_inspector(self.module.inspectors[-1]))
        attributes = {"call_target_name": '"InspectSharding"', "has_side_effect": True, "backend_config": f'"{config}"'}
        self.op("stablehlo.custom_call", [value], value.aval, attributes)

    def block(self, avals: Sequence[ShapedArray], build: Callable[..., Sequence[Value]]) -> Region:
        """Returns a control-flow region, whose body `build` writes given its arguments. It may use outer values."""
        saved = self._lines, self._written, self._indent, self._location
        self._lines, self._written, self._indent = [], {}, self._indent + "  "
        args = [self.fresh(aval) for aval in avals]
        region = Region(args, self._lines, build(*args))
        self._lines, self._written, self._indent, self._location = saved
        return region

    def region(self, program: ClosedJaxpr) -> Region:
        """Returns a region that uses no outer value, such as a reduction's."""
        outer, self._isolated = self._isolated, True
        region = self.block(program.in_avals, lambda *args: self.inline(program, args))
        self._isolated = outer
        return region

    def inline(self, program: ClosedJaxpr, operands: Sequence[Value]) -> list[Value]:
        """Writes a program's equations here, and returns its outputs."""
        jaxpr, outer = program.jaxpr, (self._scope, self._location, self._position)
        env = dict(zip(jaxpr.constvars + jaxpr.invars, [*map(self._closed_over, program.consts), *operands]))

        def read(atoms: Sequence[Any]) -> list[Value]:
            return [env[a] if type(a) is Var else self._constant(a.val, a.aval) for a in atoms]

        for eqn in jaxpr.eqns:
            self._scope, self._location, self._position = outer
            if eqn.scope or self.module.with_lines:
                self._locate(eqn)
            primitive, outvars = eqn.primitive, eqn.outvars
            if primitive.multiple_results:
                values = primitive.lower(self, [var.aval for var in outvars], *read(eqn.invars), **eqn.params)
            else:
                values = (primitive.lower(self, outvars[0].aval, *read(eqn.invars), **eqn.params),)
            for var, value in zip(outvars, values):
                # A rule may hand back an operand that is stored alike but typed differently.
                env[var] = value if value.aval is var.aval else Value(value.name, var.aval)
        self._scope, self._location, self._position = outer
        return read(jaxpr.outvars)

    def _locate(self, eqn: JaxprEqn) -> None:
        self._scope = join_scopes(self._scope, eqn.scope)
        location = syntax.string(join_scopes(self._scope, eqn.primitive.name))
        if self.module.with_lines and eqn.source_info is not None:
            filename, line = source.position(eqn.source_info)
            self._position = f"({syntax.string(filename)}:{line}:{source.column(eqn.source_info)})"
        self._location = f" loc({location}{self._position})"

    def with_token(self, values: Sequence[Value], ordered: bool) -> list[Value]:
        """Returns what must be passed into or out of a region: the values, and the token if it is ordered."""
        return [*values, self.token] if ordered else list(values)

    def take_token(self, values: Sequence[Value], ordered: bool) -> list[Value]:
        """Undoes `with_token`."""
        if ordered:
            self.token = values[-1]
        return list(values[: len(values) - ordered])

    def call(
        self, program: ClosedJaxpr, operands: Sequence[Value], name: str, composite: Attributes | None = None
    ) -> list[Value]:
        """Calls a program as a function, which is written once however often it is called.

        With the attributes of a `composite`, it is that operation's decomposition.
        """
        if self._isolated:
            return self.inline(program, operands)
        module, ordered = self.module, is_ordered(program)
        if (program, self.mesh) not in module.callees:
            callee, symbol = type(self)(module, self.mesh), f"{syntax.symbol(name)}_{next(module.numbers)}"
            module.functions.append(callee.define(f"private @{symbol}", program).text())
            module.callees[program, self.mesh] = symbol, [array for array, _ in callee.hidden.values()]
        symbol, constants = module.callees[program, self.mesh]
        args = self.with_token([*map(self._closed_over, constants), *operands], ordered)
        out = program.out_avals + [TOKEN] * ordered
        if composite is None:
            return self.take_token(self.op("func.call", args, out, {"callee": f"@{symbol}"}), ordered)
        attributes = {**composite, "decomposition": f"@{symbol}"}
        return self.take_token(self.op("stablehlo.composite", args, out, attributes), ordered)

    def define(self, declaration: str, program: ClosedJaxpr) -> Function:
        """Returns a function of the hidden constants, the program's inputs and a token if it is ordered."""
        ordered = is_ordered(program)
        args = [self.fresh(aval) for aval in program.in_avals + [TOKEN] * ordered]
        results = self.with_token(self.inline(program, self.take_token(args, ordered)), ordered)
        return Function(declaration, [value for _, value in self.hidden.values()] + args, self._lines, results, {}, {})
