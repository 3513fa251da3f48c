"""How exactly products and convolutions are computed."""

import enum
import functools
from typing import Any, NamedTuple

from mini_jax._backend import syntax
from mini_jax._base import config
from mini_jax._core import dtypes
from mini_jax._core.typing import DTypeLike

__all__ = ["DotAlgorithm", "DotAlgorithmPreset", "Precision", "canonical_precision"]


class _Named(enum.Enum):
    def __repr__(self) -> str:
        return f"{type(self).__name__}.{self.name}"

    def __str__(self) -> str:
        return self.name

    __hash__ = object.__hash__  # Members are singletons, and Enum's own hash is slow.


class Precision(_Named):
    """How float32 operands are multiplied on a GPU or TPU, from the fastest way to the exact one. A CPU ignores it.

    Wherever one is taken, so are the strings "default" ("bfloat16", "fastest"), "high" ("tensorfloat32",
    "bfloat16_3x") and "highest" ("float32").
    """

    DEFAULT, HIGH, HIGHEST = range(3)

    @classmethod
    def _missing_(cls, value: object) -> "Precision | None":
        return _LEVELS.get(value)


_LEVELS: dict[Any, Precision] = {
    **dict.fromkeys((None, "default", "bfloat16", "fastest"), Precision.DEFAULT),
    **dict.fromkeys(("high", "tensorfloat32", "bfloat16_3x"), Precision.HIGH),
    **dict.fromkeys(("highest", "float32"), Precision.HIGHEST),
}


class DotAlgorithm(NamedTuple):
    """The types to which a product's operands are rounded and in which it is summed, and in how many passes.

    Pass one as `precision=`. It never changes the result's dtype. `DotAlgorithmPreset` names the usual ones.
    """

    lhs_precision_type: DTypeLike
    rhs_precision_type: DTypeLike
    accumulation_type: DTypeLike
    lhs_component_count: int = 1
    rhs_component_count: int = 1
    num_primitive_operations: int = 1
    allow_imprecise_accumulation: bool = False


_SHORT_NAMES = {"F16": "float16", "BF16": "bfloat16", "TF32": "float32", "F32": "float32", "F64": "float64"}
_FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e5m2fnuz", "float8_e4m3fnuz", "float8_e4m3b11fnuz")


def _scalar_types(*names: str) -> tuple[Any, ...]:
    return tuple(dtypes.as_dtype(name).type for name in names)


class DotAlgorithmPreset(_Named):
    """Algorithms for `precision=`, each named after its operands' types, its sum's type and its number of passes.

    Their names are taken as strings too.
    """

    DEFAULT = 1
    ANY_F8_ANY_F8_F32, ANY_F8_ANY_F8_F32_FAST_ACCUM, ANY_F8_ANY_F8_ANY, ANY_F8_ANY_F8_ANY_FAST_ACCUM = range(2, 6)
    F16_F16_F16, F16_F16_F32 = range(6, 8)
    BF16_BF16_BF16, BF16_BF16_F32, BF16_BF16_F32_X3, BF16_BF16_F32_X6, BF16_BF16_F32_X9 = range(8, 13)
    TF32_TF32_F32, TF32_TF32_F32_X3, F32_F32_F32, F64_F64_F64 = range(13, 17)

    @property
    def _words(self) -> list[str]:
        """The name's parts: each operand's type, the sum's type, and any qualifiers."""
        return [*self.name.replace("ANY_F8", "F8").split("_"), "", ""]

    @property
    def _passes(self) -> int:
        return int(self.name[-1]) if self.name[-2] == "X" else 1

    @property
    def supported_lhs_types(self) -> tuple[Any, ...] | None:
        """The dtypes in which an operand may be stored without being converted, or None for any."""
        if (name := _SHORT_NAMES.get(self._words[0])) is None:
            return None
        if self._passes > 1:
            return _scalar_types("float32")
        return _scalar_types(name, "float32") if self._words[2] == "F32" and name != "float32" else _scalar_types(name)

    @property
    def supported_rhs_types(self) -> tuple[Any, ...] | None:
        """The same as `supported_lhs_types`."""
        return self.supported_lhs_types

    @property
    def accumulation_type(self) -> Any:
        """The dtype of the sum, or None if it is the result's."""
        name = _SHORT_NAMES.get(self._words[2])
        return name and dtypes.as_dtype(name).type

    def supported_output_types(self, lhs_dtype: DTypeLike, rhs_dtype: DTypeLike) -> tuple[Any, ...] | None:
        """Returns the dtypes in which the result may be stored without being converted, or None for any."""
        if self.accumulation_type is None:
            return None
        if self._words[0] == "F8":
            return _scalar_types("float32", "float16", "bfloat16", *_FP8)
        (operand,) = _scalar_types(_SHORT_NAMES[self._words[0]])
        as_stored = self._passes == 1 and dtypes.promote_types(lhs_dtype, rhs_dtype) == operand
        return tuple(dict.fromkeys([self.accumulation_type] + [operand] * as_stored))


def spelled_out(algorithm: DotAlgorithm | DotAlgorithmPreset, x: Any, y: Any, result: Any) -> DotAlgorithm:
    """Returns an algorithm in full, for operands and a result of the given dtypes."""
    if isinstance(algorithm, DotAlgorithm):
        return algorithm
    if algorithm._words[0] != "F8":
        x = y = dtypes.as_dtype(_SHORT_NAMES[algorithm._words[0]])
    elif not all(dtype.name.startswith("float8") for dtype in (x, y)):
        raise ValueError(f"The dot algorithm {algorithm} needs float8 operands, not {x} and {y}.")
    total = dtypes.as_dtype(algorithm.accumulation_type or result)
    return DotAlgorithm(x, y, total, 1, 1, algorithm._passes, algorithm.name.endswith("FAST_ACCUM"))


def precision_attributes(precision: Any, x: Any, y: Any, result: Any) -> dict[str, str]:
    """Returns the StableHLO for a canonical precision, given the dtypes of the operands and the result."""
    if type(precision) is tuple:
        return {"precision_config": syntax.ints(f"#stablehlo<precision {level.name}>" for level in precision)}
    if not has_algorithm(precision, result):
        return {}
    fields = {
        name: syntax.element_type(value) if name.endswith("type") else str(value).lower()
        for name, value in spelled_out(precision, x, y, result)._asdict().items()
    }
    if is_tensorfloat(precision):
        fields |= {"lhs_precision_type": "tf32", "rhs_precision_type": "tf32"}
    return {"algorithm": f"#stablehlo.dot_algorithm<{', '.join(f'{k} = {v}' for k, v in fields.items())}>"}


def has_algorithm(precision: Any, result: Any) -> bool:
    return type(precision) in (DotAlgorithm, DotAlgorithmPreset) and dtypes.kind(result) == "f"


def is_tensorfloat(algorithm: Any) -> bool:
    """TensorFloat-32 has no dtype, so only a preset's name says it."""
    return str(algorithm).startswith("TF32")


@functools.lru_cache(256)
def _canonical(precision: Any) -> Any:
    if isinstance(precision, DotAlgorithm):
        return DotAlgorithm._make([*map(dtypes.as_dtype, precision[:3]), *precision[3:]])
    precision = DotAlgorithmPreset.__members__.get(precision, precision)
    if isinstance(precision, DotAlgorithmPreset):
        return None if precision is DotAlgorithmPreset.DEFAULT else precision
    pair = precision if isinstance(precision, tuple) else (precision, precision)
    if len(pair) != 2 or not all(isinstance(level, Precision) or level in _LEVELS for level in pair):
        raise ValueError(
            f"precision cannot be {precision!r}. It takes a lax.Precision or a name for one "
            f"({', '.join(filter(None, _LEVELS))}), a pair of those, a DotAlgorithm or a DotAlgorithmPreset."
        )
    return tuple(map(Precision, pair))


def canonical_precision(precision: Any) -> Any:
    """Returns a user's `precision=`, or the configured default, as None, a pair of `Precision`s or an algorithm."""
    if precision is None and (precision := config.default_matmul_precision.value) is None:
        return None
    return _canonical(tuple(precision) if type(precision) is list else precision)
