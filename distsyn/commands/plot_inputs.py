"""Computes the inputs of the plots that need a run's config or model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from distsyn.analysis.plots.nli import PairPredictions
from distsyn.data.batch import move_to_device, pack_trees
from distsyn.data.tree_controls import apply_tree_control
from distsyn.distributed import slurm_job
from distsyn.errors import UserError
from distsyn.inference.predictor import FinetunedPredictor, is_finetuned_model, load_predictor_config
from distsyn.models.embedders.transformer import TransformerEmbedder
from distsyn.models.encoders.communication import Communication, CommunicationConfig
from distsyn.models.huggingface import loading
from distsyn.sentence import Passage, Sentence
from distsyn.stages import finetune
from distsyn.tasks import NLITask
from distsyn.train.precision import create_autocast_context

ENTAILMENT_LABEL = "entailment"


def load_transformer(model_name: str) -> tuple[Any, Any]:
    """Return the Hugging Face network and tokenizer of a fine-tuned run or of any BERT-family model."""
    if not is_finetuned_model(Path(model_name)):
        model_directory = loading.resolve_model_directory(model_name, download=not slurm_job.is_inside_job())
        return loading.load_network(model_directory), loading.load_tokenizer(model_directory)
    model_directory, config = load_predictor_config(Path(model_name))
    embedder = config.load_model(model_directory).embedder
    if not isinstance(embedder, TransformerEmbedder):
        raise UserError(f"{model_name} has no transformer, so it has no attention to plot.")
    return embedder.transformer.network, embedder.tokenizer


def group_scores_by_steps(runs: Sequence[str], scores: Sequence[float]) -> dict[str, dict[int, list[float]]]:
    """Group the runs' scores by tree encoder, and then by the number of communication steps."""
    grouped_scores: dict[str, dict[int, list[float]]] = {}
    for run, score in zip(runs, scores, strict=True):
        encoder_config = finetune.load_run_config(Path(run)).encoder
        if not isinstance(encoder_config, CommunicationConfig):
            raise UserError(f"{run} is not a communication model, so it has no encoder.steps.")
        encoder_name = "Tree-LSTM" if encoder_config.tree == "tree_lstm" else "GCN"
        grouped_scores.setdefault(encoder_name, {}).setdefault(encoder_config.round_count, []).append(score)
    return grouped_scores


def predict_pairs(run_directory: Path) -> PairPredictions:
    """Run an NLI model on its test set, or on its dev set if the test set has no labels."""
    predictor = FinetunedPredictor(run_directory, cached=True)
    labels = list(map(str.casefold, predictor.task.labels)) if isinstance(predictor.task, NLITask) else []
    if ENTAILMENT_LABEL not in labels:
        raise UserError(f"{run_directory} is not a run of the nli task with the label {ENTAILMENT_LABEL!r}.")
    examples_by_split = finetune.load_run_inputs(run_directory).examples
    has_test_labels = "test" in examples_by_split and examples_by_split["test"][0].label
    examples = examples_by_split["test" if has_test_labels else "dev"]
    dataset = predictor.build_dataset(examples)
    model = dataset.model.eval()
    device = predictor.distributed.device
    probabilities = np.zeros(len(dataset))
    distances = np.zeros(len(dataset))
    with torch.no_grad(), create_autocast_context(predictor.dtype, device):
        for indices in dataset.group_by_length():
            batch = move_to_device(dataset.build_batch(indices), device)
            encoded = model.encoder(model.embed_words(batch), batch.words)
            logits = model.task.compute_scores(model.head, encoded, batch)
            probabilities[indices] = logits.softmax(1)[:, labels.index(ENTAILMENT_LABEL)].cpu().numpy()
            distances[indices] = (encoded.sentences[0::2] - encoded.sentences[1::2]).float().norm(dim=1).cpu().numpy()
    is_entailed = np.array([str(example.label).casefold() == ENTAILMENT_LABEL for example in examples])
    return PairPredictions(is_entailed, probabilities, distances)


def compute_communication_attention(runs: Sequence[str], text: str) -> tuple[Sentence, list[np.ndarray]]:
    """Parse `text`, and return it with the sum of both encoders' attention [W, 7] at each communication step."""
    predictor = FinetunedPredictor(Path(runs[0]), ["device=cpu", "precision=fp32"])
    model = predictor.model
    if len(runs) > 1 or not isinstance(model.encoder, Communication) or not model.encoder.round_count:
        raise UserError("`plot weights` takes one run, of a communication model with encoder.steps of at least 1.")
    (sentence,) = predictor.parser.parse_passages([Passage(text)], is_single_sentence=True)
    sentence = apply_tree_control(sentence, predictor.config.trees)
    inputs, _ = model.embedder.collate_features(model.embedder.prepare_features([sentence]))
    relation_ids = np.array([model.relations.get(relation, 0) for relation in sentence.relations])
    words = pack_trees([np.array(sentence.heads)], [relation_ids])
    with torch.no_grad():
        _, *rounds = model.encoder.iterate_rounds(model.embedder(inputs, None), words)
    return sentence, [(attention[0] + attention[1]).numpy() for _, attention in rounds]
