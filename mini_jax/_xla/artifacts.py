"""Portable StableHLO artifacts: the form of a program that later compilers promise to read."""

import importlib
import io
import re
from typing import Any

from jaxlib import _jax

from mini_jax._xla import JAXLIB_SERIES, compiler, kernels

# In a program with symbolic sizes, these custom calls stand before and after the call of a `shard_map`'s body.
MANUAL_MARKERS = "mini_jax.enter_manual", "mini_jax.leave_manual"


def _ir() -> Any:
    return importlib.import_module("jaxlib.mlir.ir")


def serialize(text: str) -> bytes:
    """Returns a program as an artifact that compilers up to four weeks older than this one can read too."""
    stablehlo = importlib.import_module("jaxlib.mlir.dialects.stablehlo")
    target = stablehlo.get_version_from_compatibility_requirement(stablehlo.StablehloCompatibilityRequirement.WEEK_4)
    return _jax.mlir.serialize_portable_artifact(text, target, True)


def deserialize(artifact: bytes) -> Any:
    """Returns the MLIR module in an artifact."""
    return _jax.mlir.deserialize_portable_artifact(artifact, compiler.mlir_context())


def from_hlo(proto: bytes) -> bytes:
    """Returns a serialized `HloModuleProto` as an artifact."""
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
        if "no_inline" in definition.attributes:  # It has served its purpose, and artifacts cannot hold it.
            del definition.attributes["no_inline"]
        if definition.operation.name == "func.func":
            definition.attributes["sym_visibility"] = _ir().StringAttr.get("private", module.context)
    defined = [op for op in module.body.operations if not op.regions or op.regions[0].blocks]
    return "\n".join(op.get_asm(enable_debug_info=True, use_local_scope=True) for op in defined)


def definitions(artifact: bytes, prefix: str) -> str:
    """Returns an artifact's functions and meshes as text for another module, with `prefix` before each name."""
    return _definitions(deserialize(artifact), prefix)


def definitions_in_text(text: str, prefix: str) -> str:
    """`definitions` for a printed module. The functions that it only declares are left for the caller to define."""
    return _definitions(compiler.parse(text), prefix)


def refined_definitions(text: str, prefix: str) -> str:
    """`definitions` for a program whose `main` takes static shapes, with every `?` in it worked out."""

    def leaves(module: Any) -> list[Any]:
        return [op for op in _custom_calls(module) if _target(op) == MANUAL_MARKERS[1]]

    code, module, is_manual = io.BytesIO(), compiler.parse(text), MANUAL_MARKERS[1] in text
    if is_manual and JAXLIB_SERIES == (0, 11):  # Its compiler crashes on some such programs.
        raise NotImplementedError("An export of shard_map with symbolic sizes needs jaxlib 0.10 or 0.12, not 0.11.")
    for leave in leaves(module) if is_manual else ():
        body = _ir().SymbolTable(module.operation)[leave.operands[0].owner.attributes["callee"].value]
        body.attributes["no_inline"] = _ir().UnitAttr.get(module.context)
    module.operation.write_bytecode(code)
    refined = _jax.mlir.refine_polymorphic_shapes(code.getvalue(), enable_shardy="sdy." in text)
    module = compiler.parse(refined)
    for leave in leaves(module) if is_manual else ():
        _restore_manual_computation(leave)
    return _definitions(module, prefix)


def _restore_manual_computation(leave: Any) -> None:
    call = leave.operands[0].owner
    enter, create, at = call.operands[0].owner, _ir().Operation.create, _ir().InsertionPoint
    layout = {name: leave.attributes[name] for name in ("in_shardings", "out_shardings", "manual_axes")}
    with leave.context, leave.location:
        manual = create(
            "sdy.manual_computation", leave.results.types, list(enter.operands), layout, regions=1, ip=at(leave)
        )
        body = manual.regions[0].blocks.append(*enter.results.types)
        inner = create(
            "func.call", call.results.types, list(body.arguments), {"callee": call.attributes["callee"]}, ip=at(body)
        )
        create("sdy.return", [], list(inner.results), ip=at(body))
    for old, new in zip(leave.results, manual.results):
        old.replace_all_uses_with(new)
    for op in (leave, call, enter):
        op.erase()


def _target(call: Any) -> str:
    return _ir().StringAttr(call.attributes["call_target_name"]).value


def _custom_calls(module: Any) -> list[Any]:
    found = []

    def visit(op: Any) -> Any:
        if op.name == "stablehlo.custom_call":
            found.append(op)
        return _ir().WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def custom_call_targets(text: str) -> list[str]:
    """Returns the names of the kernels that a program calls."""
    if "custom_call" not in text:
        return []
    module = compiler.parse(text)
    return sorted({*map(_target, _custom_calls(module))} - {*MANUAL_MARKERS})


def load_kernels(text: str) -> None:
    """Readies those of jaxlib's kernels that a printed program calls."""
    for target in set(re.findall(r"custom_call @(\w+)", text)):
        kernels.prepare(target)
