"""Runs a program with `import jax` meaning mini_jax."""

import os
import runpy
import sys
import types

from mini_jax import compat

_USAGE = """usage: python -m mini_jax SCRIPT [ARGS...]
       python -m mini_jax -m MODULE [ARGS...]
       python -m mini_jax -c CODE [ARGS...]

Runs the program as Python would, with `import jax` meaning mini_jax."""


def _run(args: list[str]) -> None:
    target = args[0]
    if target == "-m":
        sys.argv = args[1:]
        runpy._run_module_as_main(args[1])  # type: ignore[attr-defined]
    elif target == "-c":
        sys.argv = ["-c", *args[2:]]
        exec(compile(args[1], "<string>", "exec"), vars(sys.modules["__main__"]))
    else:
        sys.argv = args
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(target))
        runpy.run_path(target, run_name="__main__")


def _main(args: list[str]) -> None:
    if args[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return
    if not args or (args[0].startswith("-") and (args[0] not in ("-m", "-c") or len(args) < 2)):
        print(_USAGE, file=sys.stderr)
        sys.exit(2)
    if not args[0].startswith("-") and not os.path.exists(args[0]):
        print(f"python -m mini_jax: there is no file {args[0]!r}", file=sys.stderr)
        sys.exit(2)
    compat.install()
    sys.modules["__main__"] = types.ModuleType("__main__")  # The program gets a namespace of its own.
    try:
        _run(args)
    except Exception as error:
        entry = error.__traceback__
        while entry is not None and entry.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>", runpy.__file__):
            entry = entry.tb_next
        sys.excepthook(type(error), error.with_traceback(entry), entry)
        sys.exit(1)


if __name__ == "__main__":
    _main(sys.argv[1:])
