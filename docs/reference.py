"""Write reference.md, which griffe2md renders from the docstrings. `make reference` runs this."""

import re
import sys
from pathlib import Path

import griffe
import griffe2md

MODULES = ["", ".fused", ".torch", ".torch.hf", ".jax", ".checkpoints", ".compat"]
CONFIG = {
    "filters": ["!^_", "^__[gs]etitem__$", "!^to_dict$"],
    "show_if_no_docstring": False,
    "inherited_members": False,
    "show_bases": False,
    "show_submodules": False,
    "summary": False,
    "line_length": sys.maxsize,  # Or the output would depend on whether Black is installed.
}


class ForUsers(griffe.Extension):
    """Keeps private names out of signatures: no annotations, and defaults by their values."""

    def on_function(self, *, func: griffe.Function, **_: object) -> None:
        func.parameters = griffe.Parameters(*(p for p in func.parameters if p.name[0] != "_"))
        for parameter in func.parameters:
            parameter.annotation = None
            path = getattr(parameter.default, "canonical_path", "")
            if path.startswith("lowprec.") and path.rpartition(".")[2].isupper():
                value = getattr(func.modules_collection[path], "value", parameter.default)
                # A call, as in `_Default("fp8")`, only marks its argument.
                parameter.default = (getattr(value, "arguments", None) or [value])[0]


def render() -> str:
    package = griffe.load(
        "lowprec",
        search_paths=[Path(__file__).resolve().parents[1]],
        extensions=griffe.load_extensions(ForUsers),
        docstring_parser="google",
        docstring_options={"warnings": False},
        resolve_aliases=True,
    )
    modules = [package.modules_collection[f"lowprec{name}"] for name in MODULES]
    links = ", ".join(f"[`{each.path}`](#{each.path.replace('.', '')})" for each in modules)
    text = "".join(griffe2md.render_object_docs(each, CONFIG) for each in modules)
    # Signatures become plain lines, which wrap. An attribute's adds nothing to its heading.
    text = re.sub(r"```python\n\w+(: .*)?\n+```", "", text)
    text = re.sub(r"```python\n(.*)\n+```", r"`\1`", text)
    head = "# Reference\n\n`make reference` generates this page from the docstrings."
    return re.sub(r"\n{3,}", "\n\n", f"{head} It covers {links}.\n\n{text}").rstrip() + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(render(), encoding="utf-8", newline="\n")
