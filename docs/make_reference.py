"""Writes the API reference, one HTML page for each public module, from the docstrings.

python docs/make_reference.py FOLDER
"""

import html
import importlib
import inspect
import pkgutil
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mini_jax

_STYLE = """<meta charset="utf-8"><meta name="color-scheme" content="light dark"><style>
body { font: 15px/1.5 sans-serif; max-width: 56rem; margin: 2rem auto; padding: 0 1rem }
dt { font-family: monospace; margin-top: 1.2rem; overflow-wrap: anywhere } dd > p { white-space: pre-wrap; margin: 0 }
</style>"""


def public_modules(package: types.ModuleType = mini_jax) -> Iterator[types.ModuleType]:
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", ())):
        if not found.name.startswith("_") and found.name != "adapters":
            try:
                module = importlib.import_module(f"{package.__name__}.{found.name}")
            except ImportError:  # It is retired, or needs an extra that is not installed.
                continue
            yield from public_modules(module)


def public_names(owner: Any) -> dict[str, Any]:
    """Returns what a module or class offers, without modules and what it merely imports from other packages."""
    found = {}
    for name in getattr(owner, "__all__", None) or dir(owner):
        value = inspect.getattr_static(owner, name, None) if inspect.isclass(owner) else getattr(owner, name)
        home = getattr(getattr(value, "fget", value), "__module__", None) or ""
        if not name.startswith("_") and home.startswith("mini_jax"):
            found[name] = value
    return found


def _signature(value: Any) -> str:
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return ""
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def _entries(owner: Any) -> str:
    entries = []
    for name, value in sorted(public_names(owner).items()):
        members = _entries(value) if inspect.isclass(value) and inspect.ismodule(owner) else ""
        signature, text = html.escape(_signature(value)), html.escape(inspect.getdoc(value) or "")
        entries.append(f'<dt id="{name}"><b>{name}</b>{signature}</dt><dd><p>{text}</p>{members}</dd>')
    return "<dl>" + "\n".join(entries) + "</dl>"


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)

    def write(name: str, title: str, body: str) -> None:
        page = f"<!doctype html>{_STYLE}<title>{title}</title><h1>{title}</h1>{body}"
        (folder / f"{name}.html").write_text(page, encoding="utf-8")

    links = []
    for module in filter(public_names, public_modules()):
        name, summary = module.__name__, html.escape(inspect.getdoc(module) or "")
        write(name, name, f'<p><a href="index.html">All modules</a></p><p>{summary}</p>{_entries(module)}')
        links.append(f'<dt><a href="{name}.html">{name}</a></dt><dd>{summary.partition(chr(10))[0]}</dd>')
    write("index", "mini_jax API reference", f"<dl>{''.join(links)}</dl>")
    print(f"Wrote {folder / 'index.html'}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
