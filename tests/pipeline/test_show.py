import io
import json
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from cipr.pipeline.inspect.show import _marked, pair_table
from helpers import WEATHER, all_rows, assistant, build_records, call, record, tool, user

WORDS = st.lists(st.sampled_from(["a", "b", "cd", " ", ".", "\n"]), max_size=30).map("".join)


@given(WORDS, WORDS)
def test_the_new_text_is_whole_and_what_is_unmarked_was_there_in_that_order(old, new):
    marked = _marked(old, new).plain
    assert re.sub("[«»]", "", marked) == new
    rest = iter(old)
    assert all(character in rest for character in re.sub("«[^»]*»", "", marked))


@pytest.mark.parametrize(
    ("old", "marked"),
    [
        ("ask f_1, then f_1 or f_2", "ask «g_7», then «g_7» or «g_8»"),
        ("Book a room.", "«Good morning! »Book a room.« Thanks.»"),
        ("Book a large and quiet room now", "Book a room now"),
    ],
)
def test_only_the_changes_are_marked(old, marked):
    assert _marked(old, re.sub("[«»]", "", marked)).plain == marked


def test_a_long_result_and_many_tools_are_shown_in_linear_time(tmp_path):
    """Comparing each word with every other would take minutes."""
    result = {"role": "tool", "content": json.dumps([{"via": "get_weather"}] * 6000)}
    messages = [user("Go."), assistant(call("get_weather", city="Oslo")), result, assistant(content="Done.")]
    tools = [WEATHER, *(tool(f"other_{n}") for n in range(300))]
    (row,) = all_rows(build_records(tmp_path, [record(messages=messages, tools=tools)]))
    start, page = time.process_time(), io.StringIO()
    Console(file=page, width=120).print(pair_table(row))
    assert time.process_time() - start < 15 and page.getvalue().count('"«function_') == 6000
