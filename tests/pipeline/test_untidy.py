"""Files as Python and spreadsheets write them."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cipr.core import CiprError
from cipr.pipeline import build
from cipr.pipeline.readers.containers import RawRecord
from helpers import all_rows, assistant, call, read_jsonl, record, user

ROW = 'r7,Ring me.,"[{""name"": ""ring""}]","[{""name"": ""ring"", ""arguments"": {}}]",Be brief.\n'


def built(tmp_path, text, **source):
    (tmp_path / "in").write_text(text)
    return build({"sources": [{"path": str(tmp_path / "in")} | source], "max_rejects": 1}, tmp_path / "out")


@pytest.mark.parametrize("layout", ["lines", "array", "wrapped"])
def test_a_nan_is_made_null_in_meta_and_refused_in_the_conversation(tmp_path, layout):
    records = [
        record('Is "NaN" or Infinity a city?', cost=math.nan, usage={"logprobs": [-math.inf, 0.25]}, keep=1),
        record(messages=[user("Go."), assistant(call("get_weather", city=math.nan))], keep=1),
        record(cost=math.inf, keep=0),
    ]
    texts = {"lines": "\n".join(map(json.dumps, records)), "array": json.dumps(records)}
    dataset = built(tmp_path, texts.get(layout) or json.dumps({"rows": records}), where="keep = 1")
    (row,) = all_rows(dataset)
    assert json.loads(row["meta"]) == {"cost": None, "usage": {"logprobs": [None, 0.25]}, "keep": 1}
    assert json.loads(row["messages"])[0]["content"] == 'Is "NaN" or Infinity a city?'
    assert dataset.info.counts.notes == {"a NaN or Infinity outside the conversation made null": 1}
    (reject,) = read_jsonl(dataset.folder / "rejects.jsonl")
    assert reject["record"] == 2 and "NaN" in reject["reason"]


@given(st.recursive(st.floats() | st.sampled_from(["NaN", '"', "\\", '\\"-Infinity']), st.lists))
def test_only_the_numbers_that_json_lacks_are_replaced(value):
    text = json.dumps(value)
    assert RawRecord(1, 1, text.encode()).finite().parse() == json.loads(text, parse_constant=lambda _: None)


@pytest.mark.parametrize("header", ["Id,Query,Tools,Answers,System", "ID,query,tools,answers,SYSTEM"])
def test_a_header_may_have_capitals(tmp_path, header):
    (row,) = all_rows(built(tmp_path, f"{header}\n{ROW}"))
    assert (row["source_id"], json.loads(row["messages"])[0]["content"]) == ("r7", "Be brief.")


@pytest.mark.parametrize(
    "above", ["Calls in May,,,,\n\n", "# owner: support\n# rows: 1\n", "Export\nSite;Leeds\n"]
)
@pytest.mark.parametrize("columns", [{}, {"query": "Ask", "answers": "Do"}])
def test_rows_above_the_header_are_named_as_the_cause(tmp_path, above, columns):
    header = "Key,Ask,Kit,Do,Tone" if columns else "id,query,tools,answers,system"
    with pytest.raises(CiprError, match="header seems to be on line 3"):
        built(tmp_path, f"{above}{header}\n{ROW}", columns=columns)
