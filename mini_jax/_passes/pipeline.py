"""The passes, in their order."""

import functools
from collections.abc import Callable, Iterator

from mini_jax._backend.sites import Site, committed_sharding
from mini_jax._base import config
from mini_jax._core.dce import without_dead_code
from mini_jax._core.jaxpr import ClosedJaxpr, check_jaxpr, subprograms
from mini_jax._core.primitive import Target
from mini_jax._core.types import reaches
from mini_jax._passes import cpu, gpu
from mini_jax._passes.accumulation import ACCUMULATION
from mini_jax._passes.cpu.score_tiles import with_tiles
from mini_jax._passes.cpu.short_axes import with_short_axes_split
from mini_jax._passes.cpu.write_order import SMALLEST_BUFFER, with_reads_before_writes
from mini_jax._passes.driver import Rules, Run, Scope
from mini_jax._passes.expansion import EXPANSION, LEGALIZATION
from mini_jax._passes.memories import with_moves
from mini_jax._passes.partitioning import PARTITIONING, with_constraints
from mini_jax._passes.platforms import NOT_CPU, NOT_TPU
from mini_jax._passes.simplification import COMMON_SUBEXPRESSIONS, FOLDING
from mini_jax._passes.splits import Splits
from mini_jax._passes.unreduced import INLINING, has_unreduced, with_terms
from mini_jax._sharding.shardings import NamedSharding
from mini_jax._staged.call import Staged


def _platform_tables(platform: str) -> list[Rules]:
    """Returns the tables of the last pass. What a rule writes may need any of them, so they are applied together."""
    if platform == "cpu":
        own = [ACCUMULATION, *[cpu.FASTER_FORMS] * config.optional_passes.value, cpu.WORKAROUNDS]
    elif platform != "tpu" and config.optional_passes.value:
        own = [gpu.FASTER_FORMS, ACCUMULATION, NOT_CPU]
    else:
        own = [ACCUMULATION, NOT_CPU]
    return [EXPANSION, PARTITIONING, *own, *([] if platform == "tpu" else [NOT_TPU]), LEGALIZATION]


def _starting_splits(program: ClosedJaxpr, site: Site) -> Splits:
    splits, jaxpr = Splits(site.mesh), program.jaxpr
    shardings = [*map(committed_sharding, program.consts), *site.inputs]
    for var, sharding in zip(jaxpr.constvars + jaxpr.invars, shardings):
        if isinstance(sharding, NamedSharding):
            splits.state(var, sharding.mesh, sharding.spec)
    return splits


def _has_large_array(program: ClosedJaxpr) -> bool:
    """Whether any array is as large as the smallest that the CPU's own passes look at."""
    if any([reaches(var.aval.size, SMALLEST_BUFFER) for var in (*program.jaxpr.constvars, *program.jaxpr.invars)]):
        return True
    for eqn in program.eqns:
        for var in eqn.outvars:
            if reaches(var.aval.size, SMALLEST_BUFFER):
                return True
        if isinstance(eqn.primitive, Staged) and any(map(_has_large_array, subprograms(eqn.params))):
            return True
    return False


def _passes(
    target: Target, site: Site | None, memories: list[str], has_large_array: bool, has_terms: bool
) -> Iterator[tuple[str, Callable[[ClosedJaxpr], ClosedJaxpr]]]:
    is_partitioned = site is not None and site.size > 1

    def place_values(program: ClosedJaxpr) -> ClosedJaxpr:
        program, memories[:] = with_moves(program, site)
        return program

    def apply(tables: list[Rules], program: ClosedJaxpr) -> ClosedJaxpr:
        splits = _starting_splits(program, site) if site and is_partitioned and PARTITIONING in tables else Splits()
        return Run(tables, target).rewrite(program, Scope(is_partitioned), splits)[0]

    def with_patterns(program: ClosedJaxpr) -> ClosedJaxpr:
        return program if (new := apply([cpu.PATTERNS], program)) is program else without_dead_code(new)[0]

    if site is not None and has_terms:
        yield INLINING.name, functools.partial(apply, [INLINING])
        yield "unreduced axes", functools.partial(with_terms, site=site)
    # One walk serves all three tables. Merging comes last, since it remembers each equation that it lets pass.
    if config.optional_passes.value:
        yield "expansion and simplification", functools.partial(apply, [EXPANSION, FOLDING, COMMON_SUBEXPRESSIONS])
    else:
        yield "expansion", functools.partial(apply, [EXPANSION])
    yield "dead code", lambda program: without_dead_code(program)[0]
    yield "moves between memories", place_values
    if is_tuned := target.platform == "cpu" and config.optional_passes.value and has_large_array:
        yield "tiles of scores", functools.partial(with_tiles, target=target, is_partitioned=is_partitioned)
        yield cpu.PATTERNS.name, with_patterns
    if is_tuned and not is_partitioned:
        yield "short axes", functools.partial(with_short_axes_split, apply)
    if is_partitioned:
        yield "explicit shardings", with_constraints
    yield f"the rules for {target.platform}", functools.partial(apply, _platform_tables(target.platform))
    if is_tuned:
        yield "reads before writes", with_reads_before_writes


def run_passes(program: ClosedJaxpr, target: Target, site: Site | None) -> tuple[ClosedJaxpr, list[str]]:
    """Returns a program of the same inputs and outputs, in which every equation can be printed.

    With it comes the kind of memory that each result lies in, or an empty list if it uses only the devices'.
    """
    memories: list[str] = []
    if config.print_passes.value:
        print(f"Before the passes:\n{program}")
    for name, run in _passes(target, site, memories, _has_large_array(program), has_unreduced(program, site)):
        program, before = run(program), program
        if config.enable_checks.value:
            check_jaxpr(program.jaxpr)
        if config.print_passes.value:
            print(f"After {name}:", "no change." if program is before else f"\n{program}")
    return program, memories
