"""Reads this process's rank from the environment that torchrun, srun or the local launcher set."""

import os
from typing import NamedTuple

from distsyn.distributed import slurm_job


class RankInfo(NamedTuple):
    """The global rank, the number of ranks, and the rank's index on its node."""

    rank: int
    world_size: int
    local_rank: int


def get_rank_info() -> RankInfo:
    """Return this process's ranks. A process without a launcher is rank 0 of 1."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:  # Set by torchrun and by --ranks.
        return RankInfo(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), int(os.environ.get("LOCAL_RANK", 0)))
    task_count = slurm_job.get_step_task_count()
    if task_count > 1:
        return RankInfo(int(os.environ["SLURM_PROCID"]), task_count, int(os.environ["SLURM_LOCALID"]))
    return RankInfo(rank=0, world_size=1, local_rank=0)


def get_rendezvous_url() -> str:
    """Return the `init_method` for torch.distributed, for a world size above 1."""
    if "RANK" in os.environ:
        return os.environ.get("DISTSYN_RENDEZVOUS", "env://")
    return slurm_job.get_step_rendezvous_url()
