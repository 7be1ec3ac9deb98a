"""Compile the shim against the headers of the newest PyTorch that can be downloaded."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from millpond.libraries.torch import shim_build

with tempfile.TemporaryDirectory() as folder:
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, "torch"]
    subprocess.run(download, check=True)
    (wheel,) = Path(folder).glob("torch-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        wanted = "torch/include/"
        archive.extractall(folder, [name for name in archive.namelist() if name.startswith(wanted)])
    minor = int(wheel.name.split(".")[1])
    headers = Path(folder, "torch/include")
    shim_build.compile_shim(Path(__file__).parents[1], ["-fsyntax-only"], (headers, minor))
    print(f"The shim compiles for PyTorch 2.{minor}.")
    if minor not in shim_build.KNOWN_MINORS:
        print("Users get the pluggable allocator with it until it is added to KNOWN_MINORS.")
