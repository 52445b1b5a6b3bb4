"""`distsyn questions build`: converts a question bank to a dataset, by the DSE paper's procedure for ESG."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field, NonNegativeInt

from distsyn.analysis.plots import metric_plots
from distsyn.config.base import CacheDirectory, Config, ResolvedPath
from distsyn.console import log
from distsyn.data.cloze.bank import Question, read_questions
from distsyn.data.cloze.duplicates import find_near_duplicates
from distsyn.data.cloze.types import classify_question
from distsyn.data.leaks import get_text_key
from distsyn.data.normalization import fold_text
from distsyn.data.splits import split_by_group
from distsyn.distributed import slurm_job
from distsyn.distributed.context import create_single_process_context
from distsyn.distributed.hardware import DeviceChoice, disable_malloc_trimming
from distsyn.errors import UserError
from distsyn.parsers import ParserChoice
from distsyn.parsers.cache import CachedParser
from distsyn.stages.base import Stage
from distsyn.storage.atomic import create_output_directory
from distsyn.storage.json_files import write_json_lines
from distsyn.storage.output_paths import check_output_path


class QuestionsBuildConfig(Config):
    """The settings of `distsyn questions build`."""

    banks: tuple[ResolvedPath, ...] = Field(min_length=1, description="Question files, directories or archives.")
    distance: NonNegativeInt = Field(
        8, description="A question that is fewer character edits than this from an earlier one is dropped. 0 disables."
    )
    test_share: float = Field(0.1, gt=0, lt=1, description="Fraction of the documents or sentences in the test split.")
    dev_share: float = Field(0.1, gt=0, lt=1, description="Fraction of the remainder in the dev split.")
    context: NonNegativeInt = Field(0, description="Sentences of context on each side of a blank in a cloze passage.")
    parser: ParserChoice
    device: DeviceChoice = Field("auto", description="Device type for the parser. `auto` uses a GPU if there is one.")
    cache: CacheDirectory


class _Duplicate(NamedTuple):
    question: Question
    original: Question

    def to_record(self) -> dict[str, Any]:
        return self.question.to_record() | {"place": self.question.location, "duplicate_of": self.original.id}


class _GroupedQuestion(NamedTuple):
    question: Question
    group: str


class BuildQuestionsStage(Stage[QuestionsBuildConfig]):
    """Writes train, dev and test files, the list of dropped duplicates, and a plot of the question types."""

    config_class = QuestionsBuildConfig

    def list_inputs(self, config: QuestionsBuildConfig) -> list[Path]:
        return list(config.banks)

    def validate_config(self, config: QuestionsBuildConfig, output_directory: Path) -> None:
        check_output_path(output_directory, {"BANK": config.banks})

    def run(self, config: QuestionsBuildConfig, output_directory: Path) -> None:
        self.validate_config(config, output_directory)
        with create_output_directory(output_directory) as directory:
            all_questions = _read_banks(config)
            unique_questions, near_duplicates = _remove_near_duplicates(all_questions, config.distance)
            splits = _split_questions(_classify_questions(unique_questions, config), config)
            splits, cross_split_duplicates = _remove_cross_split_duplicates(splits)
            if not all(splits.values()):
                raise _build_too_few_error(len(unique_questions))
            duplicates = [*near_duplicates, *cross_split_duplicates]
            log.info(f"Read {len(all_questions):,} questions. {len(duplicates):,} are listed in duplicates.jsonl.")

            for split, questions in splits.items():
                write_json_lines(directory / f"{split}.jsonl", map(Question.to_record, questions))
            write_json_lines(directory / "duplicates.jsonl", map(_Duplicate.to_record, duplicates))
            type_counts = Counter(str(question.type) for questions in splits.values() for question in questions)
            for file_name in ("types.pdf", "types.png"):
                metric_plots.plot_question_types(type_counts, directory / file_name)
        log.info(
            f"{output_directory} has {len(splits['train']):,} train, {len(splits['dev']):,} dev and "
            f"{len(splits['test']):,} test questions."
        )


def _read_banks(config: QuestionsBuildConfig) -> list[Question]:
    questions = []
    for bank_path in config.banks:
        bank_questions = read_questions(bank_path, None, config.context)
        if not bank_questions:
            raise UserError(f"{bank_path} holds no questions. Check that it was exported completely.")
        questions += bank_questions
    for question in questions:
        if question.answer is None:
            raise UserError(f"{question.location}: this question has no answer. Add one, or delete the question.")
    if len({question.id for question in questions}) == len(questions):
        return questions
    log.info("Question ids are not unique, so each question's index in the bank is its id.")
    return [question._replace(id=index) for index, question in enumerate(questions)]


def _remove_near_duplicates(questions: list[Question], min_distance: int) -> tuple[list[Question], list[_Duplicate]]:
    if not min_distance:
        return questions, []
    texts = (fold_text(question.text).replace("___", "_") for question in questions)
    unique_questions = []
    duplicates = []
    for question, original_index in zip(questions, find_near_duplicates(texts, min_distance), strict=True):
        if original_index is None:
            unique_questions.append(question)
        else:
            duplicates.append(_Duplicate(question, questions[original_index]))
    return unique_questions, duplicates


def _classify_questions(questions: Sequence[Question], config: QuestionsBuildConfig) -> list[Question]:
    """Set the `type` of the questions that have none."""
    disable_malloc_trimming()
    parser_fingerprint = config.parser.fetch(download=not slurm_job.is_inside_job())
    parser = CachedParser(config.parser, parser_fingerprint, config.cache, create_single_process_context(config.device))
    passages = [question.filled_passages[question.answer_index] for question in questions if not question.type]
    sentences = iter(parser.parse_passages(passages, is_single_sentence=False))
    return [
        question._replace(
            type=question.type or classify_question(question.filled_passages, question.answer_index, next(sentences))
        )
        for question in questions
    ]


def _get_sentence_key(question: Question) -> str:
    """Return a key that is equal for questions whose answers complete the same sentence."""
    return get_text_key(question.filled_passages[question.answer_index].text)


def _split_questions(questions: Sequence[Question], config: QuestionsBuildConfig) -> dict[str, list[Question]]:
    """Split by document, and questions without one by completed sentence. The result is ordered test, dev, train."""
    groups_by_sentence: dict[str, str] = {}
    items = []
    for question in questions:
        first_group = groups_by_sentence.setdefault(_get_sentence_key(question), question.group)
        items.append(_GroupedQuestion(question, question.doc_id or first_group))
    group_count = len({item.group for item in items})
    if group_count < 3:
        raise _build_too_few_error(len(questions))
    remaining_items, test_items = split_by_group(items, min(config.test_share, 1 - 2 / group_count))
    train_items, dev_items = split_by_group(remaining_items, config.dev_share)
    items_by_split = {"test": test_items, "dev": dev_items, "train": train_items}
    return {split: [item.question for item in split_items] for split, split_items in items_by_split.items()}


def _remove_cross_split_duplicates(
    splits: dict[str, list[Question]],
) -> tuple[dict[str, list[Question]], list[_Duplicate]]:
    """Keep a sentence that several documents contain only in the first of `splits` that has it."""
    earlier_questions: dict[str, Question] = {}
    filtered_splits: dict[str, list[Question]] = {}
    duplicates = []
    for split, questions in splits.items():
        filtered_splits[split] = []
        for question in questions:
            if original := earlier_questions.get(_get_sentence_key(question)):
                duplicates.append(_Duplicate(question, original))
            else:
                filtered_splits[split].append(question)
        earlier_questions |= {_get_sentence_key(question): question for question in filtered_splits[split]}
    return filtered_splits, duplicates


def _build_too_few_error(question_count: int) -> UserError:
    return UserError(
        f"{question_count} distinct questions are too few for train, dev and test, which need separate documents or "
        "sentences. Add more questions."
    )
