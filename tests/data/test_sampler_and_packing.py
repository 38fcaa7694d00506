"""Ordering conversations into steps, and packing a step."""

from hypothesis import given
from hypothesis import strategies as st

from finetune.data.packing import pack_micro_batches
from finetune.data.sampler import Sampler


@given(st.integers(1, 60), st.integers(1, 20), st.integers(0, 2**32 - 1), st.integers(0, 3))
def test_an_epoch_takes_each_conversation_once(count, batch_size, seed, epoch):
    order = Sampler(count, batch_size, seed)
    steps = [order.conversations_of(epoch * order.steps_per_epoch + step + 1) for step in range(order.steps_per_epoch)]
    assert sorted(index for step in steps for index in step) == list(range(count))
    assert all(len(step) == batch_size for step in steps[:-1])


def test_the_order_is_pinned_because_stored_runs_depend_on_it():
    assert [Sampler(6, 4, 7).conversations_of(step) for step in (1, 2, 3)] == [[1, 4, 5, 3], [2, 0], [2, 5, 3, 0]]


@given(st.lists(st.integers(1, 100), min_size=1, max_size=40), st.integers(1, 5), st.integers(1, 300))
def test_passes_hold_each_sequence_once_within_the_budget(lengths, ranks, budget):
    passes = pack_micro_batches(dict(enumerate(lengths)), ranks, budget, dict(enumerate(lengths)))
    bins = [own for one_pass in passes for own in one_pass]
    loads = [sum(lengths[index] for index in own) for own in bins]
    assert all(len(one_pass) == ranks and any(one_pass) for one_pass in passes)
    assert sorted(index for own in bins for index in own) == list(range(len(lengths)))
    assert all(load <= budget or len(own) == 1 for load, own in zip(loads, bins, strict=True))
    assert max(loads) - min(loads) <= max(lengths)
    assert len(passes) == 1 or sum(lengths) > budget


@given(st.lists(st.tuples(st.integers(1, 100), st.floats(1, 3)), min_size=1, max_size=30), st.integers(1, 4), st.data())
def test_uneven_costs_lose_no_sequence_and_keep_the_budget(sequences, ranks, data):
    lengths, budget = {index: length for index, (length, _) in enumerate(sequences)}, data.draw(st.integers(1, 300))
    costs = {index: length * factor for index, (length, factor) in enumerate(sequences)}
    bins = [own for one_pass in pack_micro_batches(lengths, ranks, budget, costs) for own in one_pass]
    assert sorted(index for own in bins for index in own) == list(lengths)
    assert all(sum(map(lengths.get, own)) <= budget or len(own) == 1 for own in bins)


def test_ranks_are_balanced_by_cost_beyond_what_the_greedy_order_gives():
    costs = dict(enumerate([30, 30, 20, 20, 20]))
    (one_pass,) = pack_micro_batches(dict.fromkeys(costs, 5), 2, 100, costs)
    assert sorted(map(sorted, one_pass)) == [[0, 1], [2, 3, 4]]
