import csv
import json
from collections import Counter

import pytest

from distsyn.data.cloze.bank import read_questions
from distsyn.data.splits import list_splits
from distsyn.errors import UserError
from tests.support import write_json_records

# One question in many file formats and notations.
FILE_CONTENTS = {
    "a.csv": 'question,options,answer\nIt is ___ me.,"[""on"", ""up to""]",up to',
    "b.csv": "question,options,answer\nIt is ___ me.,\"['on', 'up to']\",B",
    "c.csv": "\ufeffQuestion;Options;Answer\r\n;;\r\nIt is _ me.;on | up to;(b)\r\n",
    "d.csv": "id,question,a),b),answer\n1,It  is ___ me. ,on,up to,b",
    "e.csv": 'Unit 4,,\n\nNo.,Question,Correct answer\n1,"1. It is (  ) me.\nA) on\nB) up to",B. up to',
    "f.csv": "question,Option 1,Option 2,Option 3,Key\nIt is [blank] me.,on,up to,,2.0",
    "a.txt": "Quiz 1\nQuestion\tOption A\tOption B\tOption C\tAnswer\nIt is_____me.\ton\tup to\t\tUp To",
    "b.txt": "Quiz 1\r\n\r\n7. It is\r\n__7__ me.\r\n\r\n  (a) on  (b) up to\r\nAnswer: b\r\n",
    "c.txt": "It is ..... me. A. on B. up to Key: B",
    "d.txt": '{"question": "It is ___ me.", "options": ["on", "up to"], "answer": "up to"}',
    "e.txt": "1.\tIt is ___ me.\nA.\ton\nB.\tup to\nAnswer:\tB\n",
    "a.json": '{\n"name": "x",\n"items": [{"question": "3. It is      me. \\nA. on B. up  to\\n", "answer": ["B"]}]}',
    "a.jsonl": '{"question": "It is \uff3f\uff3f me.", "choices": ["A. on", "B. up to"], "label": "B"}',
}


@pytest.fixture
def read_rows(tmp_path):
    """Return a function that reads (question, options, answer) tuples through a JSON Lines file."""

    def write_and_read(*rows):
        records = [dict(zip(("question", "options", "answer"), row, strict=False)) for row in rows]
        return read_questions(write_json_records(tmp_path / "q.jsonl", records), None)

    return write_and_read


def get_filled_texts(question):
    return [passage.text for passage in question.filled_passages]


@pytest.mark.parametrize("file_name", FILE_CONTENTS)
def test_every_format_gives_the_same_question(tmp_path, file_name):
    (tmp_path / file_name).write_text(FILE_CONTENTS[file_name], newline="")
    (question,) = read_questions(tmp_path / file_name, None)
    assert get_filled_texts(question) == ["It is on me.", "It is up to me."]
    assert (question.text, question.options, question.answer) == ("It is ___ me.", ("on", "up to"), "up to")


@pytest.mark.parametrize("options", [["either; or", ";and"], ["either,or", "/, and"], ["either ... or", "不填…and"]])
def test_each_part_of_an_option_fills_its_blank(read_rows, options):
    (question,) = read_rows(("He is ___ old ___ my_name.", options))
    assert get_filled_texts(question) == ["He is either old or my_name.", "He is old and my_name."]
    fillers = [[passage.text[start:end] for start, end in passage.marks[0]] for passage in question.filled_passages]
    assert fillers == [["either", "or"], ["", "and"]]


def test_dash_is_an_empty_option_unless_the_options_are_punctuation(read_rows):
    word_question, punctuation_question = read_rows(("I like ___ tea.", ["the", "-"]), ("Well ___ no.", [",", "-"]))
    assert get_filled_texts(word_question)[1] == "I like tea."
    assert get_filled_texts(punctuation_question)[1] == "Well - no."


def test_ambiguous_answer_is_read_in_the_notation_of_the_other_answers(read_rows):
    letter_or_text = ("___ cat", ["the", "a"], "a")
    assert read_rows(letter_or_text, ("___ dog", ["the", "an"], "b"))[0].answer == "the"
    assert read_rows(letter_or_text, ("___ dog", ["the", "an"], "the"))[0].answer == "a"
    with pytest.raises(UserError, match=r"q.jsonl:1: the answer 'a' is both"):
        read_rows(letter_or_text)
    position = ("___ cat", ["x", "y"], 1)
    assert read_rows(position, ("___ dog", ["x", "y"], 0))[0].answer == "y"
    assert read_rows(position, ("___ dog", ["x", "y"], 2))[0].answer == "x"


def test_answer_matches_a_canonically_equivalent_option(read_rows):
    assert read_rows(("A ___ here.", ["shop", "café"], "cafe\u0301"))[0].answer == "café"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("No blank.", ["x", "y"]), "no blank"),
        (("___ and ___", ["x; y", "z"]), "2 blanks, so 'z' needs"),
        (("___ cat and dog", ["x; y", "z; w"]), "there is one blank"),
        (("One    gap    or two?", ["x", "y"]), "2 blanks"),
        (("___ cat", ["x"]), "two or more options"),
        (("___ cat A. x",), "two or more options"),
        (("Take ___ vitamin A. A. some B. any",), "unclear where option A starts"),
        (("___ cat A. x B. y D. z",), "option D but no option C"),
        (("___ cat", ["x", "y"], 1), "both a position counted from 0 and a position counted from 1"),
        (("___ cat", ["x", "y"], "C"), "the answer 'C' is not among"),
        (("___ cat", ["x", "y"], "A. y"), "but option A is 'x'"),
        (("___ cat", ["x", "y"], ["A", "B"]), "2 answers"),
    ],
)
def test_invalid_or_ambiguous_question_is_reported_with_its_line(read_rows, row, message):
    with pytest.raises(UserError, match=f"q.jsonl:2: .*{message}"):
        read_rows(("___ dog", ["x", "y"], "x"), row)


def test_question_in_indented_json_is_reported_with_its_line(tmp_path):
    records = [{"question": "___ cat A. x B. y"}, {"question": "cat A. x B. y"}]
    (tmp_path / "q.json").write_text(json.dumps({"example": records}, indent=1))
    with pytest.raises(UserError, match=r"q\.json:7: the question has no blank"):
        read_questions(tmp_path / "q.json", None)


def test_separate_answer_key_is_joined_by_question_number(tmp_path):
    (tmp_path / "quiz.txt").write_text("Part I\n1. ___ cat\nA. x B. y\n\nPart II\n2. ___ dog\nA. x\nB. y\n")
    (tmp_path / "quiz_answers.txt").write_text("2. A\n1) [b] y\n")
    for path in (tmp_path, tmp_path / "quiz.txt"):
        actual = [(question.id, question.options, question.answer) for question in read_questions(path, None)]
        assert actual == [("1", ("x", "y"), "y"), ("2", ("x", "y"), "x")]


def test_other_blanks_of_a_passage_stay_unknown(tmp_path):
    passage = {"article": "Hi. Mr. Li  _  to the  _ .We  _ .", "options": [["x", "y"]] * 3, "answers": list("ABA")}
    path = write_json_records(tmp_path / "p.json", [passage])
    texts = [question.text for question in read_questions(path, None)]
    assert texts == ["Mr. Li ___ to the [?] .", "Mr. Li [?] to the ___ .", "We ___ ."]
    assert read_questions(path, None, context_sentences=1)[0].text == "Hi. Mr. Li ___ to the [?] .We [?] ."


def test_train_split_of_a_directory_excludes_its_other_files(tmp_path):
    for name in ("train", "test", "other"):
        write_json_records(tmp_path / f"q_{name}.jsonl", [{"question": f"___ {name}", "options": ["x", "y"]}])
    assert list_splits(tmp_path) == {"train", "test"}
    assert [question.text for question in read_questions(tmp_path, "train")] == ["___ train"]


def test_msr_challenge_is_the_same_in_both_formats(real_data):
    def get_key(question):
        return "".join(question.text.split()), frozenset(question.options)

    directory = real_data / "data/msr-scc"
    csv_questions = read_questions(directory / "testing_data.csv", None)
    csv_answers = {get_key(question): question.answer for question in csv_questions}
    text_questions = read_questions(directory / "human_format", None)
    assert len(csv_answers) == len(text_questions) == 1040
    assert {len(options) for _, options in csv_answers} == {5}
    assert None not in csv_answers.values()
    assert set(map(get_key, text_questions)) == set(csv_answers)
    answered_questions = [question for question in text_questions if question.answer]
    assert [csv_answers[get_key(question)] == question.answer for question in answered_questions] == [True] * 240


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "passage_count", "question_count"),
    [("train", 5513 - 1, 76850), ("dev", 805, 11067), ("test", 813, 11516)],  # One training passage has no blank.
)
def test_cloth_has_its_published_counts(real_data, split, passage_count, question_count):
    questions = read_questions(real_data / "data/cloth/CLOTH.tar.gz", split)
    assert len({question.doc_id for question in questions}) == passage_count
    assert len({question.id for question in questions if question.answer is not None}) == question_count


def test_gaokao_is_the_same_as_json_as_a_spreadsheet_and_after_export(real_data, tmp_path):
    def read_content(path):
        return [(question.filled_passages, question.answer) for question in read_questions(path, None)]

    json_path = real_data / "data/gaokao/2010-2013_English_MCQs.json"
    questions = read_questions(json_path, None)
    option_and_blank_counts = Counter((len(question.options), question.text.count("___")) for question in questions)
    assert option_and_blank_counts == {(4, 1): 100, (4, 2): 5}
    assert get_filled_texts(questions[25])[0].startswith("I refuse to accept the blame for something who was")

    rows = [(record["question"], record["answer"][0]) for record in json.loads(json_path.read_bytes())["example"]]
    with (tmp_path / "q.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([("Exam", ""), ("Question", "Answer"), *rows])
    write_json_records(tmp_path / "q.jsonl", [question.to_record() for question in questions])
    assert read_content(tmp_path / "q.csv") == read_content(tmp_path / "q.jsonl") == read_content(json_path)
