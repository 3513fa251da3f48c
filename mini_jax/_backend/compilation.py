"""Getting machine code for a program's text, from the disk cache or from XLA."""

import contextlib
import importlib
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from mini_jax._backend.lowering import Lowering
from mini_jax._base import config, events
from mini_jax._xla import JaxRuntimeError, compiler, forks

_LONG_TEXT = 100_000  # A program with more characters is stored while it first runs.


def _configured_options() -> dict[str, Any]:
    """Returns the compiler's options that `config` has changed from their defaults."""
    usual = {
        config.optimization_level: "UNKNOWN",
        config.memory_fitting_level: "O2",
        config.exec_time_optimization_effort: 0.0,
        config.memory_fitting_effort: 0.0,
    }
    options = {option.__name__: option.value for option, value in usual.items() if option.value != value}
    if config.disable_most_optimizations.value:
        options |= {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    if not config.compiler_enable_remat_pass.value:
        options["xla_disable_hlo_passes"] = "rematerialization"
    return options


class MachineCode(NamedTuple):
    xla: Any  # jaxlib's executable.
    was_loaded: bool = False  # On the CPU, jaxlib serializes such a one without its kernels.


def _load_or_compile(
    lowering: Lowering, text: str, options: Mapping[str, Any], meanwhile: Callable | None
) -> MachineCode:
    devices = lowering.site.home.devices
    how = devices, options, lowering.callbacks, len(lowering.constants) + sum(lowering.kept) + lowering.ordered
    # Processes tune a GPU program together, so one that found it on disk would leave the others waiting.
    is_joint = devices[0].platform == "gpu" and len({device.process_index for device in devices}) > 1
    crashes_jaxlib = lowering.ordered and len(devices) > 1  # It cannot serialize a partitioned program's token.
    is_unstorable = is_joint or crashes_jaxlib or lowering.inspectors or lowering.site.home.is_described
    if is_unstorable or not config.enable_compilation_cache.value:
        return MachineCode(compiler.compile_text(text, *how, meanwhile))
    # Imported late: a session that stays on the host never pays for hashing and file handling.
    disk_cache = importlib.import_module("mini_jax._backend.disk_cache")
    key = disk_cache.key_for(text, devices, options)
    if (stored := disk_cache.load(key)) is not None:
        with contextlib.suppress(JaxRuntimeError):
            executable = compiler.deserialize(stored, *how)
            events.occurrences.send("/jax/compilation_cache/cache_hits")
            return MachineCode(executable, was_loaded=True)
    events.occurrences.send("/jax/compilation_cache/cache_misses")
    start = time.perf_counter()
    executable = compiler.compile_text(text, *how, meanwhile)
    if time.perf_counter() - start < config.persistent_cache_min_compile_time_secs.value:
        return MachineCode(executable)

    def store() -> None:
        with contextlib.suppress(JaxRuntimeError):
            disk_cache.store(key, compiler.serialize(executable, devices[0]))

    if len(text) > _LONG_TEXT and threading.main_thread().is_alive():
        # Serializing holds the interpreter's lock, so the caller gets a moment to start the program first.
        writer = threading.Timer(0.01, store)
        writer.daemon = False  # Python waits for it before exiting.
        writer.start()
    else:
        store()
    return MachineCode(executable)


def machine_code(
    lowering: Lowering, text: str, options: Mapping[str, Any], meanwhile: Callable | None = None
) -> MachineCode:
    """Returns jaxlib's executable for a text of a program. If XLA has to compile it, `meanwhile` may be called."""
    forks.require_compiler(lowering.site.home.device)
    with events.timed("/jax/core/compile/backend_compile_duration", fun_name=lowering.name):
        try:
            return _load_or_compile(lowering, text, {**_configured_options(), **options}, meanwhile)
        except JaxRuntimeError:
            if not lowering.failures:
                raise
        raise lowering.failures.pop()
