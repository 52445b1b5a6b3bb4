"""The index tables of the forest LSTM kernels, built on the host.

W is words and Z directions. Word w in direction z is node `w * Z + z`. A word's link to its parent is edge `w * Z + z`,
which points from the parent to the word in a top-down direction, and from the word to the parent in a bottom-up one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distsyn.data.batch import upload_array

TILE_ROWS = 16


class Traversal(NamedTuple):
    """One direction through a forest."""

    levels: np.ndarray  # [W]; 0 without predecessors, and otherwise 1 more than the highest level among them
    top_down: bool


class ForestSchedule(NamedTuple):
    """Nodes in tiles of `TILE_ROWS`. A group is the tiles of one level and direction: number `(level + 1) * Z + z`."""

    tile_nodes: Tensor  # [tiles * TILE_ROWS]; -1 in unused rows
    tile_groups: Tensor  # [tiles]; ascending
    group_sizes: Tensor  # [groups]; tile counts, with Z empty groups at each end
    edge_sources: Tensor  # [W * Z]; node 0 for a root, which has no edge
    incoming_offsets: Tensor  # [W * Z + 1]; each node's range in `incoming_edges`
    incoming_edges: Tensor
    outgoing_offsets: Tensor  # [W * Z + 1]; each node's range in `outgoing_edges`
    outgoing_edges: Tensor


def build_forest_schedule(parents: np.ndarray, traversals: Sequence[Traversal], device: torch.device) -> ForestSchedule:
    """Build the tables and copy them to `device` in one transfer.

    Args:
        parents: [W] the index of each word's parent, or -1 for a root.
        traversals: The Z directions.
        device: The device that runs the kernels.
    """
    direction_count = len(traversals)
    directions = np.arange(direction_count)
    node_count = len(parents) * direction_count
    children = np.flatnonzero(parents >= 0)[:, None]
    edges = children * direction_count + directions  # Also the children's nodes.
    parent_nodes = parents[children] * direction_count + directions
    top_down = np.array([traversal.top_down for traversal in traversals])
    sources = np.where(top_down, parent_nodes, edges).ravel()
    targets = np.where(top_down, edges, parent_nodes).ravel()
    edges = edges.ravel()
    edge_sources = np.zeros(node_count, np.int32)
    edge_sources[edges] = sources

    levels = np.stack([traversal.levels for traversal in traversals], axis=1)  # [W, Z]
    tables = [
        *_build_tiles(((levels + 1) * direction_count + directions).ravel(), direction_count),
        edge_sources,
        *_group_edges(edges, targets, node_count),
        *_group_edges(edges, sources, node_count),
    ]
    return ForestSchedule(*_upload_tables(tables, device))


def _build_tiles(node_groups: np.ndarray, direction_count: int) -> list[np.ndarray]:
    node_counts = np.bincount(node_groups, minlength=node_groups.max() + 1 + direction_count)
    group_sizes = -(-node_counts // TILE_ROWS)
    padding_counts = group_sizes * TILE_ROWS - node_counts
    sorted_nodes = node_groups.argsort(kind="stable")
    rows = np.arange(len(node_groups)) + np.repeat(padding_counts.cumsum() - padding_counts, node_counts)
    tile_nodes = np.full(group_sizes.sum() * TILE_ROWS, -1)
    tile_nodes[rows] = sorted_nodes
    return [tile_nodes, np.repeat(np.arange(len(group_sizes)), group_sizes), group_sizes]


def _group_edges(edges: np.ndarray, edge_nodes: np.ndarray, node_count: int) -> list[np.ndarray]:
    """Return each node's offset, and `edges` sorted by `edge_nodes`. A last, unused entry keeps the table non-empty."""
    offsets = np.append(0, np.bincount(edge_nodes, minlength=node_count).cumsum())
    return [offsets, np.append(edges[edge_nodes.argsort(kind="stable")], 0)]


def _upload_tables(tables: list[np.ndarray], device: torch.device) -> list[Tensor]:
    """Start each table at a multiple of 16 bytes, because Triton compiles a kernel again for each new alignment."""
    starts = np.cumsum([0, *(len(table) + -len(table) % 4 for table in tables)]).tolist()
    host_buffer = np.zeros(starts.pop(), np.int32)
    for start, table in zip(starts, tables, strict=True):
        host_buffer[start : start + len(table)] = table
    device_buffer = upload_array(host_buffer, device)
    return [device_buffer[start : start + len(table)] for start, table in zip(starts, tables, strict=True)]
