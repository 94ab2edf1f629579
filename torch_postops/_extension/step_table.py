"""The table of csrc/kernels/common/step_table.h."""

from typing import NamedTuple

from torch_postops._extension import _C


class Row(NamedTuple):
    code: int
    name: str
    function: str  # the one in `steps` that makes it
    takes_operand: bool
    backend: str  # how the backend finds it


ROWS = {row.code: row for row in map(Row._make, _C.step_table())}
CODES = {row.name: row.code for row in ROWS.values()}
TAKE_OPERANDS = frozenset(row.code for row in ROWS.values() if row.takes_operand)
