"""pfl-research pins other versions of fedpriv's dependencies, so it gets a virtual environment of its own."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path


def python_of(folder: Path) -> Path:
    return folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def set_up(folder: Path) -> None:
    """With this environment's release of torch, so that both sides run the same kernels."""
    torch = metadata.version("torch").partition("+")[0]
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    install = [str(python_of(folder)), "-m", "pip", "install", "--quiet", "--no-compile"]
    subprocess.run([*install, f"torch=={torch}", "pfl==0.6.*"], check=True)
