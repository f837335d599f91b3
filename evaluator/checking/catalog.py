"""A check's samples, made for a catalog."""

import io
import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ...core.errors import CiprError
from ...core.jsontext import Json
from ...core.protocols.chat_completions import write_tools
from ...pipeline.readers.inputs import load_catalog
from ...pipeline.summary import count_lines
from ...support.console import counted, logger
from ...support.scheduler import Scheduler
from ...support.storage import write_json
from ..clients import Job
from ..cost import Spending
from ..settings import Check
from ..store import WRITTEN, ResponseCache
from ..writer import WRITER, helper_client
from .sampling import ASKED, as_source, even_shares, sample_size, warn_untested
from .tasks import Task, WrittenTasks, as_sample, most_prompts, template_tasks, write_tasks


class FromCatalog:
    def __init__(self, settings: Check) -> None:
        self._settings, self._catalog = settings, load_catalog(settings.data, Path())
        self.tools = {tool.name: tool for tool in self._catalog}
        self._file = Path(settings.requests or Path(settings.out) / WRITTEN)
        if settings.requests and not (settings.writer or self._file.is_file()):
            raise CiprError(f"{self._file}: no such file. Add --writer to have it written")
        stored = WrittenTasks.read(self._file) if settings.writer or settings.requests else WrittenTasks()
        self._written = stored.fitting(self._catalog)
        if unfit := len(stored.requests) - len(self._written.requests):
            logger.warning(
                f"{self._file}: left out {counted(unfit, 'request')} that no longer pass validation"
            )

        self._shares = even_shares(self.tools, sample_size(settings, len(self.tools), self.tools))
        missing = self._shares - Counter(self._written.asked)
        self.to_write = missing if settings.writer else Counter()
        self._client = helper_client(settings, WRITER, settings.writer) if settings.writer else None
        warn_untested(self.tools.keys() - self._shares.keys(), "raise --limit or --max-requests")

    def sources(self) -> list[Json]:
        tasks = [
            task
            for name, count in self._shares.items()
            for task in itertools.islice(self._tasks(name), count)
        ]
        if not tasks:
            raise CiprError(
                f"no request could be made for the tools of {self._settings.data}: try a --writer"
            )
        unmet = self._shares.keys() - {task.tool for task in tasks}
        warn_untested(unmet, "they are deprecated, or too intricate for templates")
        samples = (as_sample(task, ()) for task in tasks)
        return [as_source(ASKED, samples) | {"tools": write_tools(self._catalog)}]

    def _tasks(self, name: str) -> Iterator[Task]:
        """Templates make up for what the writer failed at. Until it has tried, the size alone matters."""
        yield from self._written.of(tool := self.tools[name])
        yield from (Task(name, f"{n} {name} {tool.description[:80]}", {}) for n in range(self.to_write[name]))
        yield from template_tasks(tool)

    def write(self, spending: Spending) -> None:
        written, rejected, before = self._written, Counter[str](), len(self._written.requests)

        def job(name: str, count: int) -> Job[None]:
            tool, own = self.tools[name], Counter[str]()
            tasks = yield from write_tasks(tool, count, written.of(tool), own, str(self._settings.writer))
            rejected.update(own)
            written.requests += tasks
            written.asked[name], written.rejected = self._shares[name], dict(Counter(written.rejected) + own)
            write_json(self._file, written)

        assert self._client
        self._file.parent.mkdir(parents=True, exist_ok=True)
        cache, jobs = ResponseCache(io.BytesIO()), itertools.starmap(job, self.to_write.items())
        most = sum(map(most_prompts, self.to_write.values()))
        try:
            Scheduler({WRITER: self._client}, cache, budget=spending).run("Writing", jobs, most, "requests")
        finally:
            spending.tokens += cache.tokens
        kept, wanted = len(written.requests) - before, self.to_write.total()
        logger.info(f"The writer gave {kept:,} of {counted(wanted, 'request')}, which are in {self._file}.")
        for line in count_lines("Rejected:", dict(rejected.most_common())):
            logger.info(line)
        if kept < wanted:
            logger.warning(f"templates stand in for {counted(wanted - kept, 'request')}")
        self.to_write.clear()
