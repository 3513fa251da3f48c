"""Programs as text for people."""

import collections
import enum
import itertools
import string
from collections.abc import Iterator
from typing import Any

import numpy as np

from mini_jax._base import source


def _names() -> Iterator[str]:
    for length in itertools.count(1):
        yield from map("".join, itertools.product(string.ascii_lowercase, repeat=length))


def program_in(value: Any) -> Any:
    """Returns the open program if `value` is a program, and None otherwise."""
    return getattr(value, "jaxpr", value) if hasattr(value, "eqns") else None


class Printer:
    def __init__(self, shapes: bool = True, lines: bool = False, scopes: bool = False, effects: bool = False) -> None:
        self.shapes, self.lines, self.scopes, self.effects = shapes, lines, scopes, effects
        self.names: dict[Any, str] = collections.defaultdict(_names().__next__)

    def atom(self, atom: Any) -> str:
        return repr(atom) if hasattr(atom, "val") else self.names[atom]

    def binders(self, variables: list[Any]) -> str:
        names = [getattr(var, "name", None) or self.names[var] for var in variables]  # One that is never read is `_`.
        return " ".join(
            name + (f":{v.aval.str_short(True)}" if self.shapes else "") for name, v in zip(names, variables)
        )

    def parameter(self, value: Any, indent: str) -> str:
        if (program := program_in(value)) is not None:
            return self.program(program, indent)
        is_listed = isinstance(value, tuple) and all(item is None or program_in(item) for item in value)
        if (is_listed or type(value) is tuple) and any(map(program_in, value)):
            return (
                "(" + "".join(f"\n{indent}  {self.parameter(item, indent + '  ')}" for item in value) + f"\n{indent})"
            )
        if isinstance(value, enum.Enum | np.dtype):
            return value.name
        return getattr(value, "__name__", None) or str(value)

    def equation(self, eqn: Any, indent: str) -> str:
        results = self.binders(eqn.outvars)
        shown = sorted(eqn.printed_params().items())
        params = [f"{name}={self.parameter(value, indent + '  ')}" for name, value in shown]
        if any("\n" in text or text.endswith("}") for text in params):
            brackets = "[" + "".join(f"\n{indent}  {text}" for text in params) + f"\n{indent}]"
        else:
            brackets = f"[{' '.join(params)}]" if params else ""
        call = " ".join([f"{eqn.primitive}{brackets}", *map(self.atom, eqn.invars)])
        notes = [source.describe(eqn.line)] if self.lines and eqn.line else []
        notes += [f"[{eqn.scope}]"] if self.scopes and eqn.scope else []
        comment = f"  # {' '.join(notes)}".replace("\n", "\\n") if notes else ""
        return (f"{results} = {call}" if results else call) + comment

    def program(self, jaxpr: Any, indent: str) -> str:
        head = f"{{ lambda {self.binders(jaxpr.constvars)}; {self.binders(jaxpr.invars)}. let"
        body = [self.equation(eqn, indent + "    ") for eqn in jaxpr.eqns]
        outputs = ", ".join(map(self.atom, jaxpr.outvars))
        effects = f" : {{ {', '.join(sorted(map(repr, jaxpr.effects)))} }}" if self.effects else ""
        tail = f"in ({outputs}{',' if len(jaxpr.outvars) == 1 else ''}){effects} }}"
        one_line = " ".join([head, "".join(body), tail])
        if len(body) <= 1 and "\n" not in one_line and len(indent + one_line) <= 80 and "#" not in one_line:
            return one_line
        return "".join([head, *(f"\n{indent}    {line}" for line in body), f"\n{indent}  {tail}"])


def pretty(
    self: Any,
    *,
    source_info: bool = False,
    print_shapes: bool = True,
    name_stack: bool = False,
    custom_pp_eqn_rules: bool = True,
    print_effects: bool = False,
    **kwargs: Any,
) -> str:
    """Returns the program as text, if asked with each equation's line and named scopes, and with its effects.

    The text is plain and has one layout, so `custom_pp_eqn_rules`, `use_color` and the like change nothing.
    """
    return Printer(bool(print_shapes), source_info, name_stack, print_effects).program(program_in(self), "")
