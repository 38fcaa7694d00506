"""The activation memory of one block while it runs its backward pass, whole or in tiles."""

from typing import NamedTuple

from finetune.models.activation_checkpointing import PREFETCHED_BYTES
from finetune.models.attention import heads_at_once, kv_repeats
from finetune.models.family import SparseBytes
from finetune.planner.model_stats import Block

_FP32 = 4


class BlockMemory(NamedTuple):
    """The bytes that a block holds for one micro-batch."""

    saved: int
    """What it saves for its backward pass, without activation checkpointing."""
    carried: int
    """What it hands to later blocks, which they keep even with activation checkpointing."""
    at_work: int
    """The most that it holds during its backward pass, with `saved`."""


class BlockRun(NamedTuple):
    """How a block is run."""

    tokens: int
    """The tokens on this rank."""
    longest: int
    """The length of the longest sequence, over all the ranks that share it."""
    sequence_ranks: int
    tiles: bool
    offloads: bool
    on_gpu: bool


class _Attention(NamedTuple):
    """The bytes of a block's attention for all of a rank's tokens."""

    inputs: int = 0
    """The queries, keys and values, after any KV heads have been repeated."""
    repeated: int = 0
    """The part of `inputs` that is repetition."""
    output: int = 0
    scratch: int = 0
    """What the backward pass needs besides the gradients of those."""
    sparse: SparseBytes = SparseBytes()


def _attention(block: Block, run: BlockRun, itemsize: int) -> _Attention:
    if not block.attention_shape:
        return _Attention()
    heads, kv_heads, key_dim, value_dim = block.attention_shape
    together = heads_at_once(heads, run.sequence_ranks, few=run.tiles)
    head, repeats = (key_dim + value_dim) * itemsize * run.tokens, kv_repeats(heads, kv_heads, together)
    query, output = (heads * dim * itemsize * run.tokens for dim in (key_dim, value_dim))
    # The GPU's kernel sums the queries' gradient in fp32, and first makes the keys' and the values' for every head.
    scratch = (query // itemsize * _FP32 + heads * head * (together > 1 and heads > kv_heads)) * run.on_gpu
    scratch = scratch * together * run.sequence_ranks // heads
    sparse = block.sparse_bytes(run.tokens, run.longest, run.sequence_ranks, together)
    # An exchange makes two more copies of what it sends.
    exchange = 2 * query * (run.sequence_ranks > 1)
    inputs, repeated = query + kv_heads * repeats * head, kv_heads * (repeats - 1) * head
    return _Attention(inputs, repeated, output, max(sparse.temporary or scratch, exchange), sparse)


def block_memory(block: Block, run: BlockRun, itemsize: int, experts_bytes: int, *, tiles_mlp: bool) -> BlockMemory:
    """Count a block's activations. `experts_bytes` is the temporary memory of its frozen routed experts."""
    own, tokens, attention = block.activations, run.tokens, _attention(block, run, itemsize)
    stream, later = own.input_bytes * tokens, own.after_attention_bytes * tokens
    # The input of the block before is fetched from the host meanwhile.
    fetched = stream * (run.offloads and run.on_gpu and stream <= PREFETCHED_BYTES)
    # The attention kernel saves its result, and the output projection a copy that is joined or exchanged.
    is_copied = (run.sequence_ranks > 1 or (run.tiles and block.can_tile)) and not attention.sparse.saved
    extra = attention.repeated + attention.output * is_copied + attention.sparse.saved
    saved = (own.saved_bytes * tokens + extra) * block.has_backward
    gradients = attention.inputs + attention.output + attention.scratch
    per_token = max(own.backward_bytes, 2 * own.gate_up_bytes)
    if not (run.tiles and block.can_tile):
        temporary = max(per_token * tokens, own.attention_bytes(tokens, run.longest), gradients - later, experts_bytes)
        return BlockMemory(saved, attention.sparse.carried, saved + temporary + 2 * stream + fetched)
    kept = stream + attention.inputs + attention.output + attention.sparse.saved
    tile = min(tokens, block.tile) * (own.after_attention_bytes * tiles_mlp + per_token + 3 * own.input_bytes)
    # These are the joined result and its gradient, and the gradients of the block's output and of its input.
    finishing = 2 * attention.output + 2 * stream + tile + _FP32 * block.trained + experts_bytes * tiles_mlp
    mixing = 0 if tiles_mlp else attention.output + later + 2 * stream + experts_bytes
    # The result is freed head by head, as the queries' gradient grows.
    attending = stream + gradients - attention.output * (attention.sparse.saved == 0)
    return BlockMemory(saved, attention.sparse.carried, kept + max(finishing, mixing, attending) + fetched)


def forward_bytes(block: Block, run: BlockRun, itemsize: int, experts: int) -> int:
    """Return the memory of a block in a forward pass that saves nothing, with the decoder's input embeddings."""
    own = block.activations
    whole = (own.saved_bytes + 2 * own.input_bytes) * run.tokens + max(
        own.attention_bytes(run.tokens, run.longest), experts
    )
    return min(whole, block_memory(block, run, itemsize, experts, tiles_mlp=not block.moe).at_work)
