"""A small real training job for monitord to watch. It needs only CPUs.

    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 4 \\
        examples/train.py --out runs/muon --slow-rank 2

It writes one trace per rank and profiling window, and train.log, under --out.
"""

import argparse
import gc
import logging
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile, schedule
from torch.utils.data import DataLoader, IterableDataset

WIDTH, BATCH = 32, 64
# A sleep replaces most of the model's compute, so that step times stay equal
# when there are more ranks than cores.
MODEL_SECONDS = 0.15


class Batches(IterableDataset[tuple[Tensor, Tensor]]):
    """Random inputs, with the outputs of a fixed random network as targets."""

    def __init__(self, args: argparse.Namespace, rank: int) -> None:
        self.args, self.rank = args, rank
        self.teacher = torch.randn(WIDTH, WIDTH) / WIDTH**0.5

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        random = torch.Generator().manual_seed(self.args.seed * 1000 + self.rank)
        for step in range(1, self.args.steps + 1):
            if self.rank == self.args.slow_rank and step >= self.args.slow_from:
                time.sleep(self.args.slow_ms / 1000)
            inputs = torch.randn(BATCH, WIDTH, generator=random)
            yield inputs, torch.tanh(inputs @ self.teacher)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--out", type=Path, required=True, help="directory for the traces and the log")
    add("--steps", type=int, default=48, help="steps to train")
    add("--seed", type=int, default=0, help="seed of the weights and the data")
    add("--lr", type=float, default=0.02, help="Muon's learning rate")
    add("--slow-rank", type=int, help="the rank whose loader is slow")
    add("--slow-from", type=int, default=15, help="the first slow step")
    add("--slow-ms", type=float, default=150, help="the loader's delay per step")
    return parser.parse_args()


def train(args: argparse.Namespace, rank: int) -> None:
    torch.manual_seed(args.seed)
    loader = DataLoader(Batches(args, rank), batch_size=None)
    # Muon updates matrices only, so the layers have no biases.
    first, second = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
    model = DistributedDataParallel(nn.Sequential(first, nn.Tanh(), second))
    optimizer = torch.optim.Muon(model.parameters(), lr=args.lr)
    # Exclude PyTorch's long-lived objects from garbage collection during steps.
    gc.freeze()

    def save_trace(done: profile) -> None:
        done.export_chrome_trace(f"{args.out}/rank{rank}.{done.step_num}.pt.trace.json")
        dist.barrier()  # ranks take unequal times to write

    with profile(
        activities=[ProfilerActivity.CPU],
        schedule=schedule(wait=0, warmup=1, active=5, repeat=0),
        on_trace_ready=save_trace,
    ) as profiler:
        began = time.perf_counter()
        for step, (inputs, targets) in enumerate(loader, start=1):
            with torch.profiler.record_function("forward"):
                loss = nn.functional.mse_loss(model(inputs), targets)
                time.sleep(MODEL_SECONDS)
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            elapsed_ms = 1000 * (time.perf_counter() - began)
            line = "step: %d  loss: %.6f  lr: %g  step_time: %.1fms"
            logging.info(line, step, loss.item(), args.lr, elapsed_ms)
            profiler.step()
            began = time.perf_counter()
    logging.info("Training completed")


def main() -> None:
    args = parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        logging.basicConfig(
            level=logging.INFO,
            format="%(asctime)s - %(message)s",
            handlers=[logging.StreamHandler(sys.stdout), logging.FileHandler(args.out / "train.log", "w")],
        )
    train(args, dist.get_rank())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
