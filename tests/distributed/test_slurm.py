"""Parsing and training on the two-node SLURM sandbox, through sbatch and Submitit."""

import contextlib
import gzip
import json
import re
import signal
import sys
import tarfile

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distsyn import read_shards
from distsyn.distributed.hardware import count_cores
from tests.support import (
    DISTSYN,
    PROJECT_ROOT,
    TINY_BILM,
    generate_paragraphs,
    read_json_records,
    read_model_bytes,
    run_subprocess,
)

pytestmark = pytest.mark.cluster

FAULTY_RANK_SCRIPT = """
import sys
from distsyn.cli import main
from distsyn.train.trainer import Trainer

train_step = Trainer.train_step
Trainer.train_step = lambda self: 1 / 0 if (self.distributed.rank, self.state.step) == (1, 3) else train_step(self)
main(sys.argv[1:])
"""


def read_logged_steps(run_directory):
    metrics_path = run_directory / "metrics.jsonl"
    text = metrics_path.read_text() if metrics_path.exists() else ""
    return [json.loads(line)["step"] for line in text.splitlines(keepends=True) if line.endswith("\n")]


def get_latest_checkpoint_step(run_directory):
    return max((int(path.name.removeprefix("step-")) for path in run_directory.glob("checkpoints/step-*")), default=0)


def find_rank_process(run_directory, rank):
    for process in psutil.process_iter(["cmdline", "name"], ad_value=[]):
        is_run_process = process.info["name"] == "distsyn" and str(run_directory) in process.info["cmdline"]
        if is_run_process and process.environ().get("SLURM_PROCID") == str(rank):
            return process


@pytest.fixture(scope="module")
def shards(login, real_data):
    (login.home / "novels").mkdir()
    with tarfile.open(real_data / "data/text/holmes-novels.tar.gz") as archive:
        for name in ("ALICE30.TXT", "HYDE10.TXT"):
            content = archive.extractfile(f"Holmes_Training_Data/{name}").read(45_000)
            (login.home / "novels" / name).write_bytes(content)
    job_id = login.submit_job(
        "sbatch", PROJECT_ROOT / "slurm/parse.sh", "novels", "shard_chars=3000", "--out", "shards"
    )
    login.wait_for_job(job_id)
    return login.home / "shards"


def test_two_node_parse_equals_a_local_one_and_leaves_no_process_or_temporary(login, shards):
    run_subprocess(DISTSYN, "parse", "novels", "shard_chars=3000", "workers=1", "--out", "local", cwd=login.home)
    assert f"on {2 * min(4, count_cores())} workers" in login.read_logs()
    assert list(read_shards(shards)) == list(read_shards(login.home / "local"))
    assert not list(shards.glob(".distsyn-rendezvous-*"))
    assert not re.search("ray|gcs_server", login.run_command("srun", "--nodes=2", "ps", "-e", "-o", "comm"))


def test_submitit_parse_on_two_nodes_requeues_and_keeps_its_shards(login):
    paragraphs = generate_paragraphs(20_000)
    (login.home / "book.txt").write_text("\n\n".join(paragraphs))
    cluster = ["--cluster", "cluster/default", "cluster.nodes=2", "cluster.gpus_per_node=0", "cluster.cpus_per_task=1"]
    job_id = login.submit_job("distsyn", "parse", "book.txt", *cluster, "--out", "book")
    first_shard = login.home / "book/000000.parquet"
    login.wait_for_job(job_id, first_shard.exists)
    login.run_command("scancel", "--signal", "USR2", job_id)
    modification_time = first_shard.stat().st_mtime_ns
    login.wait_for_job(job_id)
    assert login.get_job_fields(job_id)["Restarts"] == "1"
    assert first_shard.stat().st_mtime_ns == modification_time
    parsed_text = "".join(word for sentence in read_shards(login.home / "book") for word in sentence.words)
    assert parsed_text == "".join(paragraphs).replace(" ", "")


def test_parse_finishes_on_the_remaining_node_after_one_is_lost(login):
    paragraphs = generate_paragraphs(2000)
    (login.home / "long.txt.gz").write_bytes(gzip.compress("\n\n".join(paragraphs).encode()))
    output_directory = login.home / "lost-node"
    command = [PROJECT_ROOT / "slurm/parse.sh", "long.txt.gz", "shard_chars=3000", "--out", output_directory]
    job_id = login.submit_job("sbatch", "--cpus-per-task=2", *command)

    def list_ray_processes():
        supervisor_processes = find_rank_process(output_directory, rank=1).children()
        return [process for supervisor in supervisor_processes for process in supervisor.children(recursive=True)]

    def has_actor_on_second_node():
        has_shards = any(output_directory.glob("*.parquet"))
        return has_shards and any(process.name().startswith("ray::Actor") for process in list_ray_processes())

    login.wait_for_job(job_id, has_actor_on_second_node)
    for process in list_ray_processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert not json.loads((output_directory / "manifest.json").read_text())["complete"]
    login.wait_for_job(job_id)
    assert login.get_job_fields(job_id)["Restarts"] == "0"
    parsed_text = "".join(word for sentence in read_shards(output_directory) for word in sentence.words)
    assert parsed_text == "".join(paragraphs).replace(" ", "")


def test_prepare_is_submitted_from_inside_an_allocation_and_keeps_the_users_files(login, pretrain):
    user_script = login.home / "prepared/slurm/prepare.sh"
    user_script.parent.mkdir(parents=True)
    user_script.write_text("user's script")
    # The step's memory variable would conflict with the job's, and its rank variables would make the job wait.
    allocation = ["srun", "--mem-per-cpu=500M", "env", "RANK=1", "WORLD_SIZE=2"]
    cluster = ["--cluster", "cluster/default", "cluster.mem=2G", "cluster.cpus_per_task=1"]
    launcher = [sys.executable, PROJECT_ROOT / "launch/prepare.py", *pretrain[1:], "cache=prepared-cache"]
    job_id = login.submit_job(*allocation, *launcher, *cluster, "--out", "prepared")
    login.wait_for_job(job_id)
    assert "gpu" not in login.get_job_fields(job_id)["TRES"]
    assert list((login.home / "prepared-cache/tokens").iterdir())
    assert user_script.read_text() == "user's script"


def test_sbatch_pretraining_requeues_on_the_warning_and_ends_with_the_same_weights(login, shards):
    command = ["sbatch", PROJECT_ROOT / "slurm/pretrain.sh", "pretrain/bert_tiny", f"data.train={shards}", "device=cpu"]
    command += ["train.max_steps=300", "train.batch_size=8", "model.dropout=0.1"]
    login.wait_for_job(login.submit_job(*command, "cache=first-cache", "--out", "uninterrupted"))

    run_directory = login.home / "requeued"
    job_id = login.submit_job(*command, "cache=second-cache", "--out", run_directory)
    login.signal_during_training(job_id, run_directory, "USR1")
    login.wait_for_job(job_id)

    job_fields = login.get_job_fields(job_id)
    assert (job_fields["Restarts"], job_fields["NodeList"]) == ("1", "node[1-2]")
    log_text = (login.home / f"distsyn-pretrain-{job_id}.out").read_text()
    assert 0 < int(re.search(r"(?s)on 2 x cpu.*saved step (\d+)\..*Resuming from step \1\.", log_text)[1]) < 300
    assert read_model_bytes(run_directory) == read_model_bytes(login.home / "uninterrupted")
    assert read_logged_steps(run_directory) == list(range(10, 301, 10))


def test_submitit_finetuning_requeues_and_runs_the_config_that_was_submitted(login, shards):
    login.run_command("distsyn", "questions", "generate", shards, "--out", "questions", "--count", "150")
    recipe = login.home / "recipe.yaml"
    recipe.write_text("""
        extends: finetune/completion_tiny
        data: {train: questions/train.jsonl, test: questions/test.jsonl}
        train: {max_steps: 300}
        device: cpu
    """)
    cluster_file = login.home / "site.yaml"
    cluster_file.write_text("nodes: 2\ngpus_per_node: 0\ncpus_per_task: 1\ntime: 00:20:00")
    run_directory = login.home / "a run's $(directory)"
    launcher = [sys.executable, PROJECT_ROOT / "launch/finetune.py"]
    job_id = login.submit_job(*launcher, recipe, "--cluster", cluster_file, "--out", run_directory)
    recipe.write_text("broken")
    login.signal_during_training(job_id, run_directory, "USR2")
    login.wait_for_job(job_id)

    job_fields = login.get_job_fields(job_id)
    assert (job_fields["Restarts"], job_fields["TimeLimit"]) == ("1", "00:20:00")
    assert re.search(r"(?s)on 2 x cpu.*Resuming from step", (run_directory / "train.log").read_text())
    question_count = len(read_json_records(login.home / "questions/test.jsonl"))
    assert json.loads((run_directory / "results.json").read_text())["test"]["examples"] == question_count


def test_sbatch_finetuning_runs_several_tasks_on_each_node(login, relations):
    sbatch = ["sbatch", "--ntasks-per-node=2", "--cpus-per-task=1", PROJECT_ROOT / "slurm/finetune.sh"]
    arguments = ["finetune/relation_tiny", f"data.train={relations['train']}", "device=cpu", "train.epochs=1"]
    login.wait_for_job(login.submit_job(*sbatch, *arguments, "--out", "four-ranks"))
    assert "on 4 x cpu" in (login.home / "four-ranks/train.log").read_text()
    assert json.loads((login.home / "four-ranks/results.json").read_text())["dev"]["examples"] == 4


def test_ten_consecutive_warnings_lose_no_step_and_restarts_without_progress_fail_the_job(login, text_file):
    run_directory = login.home / "ten-restarts"
    arguments = ["pretrain/bilm_tiny", f"data.train={text_file}", *TINY_BILM, "train.max_steps=1000000"]
    arguments += ["train.log_every_steps=1", "--out", run_directory]
    job_id = login.submit_job("sbatch", PROJECT_ROOT / "slurm/pretrain.sh", *arguments)
    saved_step = 0
    for restart_count in range(1, 11):
        login.wait_for_job(job_id, lambda step=saved_step: len(read_logged_steps(run_directory)) > step)
        if restart_count % 2:  # Signal only rank 1, and twice.
            process = find_rank_process(run_directory, 1)
            process.send_signal(signal.SIGUSR1)
            process.send_signal(signal.SIGUSR2)
        else:
            login.run_command("scancel", "--signal", "USR1", job_id)
        login.wait_for_job(job_id, lambda count=restart_count: login.get_job_fields(job_id)["Restarts"] == str(count))
        previous_step = saved_step
        saved_step = get_latest_checkpoint_step(run_directory)
        assert previous_step < saved_step == read_logged_steps(run_directory)[-1]
    assert (login.home / f"distsyn-pretrain-{job_id}.out").read_text().count("Requeueing job") == 10
    loss_curve = EventAccumulator(str(run_directory / "tensorboard")).Reload().Scalars("train/loss")
    assert [point.step for point in loss_curve] == read_logged_steps(run_directory) == list(range(1, saved_step + 1))

    record_path = run_directory / ".restarts.json"
    for idle_count in range(3):  # Each attempt is preempted before it can save.
        expected_record = {"idle": idle_count, "progress": [job_id, saved_step]}
        login.wait_for_job(job_id, lambda record=expected_record: json.loads(record_path.read_text()) == record)
        find_rank_process(run_directory, 0).suspend()
        login.run_command("scontrol", "requeue", job_id)
        with contextlib.suppress(psutil.Error, AttributeError):
            find_rank_process(run_directory, 0).kill()
    login.wait_for_job(job_id, expected_state="FAILED")
    assert "3 times in a row without saving any progress" in login.read_logs()


def test_cancelled_and_killed_run_resumes_with_other_world_sizes_and_zero_stages(login, pretrain):
    run_directory = login.home / "elastic"
    reference_directory = login.home / "reference"
    arguments = [*pretrain[1:], "model.dropout=0", "train.max_steps=400", "train.lr=1e-4"]
    arguments += ["train.log_every_steps=1", "train.save_every_steps=20"]
    run_subprocess(DISTSYN, "pretrain", *arguments, "--out", reference_directory)

    def submit_attempt(node_count, tasks_per_node, zero_stage):
        resources = [f"--nodes={node_count}", f"--ntasks-per-node={tasks_per_node}", "--cpus-per-task=1"]
        script = [
            PROJECT_ROOT / "slurm/pretrain.sh",
            *arguments,
            f"train.zero_stage={zero_stage}",
            "--out",
            run_directory,
        ]
        return login.submit_job("sbatch", *resources, *script)

    job_id = submit_attempt(node_count=2, tasks_per_node=1, zero_stage=3)
    login.wait_for_job(job_id, lambda: read_logged_steps(run_directory))
    login.run_command("scancel", job_id)
    login.wait_for_job(job_id, expected_state="CANCELLED")
    cancelled_step = get_latest_checkpoint_step(run_directory)
    assert login.get_job_fields(job_id)["Restarts"] == "0"
    assert cancelled_step == read_logged_steps(run_directory)[-1]

    job_id = submit_attempt(node_count=1, tasks_per_node=1, zero_stage=1)
    login.wait_for_job(job_id, lambda: read_logged_steps(run_directory)[-1] > cancelled_step + 25)
    find_rank_process(run_directory, 0).kill()
    login.wait_for_job(job_id, expected_state="FAILED")
    assert 0 <= read_logged_steps(run_directory)[-1] - get_latest_checkpoint_step(run_directory) <= 20

    login.wait_for_job(submit_attempt(node_count=1, tasks_per_node=3, zero_stage=2))
    log_text = (run_directory / "train.log").read_text()
    assert re.search(r"(?s)on 2 x cpu.*on 1 x cpu.*Resuming.*on 3 x cpu.*Resuming", log_text)
    losses = [line["loss"] for line in read_json_records(run_directory / "metrics.jsonl")]
    expected_losses = [line["loss"] for line in read_json_records(reference_directory / "metrics.jsonl")]
    assert losses == pytest.approx(expected_losses, abs=1e-5)


def test_failing_rank_ends_the_job_and_its_traceback_is_logged_first(login, text_file):
    executable = login.home / "bin/distsyn"
    executable.parent.mkdir()
    executable.write_text(f"#!{sys.executable}{FAULTY_RANK_SCRIPT}")
    executable.chmod(0o755)
    arguments = ["pretrain/bilm_tiny", f"data.train={text_file}", *TINY_BILM, "train.max_steps=1000000"]
    prepend_to_path = ["sh", "-c", 'PATH="$PWD/bin:$PATH" exec "$@"', "sh"]
    job_id = login.submit_job(
        *prepend_to_path, "sbatch", PROJECT_ROOT / "slurm/pretrain.sh", *arguments, "--out", "faulty"
    )
    login.wait_for_job(job_id, expected_state="FAILED")
    log_text = (login.home / f"distsyn-pretrain-{job_id}.out").read_text()
    assert re.search(r"\w+Error", log_text)[0] == "ZeroDivisionError"
