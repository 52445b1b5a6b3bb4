"""Compression and archives."""

import gzip
import lzma
import os

import pytest

from distsyn.data.io.sources import MAX_ARCHIVE_DEPTH, read_sources
from distsyn.errors import UserError


def read_contents(directory):
    return {source.name.removeprefix(f"{directory}/"): source.read_bytes() for source in read_sources(directory)}


@pytest.mark.parametrize("outer_kind", ["zip", "tar"])
@pytest.mark.parametrize("inner_kind", ["zip", "tar"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_nested_archives_are_read_whole_whatever_their_names(tmp_path, build_archive, outer_kind, inner_kind, compress):
    inner_archive = build_archive(inner_kind, {"a.txt": b"1", "b.txt.xz": lzma.compress(b"2"), ".hidden": b"0"})
    outer_archive = build_archive(outer_kind, {"inner": compress(inner_archive), "z.txt": b"3"})
    (tmp_path / "outer").write_bytes(compress(outer_archive))
    assert read_contents(tmp_path) == {"outer/inner/a.txt": b"1", "outer/inner/b.txt.xz": b"2", "outer/z.txt": b"3"}


def test_archive_depth_is_limited(tmp_path, build_archive):
    content = b"text"
    for _ in range(MAX_ARCHIVE_DEPTH + 1):
        content = build_archive("zip", {"a": content})
    (tmp_path / "a.zip").write_bytes(content)
    with pytest.raises(UserError, match=f"nested in over {MAX_ARCHIVE_DEPTH} archives"):
        read_contents(tmp_path)


@pytest.mark.parametrize("extracted_name", ["a.txt", "data/a.txt"])
def test_members_extracted_beside_their_archive_are_read_once(tmp_path, build_archive, extracted_name):
    (tmp_path / "data.zip").write_bytes(build_archive("zip", {"a.txt": b"1", "b.txt": b"2"}))
    (tmp_path / "data").mkdir()
    (tmp_path / extracted_name).write_bytes(b"1")
    (tmp_path / "b.txt").write_bytes(b"other content")
    assert read_contents(tmp_path) == {extracted_name: b"1", "b.txt": b"other content", "data.zip/b.txt": b"2"}


def test_compressed_and_repacked_copies_of_members_are_read_once(tmp_path, build_archive):
    members = {"a.txt": b"1", "a.txt.gz": gzip.compress(b"1"), "b.txt": b"1"}
    (tmp_path / "data.tgz").write_bytes(gzip.compress(build_archive("tar", members)))
    (tmp_path / "data.zip").write_bytes(build_archive("zip", members))
    assert list(read_contents(tmp_path)) == ["data.tgz/a.txt", "data.tgz/b.txt"]


def test_a_tar_archive_does_not_end_silently_at_a_damaged_header(tmp_path, build_archive):
    content = build_archive("tar", {"a.txt": b"1", "b.txt": b"2", "c.txt": b"3"})
    for damaged_content in (content.replace(b"b.txt", b"x.txt"), content + content):
        (tmp_path / "data.tar").write_bytes(damaged_content)
        with pytest.raises(UserError, match=r"Cannot read .*data\.tar: a member's header is damaged"):
            read_contents(tmp_path)


def test_listing_a_pipe_does_not_consume_it(tmp_path):
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, b"text")
    (tmp_path / "pipe").symlink_to(f"/dev/fd/{read_descriptor}")
    try:
        assert len(list(read_sources(tmp_path / "pipe"))) == 1
        assert os.read(read_descriptor, 4) == b"text"
    finally:
        os.close(read_descriptor)
        os.close(write_descriptor)
