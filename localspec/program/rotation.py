"""ParoQuant's scaled pairwise rotations, which a matrix applies to its input before its weights.

Each group of GROUP columns is multiplied by `scales`. Then, in each of ROUNDS rounds, every pair (i, j) of its columns
turns by its own angle: x[i], x[j] = x[i] cos + x[j] sin, x[j] cos - x[i] sin. A round's pairs hold each column once.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from localspec.program import abi

GROUP, ROUNDS = abi.CONSTANTS["ROTATION_GROUP"], abi.CONSTANTS["ROTATION_ROUNDS"]

Rotation = NDArray[np.void]  # [group] of ls_rotation
_LAYOUT = abi.dtype("ls_rotation")


def pack_rotation(scales: NDArray[Any], pairs: NDArray[Any], angles: NDArray[Any]) -> Rotation:
    """Of the shapes [group, GROUP], [group, ROUNDS, GROUP] and [group, ROUNDS, GROUP / 2]."""
    rotation = np.empty(len(scales), _LAYOUT)
    rotation["scales"], rotation["pairs"] = scales, pairs
    rotation["turns"][..., ::2], rotation["turns"][..., 1::2] = np.cos(angles), np.sin(angles)
    return rotation
