"""Runs `distsyn prepare` with this script's arguments. `--cluster FILE` submits it to SLURM through Submitit."""

from _environment import run_command

if __name__ == "__main__":
    run_command("prepare")
