"""What is installed, and whether its DALI build suits it."""

import platform
import subprocess
from collections.abc import Mapping
from importlib import metadata

import torch

from headrace._core.machine import usable_cores


def dali_builds() -> dict[str, str]:
    """The version of each build. It is not imported, since that may be what fails."""
    found = {each.name: each for each in metadata.distributions() if each.name}
    names = sorted(n for n in found if n.startswith("nvidia-dali") and "plugin" not in n)
    return {name: found[name].version for name in names}


def describe(builds: Mapping[str, str]) -> list[str]:
    has_gpu = torch.cuda.is_available()
    gpus = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count() * has_gpu)]
    facts = {
        "headrace": metadata.version("headrace"),
        "Python": f"{platform.python_version()} on {platform.platform()}, {usable_cores()} cores",
        "torch": torch.__version__,
        "torchvision": metadata.version("torchvision"),
        "Pillow": metadata.version("pillow"),
        "CUDA": torch.version.cuda or "none in this build of torch",
        "driver": _driver(),
        "GPUs": ", ".join(gpus) or "none that torch can use",
        "DALI": ", ".join(map(" ".join, builds.items())) or "not installed",
    }
    lines = [f"{name:<12}{fact}" for name, fact in facts.items()]
    advice = dali_advice(list(builds), torch.version.cuda if has_gpu else None)
    return [*lines, "", advice] if advice else lines


def dali_advice(builds: list[str], cuda: str | None) -> str | None:
    """`cuda` is torch's version of CUDA, if there is a GPU. Without one, any build will do."""
    suffix = f"-cuda{cuda.partition('.')[0]}0" if cuda else ""
    install = f"pip install nvidia-dali{suffix or '-cuda120'}"
    if not builds:
        return f"Decoding is faster with DALI: {install}"
    if len(builds) > 1:
        problem = "DALI's builds overwrite each other, so keep only one"
    elif not builds[0].endswith(suffix):
        problem = f"This build of DALI is not for torch's CUDA {cuda}"
    else:
        return None
    return f"{problem}: pip uninstall {' '.join(builds)} && {install}"


def _driver() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=30)
    except FileNotFoundError:
        return "no nvidia-smi found"
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"unknown ({error})"
    return (answer.stdout + answer.stderr).strip().partition("\n")[0]  # or why it cannot tell
