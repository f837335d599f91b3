import gzip
import json
import random
import resource
import subprocess
import sys

import pyarrow as pa
import pytest

from cipr.core import CiprError
from cipr.pipeline.readers import containers
from cipr.pipeline.readers.containers import read_records
from dialects import lines, table
from helpers import record

RECORDS = [{"n": n, "text": 'a ]}, "\\ \u2028 é\\', "list": [[n]]} for n in range(7)]


def read(tmp_path, data):
    (path := tmp_path / "data").write_bytes(data)
    return list(read_records(path))


@pytest.mark.parametrize("size", [1, 2, 3, 7, 64])
def test_values_are_cut_alike_wherever_a_chunk_ends(tmp_path, monkeypatch, size):
    monkeypatch.setattr(containers, "_CHUNK_BYTES", size)
    rng = random.Random(size)
    records = [{"a": "".join(rng.choices('\\"[]{},\n x', k=12)), "b": [{}, [n]]} for n in range(40)]
    for text in (
        json.dumps(records),
        "\n " + json.dumps(records, indent=1),
        ",\n".join(json.dumps(r, indent=1) for r in records),
    ):
        found = read(tmp_path, text.encode())
        assert [each.parse() for each in found] == records
        assert all(text.splitlines()[each.line - 1].strip(" [").startswith("{") for each in found)


def test_a_bad_element_costs_only_itself(tmp_path):
    first, *bad, last = read(tmp_path, b'[{"a": 1},\n{"a": NaN},\n{"a": "\xff"}, x, {"a": 2},]')
    assert (first.parse(), last.parse(), last.line, len(bad)) == ({"a": 1}, {"a": 2}, 3, 3)
    for each in bad:
        with pytest.raises(CiprError):
            each.parse()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lines(RECORDS)[:-9].encode(), "truncated"),
        ("\n".join(json.dumps(r, indent=1) for r in RECORDS)[:-9].encode(), "cut short"),
        (b"a,b\n" + b"1,2\n" * 6 + b"1\n", "do not match the header"),
        (b"a,b\n" + b"1,2\n" * 6 + b"K\xf6ln,2\n", "save the file as UTF-8"),
        (b"a\tb\n" + b"1\t2\n" * 6 + b'"Paris" weather\t2\n', "not quoted properly"),
    ],
    ids=["lines", "objects", "csv", "csv-cp1252", "tsv"],
)
def test_a_broken_last_record_is_the_only_loss(tmp_path, data, message):
    *whole, last = read(tmp_path, data)
    assert len([each.parse() for each in whole]) == 6
    with pytest.raises(CiprError, match=message):
        last.parse()


def test_the_records_of_one_object_share_its_tools_and_small_fields(tmp_path):
    whole = {"version": 2, "index": list(range(999)), "tools": ["t"] * 999, "data": [{"a": 1}]}
    (only,) = read(tmp_path, json.dumps(whole).encode())
    assert only.parse() == {"a": 1, "version": 2, "tools": whole["tools"], "fields_not_read": ["index"]}


def test_arrows_json_type_is_decoded_exactly(tmp_path):
    content = pa.array(['"text"', '[{"x": 0.3}]']).cast(pa.json_())
    rows = pa.table({"message": pa.StructArray.from_arrays([content], ["content"])})
    assert [each.parse()["message"]["content"] for each in read(tmp_path, table(rows))] == [
        "text",
        [{"x": 0.3}],
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'[{"a": 1}, {"a": ', "never closes"),
        (b'[{"a": 1}] [{"a": 2}]', "more text follows"),
        (b'[{"a": 1}}}]', "brackets do not match"),
        (gzip.compress(lines(RECORDS).encode())[:-12], "damaged or cut short"),
        (lines(RECORDS).encode("utf-16")[:-1], "text is damaged"),
        (table(RECORDS)[:-9], "damaged or cut short"),
        (gzip.compress(table(RECORDS)), "unpack it first"),
        (table([{"a": "x" * 2**26}]), "larger than the limit of 32 MB"),
        (b"PK\x03\x04", "save it as CSV"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"# Notes\nSome words.", "not JSON"),
        (b"a,a\n1,2", "same name"),
        (b'a,b\n1,"2\n3,4\n5,6\n', "line 2: a quote does not close"),
        (b'{\n "a": 1\n}\n{\n "a":\n{\n "a": 3\n}', "line 4: this record never closes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_whole_is_an_error(tmp_path, data, message):
    with pytest.raises(CiprError, match=message):
        read(tmp_path, data)


@pytest.mark.parametrize(
    ("start", "end"), [(b'\n{"a": "', b'"}\n'), (b',{"a": "', b'"}]')], ids=["lines", "array"]
)
def test_a_huge_record_is_refused_in_little_memory(tmp_path, start, end):
    first = (b"[" if end.endswith(b"]") else b"") + json.dumps(record()).encode()
    megabytes = gzip.compress(b"x" * 2**24) * 48
    (tmp_path / "bomb").write_bytes(gzip.compress(first + start) + megabytes + gzip.compress(end))
    (tmp_path / "m.yaml").write_text("sources: [bomb]\nmax_rejects: 0.5\noutput: out")
    done = subprocess.run(
        [sys.executable, "-c", "from cipr.pipeline.cli import main; main()", "build", tmp_path / "m.yaml"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (640 * 2**20,) * 2),
        env={"OPENBLAS_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"},
        capture_output=True,
        text=True,
    )
    assert "1 sample, 1 reject" in done.stdout and "limit of 32 MB" in done.stdout, done.stderr
