"""Describes the rank: its process, device, process groups and pipeline stage."""

import os
import socket
import sys
from typing import Any

import torch

from .protocol import Message

FORMAT_VERSION = 1
MAX_GROUPS = 64
SCHEDULER_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")


def get_integer_variable(name: str, default: int) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else default


def is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def is_oversubscribed() -> bool:
    """Reports whether the host's ranks leave no core free, so that they preempt each other."""
    if not hasattr(os, "sched_getaffinity"):
        return False
    world_size = torch.distributed.get_world_size() if is_distributed() else 1
    is_one_host = os.environ.get("MASTER_ADDR", "localhost") in ("localhost", "127.0.0.1")
    rank_count = get_integer_variable("LOCAL_WORLD_SIZE", world_size if is_one_host else 1)
    # The launcher's affinity, since each rank may be bound to a few cores of its own.
    return rank_count > 1 and rank_count >= len(os.sched_getaffinity(os.getppid()))


def describe_process(start_ns: int) -> Message:
    rank, world_size = get_integer_variable("RANK", 0), get_integer_variable("WORLD_SIZE", 1)
    if is_distributed():
        rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    header = {
        "kind": "header",
        "version": FORMAT_VERSION,
        "rank": rank,
        "world_size": world_size,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "start_ns": start_ns,
        "python": sys.version.split()[0],
        "torch": str(torch.__version__),
    }
    if scheduler_id := next(filter(None, map(os.environ.get, SCHEDULER_VARIABLES)), None):
        header["scheduler_id"] = scheduler_id
    return header


def describe_device(device: Any) -> Message:
    description = {"type": device.type, "index": device.index}
    properties = getattr(torch, device.type).get_device_properties(device)
    if uuid := str(getattr(properties, "uuid", "")):
        description["uuid"] = f"GPU-{uuid}" if device.type == "cuda" and not torch.version.hip else uuid
    if hasattr(properties, "pci_bus_id"):
        description["pci_address"] = (
            f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
        )
    return description


def encode_runs(ranks: list[int]) -> list[list[int]]:
    """Encodes ranks as runs of [first rank, stride, count]."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][2] == 1:
            runs[-1][1] = rank - runs[-1][0]
        if runs and rank == runs[-1][0] + runs[-1][1] * runs[-1][2]:
            runs[-1][2] += 1
        else:
            runs.append([rank, 0, 1])
    return runs


def describe_layout(rank: int, world_size: int, transfer_groups: set[str]) -> Message:
    """Returns the rank's groups, its stage and one peer of that stage.

    transfer_groups names the groups in which the rank sent or received during the last step.
    Ranks that send to each other are different stages, so the stage is the rank's index in those groups.
    """
    if not is_distributed():
        return {"stage": 0}
    registry = torch.distributed.distributed_c10d._world.pg_group_ranks
    groups = [(group, list(ranks)) for group, ranks in list(registry.items()) if rank in ranks]
    pipelines = sorted({tuple(ranks) for group, ranks in groups if group.group_name in transfer_groups})
    stage = 0
    for ranks in pipelines:
        stage = stage * len(ranks) + ranks.index(rank)
    if sum(len(ranks) == 2 for ranks in pipelines) > 1:
        stage = world_size + rank  # with one group per link, all inner stages have the same indexes
    other_stages = {member for ranks in pipelines for member in ranks} - {rank}
    replicas = max((ranks for _, ranks in groups if other_stages.isdisjoint(ranks)), key=len, default=[rank])
    return {
        "stage": stage,
        "peer": replicas[(replicas.index(rank) + 1) % len(replicas)],
        "groups": [
            {
                "name": str(group.group_name),
                "purpose": getattr(group, "group_desc", ""),
                "ranks": encode_runs(ranks),
            }
            for group, ranks in groups[:MAX_GROUPS]
        ],
    }
