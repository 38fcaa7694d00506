"""Tables as people bring them: templates, titles, workbooks, images beside the rows, and folders with links."""

import csv
import io
import json
import os
import shutil
import zipfile
from datetime import date, datetime, time, timedelta
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune.config.recipe import load_recipe, portable, to_yaml
from finetune.config.schema import PromptReadOptions, Source
from finetune.config.template import fill
from finetune.data.limits import WORKBOOK_BYTES
from finetune.data.readers.number_formats import formatted
from finetune.data.report import notes
from finetune.data.rows import RowReader, read_chunks
from finetune.data.sources import list_files
from finetune.errors import UserError
from tests.support.data import TEXT_MODEL, VISION_MODEL, chat, prepared, read, refusal, write

CASES = Path(__file__).parent.parent / "cases"
TICKETS = CASES / "ticket-table/tickets.csv"
TEMPLATE = r'{prompt: "{Subject}\n{Body}", response: {Category: "{Category}", more: [{Priority}]}}'
TAUGHT = [
    chat("Double charge\nI was charged twice for order {271}.", '{"Category": "billing", "more": ["low"]}'),
    chat('Export fails\nIt says "disk full" when I save.', '{"Category": "bug", "more": ["high"]}'),
]


def rows_of(path, *overrides):
    """Return each row of a source as its turns' roles, texts and image names."""
    data = load_recipe("glm4_lora.yaml", [f"model.path={TEXT_MODEL}", f"data.train={path}", *overrides]).data
    options = data.read_options_of(data.train[0])
    return turns_of(list_files(data.train[0], held_out=False).paths, options)


def turns_of(paths, options):
    chunks = read_chunks(paths, None, options)
    rows = [RowReader(each.folder, options, pairs=True).read(record) for each in chunks for record in each.records]
    return [[(m.role, m.content, *(image.path.name for image in m.images)) for m in row.messages] for row in rows]


def workbook(path, **sheets):
    """A cell is a value, or a value and its number format."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for number, row in enumerate(rows, 1):
            for column, cell in enumerate(row, 1):
                value, number_format = cell if isinstance(cell, tuple) else (cell, "General")
                sheet.cell(number, column, value).number_format = number_format
    book.save(path)
    return path


def test_a_template_builds_the_conversation(tmp_path):
    wanted = read(write(tmp_path / "a.jsonl", TAUGHT))
    assert read(TICKETS, template=TEMPLATE, columns="{system: null}") == wanted
    fields = [r"data.template.prompt={Subject}\n{Body}", "data.columns.system=null"]
    fields.append('data.template.response={Category: "{category}", more: ["{Priority}"]}')
    assert read(TICKETS, TEXT_MODEL, *fields) == wanted
    assert read(f"{{path: {TICKETS}, template: {TEMPLATE}, columns: {{system: null}}}}") == wanted


def test_a_template_survives_the_runs_own_recipe(tmp_path):
    settings = [f"model.path={TEXT_MODEL}", f"data.train={TICKETS}", f"data.template={TEMPLATE}"]
    recipe = load_recipe("glm4_lora.yaml", [*settings, "data.system=[Desk] Be: brief", "data.columns.system=null"])
    again = load_recipe(str(write(tmp_path / "again.yaml", to_yaml(portable(recipe)))))
    assert (again.data, again.data.system) == (recipe.data, "[Desk] Be: brief")


@given(st.text(), st.text())
def test_a_cell_is_never_expanded_again(first, second):
    cells = {"a": first + "{b}", "b": second}
    assert fill("{{x}} {a}|{b}", cells.get) == "{{x}} {a}|{b}".format(**cells)
    assert json.loads(fill({"k": {"K": "{a}"}}, cells.get)) == {"k": {"K": cells["a"]}}
    assert fill('{"k": {"j": "{b}"}}', cells.get) == '{"k": {"j": "' + second + '"}}'


def test_empty_cells_are_not_taught_as_an_answer(tmp_path):
    path = write(tmp_path / "a.csv", "ask,kind\nq,a\nq,\n")
    assert "a.csv:3: it has no response" in refusal(path, template='{prompt: "{ask}", response: {kind: "{kind}"}}')


def test_the_system_prompt_is_for_rows_that_have_none(tmp_path):
    rows = [chat("q", "a"), chat("q", "a") | {"system": "Own."}, {"prompt": "q", "chosen": "a", "rejected": "b"}]
    found = rows_of(write(tmp_path / "a.jsonl", rows), "data.system=Shared.")
    assert [row[0] for row in found] == [("system", "Shared."), ("system", "Own."), ("system", "Shared.")]
    pairs = write(tmp_path / "b.jsonl", rows[2:]), write(tmp_path / "c.jsonl", [rows[2] | {"system": "S"}])
    assert read(pairs[0], TEXT_MODEL, "train.objective=dpo", system="S") == read(
        pairs[1], TEXT_MODEL, "train.objective=dpo"
    )


def test_ticket_table():
    message = refusal(TICKETS)
    assert "['Ticket ID', 'Subject', 'Body', 'System', 'Category', 'Priority']" in message
    example = r'data.template={prompt: "{Subject}\n{Body}", response: "{Category}"}'
    assert example in message
    assert rows_of(TICKETS, example)[1][-1] == ("assistant", "bug")
    named = ["data.columns.prompt=Subject", "data.columns.response=Category"]
    assert rows_of(TICKETS, *named)[0][0] == ("system", "SAP")
    assert rows_of(TICKETS, *named, "data.columns.system=null")[0] == [
        ("user", "Double charge"),
        ("assistant", "billing"),
    ]


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(
    "setting",
    [
        "data.columns={prompt: Subject, response: Catgory}",
        "data.columns={response: Catgory}",
        'data.template={prompt: "{Subject}", response: "{Catgory}"}',
        'data.template={prompt: "Guess.", response: "{Catgory}"}',
    ],
)
def test_a_missing_column_is_named_once(tmp_path, suffix, setting):
    rows = list(csv.DictReader(io.StringIO(TICKETS.read_text())))
    message = refusal(TICKETS if suffix == "csv" else write(tmp_path / "a.jsonl", rows), TEXT_MODEL, setting)
    assert (message.count("Catgory"), message.count("Did you mean 'Category'?")) == (1, 1)


def test_a_misspelt_template_is_not_passed_over(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"question": "q", "answer": "a"}])
    assert "Did you mean 'question'?" in refusal(path, template='{prompt: "Q: {questoin}"}')
    assert "Write {question}." in refusal(path, template='{prompt: "Q: {{ question }}"}')


@pytest.mark.parametrize("title", ["Text", "Messages;;", "Prompt, response", "Category", "Text\nMarch\n", "Subject;;"])
def test_a_title_is_not_the_header(tmp_path, title):
    path = write(tmp_path / "a.csv", f"{title}\nSubject;Category;Owner\nHi;text;Ann\nHo;question;Bo\n")
    assert "the columns seem to be ['Subject', 'Category', 'Owner']" in refusal(path)
    found = rows_of(path, "data.columns={prompt: Subject, response: Category}")
    assert found == [[("user", "Hi"), ("assistant", "text")], [("user", "Ho"), ("assistant", "question")]]


def test_one_column_of_text_is_still_a_table(tmp_path):
    texts = ["One; two.", "Three; four.", "Five; six."]
    wanted = read(write(tmp_path / "a.jsonl", [{"text": text} for text in texts]))
    assert read(write(tmp_path / "a.csv", "\n".join(["text", *texts]))) == wanted


def test_a_wide_header_is_read_whole(tmp_path):
    names = [f"feature number {number}" for number in range(9000)]
    path = write(tmp_path / "a.csv", ",".join([*names, "prompt", "response"]) + "\n" + "1," * 9000 + "q,a\n")
    assert rows_of(path) == [[("user", "q"), ("assistant", "a")]]


def test_one_table_saved_three_ways(tmp_path):
    names, body = ["Body", "Day", "Sum", "Share", "Paid"], 'Two\nlines; "quoted", 中文'
    shown = [names, [body, "05/03/2026", "1,234.50", "12%", "TRUE"], ["007", "31/12/2025", "-3.00", "0.3", ""]]
    stored = [
        names,
        [body, (date(2026, 3, 5), "dd/mm/yyyy"), (1234.5, "#,##0.00"), (0.12, "0%"), True],
        [(7, "000"), (date(2025, 12, 31), "dd/mm/yyyy"), (-3, "0.00"), 0.1 + 0.2],
    ]
    paths = [workbook(tmp_path / "a.xlsx", Sales=[["Text"], [], *stored], Empty=[])]
    for name, title, delimiter in (("a.csv", "", ","), ("b.csv", "Sales, 2026;;;;\n", ";")):
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(shown)
        paths.append(write(tmp_path / name, title + text.getvalue()))
    found = [read(path, template='{prompt: "{Body} {Day}", response: "{Sum} {Share} {Paid}"}') for path in paths]
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (1e-7, "0.00E+00", "1.00E-07"),
        (99960, "0.0E+00", "1.0E+05"),
        (2.675, "0.00", "2.68"),
        (0.5, "#.##", ".5"),
        (0.125, "0.0%", "12.5%"),
        (-1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($1,234.50)"),
        (-5, "[$€-407]0", "-€5"),
        (0, '_(* #,##0_);_(* \\(#,##0\\);_(* "-"_);_(@_)', "-"),
        (12_345_678, '#,##0,"k"', "12,346k"),
        (5551234, "000-0000", "555-1234"),
        (13800138000, "General", "13800138000"),
        (datetime(2026, 3, 5, 14, 7, 9), "m/d/yy h:mm AM/PM", "3/5/26 2:07 PM"),
        (datetime(2026, 3, 5), "[$-F800]dddd\\, mmmm\\ dd\\, yyyy", "Thursday, March 05, 2026"),
        (datetime(2026, 3, 5), 'yyyy"年"m"月"d"日";@', "2026年3月5日"),
        (time(0, 7, 9, 260000), "mm:ss.0", "07:09.3"),
        (timedelta(hours=30, minutes=5), "[h]:mm:ss", "30:05:00"),
    ],
)
def test_number_formats(value, number_format, shown):
    assert formatted(value, number_format) == shown


@given(st.integers(-(10**12), 10**12))
def test_grouped_numbers_agree_with_python(cents):
    assert formatted(cents / 100, "#,##0.00") == f"{cents / 100:,.2f}"


@pytest.mark.parametrize(
    ("cell", "shown"),
    [((1234.5, 44), "$1,234.50"), ((date(2026, 3, 5), 14), "2026-03-05"), ((time(0, 7, 9), 47), "07:09.0")],
)
def test_built_in_formats(tmp_path, cell, shown):
    cell = (cell[0], openpyxl.styles.numbers.BUILTIN_FORMATS[cell[1]])
    assert rows_of(workbook(tmp_path / "a.xlsx", One=[["prompt", "response"], ["q", cell]]))[0][1][1] == shown


def test_sheets_and_what_a_workbook_cannot_show(tmp_path):
    names = ["prompt", "response"]
    path = workbook(tmp_path / "a.xlsx", One=[names, ["q", "=1+1"]], Two=[names, ["q", (0.5, "# ?/?")]])
    assert "several sheets. Set data.sheet to one of ['One', 'Two']" in refusal(path)
    assert "no sheet 'Tree'" in refusal(path, sheet="Tree")
    assert "a.xlsx:2: the formula in B2 has no stored result" in refusal(path, sheet="One")
    assert (
        rows_of(path, "data.sheet=two") == rows_of(tmp_path, "data.sheet=2") == [[("user", "q"), ("assistant", "0.5")]]
    )
    assert "'# ?/?' is not applied" in " ".join(notes(prepared(path, sheet="Two")))


def test_a_workbook_that_is_too_large_or_damaged(tmp_path):
    path = workbook(tmp_path / "a.xlsx", One=[["prompt", "response"], ["q", "a"]])
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as book, book.open("xl/big.xml", "w") as big:
        for _ in range(WORKBOOK_BYTES >> 20):
            big.write(bytes((1 << 20) + 10_000))
    assert f"over the limit of {WORKBOOK_BYTES:,}" in refusal(path)
    with zipfile.ZipFile(path, "w") as book:
        book.writestr("xl/workbook.xml", "<")
    assert "cannot be read as a workbook" in refusal(path)


def test_generation_needs_only_the_columns_of_the_prompt(tmp_path):
    options = PromptReadOptions(template={"prompt": "Sort: {Subject}", "response": "{Category}"}, system="S")
    paths = [write(tmp_path / "a.csv", "Subject\nHi\n"), write(tmp_path / "b.jsonl", [{"prompt": "Own"}])]
    assert turns_of(paths, options) == [[("system", "S"), ("user", text)] for text in ("Sort: Hi", "Own")]


def test_imagefolder(tmp_path):
    folder = shutil.copytree(CASES / "imagefolder/set", tmp_path / "set")
    assert "data.template.prompt" in refusal(folder, VISION_MODEL)
    colours = ("red", "blue")
    wanted = [[("user", "What?", f"{name}.png"), ("assistant", f"A {name} card.")] for name in colours]
    assert rows_of(folder, "data.template.prompt=What?") == wanted
    assert rows_of(folder, 'data.template={prompt: "What?", response: "{text}"}') == wanted
    assert len(prepared(folder, VISION_MODEL, "data.template.prompt=What?", max_length=4096).train) == 2
    (folder / "metadata.csv").unlink()
    write(folder / "metadata.jsonl", [{"file_name": f"{n}.png"} | chat("What?", f"A {n} card.") for n in colours])
    assert rows_of(folder) == wanted
    (folder / "red.png").unlink()
    assert "there is no image 'red.png'" in refusal(folder, VISION_MODEL)
    write(folder / "metadata.jsonl", [{"file_name": "a.wav", "text": "Hello."}])
    assert "only text and images" in refusal(folder, VISION_MODEL)


def test_images_beside_labels(tmp_path):
    folder = shutil.copytree(CASES / "images-beside-labels/set", tmp_path / "set")
    wanted = [[("user", "What colour is the card?", f"{name}.jpg"), ("assistant", name)] for name in ("blue", "red")]
    assert rows_of(folder) == rows_of(folder / "labels") == wanted
    assert rows_of(folder / "labels/red.json") == wanted[1:]
    assert rows_of(folder, "data.columns.images=null")[0][0] == ("user", "What colour is the card?")
    assert len(prepared(folder, VISION_MODEL).train) == 2
    (folder / "images/red.jpg").rename(tmp_path / "red.jpg")
    assert "red.json:1: no image has this file's stem" in refusal(folder, VISION_MODEL)
    (tmp_path / "red.jpg").rename(folder / "labels/red.jpg")
    assert rows_of(folder) == wanted
    assert len(prepared(folder, VISION_MODEL).train) == 2


def test_captions_in_text_files_and_a_chart_beside_the_data(tmp_path):
    image = (CASES / "imagefolder/set/red.png").read_bytes()
    write(tmp_path / "set/a.png", image)
    write(tmp_path / "set/a.txt", "Red.\nA card.\n")
    found = rows_of(tmp_path / "set", "data.template.prompt=What?")
    assert found == [[("user", "What?", "a.png"), ("assistant", "Red.\nA card.")]]
    write(tmp_path / "other/train.png", image)
    assert rows_of(write(tmp_path / "other/train.jsonl", [chat("q", "a")] * 2))[0][0] == ("user", "q")


def test_links_are_followed_once(tmp_path):
    folder = write(tmp_path / "set/own/a.jsonl", "").parent.parent
    far = write(tmp_path / "far/b.jsonl", "").parent
    write(tmp_path / "unrelated.jsonl", "")
    for name, target in {"again": folder / "own", "far": far, "loop": folder, "up": tmp_path}.items():
        (folder / name).symlink_to(target)
    (far / "back").symlink_to(folder)
    assert list_files(Source(path=str(folder)), held_out=False).paths == [
        folder / "far/b.jsonl",
        folder / "own/a.jsonl",
    ]
    (folder / "gone").symlink_to(tmp_path / "nowhere")
    for path in (folder, folder / "g*"):
        assert f"{folder}/gone is a link to {tmp_path}/nowhere" in refusal(path)


def test_an_entry_that_cannot_be_read_is_an_error(tmp_path, monkeypatch):
    write(tmp_path / "set/locked/a.jsonl", "")
    os.mkfifo(pipe := tmp_path / "set/b.jsonl")
    assert "b.jsonl is a pipe" in refusal(tmp_path / "set")
    pipe.unlink()
    real_iterdir = Path.iterdir

    def iterdir(folder):
        # Permissions would not stop root.
        if folder.name == "locked":
            raise PermissionError(13, "Permission denied")
        return real_iterdir(folder)

    monkeypatch.setattr(Path, "iterdir", iterdir)
    with pytest.raises(UserError, match="locked: Permission denied"):
        list_files(Source(path=str(tmp_path / "set")), held_out=False)


NUMBERED = ["data.columns={prompt: 1, response: 2}", 'data.template={prompt: "{1}", response: "{2}"}']


@pytest.mark.parametrize("setting", NUMBERED)
@pytest.mark.parametrize("title", ["Tickets", "Tickets;\n;", "Tickets, 2026\nBy Ann\n", "sep=;", ";Tickets"])
def test_a_title_above_a_table_without_a_header(tmp_path, title, setting):
    path = write(tmp_path / "a.csv", f"{title}\nq ;a\nr;b\n")
    assert rows_of(path, setting) == [[("user", "q "), ("assistant", "a")], [("user", "r"), ("assistant", "b")]]
    assert "taken for its title" in notes(prepared(path, TEXT_MODEL, setting))[0]


def test_a_first_row_of_one_cell_is_no_title_if_it_can_be_read(tmp_path):
    path, columns = write(tmp_path / "a.csv", "q,\nr,b\n"), {"prompt": "1", "response": "2"}
    assert [row[0] for row in turns_of([path], PromptReadOptions(columns=columns))] == [("user", "q"), ("user", "r")]
    assert len(read(path, columns="{text: 1}")) == 2
    book = workbook(tmp_path / "a.xlsx", One=[["Tickets"], [], ["q", "a"]])
    assert turns_of([book], PromptReadOptions(columns=columns)) == [[("user", "q"), ("assistant", "a")]]
