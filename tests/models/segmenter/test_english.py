"""The included English segmenter on real kinds of text, and the one of release 0.1.0."""

import textwrap

import pytest

import distsyn
from distsyn.models.segmenter.model import Segmenter
from distsyn.models.segmenter.versions import get_segmenter_directory
from distsyn.parsers import BuiltinConfig
from distsyn.parsers.versions import LEGACY_PARSER_FINGERPRINT
from distsyn.sentence import Document
from distsyn.storage.formats.model_directory import ENGLISH_PARSER_DIRECTORY

SEGMENTER = Segmenter.from_directory(ENGLISH_PARSER_DIRECTORY)


def split_sentences(text, segmenter=SEGMENTER):
    (sentences,) = segmenter.segment_paragraphs([Document("", text)])
    return [text[sentence.starts[0] : sentence.ends[-1]] for sentence in sentences]


def split_words(text, segmenter=SEGMENTER):
    (sentences,) = segmenter.segment_paragraphs([Document("", text)])
    return [word for sentence in sentences for word in sentence.words]


def assert_boundaries(marked_text):
    """Assert that the sentences of `marked_text` end exactly at its `|` characters, which are not part of the text."""
    assert split_sentences(marked_text.replace("|", "")) == [part.strip() for part in marked_text.split("|")]


@pytest.mark.parametrize(
    "marked_text",
    [
        "Velmar et al. showed that it works.",
        "The loss falls (Fig. 2).",
        "I met Prof. Velmar yesterday.",
        "It took approx. 3 hours.",
        "This follows Velmar et al. (2020) and Orsk et al. [4].| See Eq. 3 on p. 12.",
        "The method is due to Velmar et al.| It is fast.",
        "J. K. Velmar joined Orsk Corp. in Jan. 2004.| She left for the U.S. in May.",
        "We use a buffer, e.g. Tris, at 5 p.m. on weekdays.| The rest is discarded.",
        "They sell pens, ink, etc.| We bought none.",
        '"Is it ready?" she asked.| "Not yet."| He left.',
        "The town was founded in 1820.[3]| It grew quickly.",
    ],
)
def test_abbreviations_citations_and_quotations_end_only_real_sentences(marked_text):
    assert_boundaries(marked_text)


@pytest.mark.parametrize(
    "marked_text",
    [
        "- Wash the flask|\n- Add the buffer|\n- Close the lid",
        "1. wash the flask|\n2. add the buffer",
        "You need:|\r\n  * a flask that holds\r\n    two litres|\r\n  * a lid",
        "(a) the tenant pays the rent;|\n(b) the owner repairs the roof.",
        "\u2022wash it|\n\u2022dry it",
        "1) Wash the flask| 2) Add the buffer",
        "1. The values are in Table 2.| They are small.",
        "## Methods|\nwe washed the flask",
        "Methods|\nWe washed the flask with water and then\nleft it to dry.",
        "Methods\n=======|\nwe washed it",
        "no final mark|\n\nand a new paragraph",
    ],
)
def test_list_items_and_headings_are_sentences(marked_text):
    assert_boundaries(marked_text)


def test_wrapping_prose_does_not_change_its_sentences():
    sentences = [
        "The survey - the first of its kind - was led by J. Velmar and M. Orsk in the north of New Zealand.",
        "It covered the area in Fig. 2 and found (a) moss, lichen and ferns in most of the plots.",
    ]
    text = " ".join(sentences)
    for width in range(40, 100):
        wrapped_sentences = split_sentences(textwrap.fill(text, width))
        assert [" ".join(sentence.split()) for sentence in wrapped_sentences] == sentences


def test_full_width_marks_end_sentences():
    assert_boundaries("今天下雨。|我们在家看书。|明天去公园。")


@pytest.mark.parametrize(
    "identifier",
    [
        "10.5555/demo.2020.001",
        "10.1016/S0140-6736(97)11096-0",
        "@river_lab",
        "#OpenScience",
        "https://example.org/wiki/Tree_(graph)",
        "ftp://example.org/a.tar.gz",
        "first.last@example.org",
        "example.org",
    ],
)
@pytest.mark.parametrize("context", ["It is at {} for now .", "It is at {}. We agree .", "It is there ({}) now ."])
def test_identifier_is_one_word(identifier, context):
    assert identifier in split_words(context.format(identifier))


def test_parse_keeps_list_lines_for_the_segmenter():
    texts = ["- Wash the flask\n- Add the buffer\n- Close the lid", "1. wash the flask\n2. add the buffer"]
    assert list(map(len, distsyn.parse(texts))) == [3, 2]


def test_result_does_not_depend_on_the_other_paragraphs():
    texts = ["(an open bracket. and more", "Done. it ends) here. Yes", " ", "1. A list\n2. Of two", "ok"]
    documents = [Document("", text) for text in texts]
    expected = [SEGMENTER.segment_paragraphs([document])[0] for document in documents]
    assert SEGMENTER.segment_paragraphs(documents) == expected


def test_segmenter_of_release_0_1_0_is_unchanged():
    segmenter = Segmenter.from_directory(get_segmenter_directory(ENGLISH_PARSER_DIRECTORY, "0.1.0"))
    assert split_sentences("I met Prof. Velmar yesterday.", segmenter) == ["I met Prof.", "Velmar yesterday."]
    assert len(split_sentences("- Wash the flask\n- Add the buffer\n- Close the lid", segmenter)) == 1
    assert split_words("Follow @river_lab for news.", segmenter) == ["Follow", "@", "river", "_lab", "for", "news", "."]
    assert BuiltinConfig(segmenter="0.1.0").fetch(download=False) == LEGACY_PARSER_FINGERPRINT
    assert BuiltinConfig().fetch(download=False) != LEGACY_PARSER_FINGERPRINT
