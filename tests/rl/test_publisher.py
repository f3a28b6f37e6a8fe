import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tokenloom import PublishRefused, WeightPublisher


@pytest.fixture
def model():
    model = torch.nn.Linear(2, 2)
    for weight in model.parameters():
        torch.nn.init.zeros_(weight)
    return model


def stage(publisher, model, version, names=("weight", "bias")):
    for name in names:
        tensor = torch.full_like(getattr(model, name), version)
        publisher.stage(version, name, tensor)
        tensor.fill_(-1)  # the trainer goes on


def values(model):
    return {value for weight in model.parameters() for value in weight.flatten().tolist()}


def test_a_refusal_leaves_the_old_version_whole(model):
    arrived = threading.Event()
    publisher = WeightPublisher(model, copy=lambda tensor, _: (tensor.clone(), arrived.is_set))

    def refused(cause):
        with pytest.raises(PublishRefused, match=cause):
            publisher.publish(1)
        assert (publisher.version, model.version, values(model)) == (0, 0, {0})

    stage(publisher, model, 1, ["weight"])
    refused("lacks 1 tensors")
    stage(publisher, model, 1, ["bias"])
    refused("still copying")
    arrived.set()
    with publisher.reading():
        refused("still in use")
    publisher.publish(1)
    assert (publisher.version, model.version, values(model)) == (1, 1, {1})


def test_versions_only_rise_and_tensors_must_fit(model):
    publisher = WeightPublisher(model)
    stage(publisher, model, 1)
    stage(publisher, model, 2)
    publisher.publish(2)
    with pytest.raises(PublishRefused, match="only rise"):
        publisher.publish(1)
    with pytest.raises(PublishRefused, match="no tensor bias of shape"):
        publisher.stage(3, "bias", torch.zeros(1))
    assert values(model) == {2}


def test_no_reader_ever_sees_mixed_weights(model):
    publisher, done = WeightPublisher(model), threading.Event()

    def read():
        seen = set()
        while not done.is_set():
            with publisher.reading() as version:
                first = model.weight.flatten().tolist()
                time.sleep(0.0002)  # a publisher that ignored readers would get in here
                seen.add((version, *first, *model.bias.tolist()))
            time.sleep(0.001)
        return seen

    refusals = 0
    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(read) for _ in range(3)]
        try:
            while (version := publisher.version + 1) <= 200:
                stage(publisher, model, version)
                try:
                    publisher.publish(version)
                except PublishRefused:
                    refusals += 1
                time.sleep(0.0005)
        finally:
            done.set()
    seen = set().union(*(each.result() for each in readers))
    assert refusals and len(seen) > 1
    assert all(len(set(each)) == 1 for each in seen)
