"""The switch: two files in an environment's site-packages that give the alias to every Python there."""

import os
import py_compile
import subprocess
import sys
import sysconfig
from pathlib import Path

from mini_jax.compat._startup import _mini_jax_hook

MODULE = _mini_jax_hook.SWITCH


def _files() -> tuple[Path, Path]:
    """Returns the hook's copy, and the file that makes Python run it."""
    folder = Path(sysconfig.get_path("purelib"))
    return folder / f"{MODULE}.py", folder / f"{MODULE}.pth"


def _write(path: Path, content: bytes) -> None:
    """Writes a file whole or not at all, since other Pythons may be starting."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_bytes(content)
    partial.replace(path)


def _is_installed() -> bool:
    """Whether Python finds mini_jax without the current folder and `PYTHONPATH`."""
    code = "import importlib.util as u; raise SystemExit(not getattr(u.find_spec('mini_jax'), 'origin', None))"
    return not subprocess.run([sys.executable, "-E", "-P", "-c", code], capture_output=True).returncode


def enable() -> None:
    """Makes `import jax` mean mini_jax in each Python that this environment starts from now on."""
    hook, trigger = _files()
    hook.parent.mkdir(parents=True, exist_ok=True)
    _write(hook, Path(_mini_jax_hook.__file__).read_bytes())
    py_compile.compile(str(hook))  # For Pythons that may not write their own bytecode.
    _write(trigger, f"import {MODULE}; {MODULE}.wait_for_jax()\n".encode())


def disable() -> None:
    """Removes what `enable` wrote, and its bytecode."""
    hook, trigger = _files()
    for path in (trigger, hook, *hook.parent.glob(f"__pycache__/{MODULE}.*")):
        if path.exists():  # A read-only file system refuses even to remove what is not there.
            path.unlink()


def status() -> str:
    """Says what `import jax` means in this environment, and why."""
    hook, trigger = _files()
    if trigger.exists():
        lines = [f"Enabled: `import jax` means mini_jax in {sys.prefix}."]
    elif MODULE in sys.modules and (found := sys.modules[MODULE].__file__) != str(hook):
        lines = [f"Enabled: `import jax` means mini_jax in {sys.prefix}, which inherits {found}."]
    else:
        is_passed_on = "_mini_jax_hook" in sys.modules and not _mini_jax_hook.is_turned_off()
        note = "\nThis process has the alias all the same, from its parent." if is_passed_on else ""
        return f"Disabled: {sys.prefix} leaves `import jax` alone.{note}"
    if _mini_jax_hook.is_turned_off():
        lines.append("MINI_JAX_ALIAS turns it off for as long as that variable is set.")
    if not _is_installed():
        lines.append("mini_jax is not installed there, so this holds only where `import mini_jax` works.")
    return "\n".join(lines)
