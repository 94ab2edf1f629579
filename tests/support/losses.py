"""Random cross-entropies, and their judgement by plain PyTorch in float64."""

import torch
import torch.nn.functional as F

import torch_postops as tp
from support import randn
from torch_postops import steps

CLASSES = 20

# Each takes a tensor with one value, one with a value for each class, and a mask of classes.
CHAINS = {
    "none": lambda one, each, mask: ([], lambda z: z),
    "cap": lambda one, each, mask: (
        [steps.div(3), steps.tanh(), steps.mul(3)],
        lambda z: (z / 3).tanh() * 3,
    ),
    "learned": lambda one, each, mask: (
        [steps.mul(one), steps.silu(), steps.add(each)],
        lambda z: F.silu(z * one) + each,
    ),
    "masked": lambda one, each, mask: (
        [steps.mul(each[None]), steps.masked_fill(mask, -30)],
        lambda z: (z * each).masked_fill(mask, -30),
    ),
    "from_output": lambda one, each, mask: ([steps.tanh()], torch.tanh),
    "long": lambda one, each, mask: (
        [steps.add(each), steps.tanh(), steps.mul(one)] * 5,
        lambda z: [z := (z + each).tanh() * one for _ in range(5)][-1],
    ),
}


def language_inputs(device, dtype=torch.float64, batch=2, length=9, classes=CLASSES):
    x = randn(batch, length, 4, device=device, dtype=dtype, grad=True)
    labels = torch.randint(classes, (batch, length))
    labels[0, 2] = -100
    return [x, randn(classes, 4, device=device, dtype=dtype, grad=True), labels.to(device)]


def flat(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1), **options)


def random_target(rng, shape, classes, device, ignore_index):
    target = torch.randint(classes, shape)
    ignored = torch.rand(shape) < rng.choice([0, 0, 0.3, 0.9])
    ignored.view(-1)[:1] = False
    if target.numel() and target.view(-1)[0] == ignore_index:
        target.view(-1)[0] = (ignore_index + 1) % classes
    return target.masked_fill(ignored, ignore_index).to(device)


def random_options(rng, classes, device, dtype):
    weight = (torch.rand(classes) + 0.5).to(device, dtype) if rng.random() < 0.4 else None
    return {
        "weight": weight,
        "reduction": rng.choice(["mean", "mean", "sum", "none"]),
        "ignore_index": rng.choice([-100, -100, 255, 0 if classes > 1 else -1]),
        "label_smoothing": rng.choice([0.0, 0.0, 0.1, 1.0]),
    }


class LinearCase:
    def __init__(self, rng, device, dtype, rows, classes, features):
        self.options = random_options(rng, classes, device, dtype)
        self.target = random_target(rng, rows, classes, device, self.options["ignore_index"])
        self.chain = CHAINS[rng.choice(["none", "none", *CHAINS] if rows else ["none", "learned"])]
        self.mask = (torch.rand(classes) < 0.2).to(device)
        weight = randn(classes, features, device=device, dtype=dtype) / max(features, 1) ** 0.5
        x = randn(*rows, 2 * features, device=device, dtype=dtype)
        self.tensors = [
            x[..., ::2] if rng.random() < 0.2 else x[..., :features].contiguous(),
            weight.t().contiguous().t() if rng.random() < 0.2 else weight,
            randn(classes, device=device, dtype=dtype) if rng.random() < 0.5 else None,
            torch.tensor(1.5, device=device),
            randn(classes, device=device),
        ]
        self.trained = [rng.random() < 0.7 for _ in self.tensors]
        self.upstream = randn(*rows if self.options["reduction"] == "none" else (), device=device)
        if rng.random() < 0.3:
            self.upstream.fill_(1)

    def call(self, x, weight, bias, one, each):
        chain, _ = self.chain(one, each, self.mask)
        return tp.linear_cross_entropy(
            x, weight, self.target, linear_bias=bias, post_ops=chain, **self.options
        )

    fused = call

    def logits(self, x, weight, bias, one, each):
        _, chain = self.chain(one, each, self.mask)
        logits = F.linear(x, weight, bias)
        return chain(logits.to(torch.promote_types(logits.dtype, torch.float32)))

    def plain(self, x, weight, bias, one, each):
        logits, options = self.logits(x, weight, bias, one, each), dict(self.options)
        if options["weight"] is not None:
            options["weight"] = options["weight"].to(logits.dtype)
        rows = logits.reshape(self.target.numel(), len(weight))
        loss = F.cross_entropy(rows, self.target.flatten(), **options)
        return loss.view(self.upstream.shape)

    def results(self, function, dtype=None):
        """The loss, and a gradient for each trained tensor that it depends on."""
        leaves = [
            t if t is None else t.detach().to(dtype or t.dtype).requires_grad_(trained)
            for t, trained in zip(self.tensors, self.trained, strict=True)
        ]
        loss = function(*leaves)
        if loss.requires_grad:
            loss.backward(self.upstream.to(loss.dtype))
        return [loss.detach(), *(t.grad for t in leaves if t is not None and t.grad is not None)]


def plain_log_probs(logits, target, ignore_index=-100):
    """The fields of `tp.linear_log_probs`."""
    counts, log_probs = target != ignore_index, logits.log_softmax(-1)
    picked = log_probs.gather(-1, (target * counts)[..., None])[..., 0]
    fields = picked, logits.logsumexp(-1), -(log_probs.exp() * log_probs).sum(-1)
    return *(field.where(counts, 0) for field in fields), logits.argmax(-1).where(counts, -1)


class LogProbsCase(LinearCase):
    """Its loss stacks the three floating fields."""

    def __init__(self, rng, device, dtype, rows, classes, features):
        super().__init__(rng, device, dtype, rows, classes, features)
        self.upstream = randn(3, *rows, device=device)
        self.ignore_index = self.options["ignore_index"]

    def call(self, x, weight, bias, one, each):
        chain, _ = self.chain(one, each, self.mask)
        return tp.linear_log_probs(
            x, weight, self.target, linear_bias=bias, post_ops=chain, ignore_index=self.ignore_index
        )

    def fused(self, x, weight, bias, one, each):
        *fields, argmax = self.call(x, weight, bias, one, each)
        # A last bit may decide between two classes, so the logits at argmax are compared.
        counts = self.target != self.ignore_index
        assert torch.equal(argmax >= 0, counts)
        logits = self.logits(x, weight, bias, one, each).detach()[counts].to(x.dtype)
        at_argmax = logits.gather(1, argmax[counts][:, None])[:, 0]
        torch.testing.assert_close(at_argmax, logits.amax(1))
        return torch.stack(fields)

    def plain(self, *tensors):
        fields = plain_log_probs(self.logits(*tensors), self.target, self.ignore_index)
        return torch.stack(fields[:3])


def assert_as_accurate(found, eagers, exact):
    """Each is within a few of eager's own errors, or of roundings, of the float64 result."""
    assert len(found) == len(exact)
    for position, (ours, eager, truth) in enumerate(zip(found, eagers, exact, strict=True)):
        assert (ours.shape, ours.dtype) == (eager.shape, eager.dtype)
        assert torch.equal(ours.isnan(), truth.isnan()), position
        if truth.numel() == 0:
            continue
        ours_error, eager_error = ((t - truth).nan_to_num(0).abs().max() for t in (ours, eager))
        coarsest = max(torch.finfo(t.dtype).eps for t in found)
        # In float64 the oracle's own sums are no better than ours.
        roundings = (2 if coarsest > 1e-4 else 64 if coarsest > 1e-8 else 1024) * coarsest
        scale = truth.nan_to_num(0).abs().max().clamp_min(0.1)
        assert ours_error <= 4 * eager_error + roundings * scale, f"result {position}"
