"""Sharding rules: which dimensions of a function's arguments and results are split together."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

from mini_jax._backend import shardy
from mini_jax._core.types import ShapedArray

BATCHING = "…"
_NAME, _BATCH = re.compile(r"[^\W\d_]\w*"), re.compile(rf"{BATCHING}(\d*)")
_DIMENSION = re.compile(r"\(([^()]*)\)|([^\s()]+)|(\S)")
_KINDS = "reduction", "need_replication", "permutation"


def _check_name(factor: Any) -> None:
    if not (isinstance(factor, str) and _NAME.fullmatch(factor)):
        raise ValueError(f"A factor of a sharding rule is a letter and then letters, digits or '_', not {factor!r}.")


class CompoundFactor(tuple):
    """A dimension whose size is the product of several factors, from major to minor."""

    def __new__(cls, *factors: str) -> "CompoundFactor":
        if len(factors) < 2:
            raise ValueError(f"A CompoundFactor joins two factors or more, not {factors}.")
        for factor in factors:
            _check_name(factor)
        return super().__new__(cls, factors)


class ArrayMapping(tuple):
    """A factor for each dimension of one array. A first `BATCHING`, with any number after it, is all those before."""

    def __new__(cls, *dim_mappings: str | CompoundFactor) -> "ArrayMapping":
        for i, entry in enumerate(dim_mappings):
            if isinstance(entry, str) and _BATCH.fullmatch(entry):
                if i:
                    raise ValueError(f"In a sharding rule '...' can only come first, unlike in {dim_mappings}.")
            elif not isinstance(entry, CompoundFactor):
                _check_name(entry)
        return super().__new__(cls, dim_mappings)


def _factors(entry: Any) -> tuple[str, ...]:
    return (entry,) if isinstance(entry, str) else tuple(entry)


class SdyShardingRule:
    """An `ArrayMapping` for each argument and each result. Dimensions with the same factor are split alike.

    Args:
        reduction_factors: Those that the function sums over, and so no result has.
        need_replication_factors: Those that cannot be split.
        permutation_factors: Those along which devices must exchange elements if they are split.
        factor_sizes: The sizes of factors that stand only in compound ones.
    """

    def __init__(
        self,
        operand_mappings: Sequence[ArrayMapping],
        result_mappings: Sequence[ArrayMapping],
        *,
        reduction_factors: Sequence[str] = (),
        need_replication_factors: Sequence[str] = (),
        permutation_factors: Sequence[str] = (),
        **factor_sizes: int,
    ) -> None:
        self.operand_mappings = tuple([ArrayMapping(*mapping) for mapping in operand_mappings])
        self.result_mappings = tuple([ArrayMapping(*mapping) for mapping in result_mappings])
        self.reduction_factors, self.permutation_factors = _factors(reduction_factors), _factors(permutation_factors)
        self.need_replication_factors, self.factor_sizes = _factors(need_replication_factors), factor_sizes
        arrays = [
            [name for entry in mapping for name in _factors(entry)]
            for mapping in self.operand_mappings + self.result_mappings
        ]
        special = [*self.reduction_factors, *self.need_replication_factors, *self.permutation_factors]
        if unknown := {*special, *factor_sizes}.difference(*arrays):
            raise ValueError(f"The sharding rule {self} has no factor {sorted(unknown)}.")
        if any(len(set(names)) < len(names) for names in (*arrays, special)):
            raise ValueError(f"The sharding rule {self} has a factor twice in one array, or among its special ones.")
        if any(set(self.reduction_factors).intersection(names) for names in arrays[len(self.operand_mappings) :]):
            raise ValueError(f"The sharding rule {self} has one of its reduction_factors in a result.")
        if not all(type(size) is int and size > 0 for size in factor_sizes.values()):
            raise ValueError(f"The sizes of a sharding rule's factors are positive integers, unlike {factor_sizes}.")

    def __repr__(self) -> str:
        def spelled(mapping: ArrayMapping) -> str:
            return " ".join(entry if isinstance(entry, str) else f"({' '.join(entry)})" for entry in mapping)

        sides = [", ".join(map(spelled, side)) for side in (self.operand_mappings, self.result_mappings)]
        return repr(" -> ".join(sides).replace(BATCHING, "..."))


def as_rule(rule: Any, **details: Any) -> SdyShardingRule:
    """Returns a user's rule, which may be text such as "... (i j), j k -> ... i k"."""
    if isinstance(rule, SdyShardingRule) and not any(details.values()):
        return rule
    if not isinstance(rule, str):
        raise ValueError(
            f"A sharding rule is an SdyShardingRule by itself, or text with its details; not {rule!r:.80}."
        )
    if rule.count("->") != 1:
        raise ValueError(f"A sharding rule has one '->' between its arguments and its results, unlike {rule!r}.")

    def mapping(text: str) -> ArrayMapping:
        found = _DIMENSION.findall(re.sub(rf"({BATCHING}\d*)", r"\1 ", text))
        if any(stray for _, _, stray in found):
            raise ValueError(f"The parentheses of the sharding rule {rule!r} must come in pairs, and cannot nest.")
        return ArrayMapping(*[name or CompoundFactor(*compound.split()) for compound, name, _ in found])

    operands, results = (list(map(mapping, side.split(","))) for side in rule.replace("...", BATCHING).split("->"))
    return SdyShardingRule(operands, results, **details)


def _by_dimension(mapping: ArrayMapping, aval: ShapedArray, batches: dict[str, tuple], what: str) -> list[tuple]:
    """Returns the factors of each of an array's dimensions, and notes the shape that its `BATCHING` stands for."""
    batch = _BATCH.fullmatch(mapping[0]) if mapping and isinstance(mapping[0], str) else None
    named = list(map(_factors, mapping[bool(batch) :]))
    if (rest := aval.ndim - len(named)) < 0 or (rest and not batch):
        raise ValueError(f"{what} is {aval}, but the rule names {len(named)} of its dimensions.")
    if batch is None:
        return named
    if batches.setdefault(batch[0], shape := aval.shape[:rest]) != shape:
        raise ValueError(f"{what} is {aval}, so its '...' is {shape}, but an earlier one is {batches[batch[0]]}.")
    return [(f"{batch[0]}:{dim}",) for dim in range(rest)] + named


def rule_text(rule: SdyShardingRule, arrays: Sequence[dict[str, ShapedArray]], title: str) -> str:
    """Returns Shardy's spelling of a rule for the arguments and the results, given by name; or says what is amiss."""
    title, batches, dims = f"{title}, with the sharding rule {rule}", dict[str, tuple](), []
    for side, mappings, noun in zip(arrays, (rule.operand_mappings, rule.result_mappings), ("arguments", "results")):
        if len(side) != len(mappings):
            raise ValueError(f"{title}: the rule has {len(mappings)} {noun}, but the arrays are {list(side)}.")
        for (name, aval), mapping in zip(side.items(), mappings):
            own = _by_dimension(mapping, aval, batches, f"{title}: {name}")
            hidden = [(f"{noun} {name}:{dim}",) for dim in range(aval.ndim, aval.storage.ndim)]  # A key's words.
            dims.append((name, own + hidden, aval.storage.shape))
    every = [(name, factors, size) for name, own, shape in dims for factors, size in zip(own, shape)]
    sizes = dict(rule.factor_sizes)
    for _, factors, size in every:
        if len(factors) == 1:  # Dimensions of different sizes may be split alike, as those around a padding are.
            sizes[factors[0]] = min(size, sizes.get(factors[0], size))
    for name, factors, size in every:
        if len(factors) > 1:
            if len(unknown := [factor for factor in factors if factor not in sizes]) > 1:
                raise ValueError(f"{title}: give the sizes of {unknown}, as in {unknown[0]}=2.")
            sizes |= dict.fromkeys(unknown, size // math.prod([sizes.get(factor, 1) or 1 for factor in factors]))
            if math.prod([sizes[factor] for factor in factors]) != size:
                known = {factor: sizes[factor] for factor in factors if factor not in unknown}
                raise ValueError(
                    f"{title}: {name} has a dimension of {size}, which {factors} with {known} do not make."
                )
    # Shardy refuses a factor of size 1 in a compound one.
    kept = [[[f for f in fs if sizes[f] != 1] or fs[:1] for fs in own] for _, own, _ in dims]
    used = {factor: sizes[factor] for array in kept for factor in itertools.chain(*array)}
    special = {kind: getattr(rule, f"{kind}_factors") for kind in _KINDS}
    return shardy.sharding_rule(kept[: len(arrays[0])], kept[len(arrays[0]) :], used, special)
