"""Version 3 source maps, from the text of a program at each stage back to the user's lines. See `docs/tools.md`."""

from mini_jax.experimental.source_mapper import hlo, jaxpr, mlir  # Each registers its passes.
from mini_jax.experimental.source_mapper._format import MappingsGenerator, SourceMap
from mini_jax.experimental.source_mapper.common import (
    Pass,
    SourceMapDump,
    all_passes,
    canonicalize_filename,
    compile_with_env,
    filter_passes,
    generate_sourcemaps,
    register_pass,
)
from mini_jax.experimental.source_mapper.mlir import create_mlir_sourcemap
