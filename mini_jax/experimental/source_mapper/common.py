"""Passes, which are the stages of compilation that can be mapped, and what they share."""

import contextlib
import dataclasses
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from mini_jax._base import config
from mini_jax._staged.jit.dispatch import jit
from mini_jax.experimental.source_mapper._format import MappingsGenerator, SourceMap

__all__ = [
    "Pass",
    "SourceMapDump",
    "all_passes",
    "canonicalize_filename",
    "compile_with_env",
    "filter_passes",
    "generate_sourcemaps",
    "register_pass",
]


@dataclasses.dataclass(frozen=True)
class SourceMapDump:
    """A program's text after one pass, and the map from it to the user's lines."""

    source_map: SourceMap
    generated_code: str
    pass_name: str


@dataclasses.dataclass(frozen=True)
class Pass:
    """`compile_fn(work_dir, fn, args, kwargs, **options)` makes what `generate_dump(that, **options)` maps."""

    name: str
    compile_fn: Callable[..., Any]
    generate_dump: Callable[..., SourceMapDump]


_passes: dict[str, Pass] = {}


def register_pass(pass_: Pass) -> None:
    """Adds a pass to `all_passes`."""
    if _passes.setdefault(pass_.name, pass_) is not pass_:
        raise ValueError(f"There is already a pass named {pass_.name!r}.")


def all_passes() -> Sequence[Pass]:
    """Returns "jaxpr", "hlo:stable-hlo", "hlo:original", "hlo:optimized" and any that have been registered."""
    return list(_passes.values())


def filter_passes(regex: str) -> Sequence[Pass]:
    """Returns the passes whose names begin with a match of `regex`."""
    return [each for each in _passes.values() if re.match(regex, each.name)]


def generate_sourcemaps(f: Callable, passes: Sequence[Pass], **pass_kwargs: Any) -> Callable[..., list[SourceMapDump]]:
    """Returns a function that takes `f`'s arguments and returns a `SourceMapDump` for each pass. `f` is not run."""

    def generate(*args: Any, **kwargs: Any) -> list[SourceMapDump]:
        results = {}
        with contextlib.ExitStack() as folders:
            for compile_fn in dict.fromkeys(each.compile_fn for each in passes):
                folder = folders.enter_context(tempfile.TemporaryDirectory())
                results[compile_fn] = compile_fn(folder, f, args, kwargs, **pass_kwargs)
            return [each.generate_dump(results[each.compile_fn], **pass_kwargs) for each in passes]

    return generate


def _traced(work_dir: Any, fn: Callable, f_args: Sequence[Any], f_kwargs: Mapping[str, Any], /, **options: Any) -> Any:
    return (fn if hasattr(fn, "trace") else jit(fn)).trace(*f_args, **f_kwargs)


def compile_with_env(
    f: Callable, f_args: Sequence[Any], f_kwargs: Mapping[str, Any], env_flags: Mapping[str, Any], compiler_flags: Any
) -> Any:
    """Returns `f` compiled with the configuration options `env_flags` and XLA's options `compiler_flags`."""
    before = {name: config.config.read(name) for name in env_flags}
    try:
        for name, value in env_flags.items():
            config.config.update(name, value)
        return _traced(None, f, f_args, f_kwargs).lower().compile(compiler_flags)
    finally:
        for name, value in before.items():
            config.config.update(name, value)


def canonicalize_filename(file_name: str) -> str:
    """Returns a file's name as source maps give it, less what `jax_hlo_source_file_canonicalization_regex` matches."""
    return re.sub(config.hlo_source_file_canonicalization_regex.value or "", "", file_name)


class _Origin(NamedTuple):
    filename: str
    line: int  # From 1.
    column: int


def _source_map(text: str, marks: Iterable[tuple[int, int, _Origin]]) -> SourceMap:
    """Returns the map of a text, given the origin of some `(line, column)` in it."""
    by_line: dict[int, list[tuple[int, _Origin]]] = {}
    for line, column, origin in sorted(marks):
        by_line.setdefault(line, []).append((column, origin))
    generator, sources = MappingsGenerator(), dict[str, int]()
    for line in range(text.count("\n") + 2):  # As in JAX, the last line is closed by a separator too.
        generator.new_group()
        for column, origin in by_line.get(line, ()):
            index = sources.setdefault(canonicalize_filename(origin.filename), len(sources))
            generator.new_segment(column, index, max(origin.line - 1, 0), origin.column)
    return SourceMap(3, list(sources), [], [], generator.mappings())


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
