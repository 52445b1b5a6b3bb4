"""Which label values are classes, through the tasks that apply the rules."""

import unicodedata

import pytest

from distsyn.errors import UserError
from distsyn.tasks import ClassificationConfig, Example, NLIConfig, RelationConfig

BINARY_LABELS = ["good", "bad"] * 20
CLASSIFICATION = ClassificationConfig()


def create_examples(labels):
    return [Example(index, f"data.csv:{index + 2}", "", (), label) for index, label in enumerate(labels)]


def fit_task(config, labels):
    task = config.build()
    return task.fit_labels(task.clean_training_labels(create_examples(labels)))


def clean_test_labels(task, labels):
    return [example.label for example in task.clean_evaluation_labels(create_examples(labels), "data.test")]


@pytest.mark.parametrize(
    ("config", "labels", "expected"),
    [
        (CLASSIFICATION, ["1", "1.0", "0.00", "1.000000000000000000e+00"], ("0", "1")),
        (CLASSIFICATION, ["+1", "+1", "1", "-1"], ("+1", "-1")),
        (CLASSIFICATION, ["-1", "0", "1"] * 5, ("-1", "0", "1")),
        (CLASSIFICATION, ["-1"] * 60 + ["0", "1"] * 200, ("-1", "0", "1")),
        (CLASSIFICATION, ["-2", "-1", "0", "0", "0", "0", "2"], ("-1", "-2", "0", "2")),
        (CLASSIFICATION, ["0", "1"] * 20 + ["-1"] * 3, ("0", "1")),
        (CLASSIFICATION, ["0", "1", "2", "-1"], ("0", "1", "2")),
        (CLASSIFICATION, ["+", "-", "+"], ("+", "-")),
        (CLASSIFICATION, ["EU", "NA", "AS"] * 5, ("AS", "EU", "NA")),
        (CLASSIFICATION, [*BINARY_LABELS, "none"], ("bad", "good", "none")),
        (CLASSIFICATION, ["007", "7", "1.1", "1.10"], ("007", "1.1", "1.10", "7")),
        (CLASSIFICATION, ["1", "1.5", "2", "2.5", "3"] * 4, ("1", "1.5", "2", "2.5", "3")),
        (CLASSIFICATION, ["café", unicodedata.normalize("NFD", "Café"), "tea"], ("café", "tea")),
        (ClassificationConfig(labels=("NaN",)), [*BINARY_LABELS, "NaN"], ("bad", "good", "NaN")),
        (NLIConfig(), [*BINARY_LABELS, "-"], ("bad", "good")),
        (RelationConfig(), [*BINARY_LABELS, "NA"], ("bad", "good", "NA")),
        (RelationConfig(), [*BINARY_LABELS, "None"], ("bad", "good", "None")),
        (RelationConfig(negative_label="N/A"), [*BINARY_LABELS, "N/A"], ("bad", "good", "N/A")),
    ],
)
def test_training_labels_give_the_expected_classes(config, labels, expected):
    assert fit_task(config, labels).labels == expected


@pytest.mark.parametrize("marker", ["NA", "-", "NaN", "null", "None", "N/A", "#N/A", "<NA>", "?"])
def test_missing_value_marker_is_refused_with_its_line(marker):
    with pytest.raises(UserError, match=r"data\.csv:42: .* marks a missing value"):
        fit_task(CLASSIFICATION, [*BINARY_LABELS, marker])
    with pytest.raises(UserError, match=r"data\.csv:3: .* marks a missing value"):
        clean_test_labels(fit_task(CLASSIFICATION, BINARY_LABELS), ["good", marker])


def test_na_beside_another_negative_relation_label_is_a_missing_value():
    with pytest.raises(UserError, match="marks a missing value"):
        fit_task(RelationConfig(), [*["causes", "no_relation"] * 20, "NA"])


@pytest.mark.parametrize(
    "scores",
    [[index / 8 for index in range(40)], [index % 26 / 5 for index in range(500)], list(range(100, 140))],
    ids=["unique", "similarity scale", "integers"],
)
def test_continuous_scores_are_refused(scores):
    with pytest.raises(UserError, match="continuous scores"):
        fit_task(CLASSIFICATION, list(map(str, scores)))


def test_test_labels_are_matched_to_the_classes():
    task = fit_task(CLASSIFICATION, ["0", "1"])
    assert clean_test_labels(task, ["1.0", "0.0", "-1", "+1"]) == ["1", "0", "1"]
    assert clean_test_labels(task, ["-1", "-1.0"]) == [None, None]
    assert clean_test_labels(fit_task(CLASSIFICATION, ["-1", "1"]), ["-1", "-1"]) == ["-1", "-1"]


def test_unseen_labels_are_counted_as_errors_unless_all_are_unseen():
    task = fit_task(CLASSIFICATION, BINARY_LABELS)
    examples = task.clean_evaluation_labels(create_examples(["good", "mixed"]), "data.test")
    metrics = task.compute_metrics(examples, [{"prediction": "good"}] * 2)
    assert (metrics["accuracy"], metrics["unseen_label_examples"]) == (0.5, 1)
    with pytest.raises(UserError, match=r"'negative', 'positive'.*'bad', 'good'"):
        clean_test_labels(task, ["positive", "negative"])


@pytest.mark.parametrize("stored_labels", [("0.0", "1.0"), ("0", "0.0", "1", "1.0")])
def test_model_with_float_labels_from_release_0_1_0_scores_correctly(stored_labels):
    task = ClassificationConfig(labels=stored_labels).build()
    examples = task.clean_evaluation_labels(create_examples(["1", "1.0", "0"]), "data.test")
    assert (task.collate_labels(examples) >= 0).all()
    assert task.compute_metrics(examples, [{"prediction": "1.0"}] * 3)["accuracy"] == 2 / 3


def test_snli_dash_is_not_scored_even_if_an_old_model_has_it_as_a_class():
    task = NLIConfig(labels=("-", "entailment", "neutral")).build()
    assert clean_test_labels(task, ["-", "neutral"]) == ["neutral"]
    assert clean_test_labels(task, ["-"]) == [None]
