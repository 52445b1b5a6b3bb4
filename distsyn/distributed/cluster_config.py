"""The cluster file: a site's SLURM settings, and their translation into sbatch options."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from distsyn.config.base import Config
from distsyn.config.recipes import merge_values, validate_values

SingleLine = Annotated[str, Field(pattern=r"^[^\r\n]+$")]
TypedGpuCount = Annotated[str, Field(pattern=r"^[\w.+-]+:\d+$")]
type SbatchOptions = dict[str, str | int | bool]  # By name, without the leading dashes. True is a flag without a value.

OVERRIDE_PREFIX = "cluster."
_GPU_GRES_PATTERN = re.compile(r"gpu(?::(?!\d+$)(?P<type>[^:]+))?(?::(?P<count>\d+))?")
# sbatch refuses two options of either group, or combines them into a request that the user did not intend.
_MEMORY_OPTIONS = frozenset({"mem", "mem-per-cpu", "mem-per-gpu"})
_GPU_COUNT_OPTIONS = frozenset({"gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"})
_PER_GPU_OPTIONS = frozenset({"cpus-per-gpu", "mem-per-gpu", "ntasks-per-gpu"})


class GpuRequest(NamedTuple):
    """The GPUs to allocate on each node."""

    gpu_type: str | None
    gpu_count: int

    def __str__(self) -> str:
        return f"{self.gpu_type}:{self.gpu_count}" if self.gpu_type else str(self.gpu_count)


class SplitOverrides(NamedTuple):
    """Command-line overrides, by the file that they apply to."""

    recipe: list[str]
    cluster: list[str]


class ClusterConfig(Config):
    """A site's SLURM settings, and the resources to request."""

    partition: SingleLine | None = Field(None, description="The SLURM partition (queue).")
    account: SingleLine | None = Field(None, description="The SLURM account to charge.")
    qos: SingleLine | None = Field(None, description="The SLURM quality of service.")
    constraint: SingleLine | None = Field(None, description="Required node features, as for sbatch's `--constraint`.")
    time: str = Field(
        "04:00:00", pattern=r"^(\d+-)?\d+(:\d+){0,2}$", description="The time limit, as for sbatch's `--time`."
    )
    nodes: PositiveInt = Field(1, description="The number of nodes.")
    gpus_per_node: NonNegativeInt | TypedGpuCount = Field(
        1, description="The GPU count per node, optionally with a GPU type: `4` or `a100:4`."
    )
    tasks_per_node: PositiveInt | None = Field(None, description="The ranks per node. By default, one per GPU.")
    cpus_per_task: PositiveInt = Field(4, description="The CPU cores per task.")
    mem: SingleLine | None = Field(None, description="The memory per node, such as `64G`. By default, the site's.")
    warning_seconds: PositiveInt = Field(
        120, description="How long before the time limit SLURM signals the job. Must cover a step and a checkpoint."
    )
    setup: list[str] = Field([], description="Shell lines to run first, such as `module load cuda`.")
    sbatch: dict[SingleLine, SingleLine | bool | None] = Field(
        {}, description="Other sbatch options, by name. `true` passes a flag without a value, and `false` omits it."
    )

    @field_validator("sbatch")
    @classmethod
    def _normalize_options(cls, options: dict[str, str | bool | None]) -> dict[str, str | bool | None]:
        flag_values: dict[str | bool | None, bool] = {None: True, "true": True, "false": False}
        return {
            name.lstrip("-").replace("_", "-"): flag_values.get(
                value.lower() if isinstance(value, str) else value, value
            )
            for name, value in options.items()
        }

    def get_sbatch_options(self) -> SbatchOptions:
        """Return the resource request. An option under `sbatch` replaces any field that it conflicts with."""
        custom_options = {name: value for name, value in self.sbatch.items() if value}
        gpu_request = self._get_gpu_request()
        options = {
            "partition": self.partition,
            "account": self.account,
            "qos": self.qos,
            "constraint": self.constraint,
            "time": self.time,
            "nodes": self.nodes,
            "ntasks-per-node": self.tasks_per_node or max(1, gpu_request.gpu_count),
        }
        if "cpus-per-gpu" not in custom_options:
            options["cpus-per-task"] = self.cpus_per_task
        if _MEMORY_OPTIONS.isdisjoint(custom_options):
            options["mem"] = self.mem
        if gpu_request.gpu_count and not self._find_gpu_gres() and _GPU_COUNT_OPTIONS.isdisjoint(custom_options):
            options["gpus-per-node"] = str(gpu_request)
        return {name: value for name, value in options.items() if value} | custom_options

    def apply_changes(self, changes: Mapping[str, Any], source: str) -> Self:
        """Return a copy with one stage's `changes`, in which the site's conflicting options are adapted or dropped.

        Args:
            changes: Unvalidated values of this config's fields.
            source: What to call the changes in an error message.
        """
        requested = validate_values(type(self), dict(changes), source)
        values = self.model_dump()
        if requested.mem or not _MEMORY_OPTIONS.isdisjoint(requested.sbatch):
            values["mem"] = None
            values["sbatch"] = _omit_options(values["sbatch"], _MEMORY_OPTIONS)
        if "cpus_per_task" in requested.model_fields_set:
            values["sbatch"] = _omit_options(values["sbatch"], frozenset({"cpus-per-gpu", "cpus-per-task"}))
        changed_values = requested.model_dump(exclude_unset=True)
        if "gpus_per_node" in changed_values:
            gpu_type, gpu_count = _parse_gpu_request(changed_values.pop("gpus_per_node"))
            gpu_request = GpuRequest(gpu_type or self._get_gpu_request().gpu_type, gpu_count)
            values["gpus_per_node"] = str(gpu_request) if gpu_count else 0
            values["sbatch"] = self._replace_gpu_options(values["sbatch"], gpu_request)
        return validate_values(type(self), merge_values(values, changed_values), source)

    def _list_gres(self) -> list[str]:
        gres = self.sbatch.get("gres")
        return gres.split(",") if isinstance(gres, str) else []

    def _find_gpu_gres(self) -> re.Match[str] | None:
        return next(filter(None, map(_GPU_GRES_PATTERN.fullmatch, self._list_gres())), None)

    def _get_gpu_request(self) -> GpuRequest:
        if match := self._find_gpu_gres():
            return GpuRequest(match["type"], int(match["count"] or 1))
        custom_request = self.sbatch.get("gpus-per-node")
        if isinstance(custom_request, str) and custom_request.rpartition(":")[2].isdecimal():
            return _parse_gpu_request(custom_request)
        return _parse_gpu_request(self.gpus_per_node)

    def _replace_gpu_options(self, options: dict[str, Any], gpu_request: GpuRequest) -> dict[str, Any]:
        """Return `options` without their GPU count. A site that requests GPUs through `gres` continues to."""
        resources = [resource for resource in self._list_gres() if not _GPU_GRES_PATTERN.fullmatch(resource)]
        if not gpu_request.gpu_count:
            options = _omit_options(options, _PER_GPU_OPTIONS)
        elif self._find_gpu_gres():
            resources.append(f"gpu:{gpu_request}")
        return _omit_options(options, _GPU_COUNT_OPTIONS) | {"gres": ",".join(resources) or False}


def _parse_gpu_request(value: int | str) -> GpuRequest:
    gpu_type, _, gpu_count = str(value).rpartition(":")
    return GpuRequest(gpu_type or None, int(gpu_count))


def _omit_options(options: dict[str, Any], names: frozenset[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def split_cluster_overrides(overrides: Sequence[str], cluster_file: str | None) -> SplitOverrides:
    """Separate `cluster.KEY=VALUE` overrides, without their prefix. With no `cluster_file`, all are the recipe's."""
    split_overrides = SplitOverrides([], [])
    for override in overrides:
        if cluster_file and override.startswith(OVERRIDE_PREFIX):
            split_overrides.cluster.append(override.removeprefix(OVERRIDE_PREFIX))
        else:
            split_overrides.recipe.append(override)
    return split_overrides
