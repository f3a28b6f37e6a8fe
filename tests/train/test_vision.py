"""The vision stages, against `transformers` and on pictures whose colour is asked for."""

import random
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import try_to_load_from_cache
from manual import examples
from pictures import COLOURS, patch, tiny_encoder
from PIL import Image
from support import project, write_jsonl
from transformers import AutoProcessor, LlavaForConditionalGeneration

from tokenloom import RecipeError
from tokenloom.errors import ChangedError
from tokenloom.storage.runs import train_folder
from tokenloom.tasks.evaluate.generate import generate_text
from tokenloom.tasks.model.sources import read_vision_config
from tokenloom.tasks.model.vision import read_vision_decoder
from tokenloom.tasks.stages.checks import preflight
from tokenloom.tasks.stages.registry import stage_of
from tokenloom.tasks.train.config import Topology
from tokenloom.tasks.train.launch import TrainerGroup
from tokenloom.tasks.train.loop import train
from tokenloom.tasks.train.prepare import pack_conversations, settings_of, sft_job

DINOV2 = "facebook/dinov2-small"


def colours(folder, name, count):
    draw = random.Random(name)
    found = [(f"{name}-{number}.png", draw.choice(list(COLOURS))) for number in range(count)]
    for file, colour in found:
        patch(colour, draw).save(folder / file)
    return found


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    tiny_encoder(folder / "encoder")
    write_jsonl(folder / "captions.jsonl", [{"image": file, "caption": c} for file, c in colours(folder, "c", 40)])
    asked = colours(folder, "q", 200)
    records = [{"image": file, "prompt": "?", "completion": colour} for file, colour in asked[:-20]]
    pairs = zip(asked[-20::2], asked[-19::2], strict=True)
    records += [{"images": [a, b], "prompt": "<image>,<image>", "completion": c} for (a, _), (b, c) in pairs]
    write_jsonl(folder / "questions.jsonl", [*records, *[{"prompt": "Hi", "completion": "Hello"}] * 9])
    write_jsonl(folder / "two.jsonl", records[-1:])
    return folder


@pytest.fixture(scope="module")
def seeing(named, pictures):
    def recipe(name, *more):
        both = ("batch_rows=8", "threads=1", "precision=fp32", "holdout=0.1", "learning_rate=5e-3")
        settings = [f"{stage}.{each}" for stage in ("vlm", "vlm_sft") for each in both]
        settings += [f"vlm.dataset.files={pictures}/captions.jsonl", f"vlm.encoder={pictures}/encoder"]
        settings += ["vlm.from=tiny/pretrain", f"vlm_sft.dataset.files={pictures}/questions.jsonl"]
        return named(name, "pretrain=null", "mixture=null", *settings, *more)

    return recipe


def trained(recipe, stage):
    preflight(recipe, [stage])
    stage_of(recipe, stage).bind()
    pack_conversations(recipe, stage)
    return list(train(sft_job(recipe, stage)))


@pytest.fixture(scope="module")
def learned(seeing):
    recipe = seeing("sees", "vlm.epochs=3", "vlm_sft.epochs=16")
    trained(recipe, "vlm")
    trained(recipe, "vlm_sft")
    return recipe


def weights(recipe, stage):
    return safetensors.torch.load_file(f"{train_folder(recipe, stage).location}/model/model.safetensors")


def changed(before, after):
    return {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.slow
def test_vlm_trains_only_the_projector_and_vlm_sft_the_decoder_too(learned, home, pictures):
    text, encoder = (
        weights(project(home), "pretrain"),
        safetensors.torch.load_file(pictures / "encoder/model.safetensors"),
    )
    start = {f"language_model.{name}": each for name, each in text.items()}
    start |= {f"vision_tower.{name}": each for name, each in encoder.items() if name.startswith("vision_model.")}
    assert not changed(start, weights(learned, "vlm"))
    assert changed(weights(learned, "vlm"), weights(learned, "vlm_sft")) == {"language_model", "multi_modal_projector"}
    for stage in ("vlm", "vlm_sft"):
        before, after = (each.values["answers"] for each in train_folder(learned, stage).model().standing.held_out)
        assert after < before


@pytest.mark.slow
def test_new_pictures_are_answered_far_above_chance_and_shuffled_ones_are_not(learned, tmp_path):
    asked = colours(tmp_path, "new", 40)
    said = [generate_text(learned, "?", None, 8, 0, 0, [str(tmp_path / file)]) for file, _ in asked]
    right = np.array([colour for _, colour in asked])
    assert (said == right).mean() >= 0.9
    assert (np.roll(said, 1) == right).mean() <= 0.45  # each question with its neighbour's picture


def test_every_image_has_its_positions_and_none_is_supervised(learned):
    job = sft_job(learned, "vlm_sft")
    batches, vision_config = (
        [job.loader.batch(step) for step in range(job.loader.steps // 16)],
        job.setup.vision.vision_config,
    )
    for batch in batches:
        assert ((batch.ids == vision_config.image_id).sum(1) == [4 * len(row) for row in batch.images]).all()
        assert not batch.supervised[batch.ids[:, 1:] == vision_config.image_id].any()
    assert sum(len(row) for batch in batches for row in batch.images) > 150


@pytest.mark.parametrize("kind", ["siglip", "clip", "vit", "dinov2", DINOV2])
@pytest.mark.slow
def test_the_export_is_a_llava_model_that_gives_our_ids_pixels_and_logits(seeing, pictures, tmp_path, kind):
    if kind == DINOV2 and not isinstance(try_to_load_from_cache(DINOV2, "model.safetensors"), str):
        pytest.skip(f"needs the model: hf download {DINOV2}")
    encoder = DINOV2 if kind == DINOV2 else tiny_encoder(tmp_path, kind)
    settings = [f"encoder={encoder}", "from=tiny/pretrain", f"dataset.files={pictures}/two.jsonl", "holdout=0"]
    settings += [f"image_size={28 if kind == DINOV2 else 16}", "train_encoder=true"]
    trained(recipe := seeing(tmp_path.name, "vlm=null", *(f"vlm_sft.{each}" for each in settings)), "vlm_sft")
    folder, batch = train_folder(recipe, "vlm_sft"), sft_job(recipe, "vlm_sft").loader.batch(0)

    theirs, report = LlavaForConditionalGeneration.from_pretrained(f"{folder.location}/model", output_loading_info=True)
    assert not any(report.values())
    ((_, example),) = examples("python", "tuning.md")
    exec(example, shown := {"folder": f"{folder.location}/model"})
    assert shown["model"].config == theirs.config
    first, second = ({"type": "image", "image": Image.open(pictures / f"q-{number}.png")} for number in (198, 199))
    turns = [
        {"role": "user", "content": [first, {"type": "text", "text": ","}, second]},
        {"role": "assistant", "content": [{"type": "text", "text": colours(tmp_path, "q", 200)[-1][1]}]},
    ]
    processor = AutoProcessor.from_pretrained(f"{folder.location}/model")
    inputs = processor.apply_chat_template(turns, tokenize=True, return_dict=True, return_tensors="pt")
    assert inputs["input_ids"].tolist() == batch.ids.tolist()
    apart = processor(text=processor.apply_chat_template(turns), images=[first["image"], second["image"]])
    assert apart["input_ids"] == batch.ids.tolist()

    ours = read_vision_decoder(folder, read_vision_config(folder))
    ids, seen = ours.embed_images(inputs["input_ids"], torch.tensor(list(b"".join(batch.images[0])), dtype=torch.uint8))
    logits = ours.logits(ours(ids, torch.arange(ids.size(1))[None], image_embeds=seen))
    torch.testing.assert_close(logits, theirs(**inputs).logits, atol=1e-4, rtol=0)


SHORT = ("vlm=null", "vlm_sft.from=sees/vlm", "vlm_sft.epochs=1", "vlm_sft.train_encoder=true", "vlm_sft.micro_rows=1")


@pytest.fixture(scope="module")
def unbroken(seeing, learned):
    recipe = seeing("unbroken", *SHORT, "vlm_sft.keep_every=5")
    return recipe, trained(recipe, "vlm_sft")


@pytest.mark.slow
def test_a_run_that_trains_the_encoder_resumes_to_the_same_weights(seeing, learned, unbroken):
    (whole, _), resumed = unbroken, seeing("resumed", *SHORT)
    shutil.copytree(
        *(f"{train_folder(each, 'vlm_sft').location}/checkpoints/step-00000005" for each in (whole, resumed))
    )
    assert trained(resumed, "vlm_sft")[0].step == 6
    assert train_folder(resumed, "vlm_sft").model() == train_folder(whole, "vlm_sft").model()
    assert "vision_tower" in changed(weights(learned, "vlm"), weights(whole, "vlm_sft"))


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.slow
def test_two_ranks_agree_with_one_though_one_may_get_no_image(seeing, unbroken, parallel):
    recipe = seeing(f"sees-{parallel}", *SHORT, "vlm_sft.ranks=2", f"vlm_sft.parallel={parallel}")
    pack_conversations(recipe, "vlm_sft")
    with TrainerGroup(settings_of(Topology, recipe.vlm_sft)) as ranks:
        found = list(ranks.stream(sft_job(recipe, "vlm_sft")))
    ours, alone = ([each.values["loss"] for each in metrics[1:]] for metrics in (found, unbroken[1]))
    assert ours == pytest.approx(alone, rel=1e-3)
    assert weights(recipe, "vlm_sft").keys() == weights(unbroken[0], "vlm_sft").keys()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("vlm.image_size=32", "vlm.encoder: it cannot take images of 32 pixels a side. Set `image_size` to 16"),
        ("vlm.seq_len=4", "An image takes 4 tokens, which leaves no room"),
        ("vlm.encoder={home}/store/runs/tiny/pretrain/model", "vlm.encoder: its model_type is qwen3"),
        ("vlm.encoder=/absent", "vlm.encoder: /absent is not a folder"),
        ("vlm_sft.encoder=org/name", "has `vlm_sft.encoder`, but refused/vlm brings its own"),
        ("sft={{from: sees/vlm, dataset: {{files: a.jsonl}}}}", "trains on text alone, from the vision model sees/vlm"),
    ],
)
def test_what_cannot_work_is_refused_before_training(seeing, home, setting, message):
    with pytest.raises(RecipeError, match=message):
        preflight(seeing("refused", setting.format(home=home)), ["vlm", "vlm_sft"])


def test_another_encoder_is_refused_under_the_same_name(seeing, learned, tmp_path):
    with pytest.raises(ChangedError, match=r"vlm.encoder: .* is not what this stage was made from"):
        stage_of(seeing("sees", "vlm.epochs=3", f"vlm.encoder={tiny_encoder(tmp_path, 'vit')}"), "vlm").check_binding()
