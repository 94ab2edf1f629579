"""Whole jobs in the real trainers, with gradient checkpointing of every layer, also in `eager`.

The peak counts everything: weights, gradients, AdamW's state and the step. The model is
SmolLM2-135M with random weights, and LoRA has rank 16 on every linear layer but the last. Each
contender trains for two steps, and then they take turns for three more, which are timed. All five
losses must be within 0.1% of eager's.

`chunked loss` is eager PyTorch with `F.linear_cross_entropy` and its default options. `no logits`
is `tp.compile` with `"return_logits": False`, or for TRL
[our example](../examples/finetune_with_trl.py). TRL has its defaults, which are bfloat16 and a loss
of its own that works in chunks.
"""

import copy
import math
import statistics
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import torch_postops as tp
from benchmarks.harness.agreement import OUTPUT_TOLERANCE
from benchmarks.harness.allocations import footprint
from benchmarks.harness.modules import HAS_CHUNKED_LOSS, Build, use_chunked_loss
from benchmarks.harness.results import EAGER, MIB, OURS, Row
from benchmarks.harness.subject import Case, Settings, Subject
from benchmarks.harness.timing import spread, time_interleaved
from benchmarks.models import language

STEPS = 2  # The second has the optimiser's state from its start.
CHUNKED, NO_LOGITS = "chunked loss", "ours, no logits"

# It takes the model, the tokens of all steps, and the trainer's settings.
MakeTrainer = Callable[[nn.Module, Tensor, dict[str, Any]], Any]


def _trainer(
    prepare: Callable[[nn.Module], object], model: nn.Module, tokens: Tensor, settings: dict
) -> Any:
    from transformers import Trainer, TrainingArguments

    prepare(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    arguments = TrainingArguments(**settings, remove_unused_columns=False)
    return Trainer(model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in tokens])


def _sft_trainer(way: str, model: nn.Module, tokens: Tensor, settings: dict) -> Any:
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    from examples.finetune_with_trl import PostopsSFTTrainer

    # The data is tokens already, but TRL asks a tokenizer how to pad.
    words = Tokenizer(models.WordLevel({"end": 0}, "end"))
    return (PostopsSFTTrainer if way == NO_LOGITS else SFTTrainer)(
        tp.compile(model) if way == OURS else model,
        SFTConfig(**settings),
        train_dataset=Dataset.from_dict({"input_ids": tokens.tolist()}),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end"),
    )


class Training:
    """It runs the trainer to its end, and can then take further steps."""

    def __init__(self, trainer: Any) -> None:
        model, self._trainer = trainer.model, trainer
        weights = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
        self.peak = weights + footprint(trainer.train, lambda outcome: None).peak
        self.losses = [logs["loss"] for logs in trainer.state.log_history if "loss" in logs]
        self._batch = next(iter(trainer.get_train_dataloader()))

    def step(self) -> None:
        trainer = self._trainer
        self.losses.append(trainer.training_step(trainer.model_wrapped, dict(self._batch)).item())
        trainer.optimizer.step()
        trainer.optimizer.zero_grad()


@dataclass(frozen=True, kw_only=True)
class Job(Case):
    build: Build
    trainers: Mapping[str, MakeTrainer]  # Eager's is the first.
    bf16: bool

    def measure(self, settings: Settings, row: Row) -> None:
        torch.compiler.reset()
        torch.manual_seed(0)
        model, batch = self.build(settings.shrink)
        runs = {}
        for name in filter(settings.wants, self.trainers):
            with row.attempt(name):
                runs[name] = self._train(name, copy.deepcopy(model), batch["input_ids"])
        steps = {name: run.step for name, run in runs.items()}
        samples = time_interleaved(steps, "cpu", min_rounds=3, budget=0, is_long=True)
        medians = {name: statistics.median(seconds) for name, seconds in samples.items()}
        for name, run in runs.items():
            with row.attempt(name):
                expected = runs[EAGER].losses
                pairs = zip(run.losses, expected, strict=True)
                if not all(math.isclose(*pair, rel_tol=OUTPUT_TOLERANCE) for pair in pairs):
                    raise AssertionError(f"the losses are {run.losses}, and eager's are {expected}")
                row.add(name, peak=run.peak / MIB, seconds=medians[name])
                row.add(name, spread=spread(samples[name]))
                if name != EAGER:
                    row.add(name, speed=medians[EAGER] / medians[name])

    def _train(self, name: str, model: nn.Module, tokens: Tensor) -> Training:
        from transformers import PrinterCallback

        with tempfile.TemporaryDirectory() as folder:
            settings = {
                "output_dir": folder,
                "max_steps": STEPS,
                "per_device_train_batch_size": len(tokens),
                "learning_rate": 1e-4,
                "lr_scheduler_type": "constant",
                "bf16": self.bf16,
                "logging_steps": 1,
                "save_strategy": "no",
                "disable_tqdm": True,
                "use_cpu": True,
            }
            trainer = self.trainers[name](model, tokens.repeat(STEPS, 1), settings)
            trainer.remove_callback(PrinterCallback)
            return Training(trainer)


def cases(settings: Settings) -> list[Job]:
    preparations = {
        EAGER: lambda model: None,
        **({CHUNKED: use_chunked_loss} if HAS_CHUNKED_LOSS else {}),
        OURS: tp.compile,
        NO_LOGITS: partial(tp.compile, options={"return_logits": False}),
    }
    trainers = {name: partial(_trainer, prepare) for name, prepare in preparations.items()}
    shallow = partial(language.smollm2, shape=(1, 4096), num_hidden_layers=2)
    deep = partial(language.smollm2, shape=(2, 512))
    return [
        Job("`Trainer`", "2 layers, 4,096 tokens", build=shallow, trainers=trainers, bf16=False),
        Job(
            "`Trainer(bf16=True)` with LoRA",
            "2 layers, 4,096 tokens",
            build=partial(language.with_lora, shallow),
            trainers=trainers,
            bf16=True,
        ),
        Job(
            "TRL's `SFTTrainer` with LoRA",
            "30 layers, 2 x 512",
            build=partial(language.with_lora, deep),
            trainers={way: partial(_sft_trainer, way) for way in (EAGER, OURS, NO_LOGITS)},
            bf16=True,
        ),
    ]


SUBJECT = Subject(__doc__, cases, devices=("cpu",))
