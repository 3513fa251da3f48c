"""Mosaic modules, verified and serialized by jaxlib's own dialect for TPUs."""

import importlib
import io
from typing import Any, NamedTuple

_VERSION = 11  # Of the stable form. It is the one that every supported jaxlib can write.


class Serialized(NamedTuple):
    body: bytes
    communicates: bool  # With other chips.
    has_barrier: bool  # Whether it uses the barrier semaphore.
    cores: frozenset[str]  # The kinds of core that its functions name.


def serialize(module: Any) -> Serialized:
    """Takes a module's text, or a module from jaxlib's bindings. Raises ValueError unless it is valid."""
    ir, tpu = map(importlib.import_module, ("jaxlib.mlir.ir", "jaxlib.mosaic.python.tpu"))
    if not isinstance(module, str | ir.Module):
        raise TypeError(f"A Mosaic module is its text, or an ir.Module, not {module!r:.60}.")
    registry, context = ir.DialectRegistry(), ir.Context()
    importlib.import_module("jaxlib.mlir._mlir_libs._jax_mlir_ext").register_dialects(registry)
    context.append_dialect_registry(registry)
    tpu.register_dialect(context)
    context.load_all_available_dialects()
    passes = f"builtin.module(mosaic-serde{{serialize=true target-version={_VERSION}}})"
    text = module if isinstance(module, str) else module.operation.get_asm(enable_debug_info=True)
    try:
        root = ir.Module.parse(text, context)
        communicates, has_barrier = tpu.private_has_communication(root.operation)
        cores = [str(op.attributes["tpu.core_type"]) for op in root.body if "tpu.core_type" in op.attributes]
        context.allow_unregistered_dialects = True  # The stable form's operations belong to no dialect.
        importlib.import_module("jaxlib.mlir.passmanager").PassManager.parse(passes, context).run(root.operation)
    except ir.MLIRError as error:
        raise ValueError(f"This is not a valid Mosaic module. {error}") from None
    root.operation.write_bytecode(stream := io.BytesIO(), desired_version=0)
    return Serialized(stream.getvalue(), communicates, has_barrier, frozenset(cores))
