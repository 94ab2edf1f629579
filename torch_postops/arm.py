"""Arm Compute Library's post-ops, accepted wherever `post_ops` is.

Tensors are PyTorch's, and shapes are in PyTorch's order.
"""

import copy
import enum
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeAlias, TypeVar

from torch_postops import steps
from torch_postops._extension.step_table import CODES
from torch_postops._functional.lowering import Compound, CompoundList
from torch_postops._operators.encoding import describe, is_number, unwrap
from torch_postops.steps import Step, _show

__all__ = [
    "ActivationFunction",
    "ActivationLayerInfo",
    "ConvertPolicy",
    "IPostOp",
    "PostOpAct",
    "PostOpEltwiseAdd",
    "PostOpEltwisePRelu",
    "PostOpList",
    "PostOpType",
    "get_post_op_sequence",
    "transform_post_op_list_arguments",
]

_T = TypeVar("_T")
_U = TypeVar("_U")


class PostOpType(enum.IntEnum):
    Activation = 0
    Eltwise_Add = 1
    Eltwise_PRelu = 2


class ConvertPolicy(enum.IntEnum):
    """What an integer does when it overflows. Floating chains ignore it."""

    WRAP = 0
    SATURATE = 1


class ActivationFunction(enum.IntEnum):
    LOGISTIC = 0
    TANH = 1
    RELU = 2
    BOUNDED_RELU = 3
    LU_BOUNDED_RELU = 4
    LEAKY_RELU = 5
    SOFT_RELU = 6
    ELU = 7
    ABS = 8
    SQUARE = 9
    SQRT = 10
    LINEAR = 11
    IDENTITY = 12
    HARD_SWISH = 13
    SWISH = 14
    GELU = 15


_Function: TypeAlias = ActivationFunction

# Each function's steps, from `a` and `b`.
_ACTIVATIONS: dict[str, Callable[[float, float], list[Step]]] = {
    "LOGISTIC": lambda a, b: [steps.sigmoid()],
    "TANH": lambda a, b: [steps.mul(b), steps.tanh(), steps.mul(a)],
    "RELU": lambda a, b: [steps.relu()],
    "BOUNDED_RELU": lambda a, b: [steps.clamp(0, a)],
    "LU_BOUNDED_RELU": lambda a, b: [steps.clamp(b, a)],
    "LEAKY_RELU": lambda a, b: [steps.leaky_relu(a)],
    # Arm's formula has no threshold. Past 40, not even float64 can tell the difference.
    "SOFT_RELU": lambda a, b: [steps.softplus(threshold=40.0)],
    "ELU": lambda a, b: [steps.elu(a)],
    "ABS": lambda a, b: [steps.abs()],
    "SQUARE": lambda a, b: [steps.square()],
    "SQRT": lambda a, b: [steps.sqrt()],
    "LINEAR": lambda a, b: [steps.mul(a), steps.add(b)],
    "IDENTITY": lambda a, b: [],
    "HARD_SWISH": lambda a, b: [steps.hardswish()],
    "SWISH": lambda a, b: [steps.swish(a)],
    "GELU": lambda a, b: [steps.gelu()],
}


def _check_type(op: str, name: str, value: object, expected: type) -> None:
    if not isinstance(value, expected):
        raise TypeError(f"{op}: {name} must be of type {expected.__name__}, got {describe(value)}")


class ActivationLayerInfo:
    """An activation function and its parameters. With no argument, a disabled `IDENTITY`.

    As in Arm's library, `a` and `b` default to 0 for every function, so a default `TANH` gives 0.
    """

    ActivationFunction: TypeAlias = _Function

    def __init__(self, f: _Function | None = None, a: float = 0.0, b: float = 0.0) -> None:
        a, b = unwrap(a), unwrap(b)
        for name, value in (("a", a), ("b", b)):
            if not is_number(value):
                raise TypeError(
                    f"ActivationLayerInfo: {name} must be a real number, got {describe(value)}"
                )
        if f is not None or a != 0 or b != 0:
            _check_type("ActivationLayerInfo", "f", f, _Function)
        self._f = f
        self._a: float = a
        self._b: float = b

    def activation(self) -> _Function:
        return _Function.IDENTITY if self._f is None else self._f

    def a(self) -> float:
        return self._a

    def b(self) -> float:
        return self._b

    def enabled(self) -> bool:
        return self._f is not None

    def __repr__(self) -> str:
        if self._f is None:
            return "ActivationLayerInfo()"
        parameters = f", {self._a}, {self._b}" if self._a or self._b else ""
        return f"ActivationLayerInfo({self._f.name}{parameters})"


class IPostOp(Compound, Generic[_T]):
    """One post-op. Its arguments are tensors by the time it runs, and anything until then."""

    @abstractmethod
    def prev_dst_pos(self) -> int:
        """The running value's place among the operands."""

    @abstractmethod
    def type(self) -> PostOpType: ...

    @abstractmethod
    def arguments(self) -> list[_T]:
        """The operands other than the running value. Assigning to an item rebinds that operand."""

    def arity(self) -> int:
        return len(self.arguments())

    def clone(self) -> "IPostOp[_T]":
        """A new post-op that shares the arguments."""
        return copy.copy(self)

    def _operand(self) -> object:
        return self.arguments()[0] if self.arity() else None

    # The interface does not say enough to run or rebuild a user's own kind of post-op.
    def _steps(self) -> list[Step]:
        raise self._unsupported()

    def _with_operand(self, operand: _U) -> "IPostOp[_U]":
        raise self._unsupported()

    def _unsupported(self) -> TypeError:
        return TypeError(
            "a post-op must be a PostOpAct, a PostOpEltwiseAdd or a PostOpEltwisePRelu to be run "
            f"or transformed, got {type(self).__name__}"
        )


class PostOpAct(IPostOp[_T]):
    """Applies an activation function to the running value."""

    def __init__(self, act_info: ActivationLayerInfo) -> None:
        _check_type("PostOpAct", "act_info", act_info, ActivationLayerInfo)
        self._act_info = act_info

    def act_info(self) -> ActivationLayerInfo:
        return self._act_info

    def prev_dst_pos(self) -> int:
        return 0

    def type(self) -> PostOpType:
        return PostOpType.Activation

    def arguments(self) -> list[_T]:
        return []

    def __repr__(self) -> str:
        return f"PostOpAct({self._act_info})"

    def _steps(self) -> list[Step]:
        info = self._act_info
        return _ACTIVATIONS[info.activation().name](info.a(), info.b())


class _Eltwise(IPostOp[_T]):
    def __init__(self, argument: _T, prev_dst_pos: int, policy: ConvertPolicy) -> None:
        op = type(self).__name__
        # Not isinstance: a bool, or a policy passed in the wrong place, is an int too.
        if type(prev_dst_pos) is not int:
            raise TypeError(f"{op}: prev_dst_pos must be an int, got {describe(prev_dst_pos)}")
        if prev_dst_pos not in (0, 1):
            raise ValueError(f"{op}: prev_dst_pos must be 0 or 1, got {prev_dst_pos}")
        _check_type(op, "policy", policy, ConvertPolicy)
        self._arguments, self._prev_dst_pos, self._policy = [argument], prev_dst_pos, policy

    # A pickle holds the one argument, and so each copy gets a list of its own.
    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_argument": self._argument}
        del state["_arguments"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            if name == "_argument":
                self._arguments = [value]
            else:
                setattr(self, name, value)

    @property
    def _argument(self) -> _T:
        if len(self._arguments) != 1:
            raise ValueError(
                f"{type(self).__name__}: arguments() must keep its one item, got "
                f"{len(self._arguments)}"
            )
        return self._arguments[0]

    def prev_dst_pos(self) -> int:
        return self._prev_dst_pos

    def policy(self) -> ConvertPolicy:
        return self._policy

    def arguments(self) -> list[_T]:
        return self._arguments

    def __repr__(self) -> str:
        arguments = f"{_show(self._argument)}, {self._prev_dst_pos}, {self._policy.name}"
        return f"{type(self).__name__}({arguments})"


class PostOpEltwiseAdd(_Eltwise[_T]):
    """`v + addend`, whichever place `prev_dst_pos` gives the running value `v`."""

    def __init__(self, addend: _T, prev_dst_pos: int, policy: ConvertPolicy) -> None:
        super().__init__(addend, prev_dst_pos, policy)

    def type(self) -> PostOpType:
        return PostOpType.Eltwise_Add

    def _steps(self: "PostOpEltwiseAdd[Any]") -> list[Step]:
        return [steps.add(self._argument, saturate=self._policy is ConvertPolicy.SATURATE)]

    def _with_operand(self, operand: _U) -> IPostOp[_U]:
        return PostOpEltwiseAdd(operand, self._prev_dst_pos, self._policy)


class PostOpEltwisePRelu(_Eltwise[_T]):
    """`v if v > 0 else alpha_param * v`. With `prev_dst_pos=1`, the two change places."""

    def __init__(self, alpha_param: _T, prev_dst_pos: int, policy: ConvertPolicy) -> None:
        super().__init__(alpha_param, prev_dst_pos, policy)

    def type(self) -> PostOpType:
        return PostOpType.Eltwise_PRelu

    def _steps(self: "PostOpEltwisePRelu[Any]") -> list[Step]:
        # Spelled out, since `steps.prelu` has no `saturate`.
        code = CODES["prelu_reverse" if self._prev_dst_pos else "prelu"]
        return [Step(code, self._argument, 0, None, self._policy is ConvertPolicy.SATURATE)]

    def _with_operand(self, operand: _U) -> IPostOp[_U]:
        return PostOpEltwisePRelu(operand, self._prev_dst_pos, self._policy)


class PostOpList(CompoundList, Generic[_T]):
    """A sequence of post-ops. `copy.copy` clones each one."""

    def __init__(self) -> None:
        self._post_ops: list[IPostOp[_T]] = []

    def push_back_op(self, cls: type[IPostOp[_T]], *args: Any) -> None:
        """Appends `cls(*args)`."""
        # `PostOpAct[Tensor]`, the spelling closest to Arm's, is not itself a class.
        cls = getattr(cls, "__origin__", cls)
        if not (isinstance(cls, type) and issubclass(cls, IPostOp)):
            raise TypeError(f"push_back_op: cls must be a subclass of IPostOp, got {describe(cls)}")
        self._post_ops.append(cls(*args))

    def size(self) -> int:
        return len(self._post_ops)

    def total_num_arguments(self) -> int:
        return sum(post_op.arity() for post_op in self._post_ops)

    def get_list(self) -> list[IPostOp[_T]]:
        """The list itself, not a copy."""
        return self._post_ops

    def __len__(self) -> int:
        return len(self._post_ops)

    def __iter__(self) -> Iterator[IPostOp[_T]]:
        return iter(self._post_ops)

    def __copy__(self) -> "PostOpList[_T]":
        twin: PostOpList[_T] = PostOpList()
        twin._post_ops = [post_op.clone() for post_op in self._post_ops]
        return twin

    def __repr__(self) -> str:
        return f"PostOpList({self._post_ops})"


def transform_post_op_list_arguments(
    post_ops: Iterable[IPostOp[_T]], fn: Callable[[_T], _U]
) -> PostOpList[_U]:
    """A new list of new post-ops, with `fn` applied to each argument."""
    transformed: PostOpList[_U] = PostOpList()
    for post_op in _checked("transform_post_op_list_arguments", post_ops):
        if isinstance(post_op, PostOpAct):
            transformed.push_back_op(PostOpAct, post_op.act_info())
        elif isinstance(post_op, _Eltwise):
            transformed.get_list().append(post_op._with_operand(fn(post_op.arguments()[0])))
        else:
            raise post_op._unsupported()
    return transformed


def get_post_op_sequence(post_ops: Iterable[IPostOp[_T]]) -> list[PostOpType]:
    """The type of each post-op."""
    return [post_op.type() for post_op in _checked("get_post_op_sequence", post_ops)]


def _checked(op: str, post_ops: Iterable[IPostOp[_T]]) -> list[IPostOp[_T]]:
    _check_type(op, "post_ops", post_ops, Iterable)
    listed = list(post_ops)
    for position, post_op in enumerate(listed):
        _check_type(op, f"post-op {position}", post_op, IPostOp)
    return listed
