import fcntl
import os
import re
import sys
import time
from pathlib import Path

import pytest

from tests.support import PROJECT_ROOT, run_subprocess

TIMEOUT_SECONDS = 500


class LoginNode:
    """The sandbox's login node, with this Python environment active and `home` as the working directory."""

    def __init__(self, home):
        self.home = home

    def run_command(self, *command):
        search_path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        sandbox_command = [PROJECT_ROOT / ".ci/slurm-sandbox", "run", os.environ["DISTSYN_SANDBOX"], "--"]
        return run_subprocess(*sandbox_command, *command, cwd=self.home, env=os.environ | {"PATH": search_path})

    def submit_job(self, *command):
        return re.search(r"Submitted batch job (\d+)", self.run_command(*command))[1]

    def get_job_fields(self, job_id):
        return dict(re.findall(r"(\w+)=(\S*)", self.run_command("scontrol", "show", "job", job_id)))

    def read_logs(self):
        return "\n".join(path.read_text() for path in self.home.rglob("*.out"))

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline, self.read_logs()
            time.sleep(0.3)

    def wait_for_empty_queue(self):
        self.wait_until(lambda: not self.run_command("squeue", "--noheader"))

    def wait_for_job(self, job_id, until=lambda: False, expected_state="COMPLETED"):
        """Wait until `until()` holds, or until the job ends, which must be in `expected_state`."""

        def has_left_queue():
            reason = self.run_command("squeue", "--noheader", "--format=%r", "--jobs", job_id)
            if "BeginTime" in reason:  # Shorten a requeued job's delay. With none, a node may reject its credential.
                time.sleep(3)
                self.run_command("sh", "-c", f"scontrol update JobId={job_id} StartTime=now || true")
            return not reason

        self.wait_until(lambda: until() or has_left_queue())
        assert until() or self.get_job_fields(job_id)["JobState"] == expected_state, self.read_logs()

    def signal_during_training(self, job_id, run_directory, signal_name):
        metrics_path = run_directory / "metrics.jsonl"
        self.wait_for_job(job_id, lambda: metrics_path.exists() and metrics_path.stat().st_size)
        self.run_command("scancel", "--signal", signal_name, job_id)


@pytest.fixture(scope="module")
def login(tmp_path_factory):
    """One module uses the cluster at a time, because each watches and finally cancels the whole queue."""
    with Path(os.environ["DISTSYN_SANDBOX"], "tests.lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        login_node = LoginNode(tmp_path_factory.mktemp("home"))
        yield login_node
        login_node.run_command("scancel", "--me")
