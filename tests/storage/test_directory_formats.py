import errno
import fcntl
import re

import pytest

from distsyn.console import track_progress
from distsyn.errors import UserError
from distsyn.storage.formats.report_directory import RenderedReport, ReportDirectory
from distsyn.storage.formats.run_directory import RunDirectory, find_model
from distsyn.storage.formats.shards import ShardDirectory

RUN_NAMES = [RunDirectory.manifest_name, *RunDirectory.reserved_names]
SHARD_NAMES = ["manifest.json", "config.yaml", "rejected.jsonl", "split.jsonl", "000000.parquet"]
USER_TEXT = '{"author": "user"}'


@pytest.fixture
def unfinished_run(tmp_path):
    run = RunDirectory(tmp_path / "run")
    with run.hold_lock():
        run.write_manifest({"identity": {"seed": 0}})
    return run


def write_checkpoint(run, step):
    checkpoint = run.get_checkpoint(step)
    checkpoint.write_manifest({"step": step})
    checkpoint.weights_path.touch()
    checkpoint.optimizer_path.touch()
    return checkpoint


def write_model(run, weights_text):
    with run.write_model({}) as directory:
        (directory / "tokenizer").mkdir()
        (directory / "tokenizer" / "vocab.txt").touch()
        (directory / "model.safetensors").write_text(weights_text)


def list_relative_paths(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


@pytest.mark.parametrize(
    ("format_class", "name"),
    [*((RunDirectory, name) for name in RUN_NAMES), *((ShardDirectory, name) for name in SHARD_NAMES)],
)
def test_user_file_with_a_reserved_name_is_named_and_nothing_is_written(format_class, name, tmp_path):
    (tmp_path / name).write_text(USER_TEXT)
    with pytest.raises(UserError, match=f"{name} would be overwritten"), format_class(tmp_path).hold_lock():
        pass
    assert list_relative_paths(tmp_path) == [name]


@pytest.mark.parametrize("name", ["model/weights.txt", "details.json", "predictions.jsonl", "results.json"])
def test_user_file_in_an_unfinished_run_is_not_taken_for_its_output(name, unfinished_run):
    (unfinished_run.path / name).parent.mkdir(exist_ok=True)
    (unfinished_run.path / name).write_text(USER_TEXT)
    with pytest.raises(UserError, match=f"run/{name.partition('/')[0]} "):
        unfinished_run.check_resumable({"seed": 0})


@pytest.mark.parametrize("name", ["train.log", "metrics.jsonl", "config.yaml", "model", ".lock"])
def test_run_does_not_write_through_a_symbolic_link(name, unfinished_run, tmp_path):
    (unfinished_run.path / name).unlink(missing_ok=True)
    (unfinished_run.path / name).symlink_to(tmp_path / "missing")
    with pytest.raises(UserError, match=f"{name} would be overwritten"), unfinished_run.hold_lock():
        pass


def test_replacing_and_deleting_a_model_keeps_user_files(unfinished_run):
    write_model(unfinished_run, "first attempt")
    (unfinished_run.model_path / "README.md").touch()
    write_model(unfinished_run, "second attempt")
    assert (unfinished_run.model_path / "model.safetensors").read_text() == "second attempt"
    unfinished_run.model.delete_written_files()
    assert list_relative_paths(unfinished_run.model_path) == ["README.md"]


def test_deleting_checkpoints_keeps_user_files_also_behind_a_link(unfinished_run, tmp_path):
    (tmp_path / "scratch" / "step-notes").mkdir(parents=True)
    unfinished_run.checkpoints_path.symlink_to(tmp_path / "scratch")
    unfinished_run.check_resumable({"seed": 0})
    write_checkpoint(unfinished_run, 1).mark_damaged()
    write_checkpoint(unfinished_run, 2)
    (write_checkpoint(unfinished_run, 3).path / "notes.txt").touch()
    assert [checkpoint.step for checkpoint in unfinished_run.list_checkpoints()] == [3, 2]
    unfinished_run.delete_checkpoints()
    assert list_relative_paths(tmp_path / "scratch") == ["step-00000003", "step-00000003/notes.txt", "step-notes"]
    assert not unfinished_run.list_checkpoints()


def test_weights_without_a_checkpoint_manifest_are_not_deleted(unfinished_run):
    checkpoint = write_checkpoint(unfinished_run, 1)
    checkpoint.manifest_path.unlink()
    unfinished_run.delete_checkpoints()
    assert checkpoint.weights_path.exists()


def test_lock_deletes_only_the_temporaries_of_reserved_names(unfinished_run):
    for name in (".thesis.partial", ".model.0123abcd.partial", "checkpoints/.step-00000001.0123abcd.partial"):
        (unfinished_run.path / name).mkdir(parents=True)
    with unfinished_run.hold_lock():
        assert [path.name for path in unfinished_run.path.rglob("*.partial")] == [".thesis.partial"]


def test_lock_excludes_a_second_writer(unfinished_run):
    with unfinished_run.hold_lock():
        assert unfinished_run.is_locked()
        with pytest.raises(UserError, match="Another process is writing"), unfinished_run.hold_lock():
            pass
    assert not unfinished_run.is_locked()


def test_lock_is_granted_on_a_file_system_without_flock(unfinished_run, monkeypatch):
    def raise_unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    with unfinished_run.hold_lock():
        assert not unfinished_run.is_locked()


def test_progress_is_recorded_in_the_locked_directory(unfinished_run):
    assert unfinished_run.read_progress() is None
    with unfinished_run.hold_lock(), track_progress("Training", 100, unit="step") as update_progress:
        update_progress(10, 10)
        assert unfinished_run.read_progress().format_position() == "step 10/100"
        assert unfinished_run.read_progress().format_eta() == ""
        update_progress(12, 10)
    assert unfinished_run.read_progress().format_position() == "step 12/100"
    assert re.fullmatch(r"\d+:\d\d:\d\d", unfinished_run.read_progress().format_eta())


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\x00",
        b"[]",
        b'{"format": "run"}',
        b'{"format": "run", "format_version": "1", "identity": {}}',
        b'{"format": "run", "format_version": 1}',
        b'{"format": "run", "format_version": 1, "identity": []}',
        b'{"format": "run", "format_version": 99, "identity": {}}',
    ],
)
def test_damaged_manifest_is_named(content, unfinished_run):
    unfinished_run.manifest_path.write_bytes(content)
    for read_run in (unfinished_run.read_identity, unfinished_run.check_writable):
        with pytest.raises(UserError, match=r"run/run\.json"):
            read_run()


def test_shard_manifest_with_a_damaged_entry_is_named(tmp_path):
    shards = ShardDirectory(tmp_path)
    shards.write_manifest(shards.write_final_manifest(0, {}) | {"shards": [{"words": 3}]})
    with pytest.raises(UserError, match=r"manifest\.json is damaged \(the key 'file' is missing"):
        shards.list_shard_paths()


def test_model_manifest_without_a_task_or_objective_is_named(unfinished_run):
    write_model(unfinished_run, "weights")
    with pytest.raises(UserError, match=r"distsyn\.json is damaged"):
        unfinished_run.model.read_manifest()


def test_model_without_its_manifest_is_named(unfinished_run):
    write_model(unfinished_run, "weights")
    unfinished_run.results_path.write_text('{"dev": {}}')
    unfinished_run.model.manifest_path.unlink()
    with pytest.raises(UserError, match=r"distsyn\.json is missing"):
        find_model(unfinished_run.path)


@pytest.mark.parametrize("name", ReportDirectory.reserved_names)
@pytest.mark.parametrize("has_earlier_report", [False, True])
def test_report_replaces_only_unedited_files_of_an_earlier_report(name, has_earlier_report, tmp_path):
    report_directory = ReportDirectory(tmp_path)
    if has_earlier_report:
        report_directory.write_report(RenderedReport("1", "2", "3", "4"))
        report_directory.write_report(RenderedReport("5", "6", "7", "8"))
    with (tmp_path / name).open("a") as file:
        file.write(USER_TEXT)
    with pytest.raises(UserError, match=f"{name} would be overwritten"):
        report_directory.write_report(RenderedReport("", "", "", ""))
    assert (tmp_path / name).read_text().endswith(USER_TEXT)
