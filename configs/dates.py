"""Names with `{date}` or `{time}` in them, which give each scheduled run a name of its own."""

from datetime import datetime

from tokenloom.configs.schema import Recipe


def dated(recipe: Recipe, when: datetime) -> Recipe:
    def filled(name: str) -> str:
        return name.replace("{date}", f"{when:%Y-%m-%d}").replace("{time}", f"{when:%H%M}")

    mixture = recipe.mixture
    if mixture and mixture.name:
        mixture = mixture.model_copy(update={"name": filled(mixture.name)})
    return recipe.model_copy(update={"name": filled(recipe.name), "mixture": mixture})
