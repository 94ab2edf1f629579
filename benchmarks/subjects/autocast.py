"""The shallow models of `steps`, under bfloat16 autocast.

On a processor without bfloat16 instructions this takes very long, and PyTorch's products are nearly
all of the times.
"""

from dataclasses import replace

from benchmarks.harness.modules import Modules
from benchmarks.harness.subject import Settings, Subject
from benchmarks.subjects.steps import LONG, SHALLOW


def cases(settings: Settings) -> list[Modules]:
    return [replace(case, autocast=True, peers={}) for case in [*SHALLOW, LONG]]


SUBJECT = Subject(__doc__, cases)
