"""A build hook that rejects an unsupported Python version before pip downloads any dependency."""

import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PythonVersionCheck(BuildHookInterface):
    """pip's own `requires-python` error does not say how to get a supported interpreter."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        required_version = Path(self.root, ".python-version").read_text().strip()
        current_version = f"{sys.version_info.major}.{sys.version_info.minor}"
        if current_version != required_version:
            sys.exit(
                f"distsyn requires Python {required_version}, the newest that Ray supports; this is {current_version}. "
                f"Run `make` in the checkout, which installs Python {required_version} and distsyn into .venv, or run: "
                f"pip install uv && uv venv --python {required_version} && uv pip install ."
            )
