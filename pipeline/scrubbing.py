"""Taking the builder's folders and credentials out of what describes a dataset."""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import msgspec

from ..core.jsontext import Json
from ..support.console import REMOVED, without_credentials
from ..transforms.sensitive import NOUNS, Unescaped
from .store import BuildInfo

_ROOT = r"(?:~[\w.-]*|\.\.|\$\{?HOME\}?|[A-Za-z]:)[/\\]|\\\\(?=\w[\w.-]+\\)"
_PUBLIC = r"(?!hf://datasets/|cache://)"
_URL = r"[A-Za-z][\w+.-]{0,30}://"
_PLACE = re.compile(rf"/|~[\w.-]*$|{_ROOT}|{_PUBLIC}(?:\w+::)*{_URL}|\S*[/\\]\.\.[/\\]")
# In prose and code, where one slash is too little to tell a path by, and links to the web are wanted.
_START = rf"(?:/(?=[\w.-]++/)|{_ROOT}|{_PUBLIC}(?!https?:){_URL})"
_REST = r"""[^\s"'`,;()<>]"""
_PLACE_IN_TEXT = re.compile(
    rf"""(?<=["'`]){_START}[^"'`\n]{{1,400}}+(?=["'`])|(?<![\w./\\:>~*)\]}}-]){_START}{_REST}++"""
)
_SLASH = re.compile(r"[/\\]")
_ABOVE_OWNERS = re.compile(r"(?:[/\\](?:home|Users)|:/)$")  # what follows is a user's name, or a host's
_SECRET = r"(?:token|secret|password|passwd|credentials?|authorization|cookie|(?:api|access|secret)[_-]?key)"
_SECRET_NAME = re.compile(rf"{_SECRET}$", re.IGNORECASE)
_CREDENTIAL = re.compile(
    rf"""(?<=://)[^\s/"']{{1,400}}(?=@)
    | (?<=[?&])([\w-]{{0,30}}(?:sig|signature|key|auth|{_SECRET})=)[^\s&"']++
    | ({_SECRET}["'\]]{{0,2}}(?::[ ]?str)?[ ]{{0,8}}[:=][ ]{{0,8}}["'])[^"'\n]++(?=["'])  # in code""",
    re.IGNORECASE | re.VERBOSE,
)
_PROSE = ("citation", "license")


def redact_keys(code: str) -> str:
    """For the dataset's own folder, where paths may stand but no credential."""
    return Scrubber().without(code, ("key",))


def settings_without_credentials(setting: Any, name: str = "", is_own: bool = False) -> Any:
    """Likewise. They stand in the places that a manifest reads, and in the options of the user's own code."""
    is_secret = is_own and _SECRET_NAME.search(name)
    if isinstance(setting, dict):
        return {
            key: settings_without_credentials(value, name if is_secret else key, is_own or ":" in key)
            for key, value in setting.items()
        }
    if isinstance(setting, list):
        return [settings_without_credentials(item, name, is_own) for item in setting]
    if is_secret and type(setting) in (str, int):
        return REMOVED
    if isinstance(setting, str) and (is_own or name in ("path", "tools", "donors", "where")):
        return redact_keys(without_credentials(setting)) if is_own else without_credentials(setting)
    return setting


class Scrubber:
    """A folder gets the same number wherever it is named, and its files keep their names."""

    def __init__(self) -> None:
        self.folders: dict[str, str] = {}
        self.removed = 0
        self._folder_names: set[str] = set()

    def info(self, info: BuildInfo) -> BuildInfo:
        """The shards stay as they are, and so does the dataset's hash."""
        self._folder_names.update(name for file in info.inputs for name in _SLASH.split(file.path)[:-1])
        return msgspec.structs.replace(
            info,
            keys=None,  # they are hashes of what is scrubbed, and serve only a rebuild
            manifest=self._settings(info.manifest),
            inputs=[msgspec.convert(self._settings(msgspec.to_builtins(i)), type(i)) for i in info.inputs],
            skipped_files={self._place(path): self.quoted(why) for path, why in info.skipped_files.items()},
            code={self._place(path): self.text(code) for path, code in info.code.items()},
            counts=msgspec.structs.replace(
                info.counts,
                reject_reasons=self._tally(info.counts.reject_reasons),
                notes=self._tally(info.counts.notes),
            ),
        )

    def reject(self, reject: Json) -> Json:
        def scrubbed(key: str, value: Any) -> Any:
            return self.quoted(value) if key == "reason" and isinstance(value, str) else self._settings(value)

        return {key: scrubbed(key, value) for key, value in reject.items()}

    def quoted(self, message: str) -> str:
        """A message or a setting, such as `where`, may quote a record that `redact` never saw."""
        return self.text(message, NOUNS)

    def text(self, text: str, kinds: Collection[str] = ("key",)) -> str:
        for folder in sorted((f for f in self.folders if " " in f and f in text), key=len, reverse=True):
            # No general pattern can tell where a name with a space ends.
            text = re.sub(rf"{re.escape(folder)}{_REST}*", lambda match: self._shortened(match[0]), text)
        return self.without(_PLACE_IN_TEXT.sub(lambda match: self._shortened(match[0]), text), kinds)

    def without(self, text: str, kinds: Collection[str]) -> str:
        """Credentials go, and what `redact` would find of these `kinds`."""
        text = _CREDENTIAL.sub(lambda match: self._removal(match[0], match[1] or match[2] or ""), text)
        view = Unescaped(text)
        found = (each for each in view.find() if each.kind in kinds)
        return view.replaced(each._replace(value=self._removal(each.value)) for each in found)

    def _removal(self, text: str, kept: str = "") -> str:
        if text != kept + REMOVED:
            self.removed += 1
        return kept + REMOVED

    def _settings(self, value: Any, name: str = "") -> Any:
        """All that lies below a secret's name is secret, as in `credentials: {user: …, pin: …}`."""
        is_secret = _SECRET_NAME.search(name)
        if isinstance(value, dict):
            return {self._place(k): self._settings(v, name if is_secret else k) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._settings(child, name) for child in value]
        if is_secret and type(value) in (str, int):
            return self._removal(str(value))
        if not isinstance(value, str):
            return value
        return self.text(value) if name in _PROSE else self._place(value)

    def _tally(self, counts: dict[str, int]) -> dict[str, int]:
        merged: Counter[str] = Counter()
        for message, count in counts.items():
            merged[self.quoted(message)] += count
        return dict(merged)

    def _place(self, text: str) -> str:
        """A path within the manifest's own folder tells nothing of the machine, and stays."""
        return self.quoted(self._shortened(text) if _PLACE.match(text) else text)

    def _shortened(self, place: str) -> str:
        place = place.partition("?")[0] if "://" in place else place
        name = _SLASH.split(place)[-1]
        folder = place.removesuffix(name)[:-1]
        is_file = "." in name and name not in self._folder_names and not _ABOVE_OWNERS.search(folder)
        if not is_file or name == place:
            folder, name = place.rstrip("/"), ""
        label = self.folders.setdefault(folder, f"<folder-{len(self.folders) + 1}>")
        return f"{label}/{name}"
