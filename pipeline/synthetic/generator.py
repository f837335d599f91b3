"""Numbered samples: a request, the tools on offer and the reference turn."""

import itertools
import random
from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from ...core.errors import CiprError
from ...core.jsontext import Json
from ...core.protocols.chat_completions import write_messages, write_tools
from ...core.records import Message, Tool

Share = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=1)]


class Synthetic(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    samples: Annotated[Count, Meta(description="How many to make.")] = 1000
    domains: Annotated[tuple[str, ...], Meta(description="The built-in ones to use, if not all.")] = ()
    parallel: Annotated[Share, Meta(description="The share with two calls.")] = 0.15
    no_call: Annotated[Share, Meta(description="The share that no offered tool fits.")] = 0.15
    min_tools: Annotated[Count, Meta(description="The fewest tools to offer, where that many fit.")] = 2
    max_tools: Annotated[Count, Meta(description="The most tools to offer.")] = 4


class Generator:
    """Every tool of a sample is from the sample's own `domain`, so a held-out domain stays unseen."""

    def __init__(self, options: Synthetic, catalog: Sequence[Tool] | None, seed: int) -> None:
        from .domains import CatalogDomain, Domain, builtin_domains  # slow, for faker and jsonschema

        _check(options, catalog)
        self._options, self._seed = options, seed
        self.notes: dict[str, int] = {}
        self._domains: Sequence[Domain]
        if catalog is None:
            self._domains = builtin_domains(options.domains)
        else:
            domain = CatalogDomain(catalog)
            self._domains, self.notes = [domain], domain.notes
            if options.parallel and len(domain.two_calls(random.Random(0)).calls) < 2:
                raise CiprError("the catalog has no two calls that go together: set `parallel: 0`")
        size, name = min((len(each.tools), each.name) for each in self._domains)
        if options.min_tools > max(size, 2):  # the default must not refuse a catalog of one tool
            raise CiprError(
                f"`min_tools` is {options.min_tools}, but a sample's tools come from one domain, "
                f"and {name!r} has {size}"
            )

    def record(self, number: int) -> Json:
        """An OpenAI chat record, which depends only on the options, catalog, seed and number."""
        options, domain = self._options, self._domains[number % len(self._domains)]
        rng = random.Random(f"{self._seed}/{domain.name}/{number}")
        draw, size = rng.random(), rng.randint(options.min_tools, options.max_tools)
        if draw < options.no_call:
            request, text, others = domain.unmet(rng)
            reply, tools = Message("assistant", text), []
        else:
            task = domain.two_calls(rng) if draw >= 1 - options.parallel else domain.task(rng)
            calls = tuple(call.replace(id=f"call{n:05d}") for n, call in enumerate(task.calls, 1))
            request, reply = task.request, Message("assistant", calls=calls)
            others = domain.bystanders(task, rng)
            tools = [domain.tools[name] for name in dict.fromkeys(call.name for call in calls)]
        tools += itertools.islice(others, max(size - len(tools), 0))
        rng.shuffle(tools)
        return {
            "messages": write_messages([Message("user", request), reply]),
            "tools": write_tools(tools),
            "domain": domain.name,
            "kind": ("no_call", "single", "parallel")[len(reply.calls)],
        }


def _check(options: Synthetic, catalog: Sequence[Tool] | None) -> None:
    if options.parallel + options.no_call > 1 + 1e-9:
        raise CiprError("`parallel` and `no_call` are shares of the samples, and add up to more than 1")
    if options.min_tools > options.max_tools:
        raise CiprError(f"`min_tools` is {options.min_tools}, but `max_tools` is only {options.max_tools}")
    if options.parallel and options.max_tools < 2:
        raise CiprError("parallel samples may call two tools: raise `max_tools`, or set `parallel: 0`")
    if options.domains and catalog is not None:
        raise CiprError("`domains` chooses among the built-in tools: give either it or `tools`")
