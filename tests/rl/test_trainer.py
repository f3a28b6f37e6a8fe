import shutil
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

import psutil
import pytest
import safetensors.torch
import torch
from support import build_mixture, is_alive, project

from tokenloom import TokenloomError, Trajectory
from tokenloom.storage.batches import BatchFolder, TrajectoryScore
from tokenloom.storage.records import read_table, write_table
from tokenloom.tasks.common.workers import WorkerFailed, WorkerGroup, WorkerInfo
from tokenloom.tasks.model.samples import Request, Sampling
from tokenloom.tasks.model.weights import parse_weights, read_decoder
from tokenloom.tasks.rl.admission import groups_behind
from tokenloom.tasks.rl.job import RlJob, open_handover
from tokenloom.tasks.rl.workers import SamplerRank, TrainerRank
from tokenloom.tasks.train.config import Topology
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.prepare import pretrain_job, train_setup
from tokenloom.tasks.train.start import StageModel
from tokenloom.tasks.train.tokenizer_files import read_prompter

PROMPT = (0, 20, 21)
CPU = Topology("cpu", 1)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("rl")
    build_mixture(project(home))
    list(train(pretrain_job(project(home))))
    return home


@pytest.fixture
def job(home, tmp_path):
    rl = ["rl.dataset.files=unused.jsonl", "rl.from=tiny/pretrain", "rl.learning_rate=1e-2", "rl.device=cpu"]
    recipe = project(home, f"name={tmp_path.name}", *rl)
    setup = train_setup(StageModel(recipe, "rl"))
    with open_handover(1) as handover:
        yield RlJob(setup, Sampling(6, 0.6, ()), 2, 1, 2, handover, CPU, CPU, checkpoint_every=1)


@pytest.fixture
def restarted():
    """The job as a new command gets it: with nothing in memory, and in another folder if that is named."""
    with ExitStack() as held:

        def again(job, suffix="", **changes):
            folder = replace(job.setup.folder, folder=job.setup.folder.folder + suffix)
            job = replace(job, setup=replace(job.setup, folder=folder), **changes)
            return replace(job, handover=held.enter_context(open_handover(job.max_lag)))

        yield again


def trained(job, *batches):
    """A new trainer, after it has trained on the batches and stored what it meant to."""
    trainer = trainer_of(job)
    for batch in batches:
        trainer.train(batch)
    trainer.writer.wait()
    return trainer


def trainer_of(job):
    return TrainerRank(job, WorkerInfo())


def changed(job, **compute):
    return replace(job, setup=replace(job.setup, compute=replace(job.setup.compute, **compute)))


def gradient(job, groups):
    learner = trainer_of(job).learner
    learner.accumulate(groups)
    return torch.cat([weight.grad.flatten() for weight in learner.model.parameters()])


def log_probs(model, member, temperature=0.6):
    """From a plain forward pass over this sample alone."""
    ids = torch.tensor([[*member.prompt_ids, *member.ids]])
    logits = model.logits(model(ids, torch.arange(ids.size(1))[None]))[0, len(member.prompt_ids) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(member.ids)), member.ids]


def group_of(samples, rewards, number=0):
    return [
        Trajectory(
            number,
            at,
            each.ids,
            each.logprobs,
            [each.version] * len(each.ids),
            "length",
            reward,
            "p",
            PROMPT,
            "",
            each.nucleus,
        )
        for at, (each, reward) in enumerate(zip(samples, rewards, strict=True))
    ]


def sampled(job, rewards=(1.0, 0.0), version=0, number=0):
    seeds = tuple(range(100 * number + 1, 100 * number + 1 + len(rewards)))
    return group_of(SamplerRank(job, WorkerInfo()).sample(version, [Request(PROMPT, seeds)])[0], rewards, number)


def cut(member, tokens):
    names = ("ids", "logprobs", "versions", "nucleus")
    return replace(member, **{name: getattr(member, name)[:tokens] for name in names})


def store_batch(job, batch, *groups):
    folder, members = BatchFolder.training(job.setup.folder, batch), [each for group in groups for each in group]
    folder.write_trajectories(members)
    folder.write_scores([TrajectoryScore(each.group_id, each.sample, each.reward, "") for each in members])
    return folder


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.6, 1.0), (0.6, 0.9), (1.7, 0.3)])
def test_without_lag_the_ratio_is_one_at_any_temperature_and_top_p(job, temperature, top_p):
    job = replace(job, sampling=Sampling(6, temperature, (), top_p))
    group = store_batch(job, 0, sampled(job)).scored_groups()[0]
    assert (min(group[0].nucleus) < -0.01) == (top_p < 1)
    figures = trainer_of(job).learner.update([group])
    assert (figures["ratio"], figures["clipped"]) == (pytest.approx(1, abs=1e-5), 0)


def test_with_lag_the_ratio_comes_from_the_stored_log_probabilities(job):
    store_batch(job, 0, sampled(job))
    good, bad = lagged = sampled(job, number=1)
    # No weights would give these values again, so a trainer that recomputed them would find other ratios.
    lagged = [replace(good, logprobs=[each - 3 for each in good.logprobs]), bad]
    folder, trainer = store_batch(job, 1, lagged), trainer_of(job)
    trainer.train(0)
    with torch.no_grad():
        now = torch.stack([log_probs(trainer.learner.model, each) for each in lagged])
    ratio = (now - torch.tensor([each.logprobs for each in lagged])).exp().clamp(max=2)
    trainer.train(1)
    trainer.writer.wait()
    update = folder.update()
    assert update.loss == pytest.approx(-(ratio * now * torch.tensor([[0.5], [-0.5]])).mean().item(), abs=1e-4)
    assert update.figures["ratio"] == pytest.approx(ratio.mean().item(), abs=1e-4)
    assert 0 < update.figures["clipped"] == (ratio == 2).sum().item() / 12 < 1
    assert update.figures["lag"] == 1
    assert update.weights_before == job.setup.folder.checkpoint(1).files["model.safetensors"]


@pytest.mark.parametrize(
    "compute",
    [
        {},
        {"micro_rows": 1},
        {"micro_rows": 3},
        {"activation_checkpointing": True},
        pytest.param({"compile": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@torch.compiler.set_stance(force_backend="aot_eager")
def test_the_gradient_is_that_of_each_sample_alone_however_they_are_batched(job, compute, monkeypatch):
    monkeypatch.setattr("tokenloom.tasks.rl.loss.chunk_tokens", lambda *_: 16)
    monkeypatch.setattr("tokenloom.tasks.rl.workers.should_compile", lambda asked, *_, **__: bool(asked))
    job = replace(job, sampling=Sampling(30, 0.6, ()))
    long, short, other = sampled(job, (1.0, 0.0, 0.5))
    even = sampled(job, (0.2, 0.2), number=1)
    members = [long, cut(short, 2), other, replace(cut(long, 9), reward=0.0), long]
    model = trainer_of(job).learner.model
    loss = sum(-(each.reward - 0.5) * log_probs(model, each).sum() for each in members) / (30 + 2 + 30 + 9 + 30 + 60)
    plain = torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(gradient(changed(job, **compute), [members, even]), plain, atol=1e-5, rtol=1e-3)


def test_a_split_that_the_tokenizer_would_not_make_is_trained_as_sampled(job):
    vocabulary = read_prompter(job.setup.start).vocabulary
    letters = [vocabulary.entries[letter] for letter in "return"]
    assert vocabulary.encode(["return"]).values.tolist() != letters
    good, bad = sampled(job)
    model, spelled = trainer_of(job).learner.model, replace(good, ids=letters, text="return")
    spelled = replace(spelled, logprobs=log_probs(model, spelled).tolist())
    folder = store_batch(job, 0, [spelled, bad])
    trained(job, 0)
    assert folder.update().trained_tokens == 12
    assert folder.update().loss == pytest.approx(-(sum(spelled.logprobs) - sum(bad.logprobs)) / 24, abs=1e-4)


def test_the_id_that_stops_a_sample_is_trained_even_if_it_is_end_of_text(job):
    good, bad = sampled(job)
    learner = trainer_of(job).learner
    ended = replace(
        cut(good, 1), ids=[read_prompter(job.setup.start).vocabulary.special_tokens.end_of_text], finish="stop"
    )
    ended = replace(ended, logprobs=log_probs(learner.model, ended).tolist())
    learner.update([[ended, replace(bad, reward=0.5), replace(cut(bad, 1), reward=0.0)]])
    assert log_probs(learner.model, ended).item() > ended.logprobs[0] + 0.1


def test_the_kl_term_holds_the_model_near_the_starting_one_also_after_a_restart(job, restarted):
    def distance(kl):
        optimizer = replace(job.setup.optimizer, learning_rate=1e-3)
        held = restarted(job, f"-{kl}", kl=kl)
        held = replace(held, setup=replace(held.setup, optimizer=optimizer))
        for batch in range(12):
            store_batch(held, batch, sampled(held, version=batch))
            trained(held, batch)
        return [BatchFolder.training(held.setup.folder, batch).update().figures["kl"] for batch in range(12)]

    loose, tight = distance(1e-9), distance(100)
    assert loose[0] == tight[0] == 0
    assert 0 < median(tight[6:]) < median(loose[6:]) / 4  # so strong a term overshoots now and then


@pytest.mark.slow
def test_three_ranks_take_the_step_of_one_and_a_killed_rank_is_started_again(job):
    job = changed(job, micro_rows=2, threads=1)
    groups = [sampled(job, number=number) for number in range(2)]  # two passes, so one rank has none
    folders = [store_batch(job, batch, *groups) for batch in range(2)]
    alone = trainer_of(job).learner
    expected = [alone.update(groups) for _ in folders]
    others = set(psutil.Process().children())
    target, inherited = "tokenloom.tasks.rl.workers:TrainerRank", job.handover.descriptors
    with WorkerGroup("trainer", target, job, world_size=3, descriptors=inherited) as trainer:
        trainer.call("train", 0)
        ranks = sorted(set(psutil.Process().children()) - others, key=lambda each: each.pid)
        ranks[1].kill()
        with pytest.raises(WorkerFailed):
            trainer.call("train", 1)
        assert len(ranks) == 3 and not any(map(is_alive, ranks))
        trainer.call("train", 1)
        trainer.call("export", 2, [])
    for folder, figures in zip(folders, expected, strict=True):
        assert folder.update().loss == pytest.approx(figures["loss"], rel=1e-4)
        assert folder.update().figures["grad_norm"] == pytest.approx(figures["grad_norm"], rel=1e-4)
    torch.testing.assert_close(read_decoder(job.setup.folder).state_dict(), alone.model.state_dict(), atol=1e-3, rtol=0)


def test_sampler_ranks_divide_the_requests_and_draw_what_one_would(job):
    requests = [Request((*PROMPT, 30 + number), (number, 9 + number)) for number in range(2)]
    shares = [SamplerRank(job, WorkerInfo(number, 3)).sample(0, requests) for number in range(3)]
    assert list(map(len, shares)) == [0, 1, 1]
    assert [each.ids for share in shares for group in share for each in group] == [
        each.ids for group in SamplerRank(job, WorkerInfo()).sample(0, requests) for each in group
    ]


def test_a_batch_stored_without_the_nucleus_and_the_figures_opens_and_trains(job):
    folder, run = store_batch(job, 0, sampled(job)), job.setup.folder
    key = run.key("batches/batch-00000/trajectories.parquet")
    write_table(run.store, key, read_table(run.store, key).drop_columns("nucleus"))
    trained(job, 0)
    assert folder.update().figures["ratio"] == pytest.approx(1, abs=1e-5)
    old = b'{"format": 1, "reward": 0.5, "admitted_groups": 1, "trained_tokens": 12, "loss": 0.1}'
    run.store.write(run.key("batches/batch-00000/update.json"), old)
    assert (folder.update().loss, folder.update().figures) == (0.1, {})


def test_an_update_favours_the_rewarded_sample_and_is_published_to_the_sampler(job):
    good, bad = group = sampled(job)
    store_batch(job, 0, group)
    trainer = trainer_of(job)
    trainer.train(0)
    trainer.export(1, [])
    model = read_decoder(job.setup.folder)

    def log_prob(member):
        return log_probs(model, member).sum().item()

    assert log_prob(good) > sum(good.logprobs)
    assert log_prob(bad) < sum(bad.logprobs)
    fresh = sampled(job, version=1)[0]
    assert set(fresh.versions) == {1}
    assert log_prob(fresh) == pytest.approx(sum(fresh.logprobs), abs=1e-3)


def test_a_refused_group_is_recorded_and_leaves_the_update_alone(job, restarted):
    group = sampled(job)
    alone = trainer_of(job).learner.update([group])["loss"]
    folder = store_batch(job, 0, group, [replace(each, group_id=1, versions=[9] * 6) for each in group])
    trained(job, 0)
    assert (folder.update().loss, folder.update().admitted_groups) == (pytest.approx(alone), 1)
    verdicts = read_table(job.setup.start.store, job.setup.folder.key("batches/batch-00000/admission.parquet"))
    assert verdicts.to_pydict() == {"group_id": [0, 1], "refusal": [None, "future version"]}
    assert folder.update().refusals == {"future version": 1}
    assert [(each.refusal, [member.advantage for member in each.members]) for each in groups_behind(folder, str)] == [
        (None, [0.5, -0.5]),
        ("future version", [None, None]),
    ]
    without = restarted(job, "-alone")
    store_batch(without, 0, group)
    trained(without, 0)
    assert without.setup.folder.checkpoint(1) == job.setup.folder.checkpoint(1)


def test_a_retry_never_updates_twice(job):
    store_batch(job, 0, sampled(job))
    trained(job, 0)
    before = job.setup.folder.checkpoint(1)
    trained(job, 0)
    assert (job.setup.folder.checkpoint_steps(), job.setup.folder.checkpoint(1)) == ([1], before)


def test_batches_without_advantage_keep_the_weights_and_then_stop_the_run(job):
    trainer, folder = trainer_of(job), job.setup.folder
    for batch in range(3):
        store_batch(job, batch, sampled(job, (0.0, 0.0), max(0, batch - 1)))
        if batch < 2:
            trainer.train(batch)
    with pytest.raises(TokenloomError, match=r"2 batches in a row with nothing to learn.*rl.batches=2"):
        trainer.train(2)
    trainer.export(2, [])
    kept = parse_weights(folder.read_checkpoint(2, "model.safetensors"))
    torch.testing.assert_close(kept, read_decoder(job.setup.start).state_dict(), atol=0, rtol=0)


def run_batches(job, batches):
    """Goes on as the flow does, with each rollout as late as the graph allows. Returns the trainer."""
    first, trainer = job.setup.folder.steps_taken(), trainer_of(job)
    trainer.catch_up(first)
    for batch in range(first, batches):
        store_batch(job, batch, sampled(job, version=max(0, batch - job.max_lag), number=batch))
        trainer.train(batch)
    trainer.writer.wait()
    return trainer


@pytest.mark.parametrize(
    ("max_lag", "every", "kept"), [(0, 3, [6, 7]), (2, 3, [3, 6, 7]), (2, 1, [5, 6, 7]), (1, 20, [7])]
)
def test_a_run_stopped_after_any_batch_catches_up_to_an_unbroken_ones_weights(job, restarted, max_lag, every, kept):
    whole = restarted(job, max_lag=max_lag, checkpoint_every=every)
    run_batches(whole, 7).export(7, [])
    for batches in range(1, 8):
        trainer = run_batches(broken := restarted(whole, "-broken"), batches)
    trainer.export(7, [])
    assert broken.setup.folder.model() == whole.setup.folder.model()
    assert broken.setup.folder.checkpoint_steps() == whole.setup.folder.checkpoint_steps() == kept
    updates = [[BatchFolder.training(each.setup.folder, k).update() for k in range(7)] for each in (whole, broken)]
    assert updates[0] == updates[1] and len({each.weights_before for each in updates[0]}) == 7


def test_the_sampler_gets_a_version_in_its_own_precision_and_not_from_the_store(job):
    job = changed(replace(job, checkpoint_every=20), precision="bf16")
    trainer = run_batches(job, 3)
    assert job.setup.folder.checkpoint_steps() == []
    assert [bool(job.handover.path_of(version)) for version in range(5)] == [False, False, True, True, False]
    handed = safetensors.torch.load_file(job.handover.path_of(3))
    assert torch.equal(handed["model.norm.weight"], trainer.learner.model.norm.weight.bfloat16())
    assert set(sampled(job, version=3)[0].versions) == {3}


def test_a_damaged_checkpoint_is_named_and_once_deleted_is_made_again(job, restarted):
    run_batches(job, 3)
    folder = job.setup.folder
    whole, key = folder.checkpoint(3), folder.checkpoint_key(3, "optimizer.safetensors")
    folder.store.write(key, folder.store.read(key)[:-1] + bytes([folder.store.read(key)[-1] ^ 1]))
    with pytest.raises(TokenloomError, match=r"optimizer.safetensors does not match.*Delete (\S+) and run") as refused:
        trainer_of(restarted(job))
    shutil.rmtree(str(refused.value).partition("Delete ")[2].split()[0])
    run_batches(restarted(job), 3)
    assert folder.checkpoint(3) == whole
