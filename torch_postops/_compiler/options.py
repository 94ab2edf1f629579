"""What `torch.compile(..., options=...)` can set."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Options:
    recompute: bool = True
    products: bool = True
    fast_dropout: bool = False
    return_logits: bool = True

    @classmethod
    def read(cls, mode: str | None, given: Mapping[str, object]) -> "Options":
        if mode is not None:
            _warn_of_ignored(f"mode={mode!r}")
        known = {}
        for name, value in given.items():
            if name not in (field.name for field in fields(cls)):
                _warn_of_ignored(f"the option {name!r}")
            elif isinstance(value, bool):
                known[name] = value
            else:
                raise TypeError(f"torch_postops: the option {name!r} must be a bool, got {value!r}")
        return cls(**known)


def _warn_of_ignored(setting: str) -> None:
    warnings.warn(f"torch_postops: the backend ignores {setting}", stacklevel=1)
