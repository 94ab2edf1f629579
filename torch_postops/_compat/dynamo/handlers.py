"""Reads from bytecode whether a function may catch an error that an operator raises."""

import contextlib
import dis
import functools
import itertools
from types import CodeType

from torch_postops._compat import pytorch

# No operator raises these because of a tensor's values. Dynamo follows them by itself.
_ERRORS_OF_PYTHON = frozenset(
    ("AttributeError", "ImportError", "KeyError", "ModuleNotFoundError", "NameError")
) | {"StopIteration", "TypeError", "GeneratorExit"}
_MATCHES = ("CHECK_EXC_MATCH", "CHECK_EG_MATCH", "JUMP_IF_NOT_EXC_MATCH")  # The last is 3.10's.


@functools.lru_cache(maxsize=4096)
def catches_operator_errors(code: CodeType) -> bool:
    """Whether it has such an `except` clause. PyTorch's own only clean up."""
    if code.co_filename.startswith((pytorch.FOLDER, contextlib.__file__)):
        return False
    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    starts = set()  # of the clauses, as offsets
    for place, (instruction, following) in enumerate(itertools.pairwise(instructions)):
        if instruction.opname == "PUSH_EXC_INFO":
            starts.add(following.offset)
        elif instruction.opname == "SETUP_FINALLY":
            starts.add(instruction.argval)
        elif instruction.opname in _MATCHES:
            if not _names_only_errors_of_python(instructions[:place]):
                return True
            starts.add(following.argval if instruction.argval is None else instruction.argval)
    # A bare `except:` begins by dropping the error.
    return any(x.opname == "POP_TOP" and x.offset in starts for x in instructions)


def _names_only_errors_of_python(before: list[dis.Instruction]) -> bool:
    last = before[-1]
    loads = before[-1 - last.argval : -1] if last.opname == "BUILD_TUPLE" else [last]
    return all(x.opname == "LOAD_GLOBAL" and x.argval in _ERRORS_OF_PYTHON for x in loads)


def may_suppress(manager: type) -> bool:
    """Whether a context manager of this class may swallow an error."""
    code = getattr(getattr(manager, "__exit__", None), "__code__", None)
    # The other managers in `contextlib` pass an error on to code that is judged by itself.
    if code is None or code.co_filename.startswith((pytorch.FOLDER, contextlib.__file__)):
        return issubclass(manager, contextlib.suppress)
    for before, instruction in itertools.pairwise(dis.get_instructions(code)):
        if instruction.opname == "RETURN_CONST" and instruction.argval:
            return True
        if instruction.opname == "RETURN_VALUE" and (
            before.opname != "LOAD_CONST" or before.argval
        ):
            return True
    return False
