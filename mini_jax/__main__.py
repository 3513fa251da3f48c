"""Runs a program with `import jax` meaning mini_jax, or switches the whole environment over."""

import builtins
import importlib
import os
import pkgutil
import runpy
import sys
import types
from importlib.machinery import BuiltinImporter, SourceFileLoader, SourcelessFileLoader
from typing import Any

from mini_jax import compat

_USAGE = """usage: python -m mini_jax SCRIPT [ARGS...]
       python -m mini_jax -m MODULE [ARGS...]
       python -m mini_jax -c CODE [ARGS...]
       python -m mini_jax --enable | --disable | --status

Runs the program as Python would, with `import jax` meaning mini_jax there and in its children.
--enable makes it mean that for everything that this environment runs, until --disable."""


def _run_file(path: str, namespace: dict[str, Any]) -> None:
    """`runpy.run_path` would take `__main__` away again before exit handlers and other threads have finished."""
    kind = SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader
    loader = kind("__main__", path)
    namespace.update(__file__=path, __cached__=None, __loader__=loader)
    if kind is SourceFileLoader:  # Its `get_code` would write a .pyc file.
        exec(compile(loader.get_data(path), path, "exec"), namespace)
    else:
        exec(loader.get_code("__main__"), namespace)  # type: ignore[arg-type]


def _run(args: list[str]) -> None:
    main = sys.modules["__main__"] = types.ModuleType("__main__")  # The program gets a namespace of its own.
    vars(main).update(__builtins__=builtins, __loader__=BuiltinImporter)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    target, path = args[0], os.path.join(os.getcwd(), args[0])
    sys.argv = [target, *args[2:]] if target in ("-m", "-c") else args
    if target == "-m":
        runpy._run_module_as_main(args[1])  # type: ignore[attr-defined]
        return
    is_text = target in ("-c", "-")
    if not is_text and pkgutil.get_importer(path) is not None:  # A folder or a zip file.
        sys.path[: not sys.flags.safe_path] = [path]
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    if not sys.flags.safe_path:
        sys.path[0] = "" if is_text else os.path.dirname(os.path.realpath(target))
    if is_text:
        text, name = (args[1], "<string>") if target == "-c" else (sys.stdin.buffer.read(), "<stdin>")
        exec(compile(text, name, "exec"), vars(main))
    else:
        _run_file(path, vars(main))


def _switch(option: str) -> None:
    switch = importlib.import_module("mini_jax.compat._switch")
    try:
        if option == "--enable":
            switch.enable()
        elif option == "--disable":
            switch.disable()
    except OSError as error:
        folder = os.path.dirname(error.filename or "") or sys.prefix
        sys.exit(
            f"python -m mini_jax {option}: cannot write to {folder}: {error.strerror}.\n"
            "If the environment is read-only, ask its owner or use a virtual environment of your own. "
            "`python -m mini_jax SCRIPT` gives one program the alias, and MINI_JAX_ALIAS=0 the real jax."
        )
    print(switch.status())


def _main(args: list[str]) -> None:
    if args in (["--enable"], ["--disable"], ["--status"]):
        _switch(args[0])
        return
    if args[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return
    if not args or (args[0].startswith("-") and args[0] != "-" and (args[0] not in ("-m", "-c") or len(args) < 2)):
        print(_USAGE, file=sys.stderr)
        sys.exit(2)
    if not args[0].startswith("-") and not os.path.exists(args[0]):
        print(f"python -m mini_jax: there is no file {args[0]!r}", file=sys.stderr)
        sys.exit(2)
    compat.install()
    try:
        _run(args)
    except Exception as error:
        entry = error.__traceback__
        while entry is not None and entry.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>", runpy.__file__):
            entry = entry.tb_next
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error.with_traceback(entry), entry
        sys.excepthook(type(error), error, entry)
        sys.exit(1)


if __name__ == "__main__":
    _main(sys.argv[1:])
