"""How a GGUF file holds ParoQuant's rotations. The format is localspec's own: docs/paroquant.md describes it."""

VERSION_KEY, VERSION = "localspec.paroquant_version", 1
GROUP, ROUNDS = 128, 8


def rotation_shapes(stem: str, inputs: int) -> dict[str, tuple[int, ...]]:
    """The tensors beside a rotated matrix: its channel scales, its pairs of columns, and their angles."""
    groups = inputs // GROUP
    return {
        f"{stem}.paro_scales": (groups, GROUP),
        f"{stem}.paro_pairs": (groups, ROUNDS, GROUP),
        f"{stem}.paro_theta": (groups, ROUNDS, GROUP // 2),
    }
