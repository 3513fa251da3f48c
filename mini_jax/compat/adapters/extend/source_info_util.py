"""The lines and named scopes that equations come from."""

from mini_jax._base.source import register_exclusion
from mini_jax.compat._source_info import (
    NameStack,
    SourceInfo,
    current,
    current_name_stack,
    extend_name_stack,
    new_name_stack,
    new_source_info,
    reset_name_stack,
    set_name_stack,
    summarize,
    transform_name_stack,
    user_context,
)
