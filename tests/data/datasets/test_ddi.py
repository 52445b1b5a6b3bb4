import shutil

import pytest

from distsyn.data.datasets.ddi import is_whole_corpus, read_ddi
from distsyn.errors import UserError

DOCUMENT = """<document id="{0}"><sentence id="s" text="Ab and cd">
<entity id="a" charOffset="0-1"/><entity id="b" charOffset="7-8"/>
<pair id="{0}" e1="a" e2="b" ddi="True" type="effect"/>
</sentence></document>"""


@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_splits_are_the_same_in_directories_archives_and_globs(tmp_path, archive_format):
    for directory_name in ("Train", "Test/Extraction", "Test/DrugNER"):
        directory = tmp_path / "corpus" / directory_name
        directory.mkdir(parents=True)
        (directory / "a.xml").write_text(DOCUMENT.format(directory.name))
    archive_name = shutil.make_archive(str(tmp_path / "corpus"), archive_format, tmp_path / "corpus")
    for path in (tmp_path / "corpus", tmp_path / archive_name, tmp_path / "corpus/**/*.xml", tmp_path):
        assert is_whole_corpus(path)
        assert [pair.id for split in ("train", "test") for pair in read_ddi(path, split)] == ["Train", "Extraction"]


def test_each_document_in_a_merged_file_keeps_its_id(tmp_path):
    (tmp_path / "a.xml").write_text(f'<corpus xmlns="urn:x">{DOCUMENT.format("one")}{DOCUMENT.format("two")}</corpus>')
    pairs = [(pair.document_id, pair.head, pair.label) for pair in read_ddi(tmp_path, "train")]
    assert pairs == [("one", ((0, 2),), "effect"), ("two", ((0, 2),), "effect")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("<notes/>", "no <document> or <sentence> element"),
        (DOCUMENT.replace("True", "yes"), "ddi='yes', which must be true or false"),
        (DOCUMENT.replace("7-8", "7-9"), "charOffset '7-9'"),
    ],
)
def test_errors_name_the_cause(tmp_path, content, message):
    (tmp_path / "a.xml").write_text(content)
    with pytest.raises(UserError, match=message):
        read_ddi(tmp_path, "train")
