"""The parallel layouts, built from PyTorch's own implementations."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from spec import Spec
from workload import HEAVY_STAGE_FACTOR, Block, Workload

# BATCH_SIZE is divisible by every microbatch count and group size.
BATCH_SIZE = 24


def compute_loss(outputs: Tensor, _targets: Tensor | None = None) -> Tensor:
    return (outputs - 1).square().mean()


class Trainer:
    """Runs a model that is not pipelined, and accumulates gradients over microbatches."""

    def __init__(self, model: nn.Module, microbatches: int = 1) -> None:
        self.model, self.microbatches = model, microbatches

    def forward_backward(self, batch: Tensor) -> Tensor:
        for index, microbatch in enumerate(batch.chunk(self.microbatches), start=1):
            context: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
            if index < self.microbatches and isinstance(self.model, DistributedDataParallel):
                context = self.model.no_sync()
            with context:
                loss = compute_loss(self.model(microbatch))
                torch.autograd.backward(loss)
        return loss.detach()

    def evaluate(self, batch: Tensor) -> None:
        dist.all_reduce(compute_loss(self.model(batch)))


class PipelineTrainer(Trainer):
    """Runs one rank of a pipeline of spec.group_size stages, with one or two model chunks."""

    def __init__(self, spec: Spec, workload: Workload) -> None:
        depth = spec.group_size
        mesh = create_mesh(spec, (depth, spec.ranks // depth), ("pp", "dp"))
        self.stage_index = mesh["pp"].get_local_rank()
        self.is_last = self.stage_index == depth - 1
        self.replicas = mesh["dp"]
        chunks = [Block(workload) for _ in range(2 if spec.layout.startswith("interleaved") else 1)]
        super().__init__(nn.ModuleList(chunks).to(spec.device))
        workload.call_count = len(chunks) * spec.microbatches
        workload.data_rank = self.replicas.get_local_rank()
        if spec.variant == "heavy-stage" and self.is_last:
            workload.stage_factor = HEAVY_STAGE_FACTOR
        device, group = torch.device(spec.device), mesh["pp"].get_group()
        stages: list[Any] = [
            PipelineStage(chunk, self.stage_index + index * depth, len(chunks) * depth, device, group=group)
            for index, chunk in enumerate(chunks)
        ]
        self.schedule = (
            ScheduleInterleaved1F1B(stages, spec.microbatches, loss_fn=compute_loss)
            if len(stages) > 1
            else Schedule1F1B(stages[0], spec.microbatches, loss_fn=compute_loss)
        )

    def forward_backward(self, batch: Tensor) -> Tensor:
        losses: list[Tensor] = []
        inputs = (batch,) if self.stage_index == 0 else ()
        self.schedule.step(*inputs, target=batch if self.is_last else None, losses=losses)
        if self.replicas.size() > 1:
            gradients = [p.grad.flatten() for p in self.model.parameters() if p.grad is not None]
            dist.all_reduce(torch.cat(gradients), group=self.replicas.get_group())
        return losses[0].detach() if losses else batch.new_zeros(())

    def evaluate(self, batch: Tensor) -> None:
        for chunk in self.model.children():
            batch = chunk(batch)
        dist.all_reduce(compute_loss(batch))


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        outputs = torch.empty_like(inputs)
        dist.all_to_all_single(outputs, inputs.contiguous(), group=group)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return exchange_tokens(gradients[0], ctx.group), None


def exchange_tokens(inputs: Tensor, group: dist.ProcessGroup) -> Tensor:
    outputs: Tensor = AllToAll.apply(inputs, group)  # type: ignore[no-untyped-call]
    return outputs


class ExpertBlock(Block):
    """A block whose tokens are dispatched to experts and combined by all-to-all."""

    def __init__(self, workload: Workload, group: dist.ProcessGroup) -> None:
        super().__init__(workload)
        self.group = group

    def forward(self, inputs: Tensor) -> Tensor:
        return exchange_tokens(super().forward(exchange_tokens(inputs, self.group)), self.group)


def create_mesh(spec: Spec, shape: tuple[int, ...], names: tuple[str, ...]) -> DeviceMesh:
    return init_device_mesh(spec.device, shape, mesh_dim_names=names)


def build_trainer(spec: Spec, workload: Workload) -> Trainer:
    if spec.layout.startswith(("1f1b", "interleaved")):
        return PipelineTrainer(spec, workload)
    workload.call_count = spec.layers * spec.microbatches
    shape = (spec.ranks // spec.group_size, spec.group_size)
    if spec.layout == "expert":
        group = create_mesh(spec, shape, ("dp", "ep"))["ep"].get_group()
        experts = nn.Sequential(*(ExpertBlock(workload, group) for _ in range(spec.layers)))
        return Trainer(DistributedDataParallel(experts.to(spec.device)))
    model = nn.Sequential(*(Block(workload) for _ in range(spec.layers))).to(spec.device)
    if spec.layout.startswith("ddp"):
        # Small buckets overlap the all-reduces with the backward pass.
        return Trainer(DistributedDataParallel(model, bucket_cap_mb=0.001), spec.microbatches)
    if spec.layout == "fsdp":
        mesh = create_mesh(spec, (spec.ranks,), ("dp",))
    elif spec.layout == "hsdp":
        mesh = create_mesh(spec, shape, ("replicate", "shard"))
    else:
        full_mesh = create_mesh(spec, shape, ("dp", "tp"))
        mesh = full_mesh["dp"]
        workload.data_rank = mesh.get_local_rank()
        for block in model:
            parallelize_module(block, full_mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    for block in model:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return Trainer(model)
