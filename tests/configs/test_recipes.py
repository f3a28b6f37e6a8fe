from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import RECIPE

import tokenloom
from tokenloom import RecipeError, load_recipe
from tokenloom.configs.quotas import token_quotas
from tokenloom.configs.settings import changed_settings, stage_settings
from tokenloom.tasks.train.start import StageModel


@pytest.fixture
def path(tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return tmp_path / "recipe.yaml"


def test_the_two_real_recipes_share_one_30b_mixture():
    nano, mini = load_recipe("nanocoder"), load_recipe("minicoder")
    assert nano.mixture == mini.mixture
    assert nano.mixture_name == mini.mixture_name == "code-web-30b"
    assert nano.mixture.quotas == {"stack_v3": 22_500_000_000, "fineweb_edu": 7_500_000_000}
    assert [round(StageModel(each, "pretrain").config.parameters / 1e6) for each in (nano, mini)] == [149, 548]


@pytest.mark.parametrize("name", ["nanocoder", "minicoder"])
def test_an_instruct_recipe_goes_on_from_what_its_base_recipe_stored(name):
    base, instruct = load_recipe(name), load_recipe(f"{name}-instruct")
    assert base.stages == ("mixture", "pretrain", "evaluate")
    assert instruct.stages == ("mixture", "pretrain", "sft", "rl", "evaluate")
    assert (instruct.name, instruct.mixture_name) == (base.name, base.mixture_name)
    assert [changed_settings(instruct, stage, stage_settings(base, stage)) for stage in base.stages] == [[]] * 3
    assert list(instruct.evaluate.sets) == ["humaneval", "mbpp", "humaneval_plus", "mbpp_plus"]
    assert instruct.sft.decontaminate and instruct.rl.decontaminate and instruct.rl.check_references


@pytest.mark.parametrize("name", ["nanocoder", "minicoder"])
def test_a_python_recipe_differs_from_the_instruct_recipe_only_in_its_data_and_grouped_heads(name):
    python, instruct = load_recipe(f"{name}-python"), load_recipe(f"{name}-instruct")
    assert (python.name, python.mixture_name) == (f"{name}-python", "python-30b")
    assert python.mixture.quotas == {"fineweb_edu": 4.2e9, "python": 14.1e9, "exercises": 11.7e9}
    assert all(getattr(python, key) == getattr(instruct, key) for key in ("pretrain", "rl", "evaluate"))
    grouped, full = (StageModel(each, "pretrain").config for each in (python, instruct))
    assert grouped.flops_per_token(2048) == pytest.approx(full.flops_per_token(2048), rel=0.01)
    assert grouped.kv_heads <= full.kv_heads / 3
    assert python.sft.filled(dataset=instruct.sft.dataset) == instruct.sft and python.mixture.decontaminate


def test_the_public_constants_describe_the_30b_mixture():
    assert tokenloom.TOTAL_TOKENS == 30_000_000_000
    assert tokenloom.SOURCE_KEYS == ("stack_v3", "fineweb_edu")
    assert tokenloom.TARGET_SHARES == {"stack_v3": 0.75, "fineweb_edu": 0.25}
    assert tokenloom.TARGET_SOURCE_TOKENS == {"stack_v3": 22_500_000_000, "fineweb_edu": 7_500_000_000}
    assert tokenloom.SOURCES["stack_v3"] == {"hub": "HuggingFaceCode/stack-v3-train"}
    assert tokenloom.SOURCES["fineweb_edu"] == {"hub": "HuggingFaceFW/fineweb-edu", "config": "sample-100BT"}
    assert all(getattr(tokenloom, name) for name in tokenloom.__all__)


def test_leftover_tokens_go_to_the_largest_remainders():
    assert token_quotas({"a": 0.75, "b": 0.25}, 1001) == {"a": 751, "b": 250}
    assert token_quotas({"a": 0.5, "b": 0.5}, 3) == {"a": 2, "b": 1}
    assert token_quotas({"a": 0.29, "b": 0.71}, 100) == {"a": 29, "b": 71}  # 0.29 * 100 is 28.999... in floats


@given(st.lists(st.integers(1, 999), min_size=1, max_size=6, unique=True), st.integers(1, 10**13))
def test_quotas_sum_to_the_total_and_miss_their_share_by_under_a_token(cuts, total):
    edges = [0, *sorted(cuts), 1000]
    shares = {str(at): Decimal(edges[at + 1] - edges[at]) / 1000 for at in range(len(cuts) + 1)}
    quotas = token_quotas(shares, total)
    assert sum(quotas.values()) == total
    assert all(abs(quotas[name] - shares[name] * total) < 1 for name in shares)


@pytest.mark.parametrize("typed", ["30B", "30b", "3e10", "3.0e+10", "30_000_000_000", "30,000,000,000", "30000M"])
def test_counts_read_as_people_type_them(typed):
    assert load_recipe("nanocoder", [f"mixture.total_tokens={typed}"]).mixture.total_tokens == 30_000_000_000


def test_shares_and_rates_read_as_people_type_them(path):
    recipe = load_recipe(path, ["mixture.sources.code.share=75%", "pretrain.learning_rate=1e-4", "name=1.10"])
    assert stage_settings(recipe, "mixture") == stage_settings(load_recipe(path), "mixture")
    assert (recipe.pretrain.learning_rate, recipe.name) == (0.0001, "1.10")


@pytest.mark.parametrize("typed", ["007", "1.10", "2026_01", "1e5", "2026-01-05"])
def test_names_and_paths_that_look_like_numbers_stay_as_typed(path, typed):
    sets = f"{typed}: {{files: [{typed}], columns: {{prompt: {typed}}}}}, b: {{hub: a/b, revision: {typed}}}"
    path.write_text(RECIPE.replace("tiny", typed) + f"sft: {{dataset: {{mix: {{{sets}}}}}}}")
    recipe = load_recipe(path, [f"sft.dataset.mix.b.config={typed}"])
    own, hub = recipe.sft.dataset.mix[typed], recipe.sft.dataset.mix["b"]
    assert (recipe.name, own.columns["prompt"], hub.revision, hub.config) == (typed,) * 4
    assert own.files == (str(path.parent / typed),)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_like_the_clean_one(path, encoding):
    clean = load_recipe(path)
    path.write_bytes(f"# größe{RECIPE}".replace("\n", "\r\n").encode(encoding))
    assert load_recipe(path) == clean


def test_paths_start_at_the_folder_of_the_recipe_that_gives_them(path, tmp_path, monkeypatch):
    (tmp_path / "child").mkdir()
    (tmp_path / "cwd").mkdir()
    (tmp_path / "child/r.yaml").write_text("extends: ../recipe.yaml\nstore: out\nmodel: {layers: 5}")
    monkeypatch.chdir(tmp_path / "cwd")
    recipe = load_recipe("../child/r.yaml", ["mixture.sources.web.dataset.files=*.jsonl"])
    assert recipe.store == str(tmp_path / "child/out")
    assert recipe.mixture.sources["code"].dataset.files == (str(tmp_path / "code.parquet"),)
    assert recipe.mixture.sources["web"].dataset.files == (str(tmp_path / "cwd/*.jsonl"),)
    assert (recipe.model.layers, recipe.model.width) == (5, 32)
    assert load_recipe("quickstart").store == str(tmp_path / "cwd/tokenloom-store")


def test_naming_another_origin_replaces_the_inherited_one():
    overrides = ["mixture.sources.fineweb_edu.dataset.files=/data/*.parquet", "mixture.tokenizer.load=org/model"]
    mixture = load_recipe("nanocoder", overrides).mixture
    assert mixture.sources["fineweb_edu"].dataset.model_dump(exclude_defaults=True) == {"files": ("/data/*.parquet",)}
    assert (mixture.tokenizer.train, mixture.tokenizer.load) == (None, "org/model")


def test_each_stage_starts_from_the_one_before_that_the_recipe_has():
    assert load_recipe("quickstart").start_of("rl") == ("quickstart", "sft")
    assert load_recipe("quickstart", ["sft=null"]).start_of("rl") == ("quickstart", "pretrain")
    assert load_recipe("quickstart", ["rl.from=other/sft"]).start_of("rl") == ("other", "sft")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("mixture.seq_length=8", "mixture.seq_length is not a recipe key. Did you mean `seq_len`?"),
        ("mixture.sources.web.dataset.file=x", "Did you mean `files`?"),
        ("pretrian.batch_rows=1", "Did you mean `pretrain`?"),
        ("mixture.sources.web.share=0.2", "sum to 0.95, not 1 (code 0.75, web 0.2)"),
        ("mixture.total_tokens=1,5", "should be a whole number"),
        ("mixture.total_tokens=1.5", "mixture.total_tokens is 1.5"),
        ("mixture.total_tokens=1", "leaves web no token"),
        ("mixture.total_tokens=1B", "has over 100,000 shards"),
        ("mixture.sources.web.share=null", "sum to 0.75, not 1 (code 0.75, web 0)"),
        ("mixture.phases=[{tokens: 7}]", "but its `phases` have 7 tokens"),
        ("mixture={total_tokens: all, phases: [{tokens: 7}]}", "has `total_tokens: all`, but"),
        ("mixture={total_tokens: null, phases: [{tokens: 0}]}", "yaml: mixture.phases.0.tokens is 0"),
        ("mixture={total_tokens: null, phases: [{tokens: 9, share: 1}]}", "Did you mean `shares`?"),
        (
            "mixture={total_tokens: null, phases: [{tokens: 9, shares: {wbe: 1}}]}",
            "no source wbe for its share in phase 1",
        ),
        (
            "mixture={total_tokens: null, phases: [{tokens: 9}, {tokens: 9, shares: {web: 60%}}]}",
            "in phase 2 that sum to 0.6",
        ),
        ("mixture={total_tokens: null, phases: [{tokens: 9, shares: {code: 1}}]}", "leaves web no token"),
        ("pretrain.batch_rows=true", "should be a number"),
        ("pretrain.learning_rate=.nan", "pretrain.learning_rate is nan"),
        ("mixture.sources.web.fim_rate=0.5", "needs `kind: repository`"),
        ("model.heads=3", "multiple of twice `heads`"),
        ("name=../up", "start with a letter or digit"),
        ("mixture=null", "no `mixture` to train on"),
        ("pretrain.from=tiny/sft", "which is not before it"),
        ("mixture.holdout=", "has no value"),
        ("pretrian=null", "Did you mean `pretrain`?"),
        ("mixture.sources.wbe=null", "there is none to remove. Did you mean `web`?"),
        ("mixture.sources.web.filters.max_repository_tokens=9", "needs `kind: repository`"),
        ("mixture.sources.web.filters.function=keep", "FILE.py:function"),
        ("seed", "Write it as --set dotted.key=value"),
    ],
)
def test_a_mistake_is_named_with_its_remedy(path, override, message):
    with pytest.raises(RecipeError) as raised:
        load_recipe(path, [override])
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"name: a\nname: b\n", "line 2: found duplicate key"),
        (b"name: a\nmodel:\n\tlayers: 2\n", "line 3"),
        (b"extends: recipe.yaml\n", "extends itself"),
        (b"extends: nanocodr\n", "Did you mean `nanocoder`?"),
        (b"", "is not a recipe"),
        (b"name: caf\xe9\n", "Save it as UTF-8"),
        (b"#" * 1_000_001, "too large for a recipe"),
        (b"name: a\npretrain:\n", "Write `pretrain: {}` for its defaults"),
        (b"extends: [nanocoder, quickstart]\n", "`extends` should name one recipe"),
        (b"mixture: {total_tokens: 30,000}\n", "Within braces a comma ends a value"),
        (b"pretrain: {batch_rows:8}\n", "Put a space after its colon"),
        ("name:\xa0a\nseed: 1\n".encode(), "no-break spaces"),
        ("name: a\n\xa0\xa0seed: 1\n".encode(), "holds an invisible character"),
        (b"model: &a {layers: *a}\n", "Remove any alias that holds itself"),
        (b"model: " + b"[" * 2000, "30 levels"),
        (b"".join(b"k%d: &k%d [%s]\n" % (n, n, b"*k%d," % (n - 1) * 9 if n else b"") for n in range(12)), "100,000"),
    ],
    ids=range(16),
)
def test_a_broken_file_is_named_with_its_remedy(path, text, message):
    path.write_bytes(text)
    with pytest.raises(RecipeError) as raised:
        load_recipe(path)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    "setting",
    [
        "store=s3://key:hunter2@bucket/x",
        "mixture.sources.web.dataset.files=[a.jsonl, 'https://hunter2@host/a.jsonl']",
        "mixture.sources.web.dataset.files=https://host/a.jsonl?X-Amz-Signature=hunter2",
        "mixture.sources.web.dataset.image_folder=sftp://me:hunter2@host/images",
        "model.load=s3://key:hunter2@bucket/model",
    ],
)
def test_a_secret_in_a_url_is_refused_and_not_repeated(path, setting):
    load_recipe(
        path, ["mixture.sources.web.dataset.files=['sftp://me@host/a.jsonl', 'hf://datasets/a/b@main/c.jsonl']"]
    )
    with pytest.raises(RecipeError, match="credentials in the environment") as raised:
        load_recipe(path, [setting])
    assert "hunter2" not in str(raised.value)


def test_only_settings_that_shape_the_result_are_compared(path):
    stored = {stage: stage_settings(load_recipe(path), stage) for stage in ("mixture", "pretrain")}
    moved = load_recipe(path, ["mixture.workers=7", "store=/x", "pretrain.checkpoint_every=1", "pretrain.device=cuda"])
    assert not any(changed_settings(moved, stage, stored[stage]) for stage in stored)
    reseeded = load_recipe(path, ["seed=1", "model.layers=2"])
    assert changed_settings(reseeded, "mixture", stored["mixture"]) == []
    assert changed_settings(reseeded, "pretrain", stored["pretrain"]) == [
        "seed: stored 0, now 1",
        "model.layers: stored 1, now 2",
    ]


def test_a_key_that_was_not_stored_yet_had_its_default(path):
    stored = stage_settings(load_recipe(path), "mixture")
    del stored["mixture.turn_rows"]
    assert changed_settings(load_recipe(path), "mixture", stored) == []
    changed = load_recipe(path, ["mixture.turn_rows=4"])
    assert changed_settings(changed, "mixture", stored) == ["mixture.turn_rows: stored 1, now 4"]
