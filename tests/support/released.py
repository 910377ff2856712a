"""The public interface as data. Run this file to record a release's."""

import argparse
import contextlib
import importlib
import inspect
import io
import json
import re

from lowprec import cli

MODULES = ("lowprec", "lowprec.compat", "lowprec.torch")
COMMANDS = ("compare", "convert", "inspect", "info")


def parameters_of(function):
    """Each parameter's name, kind and default. Anything that cannot be called has none."""
    if not callable(function):
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def flags_of(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
    usage = text.getvalue().partition("\n\n")[0]
    choices = [word for group in re.findall(r"\{(.*?)\}", usage) for word in group.split(",")]
    return sorted({*re.findall(r"--[a-z-]+", usage), *choices})


def interface():
    names = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            names[f"{module.__name__}:{name}"] = parameters_of(value)
            own = [kind for kind in getattr(value, "__mro__", ()) if "lowprec" in kind.__module__]
            for member in sorted({member for kind in own for member in vars(kind)}):
                if not member.startswith("_"):
                    found = getattr(value, member, None)
                    names[f"{module.__name__}:{name}.{member}"] = parameters_of(found)
    return names | {f"lowprec {command}": flags_of(command) for command in COMMANDS}


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in interface().items())
    print("{\n" + ",\n".join(lines) + "\n}")
