"""Samples one text from a recipe's model."""

from tokenloom.configs.errors import RecipeError
from tokenloom.configs.schema import Recipe
from tokenloom.storage.store import Store
from tokenloom.tasks.data.tokenizer_files import read_prompter
from tokenloom.tasks.draws import seed_of
from tokenloom.tasks.folders import run_folder
from tokenloom.tasks.model.devices import choose_device
from tokenloom.tasks.model.sampler import DecoderSampler
from tokenloom.tasks.model.samples import Request, Sampling
from tokenloom.tasks.model.weights import read_decoder


def generate_text(
    recipe: Recipe, text: str, stage: str | None, max_new_tokens: int, temperature: float, seed: int
) -> str:
    """Uses the last stage that has a finished model, unless `stage` names one. It stops at the end of the context."""
    with Store(recipe.store).explained("read"):
        finished = [each for each in recipe.stages if each != "mixture" and run_folder(recipe, each).model()]
    if not finished or (stage and stage not in finished):
        raise RecipeError(
            f"{recipe.name} has no finished {f'{stage} ' if stage else ''}model in {recipe.store}. "
            + (f"Give --stage one of {', '.join(finished)}." if finished else "Run the recipe first.")
        )
    stage = stage or finished[-1]
    folder = run_folder(recipe, stage)
    prompter, model = read_prompter(folder), read_decoder(folder)
    prompt = tuple(prompter.encode(text.encode(errors="replace").decode()).tolist())
    if (room := model.shape.context - len(prompt)) < 1:
        raise RecipeError(
            f"The prompt has {len(prompt):,} tokens, and the model's context {model.shape.context:,}. Shorten it."
        )
    sampling = Sampling(min(max_new_tokens, room), temperature, prompter.stop_ids)
    ((drawn,),) = DecoderSampler(model.place(choose_device("auto"))).sample(
        [Request(prompt, (seed_of(seed),))], sampling
    )
    return prompter.decode(drawn.ids)
