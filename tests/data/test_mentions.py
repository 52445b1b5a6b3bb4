"""Entity mention spans: their forms, miscounted offsets, and blinding."""

import pytest

from distsyn.data.io.records import Record
from distsyn.data.mentions import blind_mentions, read_mention, reject_off_by_one_spans
from distsyn.errors import UserError

EMOJI_TEXT = "🎉🎉 Zorbinol slows quexamide in rats."


def read_head(text, head):
    return read_mention(Record("data.jsonl", 1, {"text": text, "head": head}), "head")


def check_offsets(*rows):
    records = [
        Record("data.jsonl", line_number, {"text": text, "head": head, "tail": tail})
        for line_number, (text, head, tail) in enumerate(rows, 1)
    ]
    assert list(reject_off_by_one_spans(records, ("head", "tail"))) == records


@pytest.mark.parametrize("head", [[[0, 1], [7, 15]], "0-1;7-15", "[[7, 15], [0, 1]]"])
def test_mention_may_be_discontinuous(head):
    assert read_head("X or Y blockers", head) == ((0, 1), (7, 15))


@pytest.mark.parametrize(("head", "expected"), [([5, 13], r"\[3, 11\]"), ([20, 29], r"\[18, 27\]"), ([33, 37], "")])
def test_utf16_offsets_are_refused_with_the_correct_span(head, expected):
    with pytest.raises(UserError, match=rf"data\.jsonl:1: .*UTF-16.*{expected}"):
        read_head(EMOJI_TEXT, head)


@pytest.mark.parametrize("head", [(3, 11), (3, 6), (21, 27)])
def test_code_point_offsets_after_an_emoji_are_accepted_even_inside_a_word(head):
    assert read_head(EMOJI_TEXT, list(head)) == (head,)


def test_span_is_compared_with_the_text_beside_it():
    assert read_head(EMOJI_TEXT, {"start": 5, "end": 13, "text": "rbinol s"}) == ((5, 13),)
    assert read_head("Tea helps", {"start": 0, "end": 3, "text": "tea"}) == ((0, 3),)
    with pytest.raises(UserError, match="covers 'Te', but its `text` is 'Tea'"):
        read_head("Tea helps", {"start": 0, "end": 2, "text": "Tea"})


@pytest.mark.parametrize(
    ("head", "tail", "message"),
    [([0, 2], [10, 14], "end one character before"), ([1, 3], [11, 15], "start one character after")],
)
def test_systematically_shifted_offsets_are_refused(head, tail, message):
    with pytest.raises(UserError, match=rf"data\.jsonl:1: .*{message}"):
        check_offsets(("Tea helps sleep.", head, tail))


def test_occasional_spans_inside_a_word_are_accepted():
    check_offsets(("cats chase dogs", [0, 3], [11, 14]))
    check_offsets(("Tea helps sleepy cats", [0, 3], [10, 15]), ("Tea helps sleepy dogs", [0, 3], [10, 15]))


@pytest.mark.parametrize(
    ("text", "head", "tail", "other_mentions", "expected"),
    [
        ("A b, C and Dd.", [(11, 13)], [(0, 3)], [[(5, 6)]], "drug2, drug0 and drug1."),
        ("preAAs or B", [(3, 5)], [(10, 11)], [], "pre drug1 s or drug2"),
        ("X or Y blockers", [(0, 1), (7, 15)], [(5, 6), (7, 15)], [], "drug1 or drug2 blockers"),
        ("vitamin A and D", [(0, 9)], [(0, 7), (14, 15)], [[(8, 9)]], "drug1 and drug2"),
        ("beta blocker.", [(0, 12)], [(5, 12)], [], "drug1 drug2."),
    ],
)
def test_blinding_replaces_mentions_with_placeholders(text, head, tail, other_mentions, expected):
    passage = blind_mentions(text, head, tail, other_mentions, "drug")
    assert passage.text == expected
    assert [expected[start:end] for ((start, end),) in passage.marks] == ["drug1", "drug2"]
