import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_fp4.data import read_jsonl
from megatron_fp4.data.formats import json_document
from megatron_fp4.errors import UserError

CLEAN = [("Café, 2+3?", "5"), ("Half of 1?", "0.5")]
ROWS = ['{"question": "Café, 2+3?", "answer": 5.0}', '{"question": "Half of 1?", "answer": 0.5}']
JSONL = "\n".join(ROWS)
CSV = 'question,answer\n"Café, 2+3?",5\nHalf of 1?,0.5\n'
GOOD = b'{"prompt": "a", "answer": "b"}'

SAVED_AS = {
    "bom-crlf.jsonl": f"\ufeff{ROWS[0]}\r\n\r\n  \r\n{ROWS[1]}\r\n".encode(),
    "joined.jsonl": f"\ufeff{ROWS[0]}\n\ufeff{ROWS[1]}".encode(),
    "cr.jsonl": "\r".join(ROWS).encode(),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "unmarked-utf16.jsonl": JSONL.encode("utf-16-le"),
    "ZIPPED.JSONL.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL.encode(),
    "array.json": f"\ufeff[\r\n{ROWS[0]},\r\n{ROWS[1]}\r\n]".encode(),
    "wrapped.json": f'{{"data": [{ROWS[0]}, {ROWS[1]}]}}'.encode(),
    "versioned.json": f'{{"version": "1", "data": [{ROWS[0]}, {ROWS[1]}]}}'.encode(),
    "noted.json": f'{{"data": [{ROWS[0]}, {ROWS[1]}], "note": "x"}}'.encode(),
    "table.json": f'{{"schema": {{"data": []}}, "rows": [{ROWS[0]}, {ROWS[1]}], "n": 2}}'.encode(),
    "commas.json": f"[{ROWS[0]}\n{ROWS[1]},\n]".encode("utf-32"),
    "nan.json": f'[{ROWS[0][:-1]}, "level": NaN, "id": {10**30}}}, {ROWS[1]}]'.encode(),
    "scraped.json": f'[{ROWS[0][:-1]}, "source": "\\ud83d, \\uDE00"}}, {ROWS[1]}]'.encode(),
    "excel.csv": "\ufeffQuestion;Answer\r\nCafé, 2+3?;5\r\n;\r\nHalf of 1?;0,5\r\n".encode(),
    "titled.csv": f"sep=,\nExported sums\n\n{CSV}".encode(),
    "spaced.csv": 'answer, question\n5, "Café, 2+3?"\n0.5, Half of 1?'.encode(),
    "indexed.csv": ',question,answer\n0,"Café, 2+3?",5\n1,Half of 1?,0.5'.encode(),
    "joined.csv": CSV.replace("Half", "question,answer\nHalf").encode(),
    "unicode.tsv": "question\tanswer\nCafé, 2+3?\t5\nHalf of 1?\t0.5\n".encode("utf-16"),
}

BAD = {
    "syntax.jsonl": (GOOD + b"\n\n{oops}\n", "line 3: invalid JSON"),
    "list.jsonl": (GOOD + b"\n[1]\n", "line 2: the row is not a JSON object"),
    "deep.jsonl": (b"[" * 100_000, "line 1: invalid JSON"),
    "latin.jsonl": (GOOD + b'\n{"prompt": "caf\xe9"}', "line 2: the text is not UTF-8"),
    "nul.jsonl": (GOOD + b"\n\0\0\0\0", "line 2: the text holds a NUL"),
    "cut.jsonl.gz": (gzip.compress(GOOD)[:-12], "is damaged"),
    "empty.jsonl": (b"\n", "has no rows"),
    "syntax.json": (b"[\n" + GOOD + b',\n{\n"prompt" 1}]', "line 4: invalid JSON"),
    "merged.json": (b"[" + GOOD[:-1] + b"\n" + GOOD[1:] + b"]", "line 2: .*Expecting ','"),
    "cut.json": (b"[\n" + GOOD + b",", "line 2: .*ends before"),
    "two-lists.json": (b"[" + GOOD + b"]\n[" + GOOD + b"]", "line 2: .*unexpected"),
    "deep.json": (b"[" * 100_000, "line 1: invalid JSON"),
    "deep-row.json": (b'{"prompt": ' + b"[" * 100_000, "line 1: .*nested more than"),
    "deep-cell.json": (b'[\n{"x": ' + b"[" * 200 + b"]" * 200 + b"}]", "line 2: .*nested more"),
    "digits.json": (b'[\n{"x": ' + b"1" * 5000 + b"}]", "line 2: .*too many digits"),
    "number.json": (b"[" + GOOD + b",\n7]", "line 2: .*not an object"),
    "wrapped-row.json": (b'{"v": 1,\n"data": [\n{"prompt": "a"}]}', "line 3: no gold answer"),
    "wrapped-cut.json": (b'{"v": 1,\n"data": [' + GOOD + b"]", "line 2: .*ends before"),
    "wrapped-twice.json": (b'{"data": [' + GOOD + b'],\n"rows": []}', "line 2: .*second list"),
    "two-wrappers.json": (b'{"data": [' + GOOD + b']}\n{"data": []}', "line 2: .*unexpected"),
    "latin.json": (b"[" + GOOD + b',\n{"prompt": "caf\xe9"}]', "line 2: the text is not UTF-8"),
    "cut.json.gz": (gzip.compress(GOOD)[:-12], "is damaged"),
    "surrogate.json": (b'[{"prompt": "\\ud83d", "answer": 1}]', "line 1: .*not valid Unicode"),
    "comma.csv": (b'prompt,answer\n"a\nb",1\nc, d,2\n', "line 4: 3 cells under 2 columns"),
    "quote.csv": (b'prompt,answer\n"a,1\nb,2\n', "line 2: bad quoting"),
    "twice.csv": (b"prompt,answer,answer\na,1,2\n", "line 1: two columns"),
    "short.csv": (b"prompt,answer\na\n", "line 2: no gold answer"),
    "commas.csv": (b"prompt;answer\na;2,125\nb;0,5\n", "line 2: .*2,125 may hold"),
    "points.csv": (b"prompt;answer\na;0,5\nb;12.500\n", "line 3: .*12.500 may hold"),
    "wide.csv": (",".join(map(str, range(100_000))).encode(), "line 1: .*100,000 columns"),
    "header.csv": (b"prompt,answer\n", "has no rows"),
    "pointer.parquet": (b"version https://git-lfs", "as Parquet"),
    "book.xlsx": (b"PK", "unknown format"),
}


def pairs(prompts):
    return [(prompt.text, prompt.answer) for prompt in prompts]


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=700)
    elif path.suffix == ".json":
        path.write_text("[" + ",\n".join(map(json.dumps, rows)) + "]")
    elif path.suffix == ".jsonl":
        path.write_bytes("\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode())
    else:
        text = io.StringIO()
        writer = csv.DictWriter(text, rows[0], delimiter="\t" if path.suffix == ".tsv" else ",")
        writer.writeheader()
        writer.writerows(rows)
        path.write_bytes(text.getvalue().encode())
    return path


@pytest.mark.parametrize("name", SAVED_AS)
def test_encodings_line_ends_and_export_quirks_give_the_same_prompts(name, tmp_path, open_set):
    (tmp_path / name).write_bytes(SAVED_AS[name])
    assert pairs(open_set(tmp_path / name)) == CLEAN


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_with_its_name_line_and_cause(name, tmp_path, open_set):
    content, cause = BAD[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        open_set(tmp_path / name)


@pytest.mark.parametrize(
    ("suffix", "where"),
    [("jsonl", "line 601"), ("json", "line 601"), ("csv", "line 602"), ("parquet", "row 601")],
)
@pytest.mark.parametrize("large", ["é" * 600, "x\n" * 1_500_000], ids=["in bytes only", "huge"])
def test_a_row_past_the_size_limit_is_refused(suffix, where, large, tmp_path, open_set):
    rows = [{"prompt": text, "answer": "1"} for text in ["a"] * 600 + [large, "b"]]
    with pytest.raises(UserError, match=f"{where}: .*1,000 bytes.*data.max_row_bytes"):
        open_set(write(tmp_path / f"rows.{suffix}", rows), max_row_bytes=1000)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_a_file_larger_than_the_read_buffer_keeps_every_row_in_order(suffix, tmp_path, open_set):
    rows = [{"prompt": f"{i} " * 300, "answer": str(i)} for i in range(1500)]
    prompts = open_set(write(tmp_path / f"rows.{suffix}", rows))
    assert len(prompts) == 1500
    assert [prompts[i].answer for i in range(0, 1500, 7)] == list(map(str, range(0, 1500, 7)))
    assert prompts[-1].text == "1499 " * 300


@pytest.mark.parametrize(
    ("cells", "answers"),
    [(["2,125", "7"], ["2,125", "7"]), (["-1.234,25", "12\xa0500"], ["-1234.25", "12500"])],
)
def test_numbers_in_a_semicolon_file_keep_their_value(cells, answers, tmp_path, open_set):
    (tmp_path / "a.csv").write_bytes(f"prompt;answer\na;{cells[0]}\nb;{cells[1]}".encode())
    assert [prompt.answer for prompt in open_set(tmp_path / "a.csv")] == answers


@pytest.mark.parametrize("serialize", [json.dumps, repr])
def test_json_and_python_literals_in_csv_cells_are_parsed(serialize, tmp_path, open_set):
    messages, reward = [{"role": "user", "content": "It's 2+3"}], {"ground_truth": "5"}
    path = write(
        tmp_path / "a.csv", [{"prompt": serialize(messages), "reward_model": serialize(reward)}]
    )
    assert pairs(open_set(path)) == [("It's 2+3", "5")]


def test_json_escapes_and_lone_surrogates_survive_reading(tmp_path, open_set):
    rows = [{"prompt": '😀 \\ud83d {"a"}', "answer": "1", "source": "\ud83d"}]
    assert [prompt.row for prompt in open_set(write(tmp_path / "a.json", rows))] == rows


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "a", "answer": "1", "examples": [{"prompt": "b", "answer": "2"}]}],
        [{"id": 1, "data": [{"x": 1}], "prompt": "a", "answer": "1"}] * 2,
        [{"data": [1, 2], "prompt": "a", "answer": "1"}] * 2,
    ],
)
def test_a_json_row_with_a_data_or_examples_column_is_not_unwrapped(rows, tmp_path, open_set):
    (tmp_path / "a.json").write_text("\n".join(map(json.dumps, rows)))
    assert [prompt.row for prompt in open_set(tmp_path / "a.json")] == rows


@pytest.mark.parametrize("name", ["a.json", "a.json.gz"])
def test_a_json_document_past_the_size_limit_is_refused(name, tmp_path, open_set, monkeypatch):
    monkeypatch.setattr(json_document, "MAX_DOCUMENT_BYTES", 1000)
    encode = gzip.compress if name.endswith(".gz") else bytes
    (tmp_path / name).write_bytes(encode(GOOD.ljust(1000)))
    assert pairs(open_set(tmp_path / name)) == [("a", "b")]
    (tmp_path / name).write_bytes(encode(GOOD.ljust(1001)))
    with pytest.raises(UserError, match=rf"{name} is larger than 1,000 bytes.*\.jsonl"):
        open_set(tmp_path / name)


def test_read_jsonl_numbers_lines_and_keeps_floats_exact(tmp_path):
    (tmp_path / "a").write_text('\n{"x": -0.10000000149011612}\n\n{"x": 5e-324}')
    rows = [(2, {"x": -0.10000000149011612}), (4, {"x": 5e-324})]
    assert list(read_jsonl(tmp_path / "a", 100)) == rows
    with pytest.raises(UserError, match=r"Cannot read .*absent"):
        list(read_jsonl(tmp_path / "absent", 100))


letters = st.characters(codec="utf-8", exclude_characters="\0\r\ufeff{#")
texts = st.text(letters | st.sampled_from('",;\t\n\\\u2028'), max_size=30).filter(str.strip)


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.lists(st.tuples(texts, st.integers(-(10**15), 10**15)), min_size=1, max_size=5))
def test_every_format_returns_what_was_written(tmp_path_factory, open_set, written):
    folder = tmp_path_factory.mktemp("formats")
    rows = [{"prompt": text, "answer": number} for text, number in written]
    for suffix in ["jsonl", "json", "csv", "tsv", "parquet"]:
        prompts = open_set(write(folder / f"rows.{suffix}", rows))
        assert pairs(prompts) == [(text, str(number)) for text, number in written]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.sampled_from(sorted(SAVED_AS)), st.integers(0, 90), st.integers(0, 9), st.binary(max_size=4)
)
def test_a_corrupted_file_either_opens_or_gives_an_error_that_names_it(
    tmp_path_factory, open_set, name, at, cut, junk
):
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(SAVED_AS[name][:at] + junk + SAVED_AS[name][at + cut :])
    try:
        assert all(prompt.ids and prompt.answer for prompt in open_set(path))
    except UserError as error:
        assert name in str(error)


def test_a_parquet_file_of_too_many_columns_is_refused(tmp_path, open_set):
    path = write(tmp_path / "wide.parquet", [dict.fromkeys(map(str, range(4097)), 1)])
    with pytest.raises(UserError, match=r"wide\.parquet: .*4,097 columns"):
        open_set(path)
