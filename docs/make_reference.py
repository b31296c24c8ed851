"""Write reference.md from the docstrings of the public names."""

import inspect
import re
from pathlib import Path

import rlspi

MODULES = (rlspi, rlspi.plants, rlspi.rigs, rlspi.paper, rlspi.experiments, rlspi.finite)


def signature(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except TypeError, ValueError:
        return "(...)"
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return str(inspect.Signature(bare))


def prose(thing):
    """The docstring, with its indented entries as a list."""
    text = re.sub(r"\n {8}", " ", inspect.getdoc(thing) or "")
    return re.sub(r"\n {4}(\S+):", r"\n- `\1`:", text).replace(":\n- ", ":\n\n- ")


def members(cls):
    shared = cls is rlspi.ClassicRLSPI
    for name in sorted(name for name in dir(cls) if not name.startswith("_")):
        member = getattr(cls, name)
        if shared or not (inspect.isroutine(member) or inspect.isdatadescriptor(member)):
            continue
        if text := prose(member):
            call = signature(member) if callable(member) else ""
            yield f"#### `{cls.__name__}.{name}{call}`\n\n{text}"


def reference():
    parts = [
        "# API reference\n\n`python docs/make_reference.py` writes this page from the docstrings."
    ]
    for module in MODULES:
        parts.append(f"## `{module.__name__}`")
        own = [
            n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        for name in getattr(module, "__all__", [name for name in own if name[0] != "_"]):
            thing = getattr(module, name)
            if inspect.ismodule(thing):
                continue
            is_class = inspect.isclass(thing)
            is_error = is_class and issubclass(thing, Exception | Warning)
            call = "" if is_error else signature(thing.__init__ if is_class else thing)
            parts.append(f"### `{name}{call}`\n\n{prose(thing)}")
            parts += members(thing) if is_class and not is_error else []
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference(), encoding="utf-8")
