"""Reading items from well-formed, irregular and corrupted files."""

import csv
import io
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sennit.benchmarks import EvalError, read_items

EXPECTED_ITEMS = [("Où, then?", "Paris"), ('Say "hi";\nthen stop', "7")]
CSV = 'question,answer\n"Où, then?",Paris\n"Say ""hi"";\nthen stop",7\n'
ROWS = [{"question": question, "answer": answer} for question, answer in EXPECTED_ITEMS]
JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def replace_delimiter(delimiter):
    return CSV.replace(",answer", f"{delimiter}answer").replace('",', f'"{delimiter}')


@pytest.fixture
def read_content(tmp_path):
    def read_content(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_items(tmp_path / name, **options)

    return read_content


FILE_VARIANTS = {
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": replace_delimiter(";"),
    "sep.csv": "sep=;\n" + replace_delimiter(";"),
    "tabs.tsv": replace_delimiter("\t"),
    "unicode-text.txt": replace_delimiter("\t").encode("utf-16"),
    "case.csv": CSV.replace("question,answer", " Question , ANSWER"),
    "empty-rows.csv": "\n" + CSV.replace("Paris\n", "Paris\n\n,\n  \n") + ",,\n",
    "title.csv": "Question\nQuiz, spring term,\n\n" + CSV,
    "empty-columns.csv": CSV.replace("Paris", "Paris,,").replace("answer", "answer,,"),
    "concatenated.csv": CSV.replace("Paris\n", "Paris\n\ufeffquestion,answer\n"),
    "spaces.csv": CSV.replace("Paris", ' "Paris"').rstrip(),
    "clean.jsonl": JSON_LINES,
    "bom-crlf.jsonl": JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "commas.jsonl": "// A quiz\n" + JSON_LINES.replace("}\n", "},\n"),
    "case.jsonl": JSON_LINES.replace("question", "Question", 1),
    "number.jsonl": JSON_LINES.replace('"7"', "7.0"),
    "lines.json": JSON_LINES,
    "list.jsonl": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"name": "quiz", "data": ROWS}),
    "fenced.jsonl": f"```json\n{JSON_LINES}```\n",
    "no-suffix": JSON_LINES,
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
@pytest.mark.parametrize("columns", [{}, {"input": "question", "target": "answer"}])
def test_file_variants_produce_same_items(read_content, name, columns):
    assert [
        (item.prompt, item.target) for item in read_content(name, FILE_VARIANTS[name], **columns)
    ] == EXPECTED_ITEMS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\nok,1\nWell, then?,2\n", "line 3: The row has 3 cells"),
        ("a.csv", 'question,answer\nok,1\n"Well,2\nmore,3\n', "line 3: A quoted cell"),
        ("a.csv", "question,answer\n,1\n", "line 2: The input is empty"),
        ("a.csv", "question,Answer,answer\na,1,2\n", "line 1: The columns 'Answer' and 'answer'"),
        ("a.csv", "questoin;answer\na;1\n", "Did you mean 'questoin'"),
        ("a.csv", CSV.encode("cp1252"), "line 2: The file is not UTF-8 .*--encoding"),
        ("a.csv", "question,answer\n", "no items"),
        ("a.csv", "", "no items"),
        ("a.xlsx", b"PK\x03\x04", "workbook"),
        (
            "a.jsonl",
            JSON_LINES + '{"question": "a"\n' + JSON_LINES,
            "line 3: The text is not valid JSON",
        ),
        ("a.jsonl", JSON_LINES + '{"answer": 1}\n', "line 3: There is no column 'question'"),
        ("a.jsonl", '{"question": "a", "question": "b"}', "line 1: The key 'question' has two"),
        ("a.jsonl", '{"question": "\\ud83d"}', "line 1: .* surrogate"),
        ("a.jsonl", '{"question": ' + "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"question": {"text": "a"}}', "--input question.text"),
        ("a.json", "[" + JSON_LINES, "never closed"),
        ("a.csv", "question,answer\na,1\nb,2\nAverage,1.5\n", "line 4: The last row, 'Average'"),
        ("a.csv", "text,label\nbad,0\ngood,1\naverage,1\n", "line 4: The last row, 'average'"),
        ("a.csv", "question,answer\na,x\nsum,0\n", "line 3: The last row, 'sum'"),
        ("a.csv", "question,answer\na,x\nTotal,\n", "line 3: The last row, 'Total'"),
        ("a.csv", "question" + ",x" * 9999 + "\na" * 9999, "far shorter than the header"),
        ("a.json", '["a"]', "An item must be a JSON object"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_file_error_has_line_and_cause(read_content, name, content, message):
    with pytest.raises(EvalError, match=message):
        read_content(name, content)


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        ("question,answer\na,0.1\nb,0.2\nTotal,0.30000000000000004\n", "a b"),
        ("question;answer\na;1.200,5\nb;2\nGRAND TOTAL:;1.202,5\n;\n", "a b"),
        ("id,question,answer,marks\n1,a,x,2\n2,b,y,\nTotal,,,2\n", "a b"),
        ("question,answer\nTotal,3\nb,2\n", "Total b"),
        ("question,answer\nPart,Teil\nTotal,Summe\n", "Part Total"),
    ],
)
def test_totals_row_is_skipped(read_content, content, prompts):
    assert [item.prompt for item in read_content("a.csv", content)] == prompts.split()


@pytest.mark.parametrize(
    "content",
    [
        "prompt\na\nProblem, cause and cure\nc\n",
        "question,type,source\na,sum,x\nb,text,reference\nc,code,y\n",
        "Input\n\nquestion,answer\na,1\nb,2\nc,3\n",
    ],
)
def test_data_row_is_not_detected_as_header(read_content, content):
    assert [item.prompt for item in read_content("a.csv", content)][::2] == ["a", "c"]


def test_blank_lines_in_cell_survive_cr_line_endings(read_content):
    assert read_content("a.csv", 'question\r"a\r\rb"\r')[0].prompt == "a\n\nb"


def test_json_number_keeps_its_value(read_content):
    lines = [f'{{"input": "?", "target": {number}}}' for number in ("1e23", "Infinity", "NaN")]
    assert [item.target for item in read_content("a.jsonl", "\n".join(lines))] == [
        "1e+23",
        "Infinity",
        (),
    ]


def test_nesting_near_recursion_limit_is_read_or_rejected(read_content):
    outcomes = set()
    for depth in range(sys.getrecursionlimit() - 150, sys.getrecursionlimit()):
        try:
            [item] = read_content(
                "a.jsonl", f'{{"input": "?", "target": {"[" * depth}{"]" * depth}}}'
            )
            outcomes.add(len(item.target) == 2 * (depth - 1))
        except EvalError as error:
            outcomes.add("nested too deeply" in str(error))
    assert outcomes == {True}


def test_encoding_option_is_used(read_content):
    assert read_content("a.csv", CSV.encode("cp1252"), encoding="cp1252")[0].prompt == "Où, then?"


def test_commas_are_text_in_single_column_file(read_content):
    items = read_content("a.csv", 'question\nWell, then?\n"Two\nlines"\n')
    assert [(item.prompt, item.target) for item in items] == [
        ("Well, then?", ()),
        ("Two\nlines", ()),
    ]


def test_template_renders_columns_and_preserves_their_braces():
    row = {"Long Text": "{q}", "q": "Which?", "of": ["x", "y"], "answers": {"text": ["x", "X!"]}}
    template = '{long_text} {q}\n{of:letters}\n{of.1} {{q}} {"a": 1}'

    [item] = read_items([row], prompt=template, target="answers.text")

    assert item.prompt == '{q} Which?\nA. x\nB. y\ny {q} {"a": 1}'
    assert item.target == ("x", "X!")


def test_input_can_be_message_list():
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    [item] = read_items([{"input": messages, "ideal": True}])
    assert (item.context[0].text, item.prompt, item.target) == ("Be brief.", "Why?", "true")


CELLS = st.text('ab ,;|\t"\n\u2028é', min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_csv_writer_output_round_trips(tmp_path_factory, rows, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("input", "target"), *rows])
    (path := tmp_path_factory.getbasetemp() / "written.csv").write_bytes(text.getvalue().encode())
    assert [(item.prompt, item.target) for item in read_items(path)] == rows


INSERTED_BYTES = st.binary(max_size=3) | st.sampled_from(
    [
        *(bytes([byte]) for byte in b'",;\t|\n\r\0{}[]:\\#'),
        *(b"\xef\xbb\xbf", b"\xff\xfe", b"```", b"\\ud800", b"null", b"NaN", b"1e999"),
        *(b"\nTotal,", b"question", b"9" * 5000, b"[" * 5000, b"," * 5000, b"x" * 200_000),
    ]
)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["question", "answer", "role", "content", "0"]), inner)
    ),
    max_leaves=6,
)
OPTIONS = st.sampled_from(
    [{}, {"input": "question.0"}, {"target": "answer.answer"}, {"prompt": "{question:letters}"}]
)


def assert_valid_items_or_eval_error(load_items):
    try:
        items = load_items()
    except EvalError as error:
        assert len(str(error)) < 2000
    else:
        assert all(type(text) is str for item in items for text in (item.prompt, *item.targets))
        assert all(target.encode() for item in items for target in item.targets)


@given(
    st.sampled_from(sorted(FILE_VARIANTS)),
    st.lists(st.tuples(st.integers(0, 120), st.integers(0, 8), INSERTED_BYTES), max_size=4),
    OPTIONS,
)
def test_corrupted_file_yields_items_or_eval_error(tmp_path_factory, name, edits, options):
    content = FILE_VARIANTS[name]
    data = bytearray(content if isinstance(content, bytes) else content.encode())
    for offset, length, replacement in edits:
        data[offset : offset + length] = replacement
    (path := tmp_path_factory.getbasetemp() / name).write_bytes(data)
    assert_valid_items_or_eval_error(lambda: read_items(path, **options))


@given(
    st.fixed_dictionaries({"question": JSON_VALUES, "answer": JSON_VALUES}) | JSON_VALUES, OPTIONS
)
def test_arbitrary_json_row_yields_items_or_eval_error(tmp_path_factory, row, options):
    (path := tmp_path_factory.getbasetemp() / "any.json").write_text(json.dumps(row))
    assert_valid_items_or_eval_error(lambda: read_items(path, **options))
    assert_valid_items_or_eval_error(lambda: read_items([row], **options))
