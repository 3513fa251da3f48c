"""`Ref`, a mutable array, and its type."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from mini_jax._base import errors
from mini_jax._base.context import state
from mini_jax._core.primitive import Effect
from mini_jax._core.ref_methods import RefMethods
from mini_jax._core.types import AbstractValue, ShapedArray


class RefEffect(Effect):
    """A read or write of a ref that the program was given or closes over."""


REF_EFFECT = RefEffect()


class AbstractRef(AbstractValue):
    """The type of a ref that holds an array of type `inner_aval`."""

    __slots__ = ("inner_aval", "kind", "memory_space")

    def __init__(self, inner_aval: ShapedArray, memory_space: Any = None, kind: str | None = None) -> None:
        self.inner_aval, self.memory_space, self.kind = inner_aval, memory_space, kind

    def __getattr__(self, name: str) -> Any:
        if name in (
            "shape",
            "dtype",
            "ndim",
            "size",
            "weak_type",
            "sharding",
            "explicit",
            "vma",
            "manual_axis_type",
            "mesh_type",
        ):
            return getattr(self.inner_aval, name)
        raise AttributeError(f"The type of a ref has no attribute {name!r}.")

    def update(self, *args: Any, **kwargs: Any) -> "AbstractRef":
        """Returns this type with the given parts of the array's type replaced."""
        return AbstractRef(self.inner_aval.update(*args, **kwargs), self.memory_space, self.kind)

    def without_dim(self, dim: int) -> "AbstractRef":
        return AbstractRef(self.inner_aval.without_dim(dim), self.memory_space, self.kind)

    def strip_weak_type(self) -> "AbstractRef":
        return self.update(weak_type=False)

    def matches(self, other: Any) -> bool:
        return isinstance(other, AbstractRef) and self.inner_aval.matches(other.inner_aval)

    def _fields(self) -> tuple:
        return self.inner_aval, self.memory_space, self.kind

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AbstractRef) and self._fields() == other._fields()

    def __hash__(self) -> int:
        return hash(self._fields())

    def str_short(self, short_dtypes: bool = False) -> str:
        return f"Ref{{{self.inner_aval.str_short(short_dtypes)}}}"

    def __repr__(self) -> str:
        return self.str_short()


def _of_array(name: str) -> property:
    def getter(ref: "Ref") -> Any:
        return getattr(ref.aval if ref._value is None else ref._value, name)

    return property(getter, doc=f"`{name}` of the array that the ref holds.")


class Ref(RefMethods):
    """A mutable array. Make one with `new_ref`, read it with `ref[...]` and write it with `ref[...] = value`.

    It belongs to the transformation under which it was made, where it simply holds its current value. In a program
    that is recorded inside that one it is a variable, and its reads and writes are equations.
    """

    __slots__ = ("__weakref__", "_caller", "_lent", "_saved", "_trace", "_value", "_var", "aval")
    __module__ = "mini_jax"
    sharding, committed, unsafe_buffer_pointer = map(_of_array, ("sharding", "committed", "unsafe_buffer_pointer"))

    def __init__(self, aval: AbstractRef, refs: Any) -> None:
        self.aval, self._trace = aval, state.trace
        self._value = refs  # None once it is frozen, and for a program's input.
        self._var: Any = None  # The input of `_trace`'s program that it stands for.
        self._caller: Ref | None = None  # The ref that was passed for that input.
        self._saved = False  # Whether a custom derivative rule may need it after that program has been recorded.
        self._lent = ""  # The running function that has it as an argument, in the form of another ref.

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each dimension."""
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        """The type of the elements."""
        return self.aval.dtype

    def _title(self) -> str:
        """Names the ref in a message."""
        names = self._trace.inputs_behind(self._var) if self._var is not None else []
        return f"the {self.aval} {names[0]} of {self._trace.name}" if names else f"a {self.aval}"

    def _is_traced(self) -> bool:
        return self._trace is not state.eager

    def _owner(self) -> Any:
        """Returns the transformation that the ref belongs to, or raises if it can no longer be used."""
        if self._value is None and self._var is None:
            raise errors.located(ValueError(f"This {self.aval} has been frozen or freed, and cannot be used again."))
        if self._lent:
            message = f"{self._lent} both closes over a {self.aval} and is passed it. Use only the argument."
            raise errors.located(ValueError(message))
        trace = self._trace
        while trace.dead:
            if (trace.stages and not trace.parent.stages) or self._var is not None:
                message = (
                    f"The function that {self._title()} belongs to, {trace.name}, has returned. A ref cannot be kept "
                    "beyond that, nor for a custom derivative rule; make it outside and close over it."
                )
                raise errors.located(errors.UnexpectedTracerError(message))
            trace = trace.parent
        return trace

    def _save(self) -> None:
        self._saved = True
        if self._caller is not None:
            self._caller._save()

    def _surviving(self) -> "Ref":
        """Returns this saved ref or, once its function has returned, the one that was passed for it."""
        return self._caller._surviving() if self._caller is not None and self._trace.dead else self

    def _stored(self) -> Any:
        raise NotImplementedError(f"This function cannot use {self._title()} from outside; pass it ref[...] instead.")

    def __repr__(self) -> str:
        if self._value is None or self._is_traced():
            return str(self.aval)
        return "Ref" + repr(self._value).removeprefix("Array").replace("\n  ", "\n")

    def __reduce__(self) -> tuple:
        """A copy is a new ref with the same contents."""
        return Ref, (self.aval, self[...])


def input_ref(trace: Any, var: Any) -> Ref:
    """Returns the ref that stands for an input of the program that `trace` records."""
    ref = Ref(var.aval, None)
    ref._trace, ref._var = trace, var
    return ref


def is_ref(x: Any) -> bool:
    return type(x) is Ref


def has_refs(values: Iterable[Any]) -> bool:
    return Ref in map(type, values)


@contextlib.contextmanager
def lent(title: str, values: Iterable[Any]) -> Iterator[None]:
    """Refuses uses of the refs among the values, while a function works on stand-ins for them."""
    refs = list(filter(is_ref, values))
    for ref in refs:
        ref._lent = title
    try:
        yield
    finally:
        for ref in refs:
            ref._lent = ""


def check_distinct(title: str, args: Sequence[Any], names: Callable[[], Sequence[str]], closed: Sequence = ()) -> None:
    """Raises if a function can reach one ref in two ways, as it would then miss its own writes."""
    first: dict[int, int | None] = {id(x): None for x in closed}
    for i, x in enumerate(args):
        if is_ref(x) and (other := first.setdefault(id(x), i)) != i:
            also = "closed over" if other is None else f"passed as {names()[other]}"
            message = f"{title}: the ref passed as {names()[i]} is also {also}. A function takes each ref only once."
            raise errors.located(ValueError(message))
