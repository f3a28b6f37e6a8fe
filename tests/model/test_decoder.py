import pytest
import torch
from decoders import decoder, logits
from transformers import AutoModelForCausalLM

from tokenloom.storage.runs import TrainFolder, TrainState
from tokenloom.storage.store import Store
from tokenloom.tasks.model.weights import dump_weights, read_decoder


@pytest.mark.parametrize("changes", [{}, {"tie_embeddings": False, "kv_heads": 4, "rope_theta": 50.0}])
def test_transformers_loads_the_folder_and_gives_our_logits(tmp_path, changes):
    model, folder = decoder(**changes), TrainFolder.at(Store(str(tmp_path)), "run", "pretrain")
    folder.write_model(
        TrainState(), {"config.json": model.config.to_config(0, 0), "model.safetensors": dump_weights(model)}
    )
    theirs = AutoModelForCausalLM.from_pretrained(f"{folder.location}/model")
    ids = [0, *range(1, 12), *range(11, 0, -1)]
    torch.testing.assert_close(logits(model, ids), theirs(torch.tensor([ids])).logits[0], atol=1e-4, rtol=1e-4)
    assert torch.equal(logits(read_decoder(folder), ids), logits(model, ids))
    assert model.config.parameters == theirs.num_parameters()


@pytest.mark.parametrize("cu_seqlens", [None, torch.tensor([0, 2, 5, 8], dtype=torch.int32)], ids=["plain", "fast"])
def test_changing_one_document_leaves_the_logits_of_the_others_in_its_row_alone(cu_seqlens):
    model, positions = decoder(), [0, 1, 0, 1, 2, 0, 1, 2]
    one, other = (logits(model, [0, 7, 0, *middle, 0, 3, 4], positions, cu_seqlens) for middle in ([5, 6], [9, 1]))
    assert (one != other).any(1).tolist() == [False] * 3 + [True] * 2 + [False] * 3
    torch.testing.assert_close(one[5:], logits(model, [0, 3, 4]))


def test_onednns_products_give_the_same_logits_and_gradients(monkeypatch):
    monkeypatch.setattr("tokenloom.tasks.model.linear._ONEDNN_WEIGHTS", 0)
    found, ids = [], torch.arange(12).view(2, 6)
    for is_preferred in (False, True):
        monkeypatch.setattr("tokenloom.tasks.model.linear.prefers_onednn", lambda value=is_preferred: value)
        (model := decoder(family="qwen2")).logits(model(ids, ids % 6)).square().mean().backward()
        with torch.inference_mode():
            found.append([model.logits(model(ids, ids % 6)), *(each.grad for each in model.parameters())])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
