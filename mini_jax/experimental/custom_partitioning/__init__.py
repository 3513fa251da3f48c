"""Telling the partitioner how a function divides among devices."""

from mini_jax.experimental.custom_partitioning._partitioning import custom_partitioning, custom_partitioning_p
from mini_jax.experimental.custom_partitioning._rules import BATCHING, ArrayMapping, CompoundFactor, SdyShardingRule

__all__ = [
    "BATCHING", "ArrayMapping", "CompoundFactor", "SdyShardingRule", "custom_partitioning", "custom_partitioning_p",
]  # fmt: skip
