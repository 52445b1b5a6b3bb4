import numpy as np
import pytest
import torch
import transformers

from distsyn.analysis.plots import metric_plots
from distsyn.analysis.plots.attention import compute_attention_map
from distsyn.errors import UserError
from distsyn.models.huggingface import loading
from distsyn.models.huggingface.packed_transformer import PackedTransformer

METRICS_BY_RUN = {"$x^": {"label/$\\bad{$/f1": 1.0, "confusion/$\\bad{$ -> $\\bad{$": 1234}}


def test_attention_equals_the_stock_model_for_a_one_based_layer_and_head(tiny_transformer):
    model_directory = tiny_transformer("bert")
    stock_model = transformers.AutoModel.from_pretrained(model_directory, attn_implementation="eager").eval()
    inputs = transformers.AutoTokenizer.from_pretrained(model_directory)("a cat", return_tensors="pt")
    with torch.no_grad():
        expected = stock_model(**inputs, output_attentions=True).attentions[1][0, 0]
    network = PackedTransformer(loading.load_network(model_directory)).network
    tokenizer = loading.load_tokenizer(model_directory)
    tokens, weights = compute_attention_map(network, tokenizer, "a cat", layer=2, head=1)
    assert tokens == ["[CLS]", "a", "cat", "[SEP]"]
    np.testing.assert_allclose(weights, expected, atol=1e-6)
    with pytest.raises(UserError, match="2 layers of 2 heads"):
        compute_attention_map(network, tokenizer, "a cat", layer=3, head=1)


def test_runs_scored_on_different_examples_are_not_plotted_together(tmp_path):
    example_counts = {"a": 4, "b": 6}
    runs = {name: {"subset/x/accuracy": 0.5, "subset/x/examples": count} for name, count in example_counts.items()}
    with pytest.raises(UserError, match="a and b differ"):
        metric_plots.plot_error_rates(runs, tmp_path / "a.pdf")
    assert not list(tmp_path.iterdir())


def test_labels_stay_text(tmp_path):
    metric_plots.plot_confusion_matrices(METRICS_BY_RUN, tmp_path / "a.svg")
    svg_text = (tmp_path / "a.svg").read_text()
    assert "$\\bad{$" in svg_text
    assert "1,234" in svg_text


@pytest.mark.parametrize("suffix", ["pdf", "png", "svg"])
def test_a_plot_replaces_only_an_earlier_plot(tmp_path, suffix):
    output_path = tmp_path / f"figure.{suffix}"
    metric_plots.plot_confusion_matrices(METRICS_BY_RUN, output_path)
    metric_plots.plot_confusion_matrices(METRICS_BY_RUN, output_path)
    output_path.write_text("A user's figure.")
    with pytest.raises(UserError, match="is not a distsyn plot"):
        metric_plots.plot_confusion_matrices(METRICS_BY_RUN, output_path)
    assert output_path.read_text() == "A user's figure."
