"""Errors give their remedies as commands. This puts them in the terms of the UI's forms, for a deployed run."""

import re

_RESTART = r"start a custom run of `run` with `restart` set to \1"
_REPAIR = r"a custom run of `repair` with `shards` set to [\1] and `name` to {name}"
_MATERIALIZE = r"`(?:tokenloom )?materialize(?: RECIPE)?`"
_REMEDIES = {
    # The schedule's name takes no other settings than those that were deployed.
    r"and run with --restart (\w+)": f"deploy the recipe again, and {_RESTART}",
    r"(?:use `tokenloom run` with|run with|run:? `?tokenloom run .*?) --restart (\w+)`?": _RESTART,
    r"`tokenloom repair RECIPE --shard (\d+)`": _REPAIR,
    r"use --set (\w+)=null": r"remove `\1` from the recipe, and deploy it again",
    r"Give --shard": "Give `shards`",
    rf"(?:use|run) {_MATERIALIZE} with --relist": "use, in a terminal, `tokenloom materialize RECIPE` with --relist",
    rf"Run {_MATERIALIZE}(?: without --shard| or `run`)?": "Start the deployment `materialize`",
    rf"run {_MATERIALIZE}": "start the deployment `materialize`",
    r"a relative path starts at .* in --set": "it is a path on the machine that does the work",
    r"Run the command again": "Press Retry",
    r"run the command again": "press Retry",
}


def in_form_terms(message: str, name: str = "the run's") -> str:
    for pattern, remedy in _REMEDIES.items():
        message = re.sub(pattern, remedy.format(name=name), message)
    return message
