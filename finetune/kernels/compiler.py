"""Compiles a function into fused kernels once, so that they serve every number of tokens."""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])
_OPTIONS: dict[str, Any] = {
    # The kernels are few and small, so a pool of processes would take longer to start than they take to compile.
    "compile_threads": 1,
    # One kernel then writes both halves of a concatenation. By default each half would read the inputs again.
    "max_pointwise_cat_inputs": 1,
    "max_complex_pointwise_cat_inputs": 1,
    # With this, a norm's weight gradient would be compiled again for long inputs, into a kernel that was never checked.
    "triton.mix_order_reduction": False,
}


def compiled(function: Function) -> Function:
    """Decorate `function` so that it runs through `torch.compile`. Autograd does not record the call.

    The compiler is imported on the first call. Each tensor with more than one axis must be [tokens, ...], and `tokens`
    is the only size that may vary. Every other size, and every argument that is not a tensor, is compiled in as a
    constant.
    """

    @cache
    def kernel() -> Callable[..., Any]:
        # torch refuses an option that its release does not have.
        known = _OPTIONS.keys() & import_module("torch._inductor").list_options()
        return torch.compile(function, dynamic=False, options={name: _OPTIONS[name] for name in known})

    @wraps(function)
    def run(*arguments: Any) -> Any:
        # The compiler treats 0 and 1 as special sizes, and would compile again for each.
        if arguments[0].shape[0] < 2:
            return function(*arguments)
        return kernel()(*map(_canonical, arguments))

    return cast(Function, run)


def _canonical(argument: Any) -> Any:
    """Remove the differences that would each cause a recompilation: strides, `requires_grad` and the tensor's class."""
    if not isinstance(argument, torch.Tensor):
        return argument
    tensor = argument.contiguous().detach()
    if tensor.ndim > 1:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor
