"""Plots of NLI models' predictions on sentence pairs (the communication paper's Figures 6 and 7)."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from distsyn.analysis.plots.style import create_figure


class PairPredictions(NamedTuple):
    """One value for each sentence pair."""

    is_entailed: np.ndarray
    probabilities: np.ndarray  # Of entailment.
    distances: np.ndarray  # Between the two sentence vectors.

    def compute_semantic_deviation(self) -> float:
        """Return the standard deviation of the gap between the label and the similarity, scaled to [0, 1]."""
        similarities = (self.distances.max() - self.distances) / (np.ptp(self.distances) or 1)
        return float(np.abs(self.is_entailed - similarities).std())


def plot_deviation(predictions_by_run: Mapping[str, PairPredictions], output_path: Path) -> None:
    """Plot each run's semantic deviation."""
    deviations = [predictions.compute_semantic_deviation() for predictions in predictions_by_run.values()]
    run_count = len(deviations)
    with create_figure(output_path, 5, 0.8 + 0.3 * run_count) as figure:
        axes = figure.subplots()
        bars = axes.barh(range(run_count), deviations, 0.6, tick_label=list(predictions_by_run))
        axes.bar_label(bars, fmt="%.3f", padding=3)
        axes.set(xlabel="Semantic deviation", ylim=(run_count - 0.5, -0.5))
        axes.margins(x=0.15)


def plot_confidence(predictions_by_run: Mapping[str, PairPredictions], output_path: Path) -> None:
    """Plot each pair's probability of entailment, in one panel for each run."""
    with create_figure(output_path, 0.5 + 2.8 * len(predictions_by_run), 3) as figure:
        panels = figure.subplots(1, len(predictions_by_run), sharey=True, squeeze=False)[0]
        for axes, (run_name, predictions) in zip(panels, predictions_by_run.items(), strict=True):
            marker_size = 12 if len(predictions.is_entailed) < 1000 else 3
            handles = []
            for mask, marker in (predictions.is_entailed, "o"), (~predictions.is_entailed, "^"):
                coordinates = np.flatnonzero(mask), predictions.probabilities[mask]
                handles.append(axes.scatter(*coordinates, marker_size, marker=marker, alpha=0.6, linewidth=0))
            axes.axhline(0.5, color="grey", linewidth=0.6, linestyle="--")
            axes.set(title=run_name, xlabel="Pair", ylim=(-0.03, 1.03))
        panels[0].set(ylabel="Probability of entailment")
        labels = ["Entailed", "Not entailed"]
        figure.legend(handles, labels, loc="outside upper center", ncols=2, markerscale=(30 / marker_size) ** 0.5)
