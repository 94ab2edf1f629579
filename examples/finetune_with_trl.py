"""Fine-tunes a small language model with TRL's `SFTTrainer` and LoRA: as it comes, and with ours.

It needs `pip install -r requirements/finetune.txt`, and the first run downloads the weights
(270 MB). The text is the help that comes with Python. It runs on the CPU, in about two minutes on
two cores that have bfloat16 instructions.
"""

import statistics
import tempfile
from collections import defaultdict
from pydoc_data.topics import topics
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer, PrinterCallback
from trl import SFTConfig, SFTTrainer

import torch_postops as tp

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH, LENGTH = 8, 2, 512
METRICS = "loss", "entropy", "mean_token_accuracy"


class PostopsSFTTrainer(SFTTrainer):
    """Computes TRL's loss and metrics from the last hidden states, without the logits.

    It suits a model whose logits are a plain linear layer's result. Give any cap or scale that
    follows that layer, as in Gemma 2, to `post_ops`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        tp.compile(self.model)  # TRL has added the adapters by now.
        self.unlogged: dict[str, list[float]] = defaultdict(list)

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: torch.Tensor | None = None,
    ) -> Any:
        if not model.training:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        labels, head = inputs.pop("labels")[:, 1:], self.model.get_output_embeddings()
        # The model then makes only the last token's logits.
        outputs = model(**inputs, use_cache=False, output_hidden_states=True, logits_to_keep=1)
        hidden = outputs.hidden_states[-1][:, :-1]
        with self.accelerator.autocast():
            rows = tp.linear_log_probs(hidden, head.weight, labels, linear_bias=head.bias)

        # An ignored token has an entropy of 0 and an argmax of -1, so it adds nothing to these.
        tokens, hits = (labels != -100).sum(), (rows.argmax == labels).sum()
        sums = torch.stack([tokens, rows.entropy.detach().sum(), hits])
        count, entropy, correct = self.accelerator.reduce(sums, "sum").tolist()
        self.unlogged["entropy"].append(entropy / max(count, 1))
        self.unlogged["mean_token_accuracy"].append(correct / max(count, 1))

        if num_items_in_batch is None:
            return -rows.log_probs.sum() / tokens.clamp(min=1)
        # That number may count the tokens of all processes, whose gradients DDP then averages.
        processes = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
        return -rows.log_probs.sum() * processes / num_items_in_batch.clamp(min=1)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if self.model.training:
            logs |= {name: statistics.mean(values) for name, values in self.unlogged.items()}
            self.unlogged.clear()
        super().log(logs, *args, **kwargs)


def load_examples() -> Dataset:
    text = "\n".join(topics[name] for name in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids
    rows = torch.tensor(tokens[: STEPS * BATCH * LENGTH]).view(-1, LENGTH)
    return Dataset.from_dict({"input_ids": rows.tolist()})


def fine_tune(trainer_class: type[SFTTrainer], examples: Dataset) -> list[dict[str, float]]:
    """Returns what was logged at each step."""
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            learning_rate=1e-3,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        torch.manual_seed(0)
        adapters = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        trainer = trainer_class(NAME, config, train_dataset=examples, peft_config=adapters)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return [logs for logs in trainer.state.log_history if "loss" in logs]


def main() -> None:
    examples = load_examples()
    theirs, ours = (fine_tune(kind, examples) for kind in (SFTTrainer, PostopsSFTTrainer))
    print(f"\n{'':32}{'TRL':>10}{'postops':>10}")
    for name in METRICS:
        for step, both in enumerate(zip(theirs, ours, strict=True), 1):
            print(f"{f'{name} at step {step}':32}" + "".join(f"{x[name]:10.4f}" for x in both))


if __name__ == "__main__":
    main()
