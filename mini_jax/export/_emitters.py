"""Writing StableHLO that stands alone, and StableHLO whose sizes are worked out just before it is compiled."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from mini_jax._backend import syntax
from mini_jax._backend.emitter import Emitter, Module, Region, Value
from mini_jax._backend.syntax import Attributes
from mini_jax._core import dtypes
from mini_jax._core.jaxpr import ClosedJaxpr
from mini_jax._core.types import ShapedArray, is_static
from mini_jax._ops.sizes import specs as shape_specs
from mini_jax._ops.sizes.dimensions import Dimension, evaluate, mixed_scopes
from mini_jax._ops.sizes.polynomials import variables
from mini_jax._sharding.mesh import NO_MESH, AbstractMesh
from mini_jax._sharding.partition_spec import PartitionSpec
from mini_jax._xla import artifacts

_SIZE = ShapedArray((), dtypes.int64)


class StandaloneEmitter(Emitter):
    """Writes every constant into the text."""

    largest_inline_constant = math.inf
    can_name_axes = False  # Portable artifacts cannot hold that form.


class SymbolicEmitter(StandaloneEmitter):
    """Replaces each operation that has a symbolic size among its attributes with the form that takes it as an operand.

    All calls are inlined, which lets every operation see the variables.
    """

    def __init__(self, module: Module, mesh: AbstractMesh = NO_MESH) -> None:
        super().__init__(module, mesh)
        self._variables: dict[str, Value] = {}
        self._symbols: Any = None
        self._arithmetic: dict[str, Callable] = {
            "constant": lambda value: self.constant(value, _SIZE.dtype),
            "add": self._binary("add"),
            "mul": self._binary("multiply"),
            "max": self._binary("maximum"),
            "min": self._binary("minimum"),
            "mod": self._modulo,
            "floordiv": lambda a, b: self._binary("divide")(self._binary("subtract")(a, self._modulo(a, b)), b),
        }

    def _binary(self, name: str) -> Callable[[Value, Value], Value]:
        return lambda a, b: self.op(f"stablehlo.{name}", [a, b], _SIZE)

    def _modulo(self, a: Value, b: Value) -> Value:
        remainder = self._binary("remainder")  # It takes the sign of `a`, where Python's takes that of `b`.
        return remainder(self._binary("add")(remainder(a, b), b), b)

    def _evaluate(self, terms: Any) -> Value:
        return evaluate(terms, self._variables, self._arithmetic)

    def size(self, size: Any) -> Value:
        """Returns a size as an int64 scalar."""
        if not isinstance(size, Dimension):
            return self.constant(size, _SIZE.dtype)
        if missing := variables(size.terms) - set(self._variables):
            raise ValueError(f"The function uses the size {missing.pop()}, which no argument's shape determines.")
        if size.scope is not self._symbols:
            raise mixed_scopes(size, self._symbols._parse(next(iter(self._variables))))
        if (_SIZE, size) not in self._written:
            self._written[_SIZE, size] = self._evaluate(size.terms)
        return self._written[_SIZE, size]

    def _vector(self, scalars: Sequence[Value]) -> Value:
        parts = [self.op("stablehlo.reshape", [x], x.aval.update((1,))) for x in scalars]
        return self.op("stablehlo.concatenate", parts, parts[0].aval.update((len(parts),)), {"dimension": 0})

    def _sizes(self, sizes: Sequence[Any]) -> Value:
        return self.constant(sizes, _SIZE.dtype) if is_static(*sizes) else self._vector(list(map(self.size, sizes)))

    def _require(self, a: Value, relation: str, b: Value, message: str) -> None:
        direction = {"comparison_direction": f"#stablehlo<comparison_direction {relation}>"}
        holds = self.op("stablehlo.compare", [a, b], _SIZE.update(dtype=bool), direction)
        attributes = {"error_message": syntax.string(message), "has_side_effect": True}
        self._builtin("shape_assertion", [holds], [], attributes)

    def _builtin(self, target: str, operands: Sequence[Value], out: Any, attributes: Attributes | None = None) -> Any:
        attributes = {"call_target_name": syntax.string(target), "api_version": "2 : i32", **(attributes or {})}
        return super().op("stablehlo.custom_call", operands, out, attributes)

    def _actual(self, x: Value, axis: int) -> Value:
        size = self.op("stablehlo.get_dimension_size", [x], _SIZE.update(dtype=dtypes.int32), {"dimension": axis})
        return self.convert(size, _SIZE.dtype)

    def _find_variables(self, args: Sequence[Value]) -> None:
        """Also writes the checks that `Exported.call` makes, for those who run the module in other ways."""
        avals, actual = [arg.aval for arg in args], functools.cache(lambda i, axis: self._actual(args[i], axis))
        self._symbols = shape_specs.scope_of(avals)
        for name, i, axis, rest, scale in shape_specs.solution(avals):
            multiple = self._binary("subtract")(actual(i, axis), self._evaluate(rest))
            self._variables[name] = self._binary("divide")(multiple, self.size(scale))
            self._require(self._variables[name], "GE", self.size(1), f"The size {name} must be at least 1.")
        for text, gap, is_equality in shape_specs.conditions(self._symbols, self._variables):
            message = f"The arguments' shapes do not meet the constraint {text}."
            self._require(self._evaluate(gap), "EQ" if is_equality else "GE", self.size(0), message)
        for i, aval in enumerate(avals):
            for axis, size in enumerate(aval.shape):
                if not is_static(size):
                    self._require(actual(i, axis), "EQ", self.size(size), f"Argument {i} must be {aval}.")

    def inline(self, program: ClosedJaxpr, operands: Sequence[Value]) -> list[Value]:
        if self._symbols is None:  # The first program is the exported one.
            self._find_variables(operands)
        return super().inline(program, operands)

    def call(self, program: ClosedJaxpr, operands: Sequence[Value], *naming: Any, **more: Any) -> list[Value]:
        return self.inline(program, operands)

    def manual(self, mesh: AbstractMesh, axes: Any, write: Callable, inputs: Sequence[Any], outputs: Any) -> Any:
        """XLA crashes when it works out the sizes in such a region, so until they are known the body is a function.

        That takes the variables as the shape of an empty array. `artifacts.refined_definitions` restores the region.
        """
        if mesh.size == 1:
            return super().manual(mesh, axes, write, inputs, outputs)
        carrier = self.broadcast(self.constant(0, dtypes.int32), (0, *map(self._symbols._parse, self._variables)))

        def body(inner: "SymbolicEmitter", *blocks: Value) -> Any:
            inner._symbols = self._symbols
            inner._variables = {name: inner._actual(blocks[-1], i + 1) for i, name in enumerate(self._variables)}
            return write(inner, *blocks[:-1])

        return super().manual(mesh, axes, body, [*inputs, (carrier, PartitionSpec(), carrier.aval)], outputs)

    def _outlined(self, operands: Sequence[Value], out: Any, attributes: Attributes, body: Region) -> Any:
        enter, leave = ({"call_target_name": f'"{name}"', "has_side_effect": True} for name in artifacts.MANUAL_MARKERS)
        blocks = self._sized_call(operands, [x.aval for x in body.args], enter)
        callee = {"callee": self.module.add_function("region", body)}
        results = self.op("func.call", blocks, [x.aval for x in body.results], callee)
        return self._sized_call(results, out, {**leave, **attributes}) if out else []

    def op(
        self,
        name: str,
        operands: Sequence[Value],
        out: Any,
        attributes: Attributes | None = None,
        regions: Sequence[Region] = (),
    ) -> Any:
        attributes = attributes or {}
        plain, kind = super().op, name.partition(".")[2]
        if kind in ("broadcast_in_dim", "reshape", "iota"):
            if is_static(*(shape := out.storage.shape)):
                return plain(name, operands, out, attributes)
            return plain(f"stablehlo.dynamic_{kind}", [*operands, self._sizes(shape)], out, attributes)
        if kind == "manual_computation":
            return self._outlined(operands, out, attributes, regions[0])
        if kind == "custom_call" and not all(is_static(*aval.shape) for aval in out):
            return self._sized_call(operands, out, attributes)
        if kind == "top_k" and not is_static(count := out[0].shape[-1]):
            return self._builtin("stablehlo.dynamic_top_k", [*operands, self.size(count)], out)
        if kind == "rng_bit_generator" and not is_static(*out[1].shape):
            shape = self._sizes(out[1].shape)
            return self._builtin("stablehlo.dynamic_rng_bit_generator", [*operands, shape], out, attributes)
        if kind == "custom_call":
            return plain(name, operands, out, attributes)
        sizes = {
            key: [edge for pair in value for edge in pair] if isinstance(value, syntax.Padding) else value
            for key, value in attributes.items()
            if isinstance(value, tuple)
        }
        sizes |= {key: (value,) for key, value in attributes.items() if isinstance(value, Dimension)}
        if all(is_static(*values) for values in sizes.values()):
            return plain(name, operands, out, attributes, regions)
        return self._with_size_operands(kind, list(operands), out, attributes, regions, sizes)

    def _with_size_operands(
        self, kind: str, operands: list[Value], out: Any, attributes: Attributes, regions: Sequence[Region], sizes: dict
    ) -> Any:
        plain = super().op

        def vectors(*keys: str) -> list[Value]:
            return [self._sizes(sizes[key]) for key in keys]

        def without(key: str) -> Attributes:
            return {name: value for name, value in attributes.items() if name != key}

        def padding() -> Value:
            edges = self._sizes(sizes["padding"])
            return self.op("stablehlo.reshape", [edges], edges.aval.update((edges.aval.size // 2, 2)))

        if kind == "slice":
            bounds = vectors("start_indices", "limit_indices", "strides")
            return plain("stablehlo.real_dynamic_slice", operands + bounds, out)
        if kind == "dynamic_slice":  # The compiler knows this pattern for a dynamic_slice again.
            starts, rooms = self._vector(operands[1:]), [n - size for n, size in zip(operands[0].aval.shape, out.shape)]
            extents, steps, first, last = (
                self.convert(self._sizes(v), starts.aval.dtype)
                for v in (out.shape, [1] * out.ndim, [0] * out.ndim, rooms)
            )
            starts = plain(
                "stablehlo.minimum", [plain("stablehlo.maximum", [starts, first], starts.aval), last], starts.aval
            )
            limits = plain("stablehlo.add", [starts, extents], starts.aval)
            return plain("stablehlo.real_dynamic_slice", [operands[0], starts, limits, steps], out)
        if kind == "pad":
            edges = vectors("edge_padding_low", "edge_padding_high", "interior_padding")
            return plain("stablehlo.dynamic_pad", operands + edges, out)
        if kind == "gather":
            return plain("stablehlo.dynamic_gather", operands + vectors("slice_sizes"), out, without("slice_sizes"))
        if kind == "convolution" and all(is_static(*sizes[key]) for key in sizes if key != "padding"):
            return plain("stablehlo.dynamic_conv", [*operands, padding()], out, without("padding"))
        if kind == "reduce_window":
            rank = operands[0].aval.ndim
            defaults = dict.fromkeys(("window_strides", "base_dilations", "window_dilations"), [1] * rank)
            sizes = defaults | {"padding": [0, 0] * rank} | sizes
            window = vectors("window_dimensions", *defaults)
            reducer = {"called_computations": f"[{self.module.add_function('region', regions[0])}]"}
            return self._builtin("stablehlo.dynamic_reduce_window", [*operands, *window, padding()], out, reducer)
        symbolic = ", ".join(f"{key} {tuple(values)}" for key, values in sizes.items() if not is_static(*values))
        raise NotImplementedError(f"export: {kind} cannot have the symbolic {symbolic}; give that axis a fixed size.")

    def _sized_call(self, operands: Sequence[Value], out: Sequence[ShapedArray], attributes: Attributes) -> Any:
        """Nothing can infer a kernel's result shapes, so they follow its operands until they are known."""
        shapes = [self._sizes(aval.storage.shape) for aval in out]
        positions = list(range(len(operands), len(operands) + len(out)))
        attributes = {**attributes, "indices_of_shape_operands": f"dense<{positions}> : tensor<{len(out)}xi64>"}
        if "operand_layouts" in attributes:
            attributes["operand_layouts"] = syntax.Layouts([*attributes["operand_layouts"], *[[0]] * len(out)])
        return super().op("stablehlo.custom_call", [*operands, *shapes], out, attributes)
