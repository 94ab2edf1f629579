"""The list of what a trace cannot be trusted with.

Dynamo runs a function's Python once. Its trace is used only if the function's result depends on
nothing but its tensors and what is guarded. Each rule below leaves one other kind of code to eager
PyTorch, and says why.
"""

import contextlib
import inspect
import operator
import traceback
import warnings
from types import CodeType
from typing import Any

import torch
from torch._dynamo import exc, variables
from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import (
    InliningGeneratorInstructionTranslator,
    InstructionTranslatorBase,
)
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import WrapperUserFunctionVariable
from torch._dynamo.variables.higher_order_ops import (
    CheckpointHigherOrderVariable,
    TorchHigherOrderOperatorVariable,
)
from torch._dynamo.variables.misc import DelayGraphBreakVariable, NumpyVariable, RandomVariable
from torch.fx import Proxy
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._device import DeviceContext

from torch_postops._compat import pytorch
from torch_postops._compat.dynamo import guards, handlers, subgraphs
from torch_postops._compat.dynamo.blocks import is_on_another_stream
from torch_postops._compat.dynamo.traces import LeftToEager, Proceed, Trace, intercepts

_DRAWS = "it draws from Python's or NumPy's random generator"
_CATCHES = "its function may catch an operator's error"
_IS_COMPILED = "it is compiled with another backend"


def check_graph(trace: Trace) -> None:
    """The rules that need the finished graph."""
    nodes = trace.nodes
    # The mode that sets a default device does no harm, however often it is applied.
    modes = trace.translator.output.torch_function_mode_stack
    if not all(isinstance(mode, DeviceContext) for mode in modes):
        # Dynamo has traced the mode into the graph, which would then run under the mode again.
        stack_trace = next((node.stack_trace for node in nodes if node.stack_trace), "")
        trace.leave_function("mode", "its function runs under a `TorchFunctionMode`", stack_trace)
    if node := next(filter(is_on_another_stream, nodes), None):
        # Entering the stream would not be enough. A graph frees each tensor after its last use,
        # when the program may still count on holding it for another stream.
        trace.leave_function("stream", "its function switches streams", node.stack_trace or "")


# Random numbers. Dynamo would make a generator's state a constant, or draw from PyTorch's instead.


@intercepts(RandomVariable, "__init__")
def _random_generator(trace: Trace, _: Proceed, *args: Any, **kwargs: Any) -> None:
    trace.leave_function("random", _DRAWS)


@intercepts(variables.UserDefinedObjectVariable, "is_supported_random")
def _random_function(trace: Trace, proceed: Proceed, _: Any) -> bool:
    return trace.leave_call("random", _DRAWS) if proceed() else False


@intercepts(NumpyVariable, "call_function")
def _numpy_function(trace: Trace, proceed: Proceed, variable: Any, *_: Any) -> Any:
    owners = variable.value, getattr(variable.value, "__self__", None)
    if any(str(getattr(x, "__module__", "")).startswith("numpy.random") for x in owners):
        trace.leave_call("numpy.random", _DRAWS)
    return proceed()


# Hooks. Dynamo would run a hook's Python now, and not in backward.


@intercepts(variables.TensorVariable, "_method_register_hook")
def _tensor_hook(trace: Trace, *_: Any) -> None:
    trace.leave_call("register_hook", "a tensor's hook may read Python objects in backward")


# Wrappers. Dynamo would trace the function inside, and so lose a cache or another compiler.


@intercepts(WrapperUserFunctionVariable, "call_function")
def _wrapper(trace: Trace, proceed: Proceed, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    wrapper = variable.wrapper_obj
    name = getattr(wrapper, "__name__", "")
    if _is_compiled_elsewhere(trace, wrapper):
        trace.leave_call(name, _IS_COMPILED)
    if not hasattr(wrapper, "cache_info") or pytorch.is_in_pytorch(wrapper.__wrapped__):
        return proceed()
    # A constant that is made from constants is the same either way, unless the cache is stale.
    arguments = [*variable.self_args(), *args]
    if all(map(subgraphs.is_constant, [*arguments, *kwargs.values()])):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
            result = subgraphs.constant_result(tx, proceed)
        values = [argument.as_python_constant() for argument in arguments]
        keywords = {key: argument.as_python_constant() for key, argument in kwargs.items()}
        if result is not None and result.as_python_constant() == wrapper(*values, **keywords):
            return result
    trace.leave_call(name, "its result may come from a cache")


@intercepts(InstructionTranslatorBase, "_load_attr")
def _compiled_attribute(trace: Trace, proceed: Proceed, tx: Any, name: str) -> Any:
    """PyTorch 2.11 would take off the wrapper as it reads the attribute, before the rule above."""
    owner = tx.stack[-1].realize()
    if not isinstance(owner, variables.UserDefinedObjectVariable) or not owner.source:
        return proceed()
    function = inspect.getattr_static(owner.value, name, None)
    is_own = _is_compiled_elsewhere(trace, function) and name in vars(owner.value)
    if not is_own or tx.output.side_effects.has_pending_mutation_of_attr(owner, name):
        return proceed()
    tx.pop()
    return tx.push(variables.VariableTracker.build(tx, function, AttrSource(owner.source, name)))


@intercepts(variables.UnspecializedNNModuleVariable, "call_function")
def _module_compiled_in_place(trace: Trace, proceed: Proceed, variable: Any, *_: Any) -> Any:
    if _is_compiled_elsewhere(trace, pytorch.compiled_call(variable.value)):
        trace.leave_call(type(variable.value).__name__, _IS_COMPILED)
    return proceed()


@intercepts(VariableBuilder, "wrap_module")
def _compiled_module(trace: Trace, proceed: Proceed, builder: Any, module: Any) -> Any:
    if type(module) is not OptimizedModule or not _is_compiled_elsewhere(trace, module.forward):
        return proceed()
    name = type(pytorch.uncompiled(module)).__name__
    if trace.must_be_one_graph:
        trace.leave_function(name, _IS_COMPILED)
    trace.note(name, _IS_COMPILED)
    builder.install_guards(GuardBuilder.TYPE_MATCH)
    return DelayGraphBreakVariable(source=builder.source)


def _is_compiled_elsewhere(trace: Trace, function: Any) -> bool:
    if not pytorch.is_compiled_function(function):
        return False
    # A decorator that has copied the attributes of a compiled function has no callback.
    return not trace.is_ours(inspect.getclosurevars(function).nonlocals.get("callback"))


@intercepts(InstructionTranslatorBase, "inline_user_function_return")
def _python_function(
    trace: Trace, proceed: Proceed, tx: Any, function: Any, args: Any, *_: Any, **__: Any
) -> Any:
    method = guards.find_method(function, args)
    if method and _is_compiled_elsewhere(trace, method.member):
        trace.leave_call(method.name, _IS_COMPILED)
    # A context manager sees no error of a graph, since that runs after the whole `with` block.
    if method and method.name == "__enter__" and handlers.may_suppress(method.owner_class):
        trace.leave_function("with", _CATCHES)
    questions, result = trace.questions, proceed()
    if trace.questions > questions:
        _note_a_maker_of_masks(trace, function, result)
    return result


# Other paths. Libraries ask whether they are being compiled, mostly in order to be traceable.

_QUESTIONS = (
    *(torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling),
    *(torch._dynamo.external_utils.is_compiling, torch._utils.is_compiling),
)


# Functions that have returned an attention mask after asking. Unless it is being compiled,
# Transformers makes none where `is_causal` will do, and attention then takes half the time.
_MAKERS_OF_MASKS: set[tuple[str, int]] = set()


def _place_of(code: CodeType) -> tuple[str, int]:
    """Dynamo runs a copy of the code, which is from the same place."""
    return code.co_filename, code.co_firstlineno


@intercepts(InstructionTranslatorBase, "call_function")
def _other_path(trace: Trace, proceed: Proceed, tx: Any, function: Any, *_: Any) -> Any:
    if trace.has_found_a_maker:  # Its callers have had their turn to return the mask too.
        raise exc.SpeculationRestartAnalysis(restart_reason="torch_postops")
    instruction = trace.translator.current_instruction
    if isinstance(function, variables.TorchInGraphFunctionVariable):
        is_program = not tx.f_code.co_filename.startswith(pytorch.NOT_THE_PROGRAM)
        if is_program and any(function.value is question for question in _QUESTIONS):
            trace.questions += 1
            trace.first_question = trace.first_question or instruction
            _leave_a_maker_of_masks(trace, tx)
    elif trace.first_question and _is_for_inductor(function):
        # Only a generated kernel makes such an operator lean. In eager PyTorch, the answer is no.
        reason = "it takes a path for Inductor while it is being compiled"
        if trace.first_question is instruction:
            trace.leave_call("is_compiling", reason)
        trace.note("is_compiling", reason)
        raise LeftToEager
    return proceed()


def _note_a_maker_of_masks(trace: Trace, function: Any, result: Any) -> None:
    is_a_mask = result.is_tensor() and result.dtype == torch.bool and result.ndim == 4
    if is_a_mask and isinstance(function, variables.UserFunctionVariable):
        # A decorator's own code serves other functions too.
        code = getattr(inspect.unwrap(function.fn), "__code__", None)
        if code and _place_of(code) not in _MAKERS_OF_MASKS:
            _MAKERS_OF_MASKS.add(_place_of(code))
            trace.has_found_a_maker = True


def _leave_a_maker_of_masks(trace: Trace, tx: Any) -> None:
    """Whoever asks inside such a function gets eager's answer, unless the graph may not break."""
    if trace.must_be_one_graph:
        return
    reason = "it makes an attention mask in another way while it is being compiled"
    callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
    if any(_place_of(code) in _MAKERS_OF_MASKS for code in (trace.code, *callers)):
        trace.note_altered()  # The call of that function has been noted.
        raise LeftToEager
    while tx is not None:
        if _place_of(tx.f_code) in _MAKERS_OF_MASKS:
            trace.break_graph(tx.f_code.co_name, reason)
        tx = tx.parent


def _is_for_inductor(function: Any) -> bool:
    """Such as `flex_attention` and `associative_scan`."""
    if isinstance(function, TorchHigherOrderOperatorVariable):
        return not isinstance(function, CheckpointHigherOrderVariable)
    is_python = isinstance(function, variables.UserFunctionVariable)
    return is_python and str(function.fn.__module__).startswith("torch._higher_order_ops.")


# Errors. In a graph, an operator is no longer inside the program's `try`.


@intercepts(InliningGeneratorInstructionTranslator, "inline_call_")
def _generator(trace: Trace, proceed: Proceed, generator: Any) -> Any:
    is_context_manager = generator.output.current_tx.f_code.co_filename == contextlib.__file__
    if is_context_manager and handlers.catches_operator_errors(generator.f_code):
        trace.leave_call("with", _CATCHES)
    return proceed()


@intercepts(OutputGraph, "create_proxy")
def _operator(trace: Trace, proceed: Proceed, output: Any, *args: Any, **_: Any) -> Any:
    tx = None if output.should_exit else output.current_tx
    while tx is not None:
        is_covered = tx.block_stack or tx.current_instruction.exn_tab_entry
        if is_covered and handlers.catches_operator_errors(tx.f_code):
            trace.leave_call("try", _CATCHES)
        tx = tx.parent
    if len(args) > 2 and any(args[1] is power for power in _POWERS):
        _fix_exponent(*args[2][:2])
    return proceed()


# Numbers. Dynamo's algebra takes the base of a power to be positive, which `(-1) ** n` is not.

_POWERS = (pow, operator.pow, operator.ipow, operator.lshift, operator.ilshift)


def _fix_exponent(*operands: object) -> None:
    """Guards on an exponent's value, which makes it a constant."""
    base, exponent = (
        pytorch.example_value(x.node) if isinstance(x, Proxy) else x for x in operands
    )
    if isinstance(exponent, torch.SymInt) and not isinstance(base, torch.Tensor):
        guard_scalar(exponent)
