"""A real PyTorch training job with a parallel layout and injected faults.

    python job.py SPEC                            forks the job's ranks
    torchrun --nproc-per-node RANKS job.py SPEC   runs one rank in each process
    python job.py --serve                         runs each SPEC line of stdin

SPEC is the JSON encoding of realjob.Spec. With --serve, torch is imported once,
jobs run concurrently, and each prints a JSON line when it exits.
"""

import contextlib
import gc
import gzip
import json
import logging
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch._dynamo  # optimizers import it lazily, which would repeat in every forked rank
import torch.distributed as dist
from torch import Tensor, profiler
from torch.utils.data import DataLoader, IterableDataset

from layouts import BATCH_SIZE, Trainer, build_trainer
from spec import Spec, parse_spec
from workload import WIDTH, Workload

JOB_TIMEOUT_SECONDS = 300
CHECKPOINT_SECONDS = 0.6
EVALUATION_BATCHES = 3


class RandomBatches(IterableDataset[Tensor]):
    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    def __iter__(self) -> Iterator[Tensor]:
        while True:
            time.sleep(0.002 + self.workload.get_delay("loader"))
            yield torch.randn(BATCH_SIZE, WIDTH)


def save_trace(directory: Path, finished: profiler.profile) -> None:
    """Writes a gzipped trace. PyTorch's own line-by-line compression would double the job's CPU time."""
    with tempfile.TemporaryDirectory() as scratch:
        plain = Path(scratch, "trace.json")
        finished.export_chrome_trace(str(plain))
        path = directory / f"rank{dist.get_rank()}.{finished.step_num}.pt.trace.json.gz"
        path.write_bytes(gzip.compress(plain.read_bytes(), compresslevel=1))


def create_profiler(spec: Spec) -> profiler.profile | None:
    if spec.window == 0:
        return None
    activities = [profiler.ProfilerActivity.CPU]
    if spec.device == "cuda":
        activities.append(profiler.ProfilerActivity.CUDA)
    return profiler.profile(
        activities=activities,
        schedule=profiler.schedule(wait=spec.wait, warmup=1, active=spec.window),
        on_trace_ready=partial(save_trace, Path(spec.directory)),
        record_shapes=spec.record_shapes,
    )


def run_periodic_task(spec: Spec, trainer: Trainer, batch: Tensor) -> None:
    """Saves a checkpoint on rank 0 or evaluates on all ranks, according to spec.variant."""
    name = {"checkpoint": "save_checkpoint", "evaluation": "evaluate"}.get(spec.variant)
    if name is None:
        return
    with profiler.record_function(name) if spec.annotate else contextlib.nullcontext():
        if spec.variant == "evaluation":
            with torch.no_grad():
                for _ in range(EVALUATION_BATCHES):
                    trainer.evaluate(batch)
            return
        if dist.get_rank() == 0:
            with tempfile.TemporaryFile() as file:
                torch.save(SlowState(), file)
        dist.barrier()


class SlowState:
    """An object whose serialization takes CHECKPOINT_SECONDS, like a large state dict."""

    def __getstate__(self) -> dict[str, Tensor]:
        time.sleep(CHECKPOINT_SECONDS)
        return {"weight": torch.zeros(WIDTH)}


def train(spec: Spec) -> None:
    torch.manual_seed(spec.seed)
    workload = Workload(spec, dist.get_rank())
    trainer = build_trainer(spec, workload)
    optimizer = torch.optim.SGD(trainer.model.parameters(), lr=1e-3, foreach=False)
    batches = iter(DataLoader(RandomBatches(workload), batch_size=None))
    gc.freeze()
    active_profiler = create_profiler(spec)
    with active_profiler or contextlib.nullcontext():
        for step in range(spec.steps):
            start = time.perf_counter()
            workload.begin_step(step)
            batch = next(batches).to(spec.device)
            workload.collect_garbage()
            loss = trainer.forward_backward(batch)
            optimizer.step()
            optimizer.zero_grad()
            loss_value = loss.item()
            elapsed_ms = 1000 * (time.perf_counter() - start)
            logging.info("step: %d  loss: %.6f  step_time: %.1fms", step, loss_value, elapsed_ms)
            if step % spec.task_interval == spec.task_interval - 1:
                run_periodic_task(spec, trainer, batch)
            if active_profiler:
                active_profiler.step()
    workload.begin_step(spec.steps)
    logging.info("Training completed")


def run_rank(spec: Spec, init_method: str) -> None:
    rank = int(os.environ["RANK"])
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    Path(spec.directory).mkdir(parents=True, exist_ok=True)
    if spec.log and rank == spec.ranks - 1:
        path = Path(spec.directory, "train.log")
        logging.basicConfig(level=logging.INFO, format="%(asctime)s - %(message)s", filename=path, force=True)
    if spec.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if torch.cuda.device_count() < spec.ranks:
            # NCCL rejects two ranks on one device unless their host ids differ.
            os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    backend = "nccl" if spec.device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=init_method, rank=rank, world_size=spec.ranks)
    train(spec)
    dist.barrier()
    dist.destroy_process_group()


def fork(function: Callable[[], None]) -> int:
    """Calls function in a child process, and returns the child's pid."""
    if pid := os.fork():
        return pid
    status = 1
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.alarm(JOB_TIMEOUT_SECONDS)
        function()
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)


def run_forked_ranks(spec: Spec) -> bool:
    """Runs all ranks of spec, and reports whether they succeeded."""

    def run_child(rank: int, init_method: str) -> None:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(spec.ranks))
        run_rank(spec, init_method)

    with tempfile.TemporaryDirectory() as directory:
        pids = {fork(partial(run_child, rank, f"file://{directory}/store")) for rank in range(spec.ranks)}
        succeeded = True
        while pids:
            pid, status = os.wait()
            pids.discard(pid)
            if status != 0 and succeeded:
                succeeded = False
                for other in pids:
                    os.kill(other, signal.SIGKILL)
        return succeeded


def serve() -> None:
    def run_job(spec: Spec) -> None:
        signal.alarm(0)  # the ranks time out, and the result is still reported
        print(json.dumps({"name": spec.name, "succeeded": run_forked_ranks(spec)}), flush=True)

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # exited jobs are reaped automatically
    for line in sys.stdin:
        fork(partial(run_job, parse_spec(line)))


def main() -> None:
    gc.freeze()
    warnings.filterwarnings("ignore", "Warning: Profiler clears events|FSDP2-wrapped module")
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if sys.argv[1] == "--serve":
        serve()
    elif "RANK" in os.environ:
        run_rank(parse_spec(sys.argv[1]), "env://")
    elif not run_forked_ranks(parse_spec(sys.argv[1])):
        sys.exit(1)


if __name__ == "__main__":
    main()
