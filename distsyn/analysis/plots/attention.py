"""One attention head of each of several transformers, on one text (the DSE paper's Figure 6)."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.collections import LineCollection

from distsyn.analysis.plots.style import COLORS, create_figure
from distsyn.errors import UserError

MAX_TOKENS = 64


class AttentionMap(NamedTuple):
    tokens: list[str]
    weights: np.ndarray  # [query, key]


def compute_attention_map(network: Any, tokenizer: Any, text: str, layer: int, head: int) -> AttentionMap:
    """Return the attention weights on `text` of one `head` in one `layer`. Both are 1-based."""
    token_ids = tokenizer.backend_tokenizer.encode(text).ids
    max_tokens = min(MAX_TOKENS, network.config.max_position_embeddings - 2)
    if len(token_ids) > max_tokens:
        raise UserError(f"--text has {len(token_ids)} subword tokens. Shorten it to {max_tokens}.")
    network.set_attn_implementation("eager")  # The other implementations never materialize the weights.
    with torch.no_grad():
        attentions = network.eval()(torch.tensor([token_ids]), output_attentions=True).attentions
    head_count = attentions[0].shape[1]
    if layer > len(attentions) or head > head_count:
        raise UserError(f"The model has {len(attentions)} layers of {head_count} heads. Lower --layer or --head.")
    tokens = [token.lstrip("\u0120\u2581") or token for token in tokenizer.convert_ids_to_tokens(token_ids)]
    return AttentionMap(tokens, attentions[layer - 1][0, head - 1].numpy())


def plot_attention(attention_maps: Mapping[str, AttentionMap], caption: str, output_path: Path) -> None:
    """Plot one panel for each model name in `attention_maps`."""
    row_count = max(len(attention_map.tokens) for attention_map in attention_maps.values())
    with create_figure(output_path, 3.2 * len(attention_maps), 0.8 + 0.2 * row_count) as figure:
        panels = figure.subplots(1, len(attention_maps), squeeze=False)[0]
        for axes, (name, (tokens, weights)) in zip(panels, attention_maps.items(), strict=True):
            segments = [[(0, query_index), (1, key_index)] for query_index, key_index in np.ndindex(weights.shape)]
            strengths = weights.ravel().clip(0, 1)
            lines = LineCollection(segments, linewidths=3.5 * strengths, colors=COLORS[0], alpha=strengths**0.4)
            axes.add_collection(lines)
            for row_index, token in enumerate(tokens):
                axes.text(-0.04, row_index, token, ha="right", va="center")
                axes.text(1.04, row_index, token, ha="left", va="center")
            axes.set(title=name, xlim=(-0.6, 1.6), ylim=(row_count - 0.5, -0.5))
            axes.set_axis_off()
        figure.supxlabel(f"{caption}. Left attends to right; a line's width is its weight.", fontsize=8)
