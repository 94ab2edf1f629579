"""The speed that each row aims for, as a ratio to each peer. Reported, never asserted."""

from benchmarks.cases import Case
from benchmarks.inputs import K, M

# The most that backward may keep, as a fraction of a float32 input's bytes.
SAVED_FRACTION = {"leaky_relu": 1 / 32, "stylegan": 2 / 32}


def target(case: Case, peer: str) -> float | None:
    if case.device == "cuda":
        return _on_gpu(case, peer)
    if peer == "eager":
        goal = _cpu_against_eager(case)
        # On a tiny tensor the call is all the cost, and fusion has little to save.
        return min(goal, 1.5) if goal is not None and case.size <= K else goal
    if peer == "inductor":
        return _cpu_against_inductor(case)
    return {"compiled": 0.95, "add": 0.9}[peer]


def _cpu_against_eager(case: Case) -> float | None:
    large = case.size >= M
    return {
        "relu": 1.0,
        "leaky_relu": 1.0,
        "residual": 2.5 if case.dtype == "float32" else 3.0,
        "stylegan": 3.0,
        "gelu_tanh": 3.0,
        "gelu_erf": 1.3,
        "swiglu": 1.5,
        "train": 1.8 if large else 1.3,
        "train_gelu": 2.0 if large else None,
        "train_gate": None,
        "train_modulation": None,
        "penalty": 1.5 if large else None,
    }[case.work]


def _cpu_against_inductor(case: Case) -> float | None:
    if case.work in ("relu", "leaky_relu"):
        return 1.0
    if case.work in ("residual", "stylegan"):
        return 1.5 if case.size <= M else 1.0
    if case.work in ("train_gate", "train_modulation"):
        return None
    return 2.0 if case.work == "train" else 1.2


def _on_gpu(case: Case, peer: str) -> float | None:
    if case.work == "train" and case.size >= 16 * M:
        return {"eager": 1.8, "inductor": 1.0}.get(peer)
    if case.work in ("residual", "stylegan") and peer == "eager":
        return 2.5
    if case.work in ("relu", "leaky_relu", "residual", "stylegan") and case.size >= 256 * M:
        return {"copy": 0.9, "inductor": 1.0}.get(peer)
    return None
