"""The parameters of a job. The Go type realjob.Spec documents each field."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int
    delay_ms: float
    first_step: int
    end_step: int


@dataclass(frozen=True)
class Spec:
    name: str
    directory: str
    seed: int
    layout: str
    scenario: str
    device: str
    ranks: int
    group_size: int
    layers: int
    microbatches: int
    work_ms: float
    steps: int
    window: int
    wait: int
    record_shapes: bool
    annotate: bool
    log: bool
    variant: str
    task_interval: int
    faults: list[Fault]


def parse_spec(text: str) -> Spec:
    fields = json.loads(text)
    fields["faults"] = [Fault(**fault) for fault in fields["faults"] or []]
    return Spec(**fields)
