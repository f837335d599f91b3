"""From a raw record to a sample, with its imperfections noted."""

import contextlib
from pathlib import PurePath

from ...core.conformance import call_violations
from ...core.errors import CiprError, explain
from ...core.jsontext import NOT_FINITE, Json
from ...core.linking import as_sent, link_calls
from ...core.records import Record, Sample, Tool
from ..manifest import Source
from .containers import RawRecord
from .fields import fields_of
from .formats import FORMATS, SourceFile
from .formats.credentials import without_credentials
from .formats.leftovers import check_leftovers
from .formats.padding import unpadded, without_null_schemas
from .formats.references import with_sound_references
from .formats.usual import read_usual
from .formats.written import read_written


class ReaderFailed(CiprError):
    """A fault of a reader's code, not of the record."""


class FileReader(Record, frozen=True):
    """How the records of one file are read."""

    source: int  # among the manifest's
    shown: str  # the path as the manifest would write it
    name: str
    format: str  # of most of its records
    split: str | None
    catalog: tuple[Tool, ...]
    file: SourceFile = SourceFile(PurePath())
    padded: frozenset[str] = frozenset()

    def sample(self, raw: RawRecord, source: Source) -> Sample:
        """The record up to its last reference turn. Raises `CiprError` if it is to be rejected."""
        if (finite := raw.finite()) is raw:
            return self._sample(raw, source)
        # A NaN may become null only where no other value would change what is trained on.
        sample = self._sample(finite, source)
        with contextlib.suppress(CiprError):
            if self._sample(raw.finite(b"0.5"), source).replace(meta=sample.meta) == sample:
                return sample.noting("a NaN or Infinity outside the conversation made null")
        raise CiprError(f"invalid JSON: {NOT_FINITE}")

    def _sample(self, raw: RawRecord, source: Source) -> Sample:
        sample = read_usual(raw.data) if self.format == "openai" and not source.columns else None
        sample, padded = (
            (sample, self.padded) if sample else self._unusual(fields_of(raw, source.columns), source)
        )
        if self.format != "cipr":  # whose `meta` tells of the turns as they were first read
            check_leftovers(sample)
        sample = read_written(sample, () if source.synthetic else self.catalog)
        if padded:
            sample = unpadded(sample, padded)
        sample = without_credentials(with_sound_references(sample))
        return sample.noting(*_imperfections(sample))

    def _unusual(self, record: Json, source: Source) -> tuple[Sample, frozenset[str]]:
        """With the parts that are padded. In JSON, only a null in place of a schema gives that away."""
        try:
            return self._converted(record, source), self.padded
        except CiprError:
            if (repaired := without_null_schemas(record)) == record:
                raise
        return self._converted(repaired, source), frozenset({"schemas", "arguments"})

    def _converted(self, record: Json, source: Source) -> Sample:
        reader = source.format or FORMATS[detect(record) or self.format]
        if type(reader).__module__.startswith(f"{__package__}."):
            return reader.convert(record, self.file)
        try:
            sample = reader.convert(record, self.file)
            if not isinstance(sample, Sample):
                raise TypeError(f"convert returned {type(sample).__name__}: use cipr.core.read_sample")
            return link_calls(as_sent(sample).replace(answers=sample.answers, notes=sample.notes))
        except CiprError:
            raise
        except Exception as error:
            raise ReaderFailed(f"format {self.format}: {explain(error)}") from error


def detect(record: Json) -> str | None:
    """Each record is asked, since one log may mix providers."""
    return next((name for name, reader in FORMATS.items() if reader.recognises(record)), None)


def _imperfections(sample: Sample) -> set[str]:
    """The tools still stand in the source's order, so a call's target is its tool's index."""
    found = set()
    if len({tool.name for tool in sample.tools}) < len(sample.tools):
        found.add("two tools share a name")
    made: set[str | None] = set()
    for message in sample.messages:
        if message.role == "tool" and message.call_id not in made:
            found.add("a result that answers no call")
        for call in message.calls:
            made.add(call.id)
            if call.target is None:
                found.add("a call to an undeclared tool")
            else:
                for fault in call_violations(call.arguments, sample.tools[call.target].parameters):
                    found.add(f"a call with {fault}")
    return found
