"""`tp.compile` on one small model of every architecture in torchvision, timm and Transformers.

Each gets one training step, beside eager PyTorch's. A row fails where the step does, where a
function could not be compiled, where a gradient differs, or where the peak is higher than eager's.
A model is not measured if it is too large, or if eager PyTorch cannot train it as it is made here.
"""

import copy
import re
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import torch_postops as tp
from benchmarks.harness.agreement import check_agreement
from benchmarks.harness.allocations import footprint
from benchmarks.harness.processes import in_fresh_process
from benchmarks.harness.results import EAGER, MIB, OURS, Row
from benchmarks.harness.subject import Case, Settings, Subject

Step = Callable[[nn.Module], Tensor]  # It gives the loss.
Make = Callable[[], tuple[nn.Module, Step]]

MOST_PARAMETERS = 150_000_000
PEAK_ALLOWANCE = 1.02
SECONDS_FOR_EACH = 120

_SIZES = ("zepto", "atto", "femto", "pico", "nano", "xxs", "xs", "tiny", "mini", "small", "b0")
_VOCABULARY = 512
# A configuration gets those of these that it has.
_SMALL_CONFIG = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "embedding_size"), 64),
    **dict.fromkeys(("intermediate_size", "d_ff", "ffn_dim", "moe_intermediate_size"), 128),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 128),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "num_decoder_layers"), 4),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_experts_per_tok"), 2),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_heads", "n_head"), 4),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    **{"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 32},
    **{"head_dim": 16, "d_kv": 16, "vocab_size": _VOCABULARY, "use_cache": False},
}


def _mean_square(outputs: object) -> Tensor:
    tensors = (x for x in tree_leaves(outputs) if isinstance(x, Tensor) and x.requires_grad)
    return sum(
        (x - torch.linspace(-1, 1, x.numel()).view(x.shape)).square().mean() for x in tensors
    )


def _of_torchvision(name: str) -> tuple[nn.Module, Step]:
    import torchvision

    task = torchvision.models.get_model_builder(name).__module__.split(".")[2]
    has_backbone = task in ("detection", "segmentation")
    model = torchvision.models.get_model(name, **{"weights_backbone": None} if has_backbone else {})
    side = 299 if "inception" in name else 224 if re.search("vit|detection", name + task) else 128
    x = torch.randn((1, 3, 16, 224, 224) if task == "video" else (2, 3, side, side))
    inputs = [x, x.flip(-1)] if task == "optical_flow" else [x]
    if task == "detection":
        model.transform.min_size, model.transform.max_size = (side,), side
        target = {
            "boxes": torch.tensor([[20.0, 30, 150, 180]]),
            "labels": torch.tensor([1]),
            "masks": torch.ones(1, side, side, dtype=torch.uint8),
            "keypoints": torch.tensor([60.0, 80, 1]).expand(1, 17, 3),
        }
        inputs = [list(x), [target, target]]
    return model, lambda model: _mean_square(model(*inputs))


def _of_timm(name: str) -> tuple[nn.Module, Step]:
    import timm

    model = timm.create_model(name, num_classes=10)
    config = model.pretrained_cfg
    size = config["input_size"] if config.get("fixed_input_size") else (3, 128, 128)
    x = torch.randn(2, *size)
    return model, lambda model: _mean_square(model(x))


def _of_transformers(kind: str, class_name: str) -> tuple[nn.Module, Step]:
    import transformers

    transformers.logging.set_verbosity_error()
    known = transformers.AutoConfig.for_model(kind).to_dict()
    settings = {name: value for name, value in _SMALL_CONFIG.items() if name in known}
    settings["decoder_start_token_id"] = 0
    build = partial(
        getattr(transformers, class_name), transformers.AutoConfig.for_model(kind, **settings)
    )
    with torch.device("meta"):
        _require_small(build())
    tokens = torch.randint(1, _VOCABULARY, (2, 128))
    return build(), lambda model: model(input_ids=tokens, labels=tokens).loss


def _require_small(model: nn.Module) -> None:
    if sum(parameter.numel() for parameter in model.parameters()) > MOST_PARAMETERS:
        raise ValueError("it is too large")


def _guessed_size(name: str) -> tuple[int, int]:
    rank = next((rank for rank, word in enumerate(_SIZES) if word in name), len(_SIZES))
    return rank, min(map(int, re.findall(r"\d\d+", name)), default=0)


def _in_torchvision() -> Iterator[tuple[str, Make]]:
    from torchvision import models

    smallest: dict[str, tuple[int, str]] = {}
    for name in models.list_models():
        weights = models.get_model_weights(name).DEFAULT.meta["num_params"]
        file = models.get_model_builder(name).__module__
        if "quantized" not in name and (weights, name) < smallest.get(file, (weights + 1,)):
            smallest[file] = weights, name
    yield from ((name, partial(_of_torchvision, name)) for _, name in smallest.values())


def _in_timm() -> Iterator[tuple[str, Make]]:
    import timm

    for file in timm.list_modules():
        if names := [name for name in timm.list_models(module=file) if "test" not in name]:
            name = min(names, key=_guessed_size)
            yield name, partial(_of_timm, name)


def _in_transformers() -> Iterator[tuple[str, Make]]:
    from transformers.models.auto import modeling_auto

    classes = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
    )
    yield from ((kind, partial(_of_transformers, kind, name)) for kind, name in classes.items())


def _train(model: nn.Module, step: Step) -> list[Tensor]:
    torch.manual_seed(1)
    (loss := step(model)).backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    model.zero_grad()
    return [loss.detach(), *gradients]


def _peak(model: nn.Module, step: Step) -> int:
    _train(model, step)
    for parameter in model.parameters():  # Otherwise the gradients would hide the activations.
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    torch.manual_seed(1)
    return footprint(partial(step, model), Tensor.backward).peak


def _compare(make: Make, title: str) -> Row:
    row = Row(title)
    warnings.simplefilter("ignore")
    try:
        torch.manual_seed(0)
        eager, step = make()
        _require_small(eager)
        for parameter in eager.parameters():  # A layer that starts at zero would hide others.
            if not parameter.any():
                nn.init.normal_(parameter, std=0.02)
        ours, nudged = copy.deepcopy(eager.train()), copy.deepcopy(eager)
        expected = _train(eager, step)
        # This shows how far a change of last bits alone can move each gradient.
        for parameter in nudged.parameters():
            parameter.data.mul_(1 + 2**-22 * torch.randn_like(parameter))
        noisy = _train(nudged, step)
        check_agreement(expected, expected)
    except Exception:
        return row
    with row.attempt(OURS):
        warnings.filterwarnings("error", "torch_postops")
        start = time.process_time()
        found = _train(tp.compile(ours), step)
        first = time.process_time() - start
        _train(ours, step)
        wait = first - (time.process_time() - start - first)
        check_agreement(found, expected, noisy)
        peak, eagers_peak = _peak(ours, step), _peak(eager, step)
        row.add(EAGER, peak=eagers_peak / MIB)
        row.add(OURS, peak=peak / MIB, wait=wait)
        if peak > PEAK_ALLOWANCE * eagers_peak:
            row.errors["peak"] = f"ours is {peak / eagers_peak:.2f} of eager's"
    return row


@dataclass(frozen=True, kw_only=True)
class Architecture(Case):
    make: Make

    def measure(self, settings: Settings, row: Row) -> None:
        # In a process of its own, no model inherits what Dynamo learnt from another.
        found = in_fresh_process(self._in_child, SECONDS_FOR_EACH)
        row.figures, row.errors = found.figures, found.errors

    def _in_child(self) -> Row:
        row = _compare(self.make, self.title)
        if " is off by " not in row.errors.get(OURS, ""):
            return row
        # In a deep network, a last bit can move a value across a kink. In float64 it hardly does.
        torch.set_default_dtype(torch.float64)
        wide = _compare(self.make, self.title)
        return wide if wide.figures or wide.errors else row


def cases(settings: Settings) -> Iterator[Architecture]:
    """One for each source file of each library that is installed, or its first in a quick run."""
    libraries = {"torchvision": _in_torchvision, "timm": _in_timm, "transformers": _in_transformers}
    for library in filter(find_spec, libraries):
        for name, make in list(libraries[library]())[: 1 if settings.quick else None]:
            yield Architecture(f"{library}/{name}", make=make)


SUBJECT = Subject(__doc__, cases, devices=("cpu",), default_on=None)
