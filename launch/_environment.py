"""Runs a distsyn command in the active environment if distsyn is installed there, or else in the checkout's .venv."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path


def run_command(command_name: str) -> None:
    """Run `distsyn COMMAND_NAME` with the arguments of the current script."""
    arguments = [command_name, *sys.argv[1:]]
    if find_spec("distsyn"):
        from distsyn.cli import main

        main(arguments)
        return
    executable = Path(__file__).resolve().parents[1] / ".venv" / "bin" / "distsyn"
    if not executable.exists():
        sys.exit("distsyn is not installed. Run `make` in the checkout, or activate an environment that has it.")
    os.execv(executable, [str(executable), *arguments])
