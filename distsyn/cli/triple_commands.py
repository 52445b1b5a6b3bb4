"""The commands that query the triples of a shard directory."""

import json
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Annotated, Any

import typer
from typer import Argument, Option

from distsyn.cli.arguments import ShardsArgument
from distsyn.cli.output import print_corpus_text
from distsyn.errors import UserError

ConditionArguments = Annotated[
    list[str] | None,
    Argument(
        metavar="[FIELD=VALUE]...",
        description="Conditions on dependent, dependent_lemma, dependent_tag, relation, head, head_lemma and head_tag. "
        "Repeat a field for alternatives.",
    ),
]
IgnoreCaseOption = Annotated[bool, Option("--ignore-case", description="Convert words and lemmas to lower case.")]
LimitOption = Annotated[int, Option(ge=0, description="The maximum number of rows. 0 prints all.")]
JsonLinesOption = Annotated[bool, Option("--json", description="Print JSON Lines.")]

app = typer.Typer(description="Count and search the dependency triples of shards.", no_args_is_help=True)


@app.command("count")
def print_triple_counts(
    shards: ShardsArgument,
    conditions: ConditionArguments = None,
    group_by: Annotated[
        str, Option("--by", metavar="FIELDS", description="The fields to count by, separated by commas.")
    ] = "dependent,relation,head",
    ignore_case: IgnoreCaseOption = False,
    limit: LimitOption = 20,
    as_json: JsonLinesOption = False,
) -> None:
    """Print the most frequent triples that satisfy the conditions."""
    from distsyn.analysis.triples import TripleQuery
    from distsyn.console import log

    group_fields = group_by.replace(",", " ").split()
    result = TripleQuery(shards, _parse_conditions(conditions), ignore_case).count_groups(group_fields, limit or None)
    _print_rows(["count", *group_fields], ((count, *key) for key, count in result.counts.items()), as_json)
    log.info(f"{result.triple_count:,} triples match. Printed {len(result.counts):,} of {result.group_count:,} rows.")


@app.command("search")
def print_triple_matches(
    shards: ShardsArgument,
    conditions: ConditionArguments = None,
    ignore_case: IgnoreCaseOption = False,
    limit: LimitOption = 20,
    as_json: JsonLinesOption = False,
) -> None:
    """Print the first triples that satisfy the conditions, with their sentences."""
    from distsyn.analysis.triples import TripleQuery
    from distsyn.console import log

    matches = TripleQuery(shards, _parse_conditions(conditions), ignore_case).iter_matches()
    rows = (
        (match.sentence_number, match.sentence.doc_id, *match.triple, match.sentence.reconstruct_text().text)
        for match in islice(matches, limit or None)
    )
    row_count = _print_rows(["sentence", "doc_id", "dependent", "relation", "head", "text"], rows, as_json)
    if not row_count:
        log.info("No triple matches.")
    elif row_count == limit:
        log.info(f"Stopped at --limit {limit}. --limit 0 prints every match.")


def _parse_conditions(arguments: Sequence[str] | None) -> dict[str, list[str]]:
    values_by_field: dict[str, list[str]] = {}
    for argument in arguments or ():
        field_name, _, value = argument.partition("=")
        if not value:
            raise UserError(f"{argument!r} is not a condition. Write FIELD=VALUE, as in relation=obj.")
        values_by_field.setdefault(field_name, []).append(value)
    return values_by_field


def _print_rows(column_names: Sequence[str], rows: Iterable[Sequence[Any]], as_json: bool) -> int:
    """Print JSON Lines, or a tab-separated table with a header, and return the number of rows."""
    row_count = 0
    for row_count, row in enumerate(rows, 1):
        if as_json:
            print(json.dumps(dict(zip(column_names, row, strict=True))))
            continue
        if row_count == 1:
            print_corpus_text(*column_names)
        print_corpus_text(*row)
    return row_count
