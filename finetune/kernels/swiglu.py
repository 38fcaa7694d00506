"""SwiGLU on a tensor that holds the gate and the up projection side by side.

Neither function records autograd. `linear.py` calls them, so that the activation is recomputed and never saved.
"""

import torch
from torch.nn.functional import silu

from finetune.kernels.compiler import compiled


def swiglu(gate_up: torch.Tensor, *, fast: bool = False) -> torch.Tensor:
    """Map [tokens, 2 * width] to the activation, [tokens, width]."""
    if fast:
        return _fused_forward(gate_up)
    gate, up = gate_up.chunk(2, dim=1)
    return silu(gate).mul_(up)


def swiglu_backward(
    gate_up: torch.Tensor, grad_output: torch.Tensor, *, fast: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the gradient of `gate_up`, and the activation again. `grad_output` may be overwritten."""
    if fast:
        return _fused_backward(gate_up, grad_output)
    gate, up = gate_up.chunk(2, dim=1)
    activated, grad_input = silu(gate), torch.empty_like(gate_up)
    grad_gate, grad_up = grad_input.chunk(2, dim=1)
    torch.mul(grad_output, activated, out=grad_up)
    torch.ops.aten.silu_backward(grad_output.mul_(up), gate, grad_input=grad_gate)
    return grad_input, activated.mul_(up)


@compiled
def _fused_forward(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.float().chunk(2, dim=1)
    return (silu(gate) * up).to(gate_up.dtype)


@compiled
def _fused_backward(gate_up: torch.Tensor, grad_output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    gate, up = gate_up.float().chunk(2, dim=1)
    sigmoid = gate.sigmoid()
    activated = gate * sigmoid
    grad_gate = grad_output * up * (sigmoid + activated * (1 - sigmoid))
    halves = grad_gate.to(gate_up.dtype), (grad_output * activated).to(gate_up.dtype)
    return torch.cat(halves, dim=1), (activated * up).to(gate_up.dtype)
