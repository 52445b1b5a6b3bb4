"""A complete stage, as a contributor would add one. The `register_uppercase_stage` fixture is its registry line."""

from pathlib import Path

from pydantic import Field

from distsyn.config.base import Config, ResolvedPath
from distsyn.console import track_progress
from distsyn.stages.base import CostEstimate, Stage
from distsyn.storage.atomic import create_output_directory


class UppercaseConfig(Config):
    source: ResolvedPath = Field(description="A text file.")
    suffix: str = Field("", description="Text to append.")


class UppercaseStage(Stage[UppercaseConfig]):
    config_class = UppercaseConfig

    def list_inputs(self, config: UppercaseConfig) -> list[Path]:
        return [config.source]

    def run(self, config: UppercaseConfig, output_directory: Path) -> None:
        with create_output_directory(output_directory) as directory, track_progress("Converting", 4) as update_progress:
            update_progress(1)
            (directory / "text.txt").write_text(config.source.read_text().upper() + config.suffix)

    def estimate_cost(self, config: UppercaseConfig) -> CostEstimate:
        return CostEstimate(seconds=1, output_bytes=config.source.stat().st_size, file_count=1)
