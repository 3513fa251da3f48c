"""JAX's rule tables, as live views of the rules that primitives carry."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any

from mini_jax._core.array import to_array
from mini_jax._core.primitive import REGISTRY, Primitive
from mini_jax._core.zeros import UndefinedPrimal, Zero, is_linear
from mini_jax._staged.call import or_none
from mini_jax._transforms.batching import Axis, batch
from mini_jax._transforms.jvp import jvp
from mini_jax._transforms.transpose import transpose
from mini_jax.compat._jaxprs.first_order import without_added


def _checked(value: Any, what: str) -> Any:
    """Rules written for JAX may return NumPy arrays and scalars."""
    return value if value is None or type(value) in (Zero, UndefinedPrimal) else to_array(value, what)


def _each(primitive: Primitive, results: Any, rule: str) -> Any:
    what = f"Each result of the {rule} rule of {primitive}"
    return [_checked(x, what) for x in results] if primitive.multiple_results else _checked(results, what)


class RuleTable(MutableMapping):
    """Reads and writes one rule of any primitive.

    A built-in one is read as its `method`, if that has JAX's form. Given JAX's parameters instead of its own, the rule
    is `derived(primitive, ...)`, which transforms what binding it with those does.
    """

    def __init__(
        self, method: str | None, adapt: Callable[[Primitive, Callable], dict[str, Callable]], derived: Any = None
    ) -> None:
        self._method, self._adapt, self._derived = method, adapt, derived
        self._given: dict[Primitive, tuple[Callable, list[str]]] = {}

    def __setitem__(self, primitive: Primitive, rule: Callable) -> None:
        methods = self._adapt(primitive, rule)
        vars(primitive).update(methods)
        self._given[primitive] = rule, list(methods)

    def __delitem__(self, primitive: Primitive) -> None:
        for name in self._given.pop(primitive)[1]:
            delattr(primitive, name)

    def __contains__(self, primitive: Primitive) -> bool:
        if primitive in self._given or self._method is None:
            return primitive in self._given
        names = ("batch", "batch_over") if self._method == "batch_over" else (self._method,)
        return any(getattr(type(primitive), name, None) not in (None, getattr(Primitive, name)) for name in names)

    def __getitem__(self, primitive: Primitive) -> Callable:
        if primitive not in self:
            raise KeyError(primitive)
        if primitive in self._given:
            return self._given[primitive][0]
        rule = getattr(primitive, str(self._method))
        if primitive.is_jax_spelling is None:
            return rule

        def for_either_spelling(*args: Any, **params: Any) -> Any:
            if primitive.is_jax_spelling(params) and primitive not in self._given:  # A given rule may call this one.
                return self._derived(primitive, *args, **params)
            return rule(*args, **without_added(primitive, params))

        return for_either_spelling

    def __iter__(self) -> Iterator[Primitive]:
        """Yields the primitives that were given a rule, and the first-order built-in ones that have one."""
        return filter(self.__contains__, dict.fromkeys([*self._given, *REGISTRY.values()]))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _as_jvp(primitive: Primitive, rule: Callable) -> dict[str, Callable]:
    def method(primals: Sequence[Any], tangents: Sequence[Any], /, **params: Any) -> tuple[Any, ...]:
        return tuple(_each(primitive, half, "JVP") for half in rule(tuple(primals), tuple(tangents), **params))

    return {"jvp": method}


def _as_transpose(primitive: Primitive, rule: Callable) -> dict[str, Callable]:
    def method(cotangent: Any, /, *args: Any, **params: Any) -> list[Any]:
        cotangents = rule(cotangent, *args, **params)
        return [
            _checked(x, f"Each cotangent from {primitive}")
            for x in ([None] * len(args) if cotangents is Zero else cotangents)
        ]

    return {"transpose": method}


def _batching(primitive: Primitive, call: Callable, always: bool) -> dict[str, Callable]:
    def batch_over(axis: Any, args: Sequence[Any], dims: Sequence[Any], /, **params: Any) -> tuple[Any, Any]:
        results, out_dims = call(axis, tuple(args), tuple(dims), params)
        return _each(primitive, results, "batching"), out_dims

    return {"batch_over": batch_over, **({"uses_axis": lambda name, params: True} if always else {})}


def _flat(primitive: Primitive, params: dict[str, Any]) -> Callable[..., list[Any]]:
    return lambda *args: (
        primitive.bind(*args, **params) if primitive.multiple_results else [primitive.bind(*args, **params)]
    )


def _pair(primitive: Primitive, lists: tuple[list, list]) -> tuple[Any, Any]:
    return lists if primitive.multiple_results else (lists[0][0], lists[1][0])


def _derived_jvp(primitive: Primitive, primals: Sequence[Any], tangents: Sequence[Any], /, **params: Any) -> tuple:
    primals, tangents = ([_checked(x, f"{primitive}: each operand") for x in half] for half in (primals, tangents))
    return _pair(primitive, jvp(_flat(primitive, params), primals, tangents))


def _derived_transpose(primitive: Primitive, cotangent: Any, /, *args: Any, **params: Any) -> list[Any]:
    cotangents = _each(primitive, cotangent, "transpose")
    found, _ = transpose(_flat(primitive, params), args, cotangents if primitive.multiple_results else [cotangents])
    return or_none(list(map(is_linear, args)), found)


def _derived_batch_over(primitive: Primitive, axis: Axis, args: Sequence[Any], dims: Any, /, **params: Any) -> tuple:
    return _pair(primitive, batch(_flat(primitive, params), axis, list(map(to_array, args)), dims))


def _derived_batch(primitive: Primitive, args: Sequence[Any], dims: Sequence[Any], /, **params: Any) -> tuple:
    size = next(x.shape[dim] for x, dim in zip(args, dims) if dim is not None)
    return _derived_batch_over(primitive, Axis(None, size), args, dims, **params)


primitive_jvps = RuleTable("jvp", _as_jvp, _derived_jvp)
primitive_transposes = RuleTable("transpose", _as_transpose, _derived_transpose)
primitive_batchers = RuleTable(
    "batch",
    lambda p, rule: _batching(p, lambda axis, args, dims, params: rule(args, dims, **params), False),
    _derived_batch,
)
fancy_primitive_batchers = RuleTable(
    "batch_over",
    lambda p, rule: _batching(p, lambda axis, args, dims, params: rule(axis, args, dims, **params), True),
    _derived_batch_over,
)
axis_primitive_batchers = RuleTable(
    None,
    lambda p, rule: _batching(
        p, lambda axis, args, dims, params: rule(axis.size, axis.name, None, args, dims, **params), True
    ),
)
