"""What a block can be to a model."""

import re

ROLES = {"parameter": "parameters", "gradient": "gradients", "optimizer": "optimiser state"}
"""Each one's name in a recording and for people, in the order of the C ABI's numbers."""
REST = "the rest"


def family(module: str) -> str:
    """Numbered modules count together: `layers.3.mlp` is one of `layers.*.mlp`."""
    return re.sub(r"(?<=\.)[0-9]+(?=\.|$)", "*", module)
