"""HTML pages that need no other file, load nothing, and show data as text."""

import base64
import hashlib
from collections.abc import Callable, Iterator, Mapping
from importlib import resources
from typing import Any

import jinja2

from ..core.jsontext import Json, spaced
from ..core.records import ArgumentPath, Message, Tool
from ..core.schema import to_pointer, type_names, walk

_LONGEST_TEXT = 2000


def render_page(package: str, filters: Mapping[str, Callable[..., str]], /, **values: Any) -> str:
    """Fill in `page/report.html` of a package, with the `report.css` and any `report.js` beside it."""
    files = {
        file.name: file.read_text("utf-8")
        for owner in (__package__, package)
        for file in (resources.files(owner) / "page").iterdir()
        if file.name.endswith((".html", ".css", ".js"))
    }
    environment = jinja2.Environment(
        loader=jinja2.DictLoader(files),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"shortened": _shortened, **filters}
    script = files.get("report.js", "")
    return environment.get_template("report.html").render(
        style=files["base.css"] + files["report.css"],
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **values,
    )


def tool_text(tool: Tool) -> tuple[str, str, str]:
    """Its name, its description, and a line for each argument."""

    def arguments() -> Iterator[str]:
        by_path: dict[ArgumentPath, list[Json]] = {}  # an array's items and a union's branches share theirs
        for node, path in walk(tool.parameters):
            if path:
                by_path.setdefault(path, []).append(node)
        for path, nodes in by_path.items():
            kinds = type_names(nodes[0]) or dict.fromkeys(kind for node in nodes for kind in type_names(node))
            description = next((node["description"] for node in nodes if "description" in node), "")
            if description or len(path) == 1:
                yield f"{to_pointer(path)[1:]} ({' | '.join(kinds) or 'any'}) {description}"

    return tool.name, tool.description, "\n".join(arguments())


def message_text(message: Message) -> str:
    calls = (f"{call.name}({spaced(call.arguments)})" for call in message.calls)
    return "\n".join(filter(None, (message.content, *calls)))


def turn_text(message: Message) -> str:
    """With its reasoning, and a word for a reference that is empty."""
    thought = f"(thinks) {message.reasoning}\n" if message.reasoning else ""
    return thought + (message_text(message) or ("(no call)" if message.is_reference else ""))


def _shortened(text: str) -> str:
    hidden = len(text) - _LONGEST_TEXT
    return f"{text[:_LONGEST_TEXT]} … ({hidden:,} more characters)" if hidden > 0 else text
