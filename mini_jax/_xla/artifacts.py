"""Portable StableHLO artifacts: the form of a program that later compilers promise to read."""

import importlib
import io
import re
from typing import Any

from jaxlib import _jax

from mini_jax._xla import compiler, kernels


def _ir() -> Any:
    return importlib.import_module("jaxlib.mlir.ir")


def serialize(text: str) -> bytes:
    """Returns a program as an artifact that compilers up to four weeks older than this one can read too."""
    stablehlo = importlib.import_module("jaxlib.mlir.dialects.stablehlo")
    target = stablehlo.get_version_from_compatibility_requirement(stablehlo.StablehloCompatibilityRequirement.WEEK_4)
    return _jax.mlir.serialize_portable_artifact(text, target, True)


def deserialize(artifact: bytes) -> Any:
    """Returns the MLIR module in an artifact."""
    return _jax.mlir.deserialize_portable_artifact(artifact, compiler._mlir_context())


def from_hlo(proto: bytes) -> bytes:
    """Returns a serialized `HloModuleProto` as an artifact."""
    importlib.import_module("jaxlib.mlir.dialects.mhlo").register_mhlo_dialect(compiler._mlir_context())
    text = str(compiler.parse(_jax.mlir.hlo_to_stablehlo(proto)))
    return serialize(text.replace(" = mhlo.copy ", " = stablehlo.convert "))  # StableHLO has no copy.


def signature(artifact: bytes) -> tuple[list[str], list[str]]:
    """Returns the types that an artifact's `main` takes and returns, as they are spelled."""
    module = deserialize(artifact)
    main = _ir().FunctionType(_ir().SymbolTable(module.operation)["main"].attributes["function_type"].value)
    return list(map(str, main.inputs)), list(map(str, main.results))


def _definitions(module: Any, prefix: str) -> str:
    table = _ir().SymbolTable
    named = {_ir().StringAttr(op.attributes["sym_name"]).value: op for op in module.body.operations}
    # The longest go first, as a nested export's names may be those that the others are about to get.
    for name, definition in sorted(named.items(), key=lambda pair: -len(pair[0])):
        table.replace_all_symbol_uses(name, prefix + name, module.operation)
        table.set_symbol_name(definition, prefix + name)
        if definition.operation.name == "func.func":
            definition.attributes["sym_visibility"] = _ir().StringAttr.get("private", module.context)
    return "\n".join(op.get_asm(enable_debug_info=True, use_local_scope=True) for op in module.body.operations)


def definitions(artifact: bytes, prefix: str) -> str:
    """Returns an artifact's functions and meshes as text for another module, with `prefix` before each name."""
    return _definitions(deserialize(artifact), prefix)


def refined_definitions(text: str, prefix: str) -> str:
    """`definitions` for a program whose `main` takes static shapes, with every `?` in it worked out."""
    code = io.BytesIO()
    compiler.parse(text).operation.write_bytecode(code)
    refined = _jax.mlir.refine_polymorphic_shapes(code.getvalue(), enable_shardy="sdy." in text)
    return _definitions(compiler.parse(refined), prefix)


def custom_call_targets(text: str) -> list[str]:
    """Returns the names of the kernels that a program calls."""
    names = set()

    def visit(op: Any) -> Any:
        if op.name == "stablehlo.custom_call":
            names.add(_ir().StringAttr(op.attributes["call_target_name"]).value)
        return _ir().WalkResult.ADVANCE

    if "custom_call" in text:
        compiler.parse(text).operation.walk(visit)
    return sorted(names)


def load_kernels(text: str) -> None:
    """Readies those of jaxlib's kernels that a printed program calls."""
    for target in set(re.findall(r"custom_call @(\w+)", text)):
        kernels.prepare(target)
