"""The wait for compiling: `tp.compile` beside `model.compile`, and the speed of `generate`.

Each figure comes from a fresh process. It downloads DistilGPT2.
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import transformers
from torch import nn

from benchmarks import machine, tables
from benchmarks.models.isolation import in_fresh_process
from benchmarks.timing import time_interleaved

PRETRAINED = "distilbert/distilgpt2"
LENGTHS = (48, 56, 64, 72)
NEW_TOKENS = 32
CONTENDERS = ("eager", "model.compile", "tp.compile")

Work = tuple[nn.Module, Callable[[], object]]


def small_llama(use_cache: bool) -> nn.Module:
    """The layers of SmolLM2-135M."""
    config = transformers.LlamaConfig(
        vocab_size=49152,
        num_hidden_layers=30,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        use_cache=use_cache,
    )
    return transformers.LlamaForCausalLM(config)


def llama_lengths(use_cache: bool) -> Work:
    model = small_llama(use_cache)

    def run() -> None:
        for length in LENGTHS:
            tokens = torch.randint(49152, (2, length))
            model(tokens, labels=tokens).loss.backward()
        with torch.no_grad():
            model.eval()(tokens, labels=tokens)

    return model, run


def trainer_with_lora() -> Work:
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED)
    config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = peft.get_peft_model(base, config)
    texts = [torch.randint(50257, [length]) for length in range(40, 104, 4)]

    def collate(batch: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        labels = nn.utils.rnn.pad_sequence(list(batch), batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}

    def run() -> None:
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder,
                max_steps=8,
                per_device_train_batch_size=2,
                per_device_eval_batch_size=2,
                save_strategy="no",
                use_cpu=True,
            )
            trainer = transformers.Trainer(
                model, arguments, collate, train_dataset=texts, eval_dataset=texts[:4]
            )
            trainer.remove_callback(transformers.ProgressCallback)
            trainer.train()
            trainer.evaluate()

    return model, run


def resnet50() -> Work:
    import torchvision

    model = torchvision.models.resnet50()
    return model, lambda: model(torch.randn(2, 3, 224, 224)).sum().backward()


def detector() -> Work:
    from torchvision.models import detection

    model = detection.fasterrcnn_resnet50_fpn(weights_backbone=None, min_size=224, max_size=256)
    targets = [{"boxes": torch.tensor([[20.0, 30.0, 120.0, 150.0]]), "labels": torch.tensor([1])}]
    return model, lambda: sum(model([torch.rand(3, 224, 256)], targets).values()).backward()


def vision_transformer() -> Work:
    import timm

    model = timm.create_model("vit_small_patch16_224")
    return model, lambda: model(torch.randn(2, 3, 224, 224)).sum().backward()


def generation() -> Work:
    model = small_llama(use_cache=True).eval()
    return model, partial(generate, model)


def generate(model: nn.Module) -> torch.Tensor:
    prompt = torch.arange(100, 116).unsqueeze(0)
    return model.generate(prompt, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS)


# Each has its target: at most this share of the wait for `model.compile`.
WORKS: dict[str, tuple[Callable[[], Work], float | None]] = {
    "Llama, 30 layers: four lengths, then evaluation": (partial(llama_lengths, False), 1 / 5),
    "The same with a cache": (partial(llama_lengths, True), 1 / 5),
    "DistilGPT2 with LoRA: 8 `Trainer` steps, then evaluation": (trainer_with_lora, 1 / 3),
    "ResNet-50: the first step": (resnet50, 1.0),
    "ViT-small: the first step": (vision_transformer, None),
    "Faster R-CNN: the first step": (detector, None),
    "Llama, 30 layers: the first `generate`": (generation, None),
}


def time_work(title: str, contender: str) -> tuple[float, int]:
    """Seconds, and graphs. Every contender has imported its libraries before."""
    from torch._dynamo.utils import counters

    torch.manual_seed(0)
    model, run = WORKS[title][0]()
    start = time.perf_counter()
    if contender == "model.compile":
        model.compile(backend="postops")
    elif contender == "tp.compile":
        import torch_postops as tp

        tp.compile(model)
    run()
    return time.perf_counter() - start, counters["stats"]["unique_graphs"]


def time_generation(name: str) -> dict[str, list[float]]:
    import torch_postops as tp

    machine.warm_allocator()
    load = transformers.AutoModelForCausalLM.from_pretrained
    eager = (load(PRETRAINED) if name == "DistilGPT2" else small_llama(use_cache=True)).eval()
    # A token's time is that of reading the weights, which depends on the pages that they lie in.
    same_weights = {id(weight): weight for weight in eager.parameters()}
    models = {"eager": eager, "ours": tp.compile(copy.deepcopy(eager, same_weights))}
    torch.testing.assert_close(*map(generate, models.values()))
    calls = {contender: partial(generate, model) for contender, model in models.items()}
    return time_interleaved(calls, "cpu", min_rounds=21)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wait", description=__doc__)
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="the rows with this in the title"
    )
    only, score = parser.parse_args().only, tables.Score()
    print(tables.machine_line(machine.describe("cpu")))
    columns = ["work", "eager, s", "`model.compile`: s more", "graphs"]
    columns += ["`tp.compile`: s more", "graphs", "share of the wait"]
    print(tables.heading("The wait for compiling", columns), flush=True)
    for title in (title for title in WORKS if only in title):
        (eager, _), *compiled = (in_fresh_process(time_work, title, name) for name in CONTENDERS)
        whole, ours = (seconds - eager for seconds, _ in compiled)
        cells = [cell for s, graphs in compiled for cell in (f"{s - eager:.1f}", str(graphs))]
        share = score.cell(ours / whole, WORKS[title][1], at_most=True)
        print(tables.row([title, f"{eager:.1f}", *cells, share]), flush=True)
    columns = ["model", "ms a token: eager", "`tp.compile`", "x"]
    print(tables.heading("`generate` with a cache, at batch 1", columns), flush=True)
    for name in (name for name in ("Llama, 30 layers", "DistilGPT2") if only in f"{name} generate"):
        seconds = in_fresh_process(time_generation, name)
        cells = [tables.time_cell(samples, NEW_TOKENS * 1e-3) for samples in seconds.values()]
        speed = score.speed_cell(seconds["ours"], seconds["eager"], 1.0)
        print(tables.row([name, *cells, speed]), flush=True)
    print(score.summary())


if __name__ == "__main__":
    main()
