"""Makes classes and functions name the module that users import them from."""

import inspect
from collections.abc import Mapping
from typing import Any


def publish(namespace: Mapping[str, Any]) -> None:
    """Gives a module's name to the classes and functions that it imports from private modules.

    A pickle stores that name, so private modules can then move without breaking a saved model.
    """
    for member in namespace.values():
        is_definition = inspect.isclass(member) or inspect.isfunction(member)
        if is_definition and member is not publish:
            package, _, path = member.__module__.partition(".")
            if package == "torch_postops" and "._" in f".{path}":
                member.__module__ = namespace["__name__"]
