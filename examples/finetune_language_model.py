"""Fine-tunes a small language model with Hugging Face's `Trainer`: in eager, and with the one line.

It needs `pip install -r requirements/finetune.txt`, and the first run downloads the weights
(350 MB). The text is the help that comes with Python. It runs on the CPU, in about three minutes on
two cores.
"""

import itertools
import os
import statistics
import tempfile
import time
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)

import torch_postops as tp

NAME = "distilbert/distilgpt2"
STEPS, BATCH, LENGTH = 12, 4, 256
PROFILED_STEP = 2

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs every start and stop.


@dataclass
class Outcome:
    losses: list[float]
    peak_bytes: int
    step_seconds: list[float]


class MeasuringTrainer(Trainer):
    """Times each forward and backward, and reads the peak of one from PyTorch's allocator."""

    outcome: Outcome

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        is_profiled = self.state.global_step == PROFILED_STEP
        with torch.autograd.profiler.profile(is_profiled, profile_memory=True) as profile:
            start = time.perf_counter()
            loss = super().training_step(*args, **kwargs)
            self.outcome.step_seconds.append(time.perf_counter() - start)
        if is_profiled:
            events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
            self.outcome.peak_bytes = max(itertools.accumulate(e.nbytes() for e in events))
        self.outcome.losses.append(loss.item())
        return loss


def load_examples() -> list[dict[str, torch.Tensor]]:
    text = "\n".join(topics[name] for name in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids
    rows = torch.tensor(tokens[: STEPS * BATCH * LENGTH]).view(-1, LENGTH)
    return [{"input_ids": row, "labels": row} for row in rows]


def fine_tune(examples: list[dict[str, torch.Tensor]], with_postops: bool) -> Outcome:
    model = AutoModelForCausalLM.from_pretrained(NAME)
    if with_postops:
        tp.compile(model, options={"return_logits": False})  # the one line

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = MeasuringTrainer(model, arguments, train_dataset=examples)
        trainer.remove_callback(PrinterCallback)
        trainer.outcome = Outcome([], 0, [])
        trainer.train()
    return trainer.outcome


def main() -> None:
    examples = load_examples()
    eager, ours = (fine_tune(examples, with_postops) for with_postops in (False, True))

    def show(label: str, values: tuple[float, ...], digits: int) -> None:
        print(f"{label:32}" + "".join(f"{value:10.{digits}f}" for value in values))

    print(f"\n{'':32}{'eager':>10}{'postops':>10}")
    for step, losses in enumerate(zip(eager.losses, ours.losses, strict=True), 1):
        show(f"Loss at step {step}", losses, 4)
    both = eager, ours
    show("Peak of a step (MiB)", tuple(run.peak_bytes / 2**20 for run in both), 0)
    show("First step (s)", tuple(run.step_seconds[0] for run in both), 1)
    show("Later steps (s)", tuple(statistics.median(run.step_seconds[1:]) for run in both), 2)


if __name__ == "__main__":
    main()
