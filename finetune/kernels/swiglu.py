"""SwiGLU on a tensor that holds the outputs of the gate and up projections side by side.

Autograd does not record these functions. `linear.py` calls them, so that the activation is recomputed and never saved.
"""

import torch
from torch.nn.functional import silu

from finetune.kernels.compiler import compiled


def swiglu(gate_up: torch.Tensor, *, fast: bool = False) -> torch.Tensor:
    """Map `gate_up`, [tokens, 2 * intermediate_size], to `silu(gate) * up`, [tokens, intermediate_size]."""
    if fast:
        return _fused_forward(gate_up)
    gate, up = gate_up.chunk(2, dim=1)
    return silu(gate).mul_(up)


def swiglu_backward(
    gate_up: torch.Tensor, grad_output: torch.Tensor, *, fast: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the gradient of `gate_up`, and the recomputed output of `swiglu`.

    `gate_up` and its gradient are [tokens, 2 * intermediate_size]. The output and `grad_output`, which may be
    overwritten, are [tokens, intermediate_size].
    """
    if fast:
        return _fused_backward(gate_up, grad_output)
    gate, up = gate_up.chunk(2, dim=1)
    silu_gate, grad_input = silu(gate), torch.empty_like(gate_up)
    grad_gate, grad_up = grad_input.chunk(2, dim=1)
    torch.mul(grad_output, silu_gate, out=grad_up)
    torch.ops.aten.silu_backward(grad_output.mul_(up), gate, grad_input=grad_gate)
    return grad_input, silu_gate.mul_(up)


@compiled
def _fused_forward(gate_up: torch.Tensor) -> torch.Tensor:
    """Map [tokens, 2 * intermediate_size] to [tokens, intermediate_size], computing in fp32."""
    gate, up = gate_up.float().chunk(2, dim=1)
    return (silu(gate) * up).to(gate_up.dtype)


@compiled
def _fused_backward(gate_up: torch.Tensor, grad_output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Do what `swiglu_backward` does, with the same shapes, computing in fp32."""
    gate, up = gate_up.float().chunk(2, dim=1)
    sigmoid = gate.sigmoid()
    silu_gate = gate * sigmoid
    grad_gate = grad_output * up * (sigmoid + silu_gate * (1 - sigmoid))
    halves = grad_gate.to(gate_up.dtype), (grad_output * silu_gate).to(gate_up.dtype)
    return torch.cat(halves, dim=1), (silu_gate * up).to(gate_up.dtype)
