"""Chooses the device, the precision and the threads of a process that runs a model, and whether it compiles."""

import logging
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import torch

from tokenloom.errors import RecipeError
from tokenloom.tasks.common.resources import cores, memory
from tokenloom.tasks.common.text import counted
from tokenloom.tasks.model.memory import GIB, PEAK_TFLOPS, Device, first_gpu

_WORTH_COMPILING_FLOPS = 1e14  # a quarter of an hour at 100 GFLOP/s
_DRIVER = Path("/proc/driver/nvidia/version")
_NO_GPU = (6, 9)  # the statuses of nvidia-smi where it finds no device, and no driver, as on a login node

log = logging.getLogger(__name__)


def choose_device(name: str, threads: int | None = None, offset: int = 0) -> torch.device:
    """Sets this process's threads and returns its device. `offset` is its local rank, which picks the GPU."""
    if threads:
        torch.set_num_threads(threads)
    elif "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > cores():  # torch ignores a CPU quota
        torch.set_num_threads(cores())
    check_device(name, offset + 1)
    if (device := device_named(name, offset)).type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.matmul.allow_tf32 = True
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and most prompts have their own
    return device


def device_named(name: str, offset: int = 0) -> torch.device:
    return torch.device("cuda", first_gpu(name) + offset) if _is_gpu(name) else torch.device("cpu")


def describe(device: torch.device, precision: torch.dtype, memory_gb: float | None = None, ranks: int = 1) -> Device:
    """Returns the device as the memory estimates take it. A CPU's memory is divided among its `ranks`."""
    is_gpu = device.type == "cuda"
    total = torch.cuda.get_device_properties(device).total_memory if is_gpu else memory() // ranks
    has_flash = not is_gpu or (precision == torch.bfloat16 and has_fast_bf16(device))
    return Device(str(device), int(memory_gb * GIB) if memory_gb else total, precision.itemsize, has_flash)


def look_at(name: str, ranks: int | None, precision: str, memory_gb: float | None) -> tuple[Device, int]:
    """Checks that the device is there, and returns it with its ranks. The early checks call this in a child process."""
    check_device(name, ranks or 1)
    device, ranks = device_named(name), ranks or default_ranks(name)
    return describe(device, sampling_precision(precision, device), memory_gb, ranks), ranks


def check_device(name: str, ranks: int = 1) -> None:
    """Refuses a GPU that is not there. `auto` takes the CPU only where there is none, since that is far slower."""
    if name != "cpu" and not torch.cuda.is_available() and (gpu := _driver_reports()):
        build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
        raise RecipeError(
            f"This machine has a GPU that PyTorch cannot use: {gpu}. PyTorch {torch.__version__} {build}.\n"
            "Install a build for the CUDA version that `nvidia-smi` shows, or update the driver (CUDA 13 needs 580). "
            "To use the CPU, set the stage's `device` to cpu, or CUDA_VISIBLE_DEVICES to an empty string."
        )
    if _is_gpu(name) and first_gpu(name) + ranks > torch.cuda.device_count():
        raise RecipeError(
            f"The recipe asks for the device {name}{f' for {ranks} ranks' if ranks > 1 else ''}, but PyTorch "
            f"{torch.__version__} sees {counted(torch.cuda.device_count(), 'GPUs')} here. Set the stage's `device` to "
            "auto or cpu, lower its `ranks`, or use another machine."
        )


def _driver_reports() -> str | None:
    """Returns what NVIDIA's driver says of its GPU and its version, or None if this process has been given no GPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return None
    if not shutil.which("nvidia-smi"):
        has_gpu = _DRIVER.exists() and any(Path("/dev").glob("nvidia[0-9]*"))
        return "its driver is " + _DRIVER.read_text().partition("\n")[0] if has_gpu else None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    asked = subprocess.run(query, capture_output=True, text=True, check=False)
    if asked.returncode in _NO_GPU or not (said := asked.stdout.strip()):
        return None
    if asked.returncode:
        return f"`nvidia-smi` says of its driver: {' '.join(said.split())}"
    return said.splitlines()[0].replace(", ", ", with the driver ")


def default_ranks(name: str) -> int:
    """Returns one rank for each GPU, unless the name picks one of them."""
    return max(1, torch.cuda.device_count()) if name in ("auto", "cuda") else 1


def _is_gpu(name: str) -> bool:
    return name.startswith("cuda") or (name == "auto" and torch.cuda.is_available())


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    fast = has_fast_bf16(device) if name == "auto" else name == "bf16"
    return torch.bfloat16 if fast else torch.float32


def sampling_precision(name: str, device: torch.device) -> torch.dtype:
    """Unless asked, a CPU keeps to fp32, in which a sampler and a trainer agree closely."""
    return choose_precision("fp32" if name == "auto" and device.type == "cpu" else name, device)


def should_compile(asked: bool | None, device: torch.device, flops: float = 0, quiet: bool = False) -> bool:
    """Unless asked, compiles on any GPU that Triton supports, and for a long run on a CPU, if the machine can.

    If it cannot, that is an error where it was asked for, and else a warning, unless this is `quiet`.
    """
    is_worth_it = has_fast_bf16(device) if device.type == "cuda" else flops > _WORTH_COMPILING_FLOPS
    if not (is_worth_it if asked is None else asked):
        return False
    compilers = (os.environ.get("CC", "gcc"), "clang") if device.type == "cuda" else (os.environ.get("CXX", "g++"),)
    needs = {
        f"the compiler {compilers[0]}": any(map(shutil.which, compilers)),
        "Python.h, from a package such as python3-dev": Path(sysconfig.get_path("include"), "Python.h").exists(),
    }
    if not (missing := " and ".join(name for name, is_there in needs.items() if not is_there)):
        return True
    if quiet:
        return False
    if asked:
        raise RecipeError(f"`compile` needs {missing}. Install that, or remove the key.")
    log.warning("Training goes on without compiling, which is slower. To compile, install %s.", missing)
    return False


def use_repeatable_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    processor = cpu_info()
    # On an Intel processor without AMX, products in AVX512-BF16 ran at half the speed of those in fp32.
    return "amx_bf16" in processor or ("avx512_bf16" in processor and "GenuineIntel" not in processor)


def cpu_info() -> str:
    return cpuinfo.read_text() if (cpuinfo := Path("/proc/cpuinfo")).exists() else ""


def peak_tflops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak for known, peak in PEAK_TFLOPS.items() if known in name), None)
