"""Language identification. The French, German and Spanish sentences are invented."""

import gzip
import json
import shutil
from pydoc_data.topics import topics
from unicodedata import normalize

import pytest

from distsyn.errors import UserError
from distsyn.parsers import BuiltinConfig, StanzaConfig
from distsyn.parsers.corpus_language import reject_foreign_texts
from distsyn.parsers.language import find_foreign_languages, require_language
from distsyn.sentence import Document, Sentence
from distsyn.storage.formats.model_directory import ENGLISH_PARSER_DIRECTORY
from tests.support import RuleConfig

ENGLISH_TEXT = "The cat sleeps on the table while the children play in the garden."
FRENCH_TEXT = "Le chat dort sur la table pendant que les enfants jouent dans le jardin."


def count_foreign_texts(texts):
    """Count the texts that are rejected when each one is a document."""
    return sum(find_foreign_languages([text]) != [None] for text in texts)


@pytest.mark.parametrize(
    ("text", "expected_language"),
    [
        (FRENCH_TEXT, "fr"),
        (FRENCH_TEXT.upper(), "fr"),
        (normalize("NFD", "Nous avons mangé au restaurant hier soir."), "fr"),
        ("A note on the translation. " + f"{FRENCH_TEXT} " * 50, "fr"),
        ("Die Regierung hat neue Maßnahmen für kleine Unternehmen angekündigt.", "de"),
        ("El gato duerme sobre la mesa mientras los niños juegan en el jardín.", "es"),
        ("今天下雨。我们在家看书。", "zh"),
        ("Сегодня идёт дождь, поэтому мы остались дома.", "ru"),
    ],
    ids=lambda value: value[:20],
)
def test_other_languages_are_identified(text, expected_language):
    assert find_foreign_languages([text]) == [expected_language]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Funny joke.",
        "door is open .",
        "Ludwig van Beethoven met José de la Cruz in São Paulo.",
        "François Hollande visits Saint-Étienne on Monday.",
        "He lives in 北京 now.",
        "fluconazole ketoconazole itraconazole sildenafil",
        "de novo in vivo in vitro assays",
        "A , amygdala ; Ce , Cerebellum ; Cx , cortex ; Me , medulla oblongata .",
        "sudo apt install libxml2-dev",
        "def func[T](arg: T): return len(arg) == 3",
        "https://example.fr/le/chat/dort @le_chat #jardin",
        f'She wrote "{FRENCH_TEXT}" on the board, and the class had to translate it with their books closed.',
    ],
    ids=lambda text: text[:20],
)
def test_short_technical_and_name_laden_english_is_accepted(text):
    assert find_foreign_languages([text]) == [None]


def test_short_phrases_are_identified_together():
    phrases = ["Sehr guter Film", "Nicht gut", "Zu lang", "Schnelle Lieferung und gute Qualität."]
    assert count_foreign_texts(phrases) == 0
    assert find_foreign_languages(phrases) == ["de"] * 4


def test_undetermined_paragraphs_take_the_language_of_their_document():
    treebank_sentence = Sentence.from_words(FRENCH_TEXT.split(), "treebank")
    treebank_sentence.heads = [0] + [1] * (len(treebank_sentence) - 1)
    texts = [
        *(Document("french", "Chapitre 1"), Document("french", FRENCH_TEXT, 12)),
        *(Document("english", "Chapter 1"), Document("english", ENGLISH_TEXT * 2, 11)),
        Document("english", FRENCH_TEXT, 200),
        treebank_sentence,
    ]
    rejections = []
    assert reject_foreign_texts(texts, rejections) == [texts[2], texts[3], treebank_sentence]
    assert [rejection[:2] for rejection in rejections] == [("french", 0), ("french", 12), ("english", 200)]


def test_only_parsers_known_to_be_english_are_guarded(tmp_path):
    copied_model = shutil.copytree(ENGLISH_PARSER_DIRECTORY, tmp_path / "copy")
    trained_model = shutil.copytree(ENGLISH_PARSER_DIRECTORY, tmp_path / "trained")
    (trained_model / "model.safetensors").write_bytes(b"other weights")
    for config in [BuiltinConfig(), BuiltinConfig(model=copied_model), StanzaConfig(), StanzaConfig(lang="english")]:
        with pytest.raises(UserError, match=r"data\.train is not English.*parser\.kind=stanza parser\.lang=fr"):
            require_language(config, [FRENCH_TEXT], "data.train")
    unguarded_configs = [BuiltinConfig(model=trained_model), BuiltinConfig(check_language=False), RuleConfig()]
    for config in [*unguarded_configs, StanzaConfig(lang="fr")]:
        require_language(config, [FRENCH_TEXT], "data.train")


def test_english_dataset_with_some_foreign_text_is_accepted():
    require_language(BuiltinConfig(), [ENGLISH_TEXT] * 9 + [FRENCH_TEXT], "data.train")


@pytest.mark.slow
def test_no_paragraph_of_the_python_reference_is_rejected():
    assert count_foreign_texts(paragraph for topic in topics.values() for paragraph in topic.split("\n\n")) == 0


@pytest.mark.slow
def test_error_rates_on_real_data(real_data, read_ewt_paragraphs):
    def read_lines(path):
        with gzip.open(real_data / "data" / path, "rt", encoding="utf-8") as file:
            return list(file)

    assert count_foreign_texts(paragraph.text for paragraph in read_ewt_paragraphs("train")) == 0
    assert count_foreign_texts(line.split("\t")[0] for line in read_lines("goemotions/dev.tsv.gz")) == 0
    # A few of C4's pages really are in German or French.
    assert count_foreign_texts(json.loads(line)["text"] for line in read_lines("text/web/c4_sample.jsonl.gz")) <= 3
    chinese_lines = read_lines("ud-chinese/zh_gsdsimp-ud-test.conllu.gz")
    chinese_texts = [line.removeprefix("# text = ") for line in chinese_lines if line.startswith("# text = ")]
    assert count_foreign_texts(chinese_texts) >= 0.99 * len(chinese_texts)
