"""The built-in parser, which runs any model of the `dependency` task. The package includes an English one."""

import filecmp
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import nn

from distsyn.config.base import OPERATIONAL, ResolvedPath
from distsyn.config.recipes import validate_values
from distsyn.data.batch import PackedWords, group_by_length, move_to_device
from distsyn.errors import UserError
from distsyn.models.embedders.hashed import HashedEmbedder
from distsyn.models.encoders.sequence import BiLSTM
from distsyn.models.heads.spanning_tree import compute_confidences
from distsyn.models.huggingface.packed_transformer import prepare_for_inference
from distsyn.models.layers.int8_linear import Int8Linear, supports_int8
from distsyn.models.layers.int8_lstm import Int8LSTM
from distsyn.models.layers.lstm import RaggedLSTM
from distsyn.models.segmenter.model import Segmenter
from distsyn.models.segmenter.versions import SegmenterVersion, get_segmenter_directory
from distsyn.parsers.base import ENGLISH, Parser, ParserConfig
from distsyn.parsers.stanza_models import RESOURCES_FILE
from distsyn.sentence import Document, Sentence
from distsyn.storage.fingerprints import fingerprint_files
from distsyn.storage.formats.model_directory import ENGLISH_PARSER_DIRECTORY, WEIGHTS_FILENAME, ModelDirectory
from distsyn.storage.formats.run_directory import find_model
from distsyn.tasks import DependencyTask
from distsyn.tasks.base import Batch
from distsyn.tasks.model import ModelSpec, TaskModel
from distsyn.train.config import Precision
from distsyn.train.precision import create_autocast_context, select_dtype

BATCH_WORDS = {"cpu": 4000, "cuda": 30_000}
INT8_BATCH_WORDS = 8000  # Its LSTM has a fixed cost for each step.


class BuiltinConfig(ParserConfig):
    """A biaffine parser with its own segmenter."""

    kind: Literal["builtin"] = "builtin"
    model: Annotated[ResolvedPath | None, OPERATIONAL] = Field(
        None, description="A run of the dependency task, or its model directory. By default, the English parser."
    )
    precision: Annotated[Literal["fastest", Precision], OPERATIONAL] = Field(
        "fastest",
        description="Precision of inference. `fastest` runs a BiLSTM parser with hash embeddings in int8 on an x86 CPU "
        "without bf16, and is otherwise `auto`. The other values are those of train.precision.",
    )
    segmenter: SegmenterVersion = "current"

    def get_model_directory(self) -> Path:
        return find_model(self.model or ENGLISH_PARSER_DIRECTORY)

    def get_segmenter_directory(self) -> Path:
        return get_segmenter_directory(self.get_model_directory(), self.segmenter)

    def read_model_spec(self) -> ModelSpec:
        directory = ModelDirectory(self.get_model_directory())
        if (directory.path / RESOURCES_FILE).exists():
            raise UserError(f"{directory.path} holds Stanza's models. Add parser.kind=stanza.")
        manifest = directory.read_manifest()
        task = manifest.get("task")
        if not isinstance(task, dict) or task.get("kind") != "dependency":
            raise UserError(
                f"{directory.path} is not a parser: {directory.manifest_name} names no dependency task. Set "
                "parser.model to a run of the dependency task."
            )
        values = {name: value for name, value in manifest.items() if name in ModelSpec.model_fields}
        return validate_values(ModelSpec, values, directory.manifest_path)

    def get_language(self) -> str | None:
        """Return English for the included model or a copy of it. A trained model does not record its language."""
        if not self.model:
            return ENGLISH
        weights_path = self.get_model_directory() / WEIGHTS_FILENAME
        english_path = ENGLISH_PARSER_DIRECTORY / WEIGHTS_FILENAME
        return ENGLISH if weights_path.is_file() and filecmp.cmp(weights_path, english_path) else None

    def fetch(self, download: bool) -> str:
        self.read_model_spec()
        Segmenter.from_directory(self.get_segmenter_directory())  # Reports a damaged file before any worker starts.
        directories = self.get_model_directory(), self.get_segmenter_directory()
        paths_by_name = {path.name: path for directory in directories for path in directory.glob("*.safetensors")}
        return fingerprint_files([path for _, path in sorted(paths_by_name.items())])

    def build(self, device: str) -> BuiltinParser:
        return BuiltinParser(self, torch.device(device))


class BuiltinParser(Parser):
    def __init__(self, config: BuiltinConfig, device: torch.device) -> None:
        super().__init__(config)
        self.model = config.read_model_spec().load_model(config.get_model_directory()).to(device)
        self.segmenter = Segmenter.from_directory(config.get_segmenter_directory())
        self.device = device
        self.dtype = select_dtype("auto" if config.precision == "fastest" else config.precision, device)
        self.batch_words = BATCH_WORDS[device.type]
        prepare_for_inference(self.model, self.dtype)
        prefers_int8 = config.precision == "fastest" and self.dtype == torch.float32 and supports_int8(device)
        # A transformer's outputs have a few very large features, which would leave no int8 levels for the others.
        if prefers_int8 and isinstance(self.model.embedder, HashedEmbedder) and isinstance(self.model.encoder, BiLSTM):
            _quantize_model(self.model)
            self.batch_words = INT8_BATCH_WORDS

    def tokenize(self, documents: Sequence[Document]) -> list[list[Sentence]]:
        return self.segmenter.segment_paragraphs(documents)

    def annotate(self, sentences: Sequence[Sentence]) -> None:
        task = self.model.task
        assert isinstance(task, DependencyTask)
        with torch.no_grad(), create_autocast_context(self.dtype, self.device):
            for indices in group_by_length(list(map(len, sentences)), self.batch_words):
                batch_sentences = [sentences[index] for index in indices]
                scores = self.model.compute_scores(
                    move_to_device(self._collate_sentences(batch_sentences), self.device)
                )
                trees = list(task.decode_trees(scores))
                heads = np.concatenate([tree.heads for tree in trees])
                confidences = compute_confidences(scores.arcs, heads, scores.layout.lengths)
                for sentence, tree, confidence in zip(batch_sentences, trees, confidences, strict=True):
                    sentence.heads, sentence.relations, sentence.upos = tree
                    sentence.confidence = confidence

    def _collate_sentences(self, sentences: Sequence[Sentence]) -> Batch:
        embedder = self.model.embedder
        lengths = [len(sentence) for sentence in sentences]
        inputs, token_count = embedder.collate_features(embedder.prepare_features(sentences))
        zeros = torch.zeros(sum(lengths), dtype=torch.long)  # [words]; the input has no marks and no trees
        return Batch(inputs, zeros, PackedWords(lengths, zeros, zeros, zeros.numpy()), None, token_count, 0)


def _quantize_model(model: TaskModel) -> None:
    """Replace the LSTMs and the biaffine projection, which do 97% of the English parser's arithmetic."""
    for name, module in list(model.named_modules()):
        if isinstance(module, RaggedLSTM):
            model.set_submodule(name, Int8LSTM(module.lstm))
        elif name == "head.project" and isinstance(module, nn.Linear):
            model.set_submodule(name, Int8Linear(module.weight, module.bias))
