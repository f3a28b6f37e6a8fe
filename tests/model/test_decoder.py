import pytest
import torch
from transformers import AutoModelForCausalLM

from tokenloom.storage.runs import RunFolder, Standing
from tokenloom.storage.store import Store
from tokenloom.tasks.model.decoder import Decoder, KVCache, StaleCacheError
from tokenloom.tasks.model.sampler import sample
from tokenloom.tasks.model.samples import Request, Sampling
from tokenloom.tasks.model.shape import Shape
from tokenloom.tasks.model.weights import dump_weights, read_decoder


def decoder(**changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 12, "context": 64, "layers": 2, "width": 32, "heads": 4, "kv_heads": 2, "ffn_width": 48}
    model = Decoder(Shape(head_width=8, **sizes | changes))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return model


def logits(model, ids, positions=None, bounds=None):
    with torch.no_grad():
        return model.logits(model(torch.tensor([ids]), torch.tensor([positions or range(len(ids))]), bounds=bounds))[0]


@pytest.mark.parametrize("changes", [{}, {"tie_embeddings": False, "kv_heads": 4, "rope_theta": 50.0}])
def test_transformers_loads_the_folder_and_gives_our_logits(tmp_path, changes):
    model, folder = decoder(**changes), RunFolder.at(Store(str(tmp_path)), "run", "pretrain")
    folder.write_model(
        Standing(), {"config.json": model.shape.to_config(0), "model.safetensors": dump_weights(model.state_dict())}
    )
    theirs = AutoModelForCausalLM.from_pretrained(f"{folder.location}/model")
    ids = [0, *range(1, 12), *range(11, 0, -1)]
    torch.testing.assert_close(logits(model, ids), theirs(torch.tensor([ids])).logits[0], atol=1e-4, rtol=1e-4)
    assert torch.equal(logits(read_decoder(folder), ids), logits(model, ids))
    assert model.shape.parameters == theirs.num_parameters()


@pytest.mark.parametrize("bounds", [None, torch.tensor([0, 2, 5, 8], dtype=torch.int32)], ids=["plain", "fast"])
def test_changing_one_document_leaves_the_logits_of_the_others_in_its_row_alone(bounds):
    model, positions = decoder(), [0, 1, 0, 1, 2, 0, 1, 2]
    one, other = (logits(model, [0, 7, 0, *middle, 0, 3, 4], positions, bounds) for middle in ([5, 6], [9, 1]))
    assert (one != other).any(1).tolist() == [False] * 3 + [True] * 2 + [False] * 3
    torch.testing.assert_close(one[5:], logits(model, [0, 3, 4]))


REQUESTS = [Request((0, 3, 4, 5, 6), tuple(range(6))), Request((0, 7), tuple(range(6, 12)))]


def test_each_log_probability_is_that_of_a_plain_forward_pass():
    model, sampling = decoder(), Sampling(max_new_tokens=12, temperature=0.6, stop_ids=(1,))
    groups = sample(model, REQUESTS, sampling)
    assert {each.stopped for group in groups for each in group} == {True, False}
    for request, group in zip(REQUESTS, groups, strict=True):
        for each in group:
            assert 1 not in each.ids[:-1]
            assert each.ids[-1] == 1 if each.stopped else len(each.ids) == 12
            expected = (logits(model, request.prompt + each.ids) / 0.6).log_softmax(-1)[len(request.prompt) - 1 : -1]
            assert each.logprobs == pytest.approx(expected[range(len(each.ids)), each.ids].tolist(), abs=1e-4)


def test_a_groups_samples_differ_and_each_follows_from_its_own_seed():
    model, sampling = decoder(), Sampling(12, 1.0, ())
    group = sample(model, REQUESTS, sampling)[1]
    assert len({each.ids for each in group}) == len(group)
    ((alone,),) = sample(model, [Request((0, 7), (9,))], sampling)
    assert alone.ids == group[3].ids


def test_samples_follow_the_models_distribution_and_zero_temperature_its_mode():
    model = decoder()
    (group,) = sample(model, [Request((0, 7), tuple(range(4000)))], Sampling(1, 1.0, ()))
    shares = torch.bincount(torch.tensor([each.ids[0] for each in group]), minlength=12) / 4000
    torch.testing.assert_close(shares, logits(model, [0, 7])[-1].softmax(-1), atol=0.025, rtol=0)
    ((greedy,),) = sample(model, [Request((0, 7), (0,))], Sampling(1, 0.0, ()))
    assert greedy.ids == (int(shares.argmax()),)


@torch.no_grad()
def test_a_cache_is_refused_under_other_weights():
    model, zero = decoder(), torch.zeros(1, 1, dtype=torch.long)
    cache = KVCache(model.version, 4)
    model(zero, zero, cache)
    model.version += 1
    with pytest.raises(StaleCacheError):
        model(zero, zero + 1, cache)
