"""The steps, parameters, FLOPs and GPU hours of `plan`, and what it says of figures that it cannot know."""

import re
import shutil

import pytest
from safetensors.numpy import load_file
from staged import write_vision
from support import cli, project, snapshot

from tokenloom import RecipeError
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.model.sources import read_model_config
from tokenloom.tasks.reports.plan import Gpu, plan_lines
from tokenloom.tasks.stages.memory import memory_estimates

GPU = Gpu.assumed(None, None, "40%", None)


def planned(recipe):
    """Returns the plan on one line, and by stage the parameters, steps and FLOPs in its table. `?` is None."""
    text = "\n".join(plan_lines(recipe, GPU))
    rows = re.findall(
        r"^  (\w+) +(\S+) +(\S+) +\S+ +(\S+) +\S+$", text.partition("Compute,")[2].partition("total")[0], re.M
    )
    figures = {name: [None if each == "?" else float(each.replace(",", "")) for each in row] for name, *row in rows}
    return " ".join(text.split()), figures


def weights_in(folder):
    return sum(each.size for each in load_file(folder / "model.safetensors").values())


def test_a_branch_of_a_run_that_is_not_stored_yet_is_not_given_an_optimizer_or_a_batch_of_its_own(tmp_path):
    text, _ = planned(project(tmp_path, "pretrain={from: trunk/pretrain, from_step: 5}", "pretrain.batch_rows=null"))
    assert "starting model's optimizer" in text and "AdamW" not in text and "that of the checkpoint" in text


def test_the_bundled_recipe_is_planned_without_network_store_or_torch(tmp_path):
    output = cli("plan", "nanocoder-instruct", "--mfu", "50%", cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert not re.search(r"\| +torch$", output, re.MULTILINE) and not list(tmp_path.iterdir())
    per_token = 6 * (12 * 768 * (4 * 768 + 3 * 2560) + 32768 * 768) + 6 * 12 * 768 * 2048
    step, speed, text = 256 * 2048 * per_token, 989e12 * 0.5, " ".join(output.split())
    assert "57,221 steps of 524,288 tokens" in text and "AdamW, at a peak learning rate of 0.00033" in text
    assert "Muon, at a peak learning rate of 0.0014 (embeddings 20 times that)" in text
    assert "one H100 with a dense bf16 peak of 989 TFLOP/s, at 50% MFU" in text
    assert (
        f"pretrain 149,442,816 57,221 {step / speed:.3g} {57_221 * step:.2e} {57_221 * step / speed / 3600:.3g} "
        in text
    )
    assert f"sft 149,442,816 ? {step / 4 / speed:.3g} ? ? " in text and "known once its data is tokenized" in text
    batch = 32 * 14 * 768 * (per_token - 6 * 12 * 768 * (2048 - 768)) * 5 / 3
    assert f"rl 149,442,816 500 {batch / speed:.3g} {500 * batch:.2e}" in text
    assert re.search(r"total \S+ \+ \? \S+ \+ \?", text)


def test_steps_and_parameters_are_those_of_the_real_run_and_the_total_is_their_sum(trained):
    before, folder = snapshot(trained), train_folder(recipe := project(trained), "sft")
    (text, figures), steps = planned(recipe), folder.model().standing.step
    flops = steps * recipe.sft.batch_rows * 48 * read_model_config(folder).flops_per_token(48)
    assert figures["sft"] == [weights_in(trained / "store/runs/tiny/sft/model"), steps, pytest.approx(flops, 0.01)]
    total = float(re.search(r"total (\S+e\+\d+) [\d.]", text)[1])
    assert total == pytest.approx(sum(row[2] for row in figures.values()), 0.01) and snapshot(trained) == before


def test_rows_that_were_packed_under_other_settings_are_not_trusted(trained):
    assert planned(project(trained, "sft.holdout=0.5"))[1]["sft"][1] is None


@pytest.mark.parametrize(
    "start", ["pretrain.from=tiny/sft", "model.load={}/store/runs/tiny/sft/model", "model.width=32"]
)
def test_pretraining_from_another_run_a_loaded_model_or_a_loaded_tokenizer_has_its_size(trained, start):
    model = trained / "store/runs/tiny/pretrain/model"
    recipe = project(trained, "name=next", f"mixture.tokenizer.load={model}", start.format(trained))
    parameters, steps, flops = planned(recipe)[1]["pretrain"]
    assert flops and parameters == weights_in(model)
    assert steps == train_folder(project(trained), "pretrain").model().standing.step


def test_a_hub_model_is_sized_from_the_cache_and_is_unknown_without_it(trained, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    text, figures = planned(recipe := project(trained, "name=next", "model.load=some/model"))
    assert {(row[0], row[2]) for row in figures.values()} == {(None, None)} and "some/model is not on this" in text
    model = shutil.copytree(trained / "store/runs/tiny/pretrain/model", tmp_path / "models--some--model/snapshots/abc")
    (model.parents[1] / "refs").mkdir()
    (model.parents[1] / "refs/main").write_text("abc")
    assert {row[0] for row in planned(recipe)[1].values()} == {weights_in(model)}


def test_what_is_not_at_hand_is_named_and_never_guessed(tmp_path):
    text, figures = planned(project(tmp_path, "mixture.tokenizer.load=some/tokenizer"))
    assert figures["pretrain"][1] == 21 and "The embeddings are left out" in text
    text, figures = planned(project(tmp_path, "pretrain.from=other/pretrain"))
    assert figures["pretrain"] == [None, 21, None] and "no model in runs/other/pretrain yet" in text
    text, figures = planned(project(tmp_path, "mixture.total_tokens=all"))
    assert figures["pretrain"][1:] == [None, None] and "Steps of 384 tokens" in text


def test_a_store_that_cannot_be_reached_is_planned_as_an_empty_one(tmp_path, proxy, bucket):
    proxy.fault = lambda method, path: "cut"
    text, figures = planned(project(tmp_path, f"store={bucket}"))
    assert all(figures["pretrain"]) and "this plan is for an empty store" in text


@pytest.mark.slow
def test_an_encoder_that_learns_is_planned_with_its_gradients_and_activations(trained, tmp_path):
    home = shutil.copytree(trained, tmp_path / "home")
    write_vision(home)
    captions = f"{{files: {home}/data/captions.jsonl}}"
    settings = f"vlm={{encoder: {home}/encoder, dataset: {captions}}}", f"vlm_sft.dataset={captions}"
    recipes = (project(home, *settings, f"vlm_sft.train_encoder={learns}") for learns in ("false", "true"))
    frozen, learning = (memory_estimates(each, "vlm_sft", GPU.machine)["vlm_sft"].parts for each in recipes)
    assert frozen["gradients"] < learning["gradients"] and frozen["activations"] < learning["activations"]


def test_a_known_gpu_is_found_in_any_case():
    assert Gpu.assumed("a100", None, "35%", None) == Gpu("A100", 312, 0.35, 80)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((None, None, "40", None), "0.4 or 40%"),
        ((None, None, "x", None), "--mfu"),
        ((None, 0, "1", None), "--gpu-tflops"),
        ((None, None, "1", -1), "--gpu-memory"),
        (("T4", None, "1", None), "A100"),
    ],
)
def test_an_impossible_assumption_is_refused(options, message):
    with pytest.raises(RecipeError, match=message):
        Gpu.assumed(*options)
