"""A DDP job with a checkpoint, a crash, a restart and a slow rank, which records where its time goes.

Usage: torchrun --max-restarts 1 train.py STATE_DIRECTORY

Rank 0 appends a line "CATEGORY TIME" to STATE_DIRECTORY/truth.txt at the end of each period.
"""

import logging
import os
import sys
import time
from collections import OrderedDict
from pathlib import Path

STEP_SECONDS = 0.1
CHECKPOINT_STEP, CHECKPOINT_SECONDS = 30, 2.0
CRASH_STEP = 50
SLOW_RANK, FIRST_SLOW_STEP, DELAY_SECONDS = 1, 91, 0.1
LAST_STEP = 130

RANK = int(os.environ["RANK"])
IS_RESTART = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
STATE_DIRECTORY = Path(sys.argv[1])
log = logging.getLogger("train")


def end_period(category: str, seconds_ago: float = 0) -> None:
    if RANK == 0:
        with (STATE_DIRECTORY / "truth.txt").open("a") as truth:
            print(category, time.time() - seconds_ago, file=truth)


class SlowToSerialize:
    """Delays torch.save as a slow file system would."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        time.sleep(CHECKPOINT_SECONDS)
        return OrderedDict, ()


def train() -> None:
    import torch  # Imported here because it is part of the measured start-up.
    import torch.distributed as dist

    # Each attempt has its own store, so that no rank reads the addresses of the previous one.
    store_url = (STATE_DIRECTORY / f"store-{IS_RESTART}").as_uri()
    dist.init_process_group("gloo", store_url, rank=RANK, world_size=int(os.environ["WORLD_SIZE"]))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    checkpoint_path = STATE_DIRECTORY / "checkpoint.pt"
    if IS_RESTART:
        model.load_state_dict(torch.load(checkpoint_path)["model"])
    end_period("startup")

    for step in range(CHECKPOINT_STEP + 1 if IS_RESTART else 1, LAST_STEP + 1):
        delay = DELAY_SECONDS if step >= FIRST_SLOW_STEP else 0
        loss = model(torch.randn(8, 32)).square().mean()
        time.sleep(STEP_SECONDS + (delay if RANK == SLOW_RANK else 0))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log.info("step: %d  loss: %.4f", step, loss.item())
        end_period("redone" if IS_RESTART and step <= CRASH_STEP else "productive", delay)
        end_period("slow_rank")

        if step == CHECKPOINT_STEP and RANK == 0:
            log.info("Saving checkpoint")
            torch.save({"model": model.state_dict(), "padding": SlowToSerialize()}, checkpoint_path)
            log.info("Checkpoint saved")
            end_period("checkpoint")
        if step == CRASH_STEP and not IS_RESTART and RANK == SLOW_RANK:
            raise RuntimeError("injected failure")
    dist.destroy_process_group()


logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level="INFO" if RANK == 0 else "ERROR")
log.info("Starting")
end_period("downtime")
train()
