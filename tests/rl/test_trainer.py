from dataclasses import replace

import pytest
import torch
from support import build_mixture, project

from tokenloom import TokenloomError, Trajectory
from tokenloom.storage.batches import BatchFolder, Score
from tokenloom.storage.records import read_table
from tokenloom.tasks.data.tokenizer_files import read_prompter
from tokenloom.tasks.folders import run_folder
from tokenloom.tasks.model.samples import Request, Sampling
from tokenloom.tasks.model.weights import read_decoder
from tokenloom.tasks.rl.job import RlJob
from tokenloom.tasks.rl.workers import Sampler, Trainer
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.prepare import learning_of, pretrain_job

PROMPT = (0, 20, 21)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("rl")
    build_mixture(project(home))
    list(train(pretrain_job(project(home))))
    return home


@pytest.fixture
def job(home, tmp_path):
    rl = ["rl.dataset.files=unused.jsonl", "rl.from=tiny/pretrain", "rl.learning_rate=1e-2", "rl.device=cpu"]
    recipe, start = project(home, f"name={tmp_path.name}", *rl), run_folder(project(home), "pretrain")
    learning = learning_of(recipe, "rl", read_prompter(start))
    return RlJob(learning, Sampling(6, 0.6, ()), group_size=2, max_lag=1, patience=2)


def group_of(samples, rewards, number=0):
    return [
        Trajectory(number, at, each.ids, each.logprobs, [each.version] * len(each.ids), "length", reward, "p", PROMPT)
        for at, (each, reward) in enumerate(zip(samples, rewards, strict=True))
    ]


def sampled(job, rewards=(1.0, 0.0), version=0):
    return group_of(Sampler(job).sample(version, [Request(PROMPT, (1, 2))])[0], rewards)


def store_batch(job, batch, *groups):
    folder, members = BatchFolder.training(job.learning.folder, batch), [each for group in groups for each in group]
    folder.write_trajectories(members)
    folder.write_scores([Score(each.group_id, each.sample, each.reward, "") for each in members])
    return folder


def test_the_ratio_is_one_without_lag_at_any_temperature_and_otherwise_comes_from_the_stored_values(job):
    good, bad = group = sampled(job)
    on_policy = -(0.5 * sum(good.logprobs) - 0.5 * sum(bad.logprobs)) / 12
    assert Trainer(job).update([group]) == pytest.approx(on_policy, abs=1e-5)
    lagged = [replace(each, logprobs=[value - 5 for value in each.logprobs]) for each in group]
    assert Trainer(job).update([lagged]) == pytest.approx(2 * on_policy, abs=1e-5)


def test_an_update_favours_the_rewarded_sample_and_is_published_to_the_sampler(job):
    good, bad = group = sampled(job)
    store_batch(job, 0, group)
    trainer = Trainer(job)
    trainer.train(0)
    trainer.export([])
    model = read_decoder(job.learning.folder)

    def log_prob(member):
        ids = torch.tensor([[*PROMPT, *member.ids]])
        return model.log_probs(ids[:, :-1], torch.arange(8)[None], ids[:, 1:], 0.6)[0, 2:].sum().item()

    assert log_prob(good) > sum(good.logprobs)
    assert log_prob(bad) < sum(bad.logprobs)
    fresh = sampled(job, version=1)[0]
    assert set(fresh.versions) == {1}
    assert log_prob(fresh) == pytest.approx(sum(fresh.logprobs), abs=1e-3)


def test_a_refused_group_is_recorded_and_leaves_the_loss_alone(job):
    group = sampled(job)
    alone = Trainer(job).update([group])
    folder = store_batch(job, 0, group, [replace(each, group_id=1, versions=[9] * 6) for each in group])
    Trainer(job).train(0)
    assert (folder.update().loss, folder.update().admitted_groups) == (pytest.approx(alone), 1)
    verdicts = read_table(job.learning.start.store, job.learning.folder.key("batches/batch-00000/admission.parquet"))
    assert verdicts.to_pydict() == {"group_id": [0, 1], "refusal": [None, "future version"]}


def test_a_retry_never_updates_twice(job):
    store_batch(job, 0, sampled(job))
    Trainer(job).train(0)
    before = job.learning.folder.checkpoint(1)
    Trainer(job).train(0)
    assert (job.learning.folder.checkpoint_steps(), job.learning.folder.checkpoint(1)) == ([1], before)


def test_batches_without_advantage_keep_the_weights_and_then_stop_the_run(job):
    trainer, folder = Trainer(job), job.learning.folder
    for batch in range(3):
        store_batch(job, batch, sampled(job, (0.0, 0.0), max(0, batch - 1)))
        if batch < 2:
            trainer.train(batch)
    with pytest.raises(TokenloomError, match=r"2 batches in a row with nothing to learn.*rl.batches=2"):
        trainer.train(2)
    assert folder.checkpoint(2).files["model.safetensors"] == job.learning.start.model().files["model.safetensors"]
    assert [sorted(folder.checkpoint(step).files) for step in (1, 2)] == [
        ["model.safetensors", "random.safetensors"],
        ["model.safetensors", "optimizer.safetensors", "random.safetensors"],
    ]


def test_a_damaged_version_is_named_with_its_remedy(job):
    store_batch(job, 0, sampled(job))
    Trainer(job).train(0)
    job.learning.folder.store.write(job.learning.folder.checkpoint_key(1, "optimizer.safetensors"), b"torn")
    with pytest.raises(TokenloomError, match=r"optimizer.safetensors does not match.*--restart rl"):
        Trainer(job)
