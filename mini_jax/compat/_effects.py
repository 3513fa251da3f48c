"""JAX's sets of effect types. Here any effect may stand anywhere, so only the set of ordered ones changes anything."""

from collections.abc import Iterable, Set

from mini_jax._core.primitive import Effect

Effects = Set[Effect]


class EffectTypeSet:
    """The effects that are instances of the types that were added."""

    def __init__(self) -> None:
        self._types: tuple[type, ...] = ()

    def add_type(self, effect_type: type[Effect]) -> None:
        self._types += (effect_type,)

    def contains(self, eff: Effect) -> bool:
        return isinstance(eff, self._types)

    def filter_in(self, effects: Iterable[Effect]) -> list[Effect]:
        return [effect for effect in effects if self.contains(effect)]

    def filter_not_in(self, effects: Iterable[Effect]) -> list[Effect]:
        return [effect for effect in effects if not self.contains(effect)]


class _Ordered(EffectTypeSet):
    def add_type(self, effect_type: type[Effect]) -> None:
        effect_type.ordered = True

    def contains(self, eff: Effect) -> bool:
        return eff.ordered


ordered_effects, shardable_ordered_effects = _Ordered(), EffectTypeSet()
lowerable_effects, control_flow_allowed_effects = EffectTypeSet(), EffectTypeSet()
custom_derivatives_allowed_effects, remat_allowed_effects = EffectTypeSet(), EffectTypeSet()
partial_eval_kept_effects = EffectTypeSet()
