"""What every format does."""

from abc import ABC, abstractmethod
from pathlib import Path

from ...core.conformance import violations
from ...core.errors import CiprError
from ...core.jsontext import Json
from ...core.records import Sample


class Format(ABC):
    """Reads the records of one file."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @staticmethod
    @abstractmethod
    def recognises(record: Json) -> bool: ...

    @abstractmethod
    def convert(self, record: Json) -> Sample:
        """Raises `CiprError` for a record that cannot be used."""

    def companions(self) -> list[Path]:
        """The other files that this one needs."""
        return []

    def read(self, record: Json) -> Sample:
        """The record up to its last reference turn, with its imperfections noted."""
        sample = self.convert(record)
        references = sample.reference_indices()
        if not references:
            raise CiprError("no assistant turn to learn from")
        if references[-1] + 1 < len(sample.messages):
            sample = sample.replace(messages=sample.messages[: references[-1] + 1])
            sample = sample.noting("messages after the last reference turn trimmed")
        return sample.noting(*_imperfections(sample))


def _imperfections(sample: Sample) -> set[str]:
    targets, found = sample.targets(), set()
    if len({tool.name for tool in sample.tools}) < len(sample.tools):
        found.add("two tools share a name")
    for call in sample.calls():
        if call.target is None:
            found.add("a call to an undeclared tool")
        else:
            faults = violations(call.arguments, targets[call.target].parameters)
            found |= {f"a call with {fault}" for fault in faults}
    return found
