"""`distsyn plot`: compares runs in one figure."""

from collections.abc import Sequence
from pathlib import Path

from distsyn.analysis.plots import metric_plots, nli
from distsyn.analysis.plots.style import validate_plot_path
from distsyn.errors import UserError
from distsyn.storage.formats.run_directory import RunDirectory

EXAMPLE_TEXT = "Linda is a hard student and she usually studies English every evening"  # From the DSE paper.


def write_plot(
    kind: str, runs: Sequence[str], names: Sequence[str], output_path: Path, text: str | None, layer: int, head: int
) -> None:
    """Write one plot.

    Args:
        kind: The type of plot, as the command line names it.
        runs: Run directories or, for `attention`, any BERT-family models.
        names: A legend label for each run. If empty, labels are derived from the paths.
        output_path: A .pdf, .png or .svg file.
        text: The input of `attention` and `weights`.
        layer: The 1-based layer for `attention`.
        head: The 1-based attention head for `attention`.
    """
    validate_plot_path(output_path)
    names = names or derive_run_labels(runs)
    if len(set(names)) != len(runs) or len(names) != len(runs):
        raise UserError(f"There are {len(runs)} runs. Pass a distinct --name for each, or none.")
    runs_by_name = dict(zip(names, runs, strict=True))
    if kind == "errors":
        return metric_plots.plot_error_rates(_read_metrics(runs_by_name), output_path)
    if kind == "confusion":
        return metric_plots.plot_confusion_matrices(_read_metrics(runs_by_name), output_path)
    if kind == "length":
        return metric_plots.plot_by_length(_read_metrics(runs_by_name), _get_selection_metric(runs), output_path)

    # The other plots need torch, which takes seconds to import.
    from distsyn.analysis.plots import attention, communication_weights
    from distsyn.commands import plot_inputs

    text = text or EXAMPLE_TEXT
    if kind == "attention":
        attention_maps = {
            name: attention.compute_attention_map(*plot_inputs.load_transformer(run), text, layer, head)
            for name, run in runs_by_name.items()
        }
        attention.plot_attention(attention_maps, f"Layer {layer}, head {head}", output_path)
    elif kind == "weights":
        sentence, attention_by_step = plot_inputs.compute_communication_attention(runs, text)
        communication_weights.plot_communication_weights(sentence, attention_by_step, output_path)
    elif kind == "steps":
        metrics_by_run = _read_metrics(runs_by_name)
        metric = _get_selection_metric(runs)
        scores = [metrics[metric] for metrics in metrics_by_run.values()]
        metric_plots.plot_by_steps(plot_inputs.group_scores_by_steps(runs, scores), metric, output_path)
    else:
        predictions = {name: plot_inputs.predict_pairs(Path(run)) for name, run in runs_by_name.items()}
        plot_pairs = nli.plot_deviation if kind == "deviation" else nli.plot_confidence
        plot_pairs(predictions, output_path)


def derive_run_labels(runs: Sequence[str]) -> Sequence[str]:
    """Return the directory names or, if those repeat as in a pipeline, the components in which the paths differ."""
    path_components = [Path(run).resolve().parts for run in runs]
    common_components = set(path_components[0]).intersection(*path_components)
    directory_names = [components[-1] for components in path_components]
    distinguishing_names = [
        "/".join(component for component in components if component not in common_components)
        for components in path_components
    ]
    for names in directory_names, distinguishing_names:
        if all(names) and len(set(names)) == len(runs):
            return names
    return runs


def _read_metrics(runs_by_name: dict[str, str]) -> metric_plots.MetricsByRun:
    """Return the test metrics if every run has them, and otherwise the dev metrics."""
    results_by_name = {}
    for name, run in runs_by_name.items():
        run_directory = RunDirectory(Path(run))
        if not (run_directory.details_path.exists() and run_directory.is_finished()):
            raise UserError(f"{run} is not a finished run of `distsyn finetune`.")
        results_by_name[name] = run_directory.read_results()
    if all("test" in results for results in results_by_name.values()):
        return {name: results["test"] for name, results in results_by_name.items()}
    return {f"{name} (dev)": results["dev"] for name, results in results_by_name.items()}


def _get_selection_metric(runs: Sequence[str]) -> str:
    metrics = {RunDirectory(Path(run)).read_details()["metric"] for run in runs}
    if len(metrics) > 1:
        raise UserError(f"These runs have different metrics: {', '.join(sorted(metrics))}. Pass runs of one task.")
    return metrics.pop()
