"""JAX's rule tables, as live views of the rules that primitives carry."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

from mini_jax._core.array import to_array
from mini_jax._core.primitive import REGISTRY, Primitive
from mini_jax._core.zeros import UndefinedPrimal, Zero
from mini_jax.compat._jaxprs.first_order import without_added


def _checked(value: Any, what: str) -> Any:
    """Rules written for JAX may return NumPy arrays and scalars."""
    return value if value is None or type(value) in (Zero, UndefinedPrimal) else to_array(value, what)


def _each(primitive: Primitive, results: Any, rule: str) -> Any:
    what = f"Each result of the {rule} rule of {primitive}"
    return [_checked(x, what) for x in results] if primitive.multiple_results else _checked(results, what)


class RuleTable(MutableMapping):
    """Reads and writes one rule of any primitive. A built-in one is read as its `method`, if that has JAX's form."""

    def __init__(self, method: str | None, adapt: Callable[[Primitive, Callable], dict[str, Callable]]) -> None:
        self._method, self._adapt = method, adapt
        self._given: dict[Primitive, tuple[Callable, list[str]]] = {}

    def __setitem__(self, primitive: Primitive, rule: Callable) -> None:
        methods = self._adapt(primitive, rule)
        vars(primitive).update(methods)
        self._given[primitive] = rule, list(methods)

    def __delitem__(self, primitive: Primitive) -> None:
        for name in self._given.pop(primitive)[1]:
            delattr(primitive, name)

    def __contains__(self, primitive: Primitive) -> bool:
        name = self._method
        return primitive in self._given or (
            name is not None and getattr(type(primitive), name, None) not in (None, getattr(Primitive, name))
        )

    def __getitem__(self, primitive: Primitive) -> Callable:
        if primitive not in self:
            raise KeyError(primitive)
        if primitive in self._given:
            return self._given[primitive][0]
        rule = getattr(primitive, str(self._method))
        if primitive.is_jax_spelling is None:
            return rule
        return lambda *args, **params: rule(*args, **without_added(primitive, params))

    def __iter__(self) -> Iterator[Primitive]:
        """Yields the primitives that were given a rule, and the first-order built-in ones that have one."""
        return filter(self.__contains__, dict.fromkeys([*self._given, *REGISTRY.values()]))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _as_jvp(primitive: Primitive, rule: Callable) -> dict[str, Callable]:
    def jvp(primals: Sequence[Any], tangents: Sequence[Any], /, **params: Any) -> tuple[Any, ...]:
        return tuple(_each(primitive, half, "JVP") for half in rule(tuple(primals), tuple(tangents), **params))

    return {"jvp": jvp}


def _as_transpose(primitive: Primitive, rule: Callable) -> dict[str, Callable]:
    def transpose(cotangent: Any, /, *args: Any, **params: Any) -> list[Any]:
        cotangents = rule(cotangent, *args, **params)
        return [
            _checked(x, f"Each cotangent from {primitive}")
            for x in ([None] * len(args) if cotangents is Zero else cotangents)
        ]

    return {"transpose": transpose}


def _batching(primitive: Primitive, call: Callable, always: bool) -> dict[str, Callable]:
    def batch_over(axis: Any, args: Sequence[Any], dims: Sequence[Any], /, **params: Any) -> tuple[Any, Any]:
        results, out_dims = call(axis, tuple(args), tuple(dims), params)
        return _each(primitive, results, "batching"), out_dims

    return {"batch_over": batch_over, **({"uses_axis": lambda name, params: True} if always else {})}


primitive_jvps = RuleTable("jvp", _as_jvp)
primitive_transposes = RuleTable("transpose", _as_transpose)
primitive_batchers = RuleTable(
    "batch", lambda p, rule: _batching(p, lambda axis, args, dims, params: rule(args, dims, **params), False)
)
fancy_primitive_batchers = RuleTable(
    "batch_over", lambda p, rule: _batching(p, lambda axis, args, dims, params: rule(axis, args, dims, **params), True)
)
axis_primitive_batchers = RuleTable(
    "batch_over",
    lambda p, rule: _batching(
        p, lambda axis, args, dims, params: rule(axis.size, axis.name, None, args, dims, **params), True
    ),
)
