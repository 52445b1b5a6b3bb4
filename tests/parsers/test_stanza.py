"""The Stanza parser and its fast path, compared with stock Stanza."""

import pytest
import torch

from distsyn.models.layers.int8_linear import supports_int8
from distsyn.parsers import StanzaConfig, stanza_fast
from distsyn.parsers.stanza import MAX_WORD_CHARS
from distsyn.sentence import Passage
from distsyn.tasks import RelationConfig

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def stanza_parser(stanza_models):
    return StanzaConfig(model=stanza_models).build("cpu")


@pytest.fixture(scope="module")
def ewt_paragraphs(read_ewt_paragraphs):
    candidates = read_ewt_paragraphs("dev")[::12]
    return [paragraph for paragraph in candidates if max(map(len, paragraph.text.split())) <= MAX_WORD_CHARS]


@pytest.fixture(scope="module")
def sample_sentences(stanza_parser, ewt_paragraphs):
    return [sentence for sentences in stanza_parser.tokenize(ewt_paragraphs[:12]) for sentence in sentences]


@pytest.fixture(scope="module")
def stock_annotations(stanza_models, ewt_paragraphs):
    """Stock Stanza's annotation of each word, by the value of `resolve_head_constraints`."""
    from stanza import Pipeline

    pipeline = Pipeline("en", dir=str(stanza_models), download_method=None, use_gpu=False, logging_level="ERROR")
    annotations = {}
    for resolve_constraints in (False, True):
        pipeline.processors["depparse"].config["resolve_head_constraints"] = resolve_constraints
        documents = pipeline.bulk_process([paragraph.text for paragraph in ewt_paragraphs])
        words = [word for document in documents for word in document.iter_words()]
        annotations[resolve_constraints] = [
            (word.text, word.upos, word.lemma, word.head, word.deprel) for word in words
        ]
    return annotations


@pytest.mark.parametrize(
    ("route", "resolve_constraints", "min_agreement"),
    [("stock", False, 1), ("fp32", False, 1), ("fp32", True, 1), ("fast", False, 0.99), ("int8", False, 0.99)],
)
def test_every_route_matches_stock_stanza(
    stanza_parser, ewt_paragraphs, stock_annotations, route, resolve_constraints, min_agreement, monkeypatch
):
    monkeypatch.setitem(
        stanza_parser.pipeline.processors["depparse"].config, "resolve_head_constraints", resolve_constraints
    )
    stanza_parser.apply_calibration({"route": route})
    actual = []
    for sentence in stanza_parser.parse_documents(ewt_paragraphs):
        actual += zip(sentence.words, sentence.upos, sentence.lemmas, sentence.heads, sentence.relations, strict=True)
    expected = stock_annotations[resolve_constraints]
    match_count = sum(left == right for left, right in zip(actual, expected, strict=True))
    assert match_count >= min_agreement * len(expected) > 1000


def test_fast_path_patches_stanza_methods_and_shares_the_backward_pass(stanza_parser, sample_sentences, monkeypatch):
    """This fails if Stanza stops calling a method that is patched."""
    calls = []

    def record_calls(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(name) or method(*args, **kwargs))

    patch_names = ["_run_packed_lstm", "_apply_bilinear", "_score_relations", "_decode_trees"]
    for name in patch_names:
        record_calls(stanza_fast, name)
    record_calls(stanza_fast.CharacterStateEncoder, "_compute_states")
    stanza_parser.apply_calibration({"route": "stock"})
    stanza_parser.annotate(sample_sentences[:3])
    assert not calls
    stanza_parser.apply_calibration({"route": "fp32"})
    stanza_parser.annotate(sample_sentences[:3])
    stanza_parser.apply_calibration({"route": "stock"})
    assert set(calls) == {*patch_names, "_compute_states"}
    assert calls.count("_compute_states") == 3  # Stock Stanza makes four passes.


@pytest.mark.parametrize(("raises", "expected_summary"), [(True, "failed with AttributeError"), (False, "fp32 gave")])
def test_calibration_falls_back_to_stock_if_the_fast_path_disagrees(
    stanza_parser, sample_sentences, raises, expected_summary, monkeypatch
):
    assert stanza_parser.calibrate_backend(sample_sentences)["route"] in ("int8", "fast", "fp32")
    score_relations = stanza_fast._score_relations

    def score_relations_incorrectly(layer, *inputs):
        return layer.missing_attribute if raises else torch.roll(score_relations(layer, *inputs), 1, -1)

    stanza_parser.apply_calibration({"route": "stock"})
    monkeypatch.setattr(stanza_fast, "_score_relations", score_relations_incorrectly)
    calibration = stanza_parser.calibrate_backend(sample_sentences)
    assert calibration["route"] == stanza_parser.route == "stock"
    assert expected_summary in calibration["summary"]


@pytest.mark.usefixtures("without_bf16")
@pytest.mark.parametrize("route", ["int8", "fast"])
def test_calibration_tries_int8_only_if_it_is_configured(stanza_parser, sample_sentences, route, monkeypatch):
    """Models of release 0.1.0 store `fast`, and must get the same trees as before."""
    monkeypatch.setattr(stanza_parser, "config", stanza_parser.config.model_copy(update={"route": route}))
    tried_routes = stanza_parser.calibrate_backend(sample_sentences)["same_arcs"]
    assert ("int8" in tried_routes) == (route == "int8" and supports_int8(torch.device("cpu")))


def test_each_sentence_gets_its_own_confidence_except_on_the_stock_route(stanza_parser, sample_sentences):
    def compute_confidences(sentences):
        copies = [sentence.copy_without_tree() for sentence in sentences]
        stanza_parser.annotate(copies)
        assert {type(relation) for sentence in copies for relation in sentence.relations} == {str}
        return [sentence.confidence for sentence in copies]

    sentences = sample_sentences[:8]
    stanza_parser.apply_calibration({"route": "fp32"})
    confidences = compute_confidences(sentences)
    assert confidences == pytest.approx([compute_confidences([sentence])[0] for sentence in sentences], abs=1e-4)
    assert 0 < min(confidences) < max(confidences) <= 1
    stanza_parser.apply_calibration({"route": "stock"})
    assert set(compute_confidences(sentences)) == {None}


def test_uncalibrated_parser_stays_stock_until_it_has_enough_words(stanza_models, ewt_paragraphs):
    stanza_parser = StanzaConfig(model=stanza_models).build("cpu")
    stanza_parser.apply_calibration(stanza_parser.calibrate_backend([]))
    stanza_parser.parse_documents(ewt_paragraphs[:2])
    assert stanza_parser.route is None
    stanza_parser.parse_documents(ewt_paragraphs * 2)
    assert stanza_parser.route in ("int8", "fast", "fp32")


@pytest.mark.gpu
def test_fast_path_passes_calibration_on_a_gpu(stanza_models, sample_sentences):
    assert StanzaConfig(model=stanza_models).build("cuda").calibrate_backend(sample_sentences)["route"] != "stock"


def test_passage_is_one_tree_or_a_forest_and_never_empty(stanza_parser):
    passages = [Passage("It rains. We stay at home."), Passage("\u200b"), Passage("\x00")]
    for one_sentence, expected_root_counts in [(True, [1, 1, 1]), (False, [2, 1, 1])]:
        sentences = stanza_parser.parse_passages(passages, one_sentence)
        assert [sentence.heads.count(0) for sentence in sentences] == expected_root_counts


def test_each_blinded_mention_is_one_word(stanza_parser, real_data):
    task = RelationConfig(blind="drug").build()
    examples = task.read_examples(real_data / "data/ddi2013/DDICorpus-2013.zip", "test")[::60]
    passages = [example.passages[0] for example in examples]
    for passage, sentence in zip(passages, stanza_parser.parse_passages(passages, one_sentence=True), strict=True):
        assert set(passage.atoms) <= set(sentence.spans)
        assert sentence.reconstruct_text()[0].split() == passage.text.split()
