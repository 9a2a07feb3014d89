"""Trains a small model with transformers' Trainer or with Lightning. Rank 1 becomes slow in its 13th step.

torchrun --nproc-per-node 2 trainers.py trainer|lightning OUTPUT_DIRECTORY
"""

import os
import sys
import time
from typing import Any

import torch

STEP_COUNT = 30
FIRST_SLOW_STEP = 12
MICROBATCHES = 2


class Model(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        # The normalization's buffers make DistributedDataParallel wait in the forward pass too.
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        self.call_count = 0

    def forward(self, inputs: Any, labels: Any) -> dict[str, Any]:
        self.call_count += self.training
        is_slow = os.environ["RANK"] == "1" and self.call_count > FIRST_SLOW_STEP * MICROBATCHES
        time.sleep(0.12 if is_slow else 0.04)
        return {"loss": (self.layers(inputs) - labels).square().mean()}


def create_samples(count: int) -> list[dict[str, Any]]:
    return [{"inputs": torch.randn(4), "labels": torch.randn(4)} for _ in range(count)]


def run_trainer(output_directory: str) -> None:
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        output_directory,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=STEP_COUNT,
        gradient_accumulation_steps=MICROBATCHES,
        save_steps=8,
        eval_strategy="steps",
        eval_steps=8,
        logging_steps=5,
        report_to=[],
    )
    Trainer(Model(), arguments, train_dataset=create_samples(2000), eval_dataset=create_samples(32)).train()


def run_lightning(output_directory: str) -> None:
    import lightning

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = Model()

        def training_step(self, batch: Any) -> Any:
            return self.model(**batch)["loss"]

        def validation_step(self, batch: Any) -> None:
            self.log("validation_loss", self.model(**batch)["loss"], sync_dist=True)

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(
        default_root_dir=output_directory,
        accelerator="cpu",
        strategy="ddp",
        devices=int(os.environ["WORLD_SIZE"]),
        max_steps=STEP_COUNT,
        accumulate_grad_batches=MICROBATCHES,
        val_check_interval=8 * MICROBATCHES,
    )
    trainer.fit(Module(), *(torch.utils.data.DataLoader(create_samples(n), batch_size=8) for n in (2000, 32)))


{"trainer": run_trainer, "lightning": run_lightning}[sys.argv[1]](sys.argv[2])
