"""Training steps of language models in float32, beside the other ways to save memory.

The models are Transformers' own, with random weights, and are given `labels`. The caller keeps only
the loss. The Llama is SmolLM2-135M cut to 8 layers, and GPT-2 and BERT have 6 layers of width 384.
The long Llama has 4 layers and 8,000 classes, so that attention is much of its step.
`checkpointing` is Transformers' gradient checkpointing of every layer, in eager PyTorch, with
PyTorch's `F.linear_cross_entropy` in its default chunks, or with `tp.compile`. Inductor has
`activation_memory_budget` at 0.5.
"""

from dataclasses import replace
from functools import partial

from benchmarks.harness.modules import CHECKPOINTING, INDUCTOR_ON_A_BUDGET, Modules
from benchmarks.harness.subject import Settings, Subject
from benchmarks.models import language

_deep = partial(language.smollm2, shape=(2, 512))
_llama = partial(_deep, num_hidden_layers=8)
_gpt2 = partial(language.gpt2, shape=(4, 256), n_layer=6, n_embd=384, n_head=6)
_bert = partial(language.masked_bert, shape=(4, 256), **language.SMALL_BERT)
_case = partial(Modules, peers=CHECKPOINTING, rounds=5)

SHALLOW = [
    _case("Llama", "2 x 512", build=_llama),
    _case("Llama with LoRA", "2 x 512", build=partial(language.with_lora, _llama)),
    _case("GPT-2", "4 x 256", build=_gpt2, has_dropout=True),
    _case("BERT, masked", "4 x 256", build=_bert, has_dropout=True),
]
LONG = _case(
    "Llama, long",
    "1 x 2,048",
    build=partial(language.smollm2, shape=(1, 2048), num_hidden_layers=4, vocab_size=8000),
)


def cases(settings: Settings) -> list[Modules]:
    """The README's chart shows the first four."""
    charted = [replace(case, peers=CHECKPOINTING | INDUCTOR_ON_A_BUDGET) for case in SHALLOW]
    return [*charted, LONG, _case("SmolLM2-135M, all 30 layers", "2 x 512", build=_deep, rounds=3)]


SUBJECT = Subject(__doc__, cases)
