import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cipr.core import CiprError
from cipr.pipeline import containers
from cipr.pipeline.containers import read_records

RECORDS = [{"n": n, "text": 'a ]}, "\\ \u2028 é', "list": [[n]]} for n in range(7)]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def parquet(records):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(records), sink, row_group_size=3)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    "data",
    [
        "\n".join(LINES).encode(),
        ("\ufeff\n" + "\r\n\r\n".join(LINES) + "\r\n").encode(),
        json.dumps(RECORDS).encode(),
        ("\ufeff" + json.dumps(RECORDS, indent=2) + "\n").encode(),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
        parquet(RECORDS),
    ],
    ids=["lines", "bom-crlf", "array", "indented-array", "indented-objects", "parquet"],
)
def test_records_can_be_read_from_any_position(tmp_path, data):
    (path := tmp_path / "data").write_bytes(data)
    records = list(read_records(path))
    assert [record.parse() for record in records] == RECORDS
    for index, record in enumerate(records):
        assert record.position.number == index + 1
        assert list(read_records(path, record.position)) == records[index:]


def test_a_bad_element_costs_only_itself(tmp_path):
    (path := tmp_path / "data").write_bytes(b'[{"a": 1},\n{"a": NaN}, null,\n{"a": "\xff"}, "x]", {"a": 2}]')
    first, *bad, last = read_records(path)
    assert (first.parse(), last.parse(), last.position.line, len(bad)) == ({"a": 1}, {"a": 2}, 3, 4)
    for record in bad:
        with pytest.raises(CiprError):
            record.parse()


def test_an_oversized_record_names_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "MAX_RECORD_BYTES", 2**20)
    (path := tmp_path / "data").write_text(json.dumps({"a": "x" * 2**21}) + '\n{"a": 1}')
    huge, small = read_records(path)
    assert small.parse() == {"a": 1}
    with pytest.raises(CiprError, match="limit of 1 MB"):
        huge.parse()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'[{"a": 1}, {"a": ', "never closes"),
        (b'[{"a": 1},', "cut short"),
        (b'[{"a": 1}] [{"a": 2}]', "more text follows"),
        (gzip.compress(b"{}"), "gzip"),
        ("{}".encode("utf-16"), "UTF-16"),
        (parquet(RECORDS)[:-9], "unreadable Parquet"),
        (parquet([{"tools": [{"parameters": {"a": 1}}]}]), "`parameters` is stored as a struct"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_whole_is_an_error(tmp_path, data, message):
    (path := tmp_path / "data").write_bytes(data)
    with pytest.raises(CiprError, match=message):
        list(read_records(path))
