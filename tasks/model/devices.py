"""Chooses the device and the threads of a process that runs a model."""

import torch

from tokenloom.configs.errors import RecipeError


def choose_device(name: str, threads: int | None = None) -> torch.device:
    if threads:
        torch.set_num_threads(threads)
    check_device(name)
    return torch.device(name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu")


def check_device(name: str) -> None:
    if name.startswith("cuda") and (torch.device(name).index or 0) >= torch.cuda.device_count():
        raise RecipeError(
            f"The recipe asks for the device {name}, but PyTorch {torch.__version__} sees "
            f"{torch.cuda.device_count()} GPUs here. Set the stage's `device` to auto or cpu, or use a GPU machine."
        )
