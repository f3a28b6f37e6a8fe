from dataclasses import replace

import pytest
import torch
from decoders import decoder, logits
from hypothesis import given
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from tokenloom import WeightPublisher
from tokenloom.tasks.model.cache import KVCache, StaleCacheError
from tokenloom.tasks.model.memory import Device, SamplingMemory
from tokenloom.tasks.model.passes import packs_of, trees_of
from tokenloom.tasks.model.sampler import DecoderSampler
from tokenloom.tasks.model.samples import Request, Sampling

REQUESTS = [
    Request((0, 3, 4, 5, 6), tuple(range(6))),
    Request((0, 7), tuple(range(6, 12))),
    Request((0, 3, 4), (12,)),
    Request((0, 7), tuple(range(13, 30))),
]


def sample(model, requests, sampling, **options):
    return DecoderSampler(model, **options).sample(requests, sampling)


def nucleus_of(probabilities, top_p):
    """By the definition: tokens are taken, likeliest first, until they reach `top_p`."""
    kept = torch.zeros_like(probabilities)
    for token in probabilities.argsort(descending=True):
        if kept.sum() < top_p:
            kept[token] = probabilities[token]
    return kept


@pytest.mark.parametrize("fixed_shapes", [False, True])
@pytest.mark.parametrize("top_p", [1.0, 0.8])
def test_each_log_probability_is_that_of_a_plain_forward_pass(top_p, fixed_shapes):
    model, sampling = decoder(), Sampling(max_new_tokens=12, temperature=1.3, stop_ids=(1,), top_p=top_p)
    groups = sample(model, REQUESTS, sampling, fixed_shapes=fixed_shapes)
    assert {each.stopped for group in groups for each in group} == {True, False}
    for request, group in zip(REQUESTS, groups, strict=True):
        for each in group:
            assert 1 not in each.ids[:-1]
            assert each.ids[-1] == 1 if each.stopped else len(each.ids) == 12
            plain = (logits(model, request.prompt + each.ids) / 1.3).softmax(-1)[len(request.prompt) - 1 : -1]
            kept = torch.stack([nucleus_of(row, top_p) for row in plain])
            drawn = kept[range(len(each.ids)), each.ids] / kept.sum(1)
            assert each.logprobs == pytest.approx(drawn.log().tolist(), abs=1e-4)
            assert each.nucleus == pytest.approx(kept.sum(1).log().tolist(), abs=1e-4)


def test_a_groups_samples_differ_and_each_follows_from_its_own_seed():
    model, sampling = decoder(), Sampling(12, 1.0, ())
    group = sample(model, REQUESTS, sampling)[1]
    assert len({each.ids for each in group}) == len(group)
    assert sample(model, REQUESTS, sampling)[1] == group
    ((alone,),) = sample(model, [Request((0, 7), (9,))], sampling)
    assert alone.ids == group[3].ids


@pytest.mark.parametrize("top_p", [1.0, 0.7])
def test_samples_follow_the_models_distribution_and_zero_temperature_its_mode(top_p):
    model = decoder()
    (group,) = sample(model, [Request((0, 7), tuple(range(4000)))], Sampling(1, 1.0, (), top_p))
    shares = torch.bincount(torch.tensor([each.ids[0] for each in group]), minlength=12) / 4000
    kept = nucleus_of(logits(model, [0, 7])[-1].softmax(-1), top_p)
    torch.testing.assert_close(shares, kept / kept.sum(), atol=0.025, rtol=0)
    assert torch.equal(shares > 0, kept > 0)
    (greedy,) = sample(model, [Request((0, 7), (0, 1))], Sampling(1, 0.0, ()))
    assert [each.ids for each in greedy] == [(int(kept.argmax()),)] * 2


def test_top_p_reaches_as_far_down_a_flat_distribution_as_it_must():
    model = decoder(vocab_size=5000)
    ((drawn,),) = sample(model, [Request((0, 7), (0,))], Sampling(1, 50.0, (), top_p=0.9))
    assert torch.tensor(drawn.nucleus).exp().item() == pytest.approx(0.9, abs=1e-3)


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_a_stop_string_ends_a_sample_across_tokens_and_cuts_its_text(fixed_shapes):
    def decode(ids):
        return "".join(f"{'abcdefghijkl'[each]}," for each in ids)

    model, free = decoder(), Sampling(12, 2.0, ())
    whole = [each for group in sample(model, REQUESTS, free) for each in group]
    stops = (decode(whole[0].ids[3:6])[:-1], decode(whole[7].ids[1:3])[1:])
    sampling = replace(free, stop=stops)
    stopped = [
        each for group in sample(model, REQUESTS, sampling, decode=decode, fixed_shapes=fixed_shapes) for each in group
    ]
    for was, now in zip(whole, stopped, strict=True):
        end = next((end for end in range(1, 13) if any(stop in decode(was.ids[:end]) for stop in stops)), None)
        assert (now.ids, now.stopped) == (was.ids[:end], end is not None)
    assert {each.stopped for each in stopped} == {True, False}
    assert replace(free, stop=("c", "b,")).cut("a,b,c,") == free.cut("a,") == "a,"


@pytest.mark.parametrize("fixed_shapes", [False, True])
@pytest.mark.parametrize("most", [1, 5, 16])
def test_samples_are_the_same_however_few_run_at_once(most, fixed_shapes):
    model, sampling = decoder(), Sampling(20, 1.3, (1,), 0.9)
    few = sample(
        model, REQUESTS, sampling, fixed_shapes=fixed_shapes, work=SamplingMemory("", model.config, 1, 1, most)
    )
    for group, together in zip(few, sample(model, REQUESTS, sampling), strict=True):
        assert [(each.ids, each.stopped) for each in group] == [(each.ids, each.stopped) for each in together]
        assert group[-1].logprobs == pytest.approx(together[-1].logprobs, abs=1e-4)


def test_new_samples_take_finished_ones_rows_within_the_devices_memory():
    model, sampling, rows = decoder(), Sampling(40, 5.0, (1,)), []
    model.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])) if inputs[0].size(1) == 1 else None)
    work = SamplingMemory("", model.config, 42, 1)
    device = Device("cpu", int((work.estimate(Device("cpu", 0), 8).bytes + 100) / 0.85))
    sampler = DecoderSampler(model, work=work, device=device)
    groups = sampler.sample([Request((0, number % 12), (number,)) for number in range(200)], sampling)
    assert sampler._cache.rows == max(rows) == 8
    assert sum(rows) == sum(len(each.ids) - 1 for (each,) in groups) > 0.8 * 8 * len(rows)


def test_with_fixed_shapes_the_host_reads_once_in_eight_tokens_and_writes_to_whole_layers_of_the_cache():
    calls = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append(function.__name__)
            assert function.__name__ != "index_put_" or args[0].is_contiguous()
            return function(*args, **kwargs or {})

    with Watch():
        sample(decoder(), REQUESTS, Sampling(32, 1.0, ()), fixed_shapes=True)
    assert sum(map(calls.count, ("cpu", "tolist", "item", "__bool__", "__int__"))) == 4 and "index_put_" in calls


def test_only_distinct_unfinished_prefixes_are_computed():
    model, computed = decoder(), []
    model.register_forward_pre_hook(lambda _, inputs: computed.append(inputs[0].numel()))
    groups = sample(model, REQUESTS[:3], Sampling(12, 0.5, (1,)))
    answers = {
        (number, each.ids[:end])
        for number, group in enumerate(groups)
        for each in group
        for end in range(1, len(each.ids))
    }
    assert (computed[0], sum(computed[1:])) == (len("03456") + len("7"), len(answers))
    assert len(answers) < sum(len(each.ids) - 1 for group in groups for each in group)


@pytest.mark.parametrize("fixed_shapes", [False, True])
def test_after_new_weights_the_output_equals_a_cold_samplers(fixed_shapes):
    model, newer, sampling = decoder(), decoder(), Sampling(12, 1.0, (1,))
    newer.initialize(1, edition=1)
    sampler, publisher = DecoderSampler(model, fixed_shapes=fixed_shapes), WeightPublisher(model)
    before = sampler.sample(REQUESTS, sampling)
    sampler.sample([Request(tuple(range(12)) * 3, tuple(range(40)))], sampling)
    for name, tensor in newer.state_dict().items():
        publisher.stage(1, name, tensor)
    publisher.publish(1)
    newer.version = 1
    assert sampler.sample(REQUESTS, sampling) == sample(newer, REQUESTS, sampling, fixed_shapes=fixed_shapes) != before


@torch.no_grad()
def test_a_cache_is_refused_under_other_weights():
    cache = KVCache(model := decoder(), rows=1, tokens=4, fixed=False)
    cache.start([(0,)])
    cache.step(torch.tensor([3]), torch.tensor([1]), 2)
    model.version += 1
    with pytest.raises(StaleCacheError):
        cache.step(torch.tensor([3]), torch.tensor([2]), 3)


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6).map(tuple), min_size=1, max_size=9),
    st.integers(1, 20),
    st.none() | st.integers(1, 4),
)
def test_in_a_tree_each_token_sees_its_own_sequence_alone_and_a_prefix_stands_once(sequences, tokens, most):
    trees = list(trees_of(sequences, tokens, most))
    assert sorted(number for tree in trees for number in tree.paths) == list(range(len(sequences)))
    for tree in trees:
        ids, positions, layout = tree.inputs(torch.device("cpu"))
        held = [sequences[number] for number in tree.paths]
        assert len(tree.ids) == len({each[: end + 1] for each in held for end in range(len(each))})
        assert len(tree.ids) <= max(tokens, *map(len, held)) and len(held) <= (most or 9)
        for sequence, path in zip(held, tree.paths.values(), strict=True):
            for place, node in enumerate(path):
                assert (tuple(ids[0, layout["attn_mask"][0, 0, node]].tolist()), positions[0, node]) == (
                    sequence[: place + 1],
                    place,
                )


@given(
    st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=6).map(tuple), min_size=1, max_size=9), st.integers(1, 9)
)
def test_packs_hold_each_sequence_whole_between_bounds_in_multiples_of_one_size(sequences, tokens):
    found = []
    for pack in packs_of(sequences, tokens):
        ids, positions, layout = pack.inputs(torch.device("cpu"))
        documents = [tuple(each.tolist()) for each in ids[0].split(layout["cu_seqlens"].diff().tolist())]
        assert positions[0].tolist() == [place for each in documents for place in range(len(each))]
        assert len(pack.ids) % tokens == 0 and (len(pack.ids) == tokens or len(pack.paths) == 1)
        found += filter(any, documents)
    assert found == sequences


def test_a_pack_tells_attention_a_limit_near_its_longest_sequence_which_its_padding_keeps_to():
    packs = [next(packs_of([(1,) * length, (2,) * 5], 17_088)) for length in (812, 1024, 1025)]
    assert [pack.max_seqlen for pack in packs] == [1024, 1024, 2048]
    assert all(pack.inputs(torch.device("cpu"))[2]["cu_seqlens"].diff().max() <= pack.max_seqlen for pack in packs)
