"""Finds or builds the vocabulary and the token caches of a pretraining recipe.

An entry's key covers the content of the text and of every tokenizer file. An entry of release 0.1.0 is used if its
inputs' ctimes prove it current, or if tokenizing again reproduces it.
"""

import shlex
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

from distsyn.config.recipes import to_yaml
from distsyn.console import track_progress
from distsyn.data.pretraining.encoding import TextEncoder
from distsyn.data.pretraining.legacy_caches import compute_legacy_key, is_provably_current
from distsyn.data.pretraining.text_source import TextChunk, TextSource
from distsyn.distributed.workers.driver import RayDriver
from distsyn.distributed.workers.units import hash_blocks_on_workers
from distsyn.errors import UserError
from distsyn.models.huggingface.loading import is_lowercased_by_mistake
from distsyn.models.huggingface.model_files import list_tokenizer_files
from distsyn.stages.prepare.chunk_planner import plan_chunks, sample_chunks
from distsyn.stages.prepare.config import PretrainConfig
from distsyn.stages.prepare.worker import PrepareWorker
from distsyn.stages.worker_calls import map_calls
from distsyn.storage.atomic import create_temporary_directory, write_text
from distsyn.storage.cache import build_cache_directory
from distsyn.storage.fingerprints import compute_fingerprint, fingerprint_files
from distsyn.storage.formats.token_cache import TokenCache, TokenParts, fingerprint_parts
from parsing_workers.pool import InProcessPool, Pool

MAX_IN_PROCESS_BYTES = 30_000_000  # Tokenizing more would leave a training job's GPUs idle for minutes.


def count_token_parts(cache_directory: Path) -> int:
    """Return the number of tokenized chunks that unfinished `prepare` jobs have saved."""
    return sum(len(TokenParts(path).list_part_paths()) for path in cache_directory.glob("token-parts/*"))


class CacheBuilder(ExitStack):
    """Resolves a recipe's vocabulary, and then its token caches. Leaving the context deletes its temporary files.

    Args:
        config: The recipe.
        sources: All of its corpora.
        driver: Starts Ray if they are large and not cached. Without it, large corpora must be cached already.
        trust_legacy_entries: Use entries of release 0.1.0 without proof, to resume a run that was reading them.
    """

    def __init__(
        self,
        config: PretrainConfig,
        sources: Sequence[TextSource],
        driver: RayDriver | None,
        trust_legacy_entries: bool,
    ) -> None:
        super().__init__()
        self.config = config
        self.driver = driver
        self.trust_legacy_entries = trust_legacy_entries
        self._is_large = sum(source.total_bytes for source in sources) > MAX_IN_PROCESS_BYTES
        self._local_worker = PrepareWorker(config.model)
        self._chunks: dict[TextSource, list[TextChunk]] = {}

    def ensure_vocabulary(self, train_sources: Sequence[TextSource], download: bool) -> None:
        """Set `vocabulary_directory` to a pretrained tokenizer, or to a vocabulary trained on `train_sources`."""
        objective = self.config.model
        legacy_objective = objective.with_legacy_tokenizer()
        # With another tokenizer, an entry of release 0.1.0 is used only if tokenizing again reproduces it.
        tokenizer_dependencies = objective.get_tokenizer_dependencies()
        self.has_legacy_tokenizer = tokenizer_dependencies == legacy_objective.get_tokenizer_dependencies()
        pretrained_directory, self.pretrained_fingerprint = objective.fetch_pretrained_files(download)
        if pretrained_directory:
            self.vocabulary_directory = pretrained_directory
            self.vocabulary_paths = list_tokenizer_files(pretrained_directory)
            self.legacy_vocabulary_key = self.pretrained_fingerprint
        else:
            vocabulary_key = legacy_objective.get_vocabulary_key()
            self.legacy_vocabulary_key = compute_legacy_key(train_sources, objective.kind, vocabulary_key)
            self.vocabulary_directory = self._ensure_trained_vocabulary(train_sources)
            self.vocabulary_paths = sorted(filter(Path.is_file, self.vocabulary_directory.iterdir()))

    def ensure_token_cache(self, source: TextSource) -> TokenCache:
        """Return the token cache of `source`, after building it if necessary."""
        objective = self.config.model
        tokens_directory = self.config.cache / "tokens"
        format_key = (objective.needs_trees, TokenCache.format_version)
        legacy_key = compute_legacy_key([source], objective.kind, self.legacy_vocabulary_key, *format_key)
        legacy_cache = TokenCache(tokens_directory / legacy_key)
        if self._is_legacy_token_cache_usable(legacy_cache, source):
            return legacy_cache

        tokenizer_paths = [*self.vocabulary_paths, *objective.get_tokenizer_dependencies()]
        tokenizer_key = (self.pretrained_fingerprint, fingerprint_files(tokenizer_paths))
        source_key = self._fingerprint_source(source)
        key = compute_fingerprint([source_key, objective.kind, tokenizer_key, format_key])
        alias_path = tokens_directory / f"{key}.alias"  # Names an entry of release 0.1.0 that has the same tokens.
        if alias_path.exists() and (tokens_directory / alias_path.read_text()).exists():
            return TokenCache(tokens_directory / alias_path.read_text())

        cache = TokenCache(tokens_directory / key)
        parts = TokenParts(self.config.cache / "token-parts" / key)
        if not cache.path.exists():
            self._check_buildable([source])
            part_paths = self._tokenize_source(source, parts)
            if legacy_cache.has_manifest() and legacy_cache.fingerprint == fingerprint_parts(part_paths):
                write_text(alias_path, legacy_key)
                cache = legacy_cache
            else:
                build_cache_directory(
                    cache.path, lambda directory: TokenCache(directory).concatenate_parts(part_paths, source.path)
                )
        parts.delete_parts()
        return cache

    def _ensure_trained_vocabulary(self, sources: Sequence[TextSource]) -> Path:
        objective = self.config.model
        vocabularies_directory = self.config.cache / "vocabularies"
        legacy_directory = vocabularies_directory / str(self.legacy_vocabulary_key)
        input_paths = [path for source in sources for path in source.files]
        is_legacy_available = self.has_legacy_tokenizer and legacy_directory.exists()
        if is_legacy_available and (self.trust_legacy_entries or is_provably_current(legacy_directory, input_paths)):
            return legacy_directory

        source_keys = [self._fingerprint_source(source) for source in sources]
        dependency_key = fingerprint_files(objective.get_tokenizer_dependencies())
        key = compute_fingerprint([source_keys, objective.kind, objective.get_vocabulary_key(), dependency_key])
        if not (vocabularies_directory / key).exists():
            self._check_buildable(sources)
        return build_cache_directory(vocabularies_directory / key, partial(self._train_vocabulary, sources))

    def _train_vocabulary(self, sources: Sequence[TextSource], directory: Path) -> None:
        objective = self.config.model
        all_chunks = chain.from_iterable(map(self._plan_chunks, sources))
        chunks = sample_chunks(all_chunks, objective.vocabulary_sample_chars)
        calls = (partial(PrepareWorker.count_words, chunk=chunk) for chunk in chunks)
        word_counts = Counter[str]()
        with track_progress("Counting words", len(chunks)) as update:
            for completed_count, chunk_counts in enumerate(map_calls(self._pool, calls, "Counting words"), 1):
                word_counts.update(chunk_counts)
                update(completed_count)
        if not word_counts:
            raise UserError(f"{sources[0].path} contains no text.")
        objective.train_vocabulary(word_counts, directory)

    def _is_legacy_token_cache_usable(self, cache: TokenCache, source: TextSource) -> bool:
        if not (self.has_legacy_tokenizer and cache.has_manifest()):
            return False
        if self.trust_legacy_entries:
            return True
        # The directory's ctime shows whether a tokenizer file was deleted.
        if not is_provably_current(cache.path, [*source.files, self.vocabulary_directory, *self.vocabulary_paths]):
            return False
        return not (self.pretrained_fingerprint and is_lowercased_by_mistake(self.vocabulary_directory))

    def _check_buildable(self, sources: Sequence[TextSource]) -> None:
        if self.driver or sum(source.total_bytes for source in sources) <= MAX_IN_PROCESS_BYTES:
            return
        recipe_text = to_yaml(self.config)
        recipe_path = self.config.cache / "recipes" / f"{compute_fingerprint(recipe_text)}.yaml"
        write_text(recipe_path, recipe_text)
        raise UserError(
            f"{sources[0].path} has no current token cache, and is too large to tokenize in a training job. "
            f"On CPU nodes, first run: distsyn prepare {shlex.quote(str(recipe_path))}"
        )

    def _fingerprint_source(self, source: TextSource) -> str:
        return source.fingerprint_content(self.config.cache, partial(hash_blocks_on_workers, lambda: self._pool))

    def _plan_chunks(self, source: TextSource) -> list[TextChunk]:
        if source not in self._chunks:
            work_directory = self.enter_context(create_temporary_directory(self.config.cache))
            self._chunks[source] = plan_chunks(source, self._pool, work_directory)
        return self._chunks[source]

    def _tokenize_source(self, source: TextSource, parts: TokenParts) -> list[Path]:
        """Write the parts of `source` that an interrupted job has not written, and return the paths of all parts."""
        _ = self.encoder  # Report a damaged tokenizer here, and not as the failure of every worker.
        chunks = self._plan_chunks(source)
        part_paths = [parts.get_part_path(index) for index in range(len(chunks))]
        calls = [
            partial(
                PrepareWorker.write_part, chunk=chunk, vocabulary_directory=self.vocabulary_directory, part_path=path
            )
            for chunk, path in zip(chunks, part_paths, strict=True)
            if not path.exists()
        ]
        resumed_count = len(chunks) - len(calls)
        with track_progress("Tokenizing", len(chunks)) as update:
            for completed_count, _ in enumerate(map_calls(self._pool, calls, "Tokenization"), resumed_count + 1):
                update(completed_count, resumed_count)
        return part_paths

    @property
    def encoder(self) -> TextEncoder:
        """The objective's text encoder, in this process."""
        return self._local_worker.load_encoder(self.vocabulary_directory)

    @cached_property
    def _pool(self) -> Pool:
        if self.driver and self._is_large:
            return self.driver.create_pool(partial(PrepareWorker, self.config.model))
        return InProcessPool(self._local_worker)
