"""TRL's conversational format, for `SFTTrainer`.

Messages must have the Json feature of `datasets`, whose decoder multiplies a number's digits by an inexact
power of ten, so that 0.3 comes back as 0.30000000000000004. We write such a number as 30e-2 instead: the
same to every JSON reader, and one for which the product is right.
"""

import math
from decimal import Decimal
from typing import Any

import msgspec
import pyarrow as pa

from ...core.jsontext import Json, dumps
from ...core.protocols.chat_completions import write_messages, write_tools
from .base import Example, NotExportable, Unweighted

_LIMIT = 2**63  # of the integer in which the decoder gathers digits
_INEXACT = "a number that `datasets` cannot read back exactly"


class Trl(Unweighted):
    schema = pa.schema([("id", pa.string()), ("messages", pa.list_(pa.json_())), ("tools", pa.string())])

    def convert(self, example: Example, notes: set[str]) -> dict[str, Json]:
        messages = self.imitated(example.sample, notes)
        written = write_messages(message.replace(weight=1) for message in messages)
        record = {
            "id": example.id,
            "messages": [dumps(_respelled(message)) for message in written],
            "tools": dumps(write_tools(example.sample.tools)),
        }
        return {f"{example.split}.parquet": record}


def _respelled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _respelled(child) for key, child in value.items()}
    if isinstance(value, list):
        return list(map(_respelled, value))
    if isinstance(value, int) and abs(value) >= _LIMIT:
        raise NotExportable(_INEXACT)
    return msgspec.Raw(_spelling(value)) if isinstance(value, float) and value else value


def _spelling(number: float) -> str:
    shortest = Decimal(repr(abs(number)))
    for exponent in range(int(shortest.as_tuple().exponent), shortest.adjusted() - 19, -1):
        digits = int(shortest.scaleb(-exponent))
        # Beyond a float's precision, the neighbouring digits spell the same number.
        slack = int(Decimal(math.ulp(number)).scaleb(-exponent) / 2)
        for each in (digits, digits - slack, digits + slack):
            text = f"{each}e{exponent}"
            if each < _LIMIT and each * 10.0**exponent == float(text) == abs(number):
                return text if number > 0 else f"-{text}"
    raise NotExportable(_INEXACT)
