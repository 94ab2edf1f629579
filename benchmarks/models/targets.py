"""What `backend="postops"` aims for on each model. Reported, never asserted."""

from benchmarks.models.networks import NETWORKS

FEWER_SAVED_BYTES = 0.35  # At least, as a fraction of eager's.
FIRST_RESULT = 0.25  # At most, as a fraction of Inductor's time.

_INFERENCE = {
    "mobilenet_v2": {"default": 1.4, "warm": 1.2},
    "efficientnet_b0": {"default": 1.4, "warm": 1.2},
    "resnet50": {"default": 1.1, "warm": 1.05},
}


def speedup(model: str, allocator: str) -> float:
    """At least, against eager."""
    return 1.0 if NETWORKS[model].trains else _INFERENCE[model][allocator]
