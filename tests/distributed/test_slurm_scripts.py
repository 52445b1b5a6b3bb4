"""The sbatch scripts' resources on the SLURM sandbox. A shell script stands in for distsyn, to keep the jobs short."""

import pytest

from tests.support import PROJECT_ROOT

pytestmark = pytest.mark.cluster


def run_script(login, script_name, sbatch_options, task_body):
    """Run slurm/SCRIPT_NAME.sh, whose tasks run `task_body`, and return the job's fields and the lines of its log."""
    executable = login.home / "bin/distsyn"
    executable.parent.mkdir(exist_ok=True)
    executable.write_text(f"#!/bin/bash\n{task_body}\n")
    executable.chmod(0o755)
    prepend_to_path = ["sh", "-c", 'PATH="$PWD/bin:$PATH" exec "$@"', "sh"]
    job_id = login.submit_job(
        *prepend_to_path, "sbatch", *sbatch_options.split(), PROJECT_ROOT / f"slurm/{script_name}.sh"
    )
    login.wait_for_empty_queue()
    return login.get_job_fields(job_id), (login.home / f"distsyn-{script_name}-{job_id}.out").read_text().splitlines()


@pytest.mark.parametrize(
    ("sbatch_options", "expected_visible_devices"),
    [
        ("", ["0"] * 2),
        ("--mem-per-cpu=1G --gres=gpu:2 --ntasks-per-node=2 --cpus-per-task=2", ["0,1"] * 4),
        ("--mem-per-gpu=2G --gpus-per-node=2 --gpus-per-task=1 --ntasks-per-node=2 --cpus-per-task=2", ["0,1"] * 4),
        ("--mem=0 --gpus-per-node=0", ["none"] * 2),
    ],
)
def test_every_task_sees_the_gpus_of_its_node(login, sbatch_options, expected_visible_devices):
    _, log_lines = run_script(login, "pretrain", sbatch_options, "echo ${CUDA_VISIBLE_DEVICES:-none}")
    assert log_lines == expected_visible_devices


@pytest.mark.parametrize(("first_exit_code", "expected_state"), [(253, "COMPLETED"), (2, "FAILED")])
def test_parse_step_is_repeated_after_out_of_memory_but_not_after_a_user_error(login, first_exit_code, expected_state):
    job_fields, _ = run_script(login, "parse", "--mem=2G", f"((SLURM_STEP_ID > 0)) || exit {first_exit_code}")
    assert job_fields["JobState"] == expected_state
