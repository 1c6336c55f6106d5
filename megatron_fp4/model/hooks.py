"""Context managers that wrap a part of the model temporarily, for diagnostics and benchmarks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from megatron_fp4.model.forward_context import ForwardContext
from megatron_fp4.model.operators import Operators
from megatron_fp4.model.policy import Policy


@contextmanager
def wrapped(owner: object, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, a call of `owner.name(*arguments)` is `wrapper(original, *arguments)`."""
    original = getattr(owner, name)
    is_method = getattr(original, "__self__", None) is owner
    setattr(owner, name, partial(wrapper, original))
    try:
        yield
    finally:
        if is_method:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def observed(
    operators: Operators, role: str, observer: Callable[..., None]
) -> AbstractContextManager[None]:
    """Call `observer(output, *arguments)` after each call of the operator `role`."""

    def observe(operator: Callable[..., Any], *arguments: Any) -> Any:
        output = operator(*arguments)
        observer(output, *arguments)
        return output

    return wrapped(operators, role, observe)


def before_forward(
    policy: Policy, observer: Callable[[Tensor, ForwardContext], None]
) -> AbstractContextManager[None]:
    """Call `observer(tokens, context)` before each of the policy's forwards."""

    def announce(forward: Callable[..., Tensor], tokens: Tensor, context: ForwardContext) -> Tensor:
        observer(tokens, context)
        return forward(tokens, context)

    return wrapped(policy, "hidden_states", announce)
