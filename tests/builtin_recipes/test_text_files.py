"""Labelled text as people save it gives what a clean file gives, or a message with the file and line."""

import csv
import gzip
import io
import json
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_byoc.recipes.text_data import SimilarLengths, agreed_classes, warn_of_lone_labels
from lightning_byoc.recipes.text_files import TextFiles
from lightning_byoc.recipes.text_tables import requested_texts, table_rows

EXAMPLES = [('Good; very "good", café', "1"), ("Bad\nand\tlong", "0")]
CLEAN = 'text,label\n"Good; very ""good"", café",1\n"Bad\nand\tlong",0\n'
SEMICOLONS = '"Good; very ""good"", café";1,0\n;\n"Bad\nand\tlong";0\n'


def files_in(folder, files, columns=("text", "label")):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return TextFiles(folder, *columns)


@pytest.mark.parametrize(
    "files",
    [
        {"a.csv": CLEAN, "README.txt": "notes", "info.json": "{}"},
        {"a.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n")},
        {"a.csv": CLEAN.replace("\n", "\r")},
        {"a.csv.gz": gzip.compress(CLEAN.encode())},
        {"a.csv.gz": gzip.compress(CLEAN.encode()), "a.csv": CLEAN},
        {"a.csv": "Reviews, by text;\n\n Text ;LABEL\n" + SEMICOLONS + "\n\n"},
        {"a.csv": "sep=;\ntext;label\n" + SEMICOLONS + "text;label\n"},
        {"a.tsv": 'id\tlabel\ttext\n7\t1\tGood; very "good", café\n8\t0\t"Bad\nand\tlong"\n'},
        {"a.jsonl": "\n\n".join(json.dumps({"Text": text, "label": float(it)}) for text, it in EXAMPLES)},
        {
            "a.jsonl": json.dumps({"text": EXAMPLES[0][0], "label": 1}),
            "b.csv": 'text,label\n"Bad\nand\tlong",0',
        },
    ],
    ids=range(10),
)
def test_every_way_of_saving_gives_the_same_examples(tmp_path, files):
    found = files_in(tmp_path, files)
    assert found.read("train", known={}) == EXAMPLES
    assert [text for _, _, text in found.each()] == [text for text, _ in EXAMPLES]


def test_quotes_in_a_plain_tsv_are_text_and_each_file_is_judged_alone(tmp_path, capsys):
    texts = ['"Jaws" is great', '"Best ever', 'a screen of 15"']
    table = "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
    found = files_in(tmp_path, {"a.tsv": table, "b.json": '{"text": "more"}', "c.txt": "notes", "d.xlsx": ""})
    assert [text for _, _, text in found.each()] == [*texts, "more"]
    assert capsys.readouterr().out.count("Warning: a file is passed over") == 2


@pytest.mark.parametrize(
    ("body", "texts"),
    [(b"Title\nText;label\n good ;1\nbad;0", ["good", "bad"]), (b'good\n\n""\n"a,b"', ["good", "", "a,b"])],
)
def test_a_csv_request_gives_one_text_for_each_record(body, texts):
    assert requested_texts(body, "text/csv", "text") == texts


@pytest.mark.parametrize("name", ["dev.csv", "reviews_Dev.csv", "dev/part-1.csv", "eval.csv"])
def test_a_development_set_is_validation_data(tmp_path, name):
    files = files_in(tmp_path, dict.fromkeys([name, "dev/train.csv", "devices.csv"], CLEAN))
    assert files.by_split["validation"] == [tmp_path / name] and len(files.by_split["train"]) == 2


def test_imdbs_own_folders(tmp_path):
    names = ["train/pos/1_9", "train/neg/2_1", "train/unsup/3_0", "train/urls_pos", "test/neg/4_2"]
    found = files_in(tmp_path, {f"aclImdb/{name}.txt": name[-3] for name in names})
    assert found.read("train", known={}) == [("2", "neg"), ("1", "pos")]
    assert found.read("test", known={}) == [("4", "neg")]


def test_other_column_names_and_a_lone_column_with_bare_commas(tmp_path):
    found = files_in(tmp_path, {"a.csv": "Review\nGood, really; yes\n\nBad"}, ("review", "stars"))
    assert list(found.each()) == [("a.csv", 0, "Good, really; yes"), ("a.csv", 1, "Bad")]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "review,label\nGood,1\n", "header with 'text' and 'label'. Line 1 is 'review,label'"),
        ("a.csv", CLEAN + "Good, really,1\n", r"line 5 has 3 cell\(s\)"),
        ("a.csv", CLEAN + "Good\n", r"line 5 has 1 cell\(s\)"),
        ("a.csv", CLEAN + "Good, \n", "line 5 has no label"),
        ("a.csv", CLEAN + '"Good,1\nBad,0\n', "line 5 starts a row with a stray or unclosed quote"),
        ("a.csv", "text,label,Text\n", "line 1 has 2 columns named 'text'"),
        ("a.csv", CLEAN.encode("cp1252"), "line 2 is not UTF-8"),
        ("a.csv", CLEAN.encode("utf-16"), "line 1 is not UTF-8"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-12], "ended before"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": ', "line 2 is not JSON"),
        ("a.jsonl", '{"text": "a"}', "line 1 has no columns named 'label'"),
        ("a.jsonl", '{"text": null, "label": 1}', "line 1 has no text"),
        ("a.jsonl", '{"text": "a", "label": [1]}', "line 1 has no label"),
    ],
    ids=range(13),
)
def test_a_file_that_cannot_be_read_is_named_with_its_line(tmp_path, name, content, words):
    with pytest.raises(ValueError, match=f"{name} cannot be read: .*{words}"):
        files_in(tmp_path, {name: content}).read("train", known={})


@given(st.lists(st.text('ab,;\t"\n |', min_size=1).map("x{}".format)), st.sampled_from(",;\t|"))
def test_whatever_a_spreadsheet_writes_is_read_back(texts, separator):
    csv.writer(table := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(
        [("text", "label"), *((text, 1) for text in texts)]
    )
    lines = partial(io.StringIO, table.getvalue())
    assert [values[0] for _, values in table_rows(lines, ["text", "label"])] == texts


def test_classes_are_sorted_as_numbers_and_must_be_distinct():
    assert agreed_classes({"10": "", "9": ""}) == ["9", "10"]
    with pytest.raises(ValueError, match=r"'Pos' \(a, line 2\) and 'pos' \(b, line 3\) differ only in"):
        agreed_classes({"Pos": "a, line 2", "pos": "b, line 3"})
    with pytest.raises(ValueError, match="two classes or more"):
        agreed_classes({"pos": ""})


def test_a_label_that_stands_once_is_named(tmp_path, capsys):
    found = files_in(tmp_path, {"a.csv": "text,label\na,1\nb,\uff11\nc,0\nd,0\ne,2\n"})
    warn_of_lone_labels(found.read("train", known := {}), known)
    assert (
        capsys.readouterr().out
        == f"Warning: the class '2' has only one text on this host: {tmp_path}/a.csv, line 6.\n"
    )


def test_an_epoch_holds_each_text_once_with_neighbours_of_one_length():
    torch.manual_seed(0)
    lengths = torch.randint(1, 500, (4999,))
    order = list(SimilarLengths([("x" * length, "") for length in lengths.tolist()]))
    assert sorted(order) == list(range(4999))
    padded = sum(len(batch) * batch.max() for batch in lengths[order].split(16))
    assert padded < 1.05 * lengths.sum()


@pytest.mark.parametrize(
    ("before", "after", "line"),
    [
        ("", "Total,6\n", 14),
        ("", ",6\n", 14),
        ("", "Summe,6\n", 14),
        ("(words),(0 or 1)\n", "", 2),
        ("chars,stars\n", "", 2),
    ],
)
def test_a_row_of_totals_or_units_is_skipped_by_its_line(tmp_path, capsys, before, after, line):
    rows = [(f"review {number}", str(number % 2)) for number in range(12)]
    table = "text,label\n" + before + "".join(f"{text},{label}\n" for text, label in rows) + after
    assert files_in(tmp_path, {"a.csv": table}).read("train", known := {}) == rows and [*known] == ["0", "1"]
    assert f"a.csv, line {line} looks like totals or units" in capsys.readouterr().out
