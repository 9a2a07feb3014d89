"""Prints the CPU time per step that the probe adds to a minimal DDP loop, as JSON.

    monitord exec --dir DIR -- python overhead.py DEVICE STEP_COUNT STEP_SECONDS

Two processes, one with the probe and one without, run blocks of steps in turn on the same core,
so that a change in the machine's load affects both.
"""

import json
import os
import statistics
import subprocess
import sys
import time

WARM_UP_STEPS = 30
BLOCK_COUNT = 50
device, step_count, step_seconds = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])


def read_children_cpu_ns(parent_pid: int) -> int:
    total_ns = 0
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/stat") as stat, open(f"/proc/{pid}/schedstat") as schedstat:
                if int(stat.read().rpartition(")")[2].split()[1]) == parent_pid:
                    total_ns += int(schedstat.read().split()[0])
        except OSError:
            continue
    return total_ns


def serve_blocks() -> None:
    """Runs as many steps as each line of stdin says, and prints the process's CPU time for each."""
    import torch

    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    samples = torch.ones(WARM_UP_STEPS + 2 * step_count, 4, device=device)
    batches = iter(torch.utils.data.DataLoader(samples, batch_size=None))
    for line in sys.stdin:
        times = []
        for _ in range(int(line)):
            start_ns = time.process_time_ns()
            loss = model(next(batches)).sum()
            if step_seconds:
                time.sleep(step_seconds)
            loss.backward()
            optimizer.step()
            times.append(time.process_time_ns() - start_ns)
        print(json.dumps(times), file=sys.stderr, flush=True)
    torch.distributed.destroy_process_group()


def run_block(process: "subprocess.Popen[str]", count: int) -> list[int]:
    assert process.stdin and process.stderr
    print(count, file=process.stdin, flush=True)
    return list(json.loads(next(line for line in process.stderr if line[:1] == "[" and line[1].isdecimal())))


def compare_processes() -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    plain, probed = (
        subprocess.Popen(
            [sys.executable, *sys.argv, "serve"],
            env=os.environ | {"MONITORD_PROBE_DIR": directory, "MONITORD_PROBE_WINDOWS": "0"},
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for directory in ("", os.environ["MONITORD_PROBE_DIR"])
    )
    times: dict[subprocess.Popen[str], list[int]] = {plain: [], probed: []}
    for process in times:
        run_block(process, WARM_UP_STEPS)
    for _ in range(BLOCK_COUNT):
        for process in times:
            times[process] += run_block(process, step_count // BLOCK_COUNT)
    # The writer wakes on a timer too, so it is measured without the other process's turns.
    writer_start_ns = read_children_cpu_ns(probed.pid)
    run_block(probed, step_count // 2)
    writer_ns = (read_children_cpu_ns(probed.pid) - writer_start_ns) / (step_count // 2)
    for process in times:
        process.communicate()
    plain_us, probed_us = (statistics.median(values) / 1000 for values in times.values())
    print(json.dumps({"plain_us": plain_us, "job_us": probed_us - plain_us, "writer_us": writer_ns / 1000}))


serve_blocks() if sys.argv[4:] else compare_processes()
