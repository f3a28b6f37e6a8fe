"""The steps, parameters, FLOPs and GPU hours of `plan`, and what it says of figures that it cannot know."""

import json
import re
import shutil
from dataclasses import replace

import pytest
from safetensors.numpy import load_file
from staged import write_vision
from support import cli, project, snapshot

from tokenloom import RecipeError
from tokenloom.cli.compute import assumed_gpu, compute_lines
from tokenloom.storage.runs import run_folder
from tokenloom.tasks.model.flops import Gpu, Workload
from tokenloom.tasks.model.memory import TrainingMemory
from tokenloom.tasks.model.sources import read_model_config
from tokenloom.tasks.stages.registry import stage_of, stages_of
from tokenloom.tasks.stages.sizes import as_far_as_known, planned_model


def workloads(recipe):
    return {work.label: work for stage in stages_of(as_far_as_known(recipe)) if (work := stage.workload())}


def weights_in(folder):
    return sum(each.size for each in load_file(folder / "model.safetensors").values())


def test_the_bundled_recipe_is_planned_without_network_store_or_torch(tmp_path):
    output = cli("plan", "nanocoder-instruct", "--mfu", "50%", cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert not re.search(r"\| +torch$", output, re.MULTILINE) and not list(tmp_path.iterdir())
    per_token = 6 * (12 * 768 * (4 * 768 + 3 * 2560) + 32768 * 768) + 6 * 12 * 768 * 2048
    flops, text = 57_221 * 256 * 2048 * per_token, " ".join(output.split())
    assert "57,221 steps of 524,288 tokens Muon, at a peak learning rate of 0.0014 (embeddings 20 times that)" in text
    assert "AdamW, at a peak learning rate of 0.00033" in text
    assert "one H100 with a dense bf16 peak of 989 TFLOP/s, at 50% MFU" in text
    assert f"pretrain 149,442,816 57,221 {flops:.2e} {flops / (989e12 * 0.5 * 3600):.3g} " in text
    assert "sft 149,442,816 ? ? ? " in text and "sft: The steps are known once its data is tokenized." in text
    assert f"sft: A step takes {64 * 2048 * per_token / (989e12 * 0.5):.3g} GPU seconds" in text
    sample = 768 * (per_token - 6 * 12 * 768 * (2048 - 768))
    assert f"rl 149,442,816 500 {500 * 32 * 14 * sample * 5 / 3:.2e}" in text
    assert re.search(r"total \S+ \+ \? \S+ \+ \?", text)


def test_steps_and_parameters_are_those_of_the_real_run(trained):
    before, folder = snapshot(trained), run_folder(project(trained), "sft")
    sft, steps = workloads(project(trained))["sft"], folder.model().standing.step
    assert (sft.steps, sft.parameters) == (steps, weights_in(trained / "store/runs/tiny/sft/model"))
    rows = project(trained).sft.batch_rows
    assert sft.flops == steps * rows * 48 * read_model_config(folder).flops_per_token(48)
    assert snapshot(trained) == before


def test_rows_that_were_packed_under_other_settings_are_not_trusted(trained):
    assert workloads(project(trained, "sft.holdout=0.5"))["sft"].steps is None


@pytest.mark.parametrize(
    "start", ["pretrain.from=tiny/sft", "model.load={}/store/runs/tiny/sft/model", "model.width=32"]
)
def test_pretraining_from_another_run_a_loaded_model_or_a_loaded_tokenizer_has_its_size(trained, start):
    model = trained / "store/runs/tiny/pretrain/model"
    recipe = project(trained, "name=next", f"mixture.tokenizer.load={model}", start.format(trained))
    work = workloads(recipe)["pretrain"]
    assert (work.steps, work.parameters) == (
        run_folder(project(trained), "pretrain").model().standing.step,
        weights_in(model),
    )
    assert work.flops and not work.notes


def test_a_hub_model_is_sized_from_the_cache_and_is_unknown_without_it(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    recipe = project(trained, "name=next", "model.load=some/model")
    for work in workloads(recipe).values():
        assert work.parameters is work.flops is None and "some/model is not on this machine" in work.notes[-1]
    model = shutil.copytree(trained / "store/runs/tiny/pretrain/model", tmp_path / "models--some--model/snapshots/abc")
    (model.parents[1] / "refs").mkdir()
    (model.parents[1] / "refs/main").write_text("abc")
    assert {work.parameters for work in workloads(recipe).values()} == {weights_in(model)}


def test_what_is_not_at_hand_is_named_and_never_guessed(tmp_path, monkeypatch):
    work = workloads(project(tmp_path, "mixture.tokenizer.load=some/tokenizer"))["pretrain"]
    assert work.steps == 21 and "The embeddings are left out" in work.notes[0]
    work = workloads(project(tmp_path, "pretrain.from=other/pretrain"))["pretrain"]
    assert (work.steps, work.flops) == (21, None) and "no model in runs/other/pretrain yet" in work.notes[0]
    monkeypatch.setattr("tokenloom.tasks.stages.supervised.mixture_rows", lambda recipe: None)
    work = workloads(project(tmp_path))["pretrain"]
    assert work.steps is work.flops is None and work.step_flops
    assert "  Steps of 384 tokens" in stages_of(project(tmp_path))[1].plan()


def test_a_store_that_cannot_be_reached_only_leaves_figures_unknown(tmp_path, proxy, bucket):
    proxy.fault = lambda method, path: "cut"
    assert workloads(project(tmp_path, f"store={bucket}"))["pretrain"].flops
    work = workloads(project(tmp_path, f"store={bucket}", "pretrain.from=other/pretrain"))["pretrain"]
    assert work.flops is None and "the store cannot be read" in work.notes[0]


@pytest.mark.slow
def test_an_encoder_that_learns_is_planned_with_its_layers_activations(trained, tmp_path):
    home = shutil.copytree(trained, tmp_path / "home")
    write_vision(home)
    captions = f"{{files: {home}/data/captions.jsonl}}"
    settings = f"vlm={{encoder: {home}/encoder, dataset: {captions}}}", f"vlm_sft.dataset={captions}"
    encoder = json.loads((home / "encoder/config.json").read_text())["vision_config"]
    for learns in (False, True):
        recipe = project(home, *settings, f"vlm_sft.train_encoder={str(learns).lower()}")
        config = planned_model(recipe, "vlm_sft")
        work = stage_of(recipe, "vlm_sft").with_encoder(TrainingMemory("vlm_sft", config, 48, 1))
        assert work.encoder_shape == (learns * encoder["num_hidden_layers"], learns * encoder["hidden_size"])


def test_a_total_says_whether_it_lacks_a_part():
    known = Workload("a", 5, 10, step_flops=1.8e15)

    def total(*others):
        lines = "\n".join(compute_lines([known, *others], assumed_gpu(None, 100, "0.5")))
        return " ".join(re.search(r"total(.*)", lines)[1].split())

    assert total() == "1.80e+16 0.1"
    assert total(known) == "3.60e+16 0.2"
    assert total(replace(known, steps=None)) == "1.80e+16 + ? 0.1 + ?"
    assert assumed_gpu("a100", None, "35%") == Gpu("A100", 312, 0.35)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((None, None, "40"), "0.4 or 40%"),
        ((None, None, "x"), "--mfu"),
        ((None, 0, "1"), "peak"),
        (("T4", None, "1"), "A100"),
    ],
)
def test_an_impossible_assumption_is_refused(options, message):
    with pytest.raises(RecipeError, match=message):
        assumed_gpu(*options)
