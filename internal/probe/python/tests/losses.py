"""Trains a small model in each mode that the arguments name, and prints a digest of its losses.

    python losses.py DEVICE MODE...

The steps become slower half-way, so that the probe takes a profiler window.
"""

import hashlib
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

STEP_COUNT = 30
device = sys.argv[1]


def capture_graph(train_step: Callable[[Any], Any], static_batch: Any) -> Callable[[Any], Any]:
    """Returns a function that replays a CUDA graph of the whole step."""
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        for _ in range(3):
            train_step(static_batch)
    torch.cuda.current_stream().wait_stream(side_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        static_loss = train_step(static_batch)

    def replay(batch: Any) -> Any:
        static_batch.copy_(batch)
        graph.replay()
        return static_loss

    return replay


def train(mode: str) -> None:
    torch.manual_seed(0)
    layers = [torch.nn.Linear(16, 32), torch.nn.Dropout(0.1), torch.nn.Tanh(), torch.nn.Linear(32, 1)]
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(model.parameters(), capturable=device == "cuda")
    loader = torch.utils.data.DataLoader(torch.randn(8 * STEP_COUNT, 16), batch_size=8, shuffle=True)
    forward = model

    def run_step(batch: Any) -> Any:
        optimizer.zero_grad()
        loss = forward(batch).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    train_step: Callable[[Any], Any] = run_step
    backend = "inductor" if device == "cuda" else "aot_eager"
    if mode == "compile-model":
        forward = torch.compile(model, backend=backend, fullgraph=True)
    elif mode == "compile-step":
        train_step = torch.compile(run_step, backend=backend)
    elif mode == "reduce-overhead":
        forward = torch.compile(model, mode="reduce-overhead")
    elif mode == "cuda-graph":
        train_step = capture_graph(run_step, torch.zeros(8, 16, device=device))
    digest = hashlib.sha256()
    for step, batch in enumerate(loader):
        time.sleep(0.01 if step < STEP_COUNT // 3 else 0.04)
        digest.update(train_step(batch.to(device)).item().hex().encode())
    graph_count = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    print(f"{mode}: losses {digest.hexdigest()[:16]}, {graph_count} graphs")


for argument in sys.argv[2:]:
    train(argument)
