"""The interface of the package torch_memory_saver, on millpond's tags.

It needs no copy of that package. Importing this calls `millpond.install()`.
"""

from .libraries.torch.memory_saver import (
    TorchMemorySaver,
    configure_subprocess,
    enter_initial_region,
    torch_memory_saver,
)
from .startup.installation import install

__all__ = ["TorchMemorySaver", "configure_subprocess", "torch_memory_saver"]

install()
enter_initial_region()
