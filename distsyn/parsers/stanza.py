"""Stanza's neural pipeline, with its published models or a directory of models in the same layout."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from operator import eq
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, get_args
from unicodedata import normalize

import torch
from pydantic import Field

from distsyn.config.base import OPERATIONAL, ResolvedPath
from distsyn.console import log
from distsyn.data.batch import group_by_length
from distsyn.data.corpus.reader import batch_by_characters
from distsyn.errors import UserError
from distsyn.models.layers.int8_linear import supports_int8
from distsyn.models.segmenter.normalization import tokenize_normalized
from distsyn.parsers import stanza_models
from distsyn.parsers.base import ENGLISH, CalibrationResult, Parser, ParserConfig
from distsyn.parsers.stanza_fast import ScoredRelation, patch_pipeline
from distsyn.parsers.stanza_models import ANNOTATOR_PROCESSORS, RESOURCES_FILE, TOKENIZER_PROCESSORS, StanzaPackage
from distsyn.sentence import Document, Sentence
from distsyn.storage.fingerprints import fingerprint_files
from distsyn.train.precision import has_native_bf16

Route = Literal["int8", "fast", "fp32", "stock"]  # From fastest to slowest.
ROUTES: tuple[Route, ...] = get_args(Route)
CALIBRATION_WORDS = 3000
MIN_ARC_AGREEMENT = 0.99

BATCH_WORDS = 2000
INT8_BATCH_WORDS = 4000  # Its LSTMs have a fixed cost for each step.
TOKENIZER_BATCH_CHARS = 200_000  # Stanza's objects take hundreds of times the memory of their text.
MAX_WORD_CHARS = 100  # The models see only this prefix of a word. Shards store the whole word.


class StanzaConfig(ParserConfig):
    """Stanza's tokenizer, tagger, lemmatizer and dependency parser."""

    worker_memory_mb: ClassVar[int] = 2500

    kind: Literal["stanza"] = "stanza"
    lang: str = Field("en", description="Stanza's code for the language, such as de or zh-hans.")
    package: str = Field("default", description="Stanza's package of models, such as default or default_accurate.")
    model: Annotated[ResolvedPath | None, OPERATIONAL] = Field(
        None, description="A directory of Stanza models with a resources.json. By default, Stanza's download directory."
    )
    route: Annotated[Route, OPERATIONAL] = Field(
        "int8",
        description="The fastest implementation to try: int8 (optimized, tried only on an x86 CPU without bf16), fast "
        "(optimized, bf16 where supported), fp32 (optimized) or stock (unmodified Stanza).",
    )

    def get_language(self) -> str:
        return ENGLISH if self.lang.lower() in ("english", "eng") else self.lang.lower()

    def get_model_directory(self) -> Path:
        return self.model or stanza_models.get_default_directory()

    def with_resolved_paths(self) -> Self:
        return self.model_copy(update={"model": self.get_model_directory()})

    def read_package(self) -> StanzaPackage:
        return stanza_models.read_package(self.get_model_directory(), self.lang, self.package)

    def fetch(self, download: bool) -> str:
        directory = self.get_model_directory()
        required_paths = [directory / RESOURCES_FILE]
        if required_paths[0].is_file():
            required_paths = self.read_package().paths
        missing_path = next((path for path in required_paths if not path.is_file()), None)
        if missing_path and self.model:
            raise UserError(f"{missing_path} is missing. Set parser.model to a complete directory of Stanza models.")
        if missing_path and not download:
            raise UserError(
                f"Stanza's {self.lang} models are not in {directory}. On a machine with network access, run: "
                f"distsyn download stanza:{self.lang}:{self.package}"
            )
        if missing_path:
            stanza_models.download_package(directory, self.lang, self.package)
        package = self.read_package()
        stanza_models.fetch_transformers(package, download)
        return fingerprint_files(package.paths)

    def build(self, device: str) -> StanzaParser:
        return StanzaParser(self, device)


class StanzaParser(Parser):
    def __init__(self, config: StanzaConfig, device: str) -> None:
        super().__init__(config)
        package = config.read_package()
        self.config = config
        self.tokenizer_processors = [name for name in TOKENIZER_PROCESSORS if name in package.models]
        self.pipeline = stanza_models.load_pipeline(
            package,
            device,
            # With these limits, Stanza does not divide the batches of `annotate` any further.
            pos_batch_size=INT8_BATCH_WORDS,
            depparse_batch_size=2 * INT8_BATCH_WORDS,
            depparse_min_length_to_batch_separately=INT8_BATCH_WORDS,
            lemma_store_results_size=200_000,
        )
        self.device = torch.device(device)
        self.route_dtypes: dict[Route, torch.dtype] = {
            "int8": torch.int8 if supports_int8(self.device) else torch.float32,
            # fp16 has too little range for weights that were not trained in it.
            "fast": torch.bfloat16 if has_native_bf16(self.device) else torch.float32,
            "fp32": torch.float32,
        }
        self.route: Route | None = None  # Before calibration, the pipeline is unmodified.
        self.patches = ExitStack()

    def calibrate_backend(self, sample: Sequence[Sentence]) -> CalibrationResult:
        """Select the first route whose arcs agree with stock Stanza's on about `CALIBRATION_WORDS` words."""
        if not sample:
            return {}
        sentences = []
        word_count = 0
        for sentence in sample:
            if word_count >= CALIBRATION_WORDS:
                break
            sentences.append(sentence)
            word_count += len(sentence)

        calibration: CalibrationResult = {
            "route": "stock",
            "same_arcs": {},
            "threshold": MIN_ARC_AGREEMENT,
            "words": word_count,
        }
        first_route = max(self.config.route, select_fastest_route(self.device), key=ROUTES.index)
        candidate_routes = ROUTES[ROUTES.index(first_route) : -1]
        stock_arcs = self._predict_arcs(sentences, "stock") if candidate_routes else []
        for route in candidate_routes:
            try:
                arcs = self._predict_arcs(sentences, route)
            except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
                calibration["error"] = repr(error)  # The package's models have another architecture.
                continue
            agreement = sum(map(eq, arcs, stock_arcs, strict=False)) / len(stock_arcs)
            calibration["same_arcs"][route] = agreement
            if agreement >= MIN_ARC_AGREEMENT:
                calibration["route"] = route
                break
        self.apply_calibration(calibration)
        return calibration | {"summary": _format_calibration(calibration)}

    def _predict_arcs(self, sentences: Sequence[Sentence], route: Route) -> list[tuple[int, str]]:
        copies = [sentence.copy_without_tree() for sentence in sentences]
        self.apply_calibration({"route": route})
        self.annotate(copies)
        return [arc for sentence in copies for arc in zip(sentence.heads, sentence.relations, strict=True)]

    def apply_calibration(self, calibration: CalibrationResult) -> None:
        if not calibration:
            return
        route = max(calibration["route"], self.config.route, key=ROUTES.index)
        if route != self.route:
            self.patches.close()
            self.route = route
            if route != "stock":
                self.patches = patch_pipeline(self.pipeline, self.route_dtypes[route])

    def tokenize(self, documents: Sequence[Document]) -> list[list[Sentence]]:
        # One space for each white-space character preserves offsets, and keeps line breaks and tabs out of words.
        spaced_documents = [document._replace(text=re.sub(r"\s", " ", document.text)) for document in documents]
        return tokenize_normalized(spaced_documents, self._run_tokenizer)

    def _run_tokenizer(self, documents: Sequence[Document]) -> list[list[Sentence]]:
        document_sentences = []
        for batch in batch_by_characters(documents, TOKENIZER_BATCH_CHARS):
            texts = [document.text for document in batch]
            results = self.pipeline.bulk_process(texts, processors=self.tokenizer_processors)
            for document, result in zip(batch, results, strict=True):
                document_sentences.append([_convert_tokens(sentence.tokens, document) for sentence in result.sentences])
        return document_sentences

    def annotate(self, sentences: Sequence[Sentence]) -> None:
        import stanza

        lengths = [len(sentence) for sentence in sentences]
        if not self.route and sum(lengths) >= CALIBRATION_WORDS:
            log.info(self.calibrate_backend(sentences)["summary"])
        # Stanza pads a batch to its longest sentence, so each batch has similar lengths.
        for indices in group_by_length(lengths, INT8_BATCH_WORDS if self.route == "int8" else BATCH_WORDS):
            batch = [sentences[index] for index in indices]
            document = stanza.Document([_convert_words(sentence.words) for sentence in batch])
            result = self.pipeline(document, processors=list(ANNOTATOR_PROCESSORS))
            for sentence, parsed in zip(batch, result.sentences, strict=True):
                sentence.heads = [word.head for word in parsed.words]
                sentence.relations = [str(word.deprel) for word in parsed.words]
                first_relation = parsed.words[0].deprel
                sentence.confidence = first_relation.confidence if isinstance(first_relation, ScoredRelation) else None
                sentence.upos = [word.upos for word in parsed.words]
                sentence.lemmas = [word.lemma or word.text for word in parsed.words]


def select_fastest_route(device: torch.device) -> Route:
    """Return the route that calibration tries first on `device`."""
    return "int8" if supports_int8(device) and not has_native_bf16(device) else "fast"


def _format_calibration(calibration: CalibrationResult) -> str:
    summary = f"Stanza uses the {calibration['route']} route."
    outcomes = [f"{route} gave {agreement:.2%} of its arcs" for route, agreement in calibration["same_arcs"].items()]
    if "error" in calibration:
        outcomes.append(f"the fast path failed with {calibration['error']}")
    if not outcomes:
        return summary
    return (
        f"{summary} Compared with stock Stanza on {calibration['words']:,} words, {' and '.join(outcomes)}; "
        f"the threshold is {MIN_ARC_AGREEMENT:.0%}."
    )


def _convert_words(words: Sequence[str]) -> list[dict[str, Any]]:
    """Return a sentence in the format that `stanza.Document` takes."""
    return [{"id": word_id, "text": normalize("NFC", word)[:MAX_WORD_CHARS]} for word_id, word in enumerate(words, 1)]


def _convert_tokens(tokens: Sequence[Any], document: Document) -> Sentence:
    """Return an unparsed `Sentence` from Stanza's tokens of `document`."""
    sentence = Sentence([], [], [], doc_id=document.id)
    for token in tokens:
        token_text = document.text[token.start_char : token.end_char]  # Stanza replaces a very long token with <UNK>.
        words = [word.text for word in token.words] if len(token.words) > 1 else [token_text]
        sentence.add_token(token_text, document.offset + token.start_char, words)
    return sentence
