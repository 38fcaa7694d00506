"""A decoding step as a CUDA graph, whose replay costs the host one launch instead of one for each kernel."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
from torch import nn

from finetune.data.batch import MicroBatch
from finetune.models.family import Family

Decoder = Callable[[MicroBatch], torch.Tensor]


def can_capture(model: nn.Module, family: Family, device: torch.device) -> bool:
    """Tell whether a model's decoding step is the same kernels each time, and never waits for the GPU.

    Routed experts do wait, to learn their numbers of tokens. A hook would not run in a replay, and both ZeRO-3's
    gathering and tensor parallelism work through hooks. Of an unknown architecture we cannot tell.
    """
    if device.type != "cuda" or os.environ.get("FINETUNE_CUDA_GRAPHS") == "0":
        return False
    if not (family.is_known and family.supports_cuda_graphs):
        return False
    modules = (module for name, module in model.named_modules() if family.part_of(name) == "language")
    return not any(each._forward_pre_hooks or each._forward_hooks or hasattr(each, "experts") for each in modules)


class DecodeGraph:
    """Runs the decoding steps that have one number of sequences, on one set of the KV cache's buffers.

    The first step runs eagerly, so that whatever a kernel sets up on its first call is not captured. The second is
    captured, and from then on a step only copies its inputs to where the graph reads them.
    """

    def __init__(self, decoder: Decoder, batch: MicroBatch) -> None:
        """`batch` is the first step. `decoder` maps a step to its hidden states, [sequences, hidden_size]."""
        self._decoder, self._sizes, self._stream = decoder, batch.kv_cache.sizes, _side_stream(batch.input_ids.device)
        self._inputs = [each.clone() for each in _inputs(batch)]
        self._graph: torch.cuda.CUDAGraph | None = None
        self._is_warm = False

    def fits(self, batch: MicroBatch) -> bool:
        """Tell whether a step has the shapes of this graph."""
        return batch.kv_cache.sizes == self._sizes

    def run(self, batch: MicroBatch) -> torch.Tensor:
        """Return a step's hidden states, which the next step overwrites."""
        if not self._is_warm:
            return self._warm_up(batch)
        for fixed, given in zip(self._inputs, _inputs(batch), strict=True):
            fixed.copy_(given)
        if self._graph is None:
            graph = torch.cuda.CUDAGraph()
            # Other threads, such as NCCL's watchdog, must remain free to call CUDA.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._output = self._decoder(_with_inputs(batch, *self._inputs))
            self._graph = graph
        self._graph.replay()
        return self._output

    def _warm_up(self, batch: MicroBatch) -> torch.Tensor:
        """cuBLAS makes a workspace for each stream, so this runs on the stream that will be captured."""
        current = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            hidden = self._decoder(batch)
        current.wait_stream(self._stream)
        self._is_warm = True
        return hidden


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _inputs(batch: MicroBatch) -> list[torch.Tensor]:
    embeddings = [] if batch.inputs_embeds is None else [batch.inputs_embeds]
    return [batch.kv_cache.indices, batch.input_ids, batch.position_ids, *embeddings]


def _with_inputs(
    batch: MicroBatch,
    indices: torch.Tensor,
    input_ids: torch.Tensor,
    position_ids: torch.Tensor,
    inputs_embeds: torch.Tensor | None = None,
) -> MicroBatch:
    view = replace(batch.kv_cache, indices=indices)
    return replace(batch, kv_cache=view, input_ids=input_ids, position_ids=position_ids, inputs_embeds=inputs_embeds)
