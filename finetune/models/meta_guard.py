"""Keeping a constructor off the meta device, however it asks for it.

Model code goes there to skip initialisation. ZeRO cannot partition what it finds there, and a buffer loses its values.
Host memory that is never written costs as little.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

_CPU = torch.device("cpu")


def _is_meta(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == "meta"


class _OnHost(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        # `with torch.device("meta")` has its turn after us, and fills in a device that is still unset.
        if _is_meta(kwargs.get("device")) or (func in _device_constructors() and kwargs.get("device") is None):
            kwargs["device"] = _CPU
        if func in (torch.Tensor.to, torch._C._nn._parse_to):
            args = [_CPU if _is_meta(argument) else argument for argument in args]
        return func(*args, **kwargs)


@contextmanager
def off_the_meta_device() -> Iterator[None]:
    to_empty = nn.Module.to_empty
    # `skip_init` ends with this call, which would replace computed buffers with empty ones.
    nn.Module.to_empty = lambda self, **_options: self  # type: ignore[method-assign]
    try:
        with _OnHost():
            yield
    finally:
        nn.Module.to_empty = to_empty  # type: ignore[method-assign]
