"""Assigns weight types to a model's matrices."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from gguf import GGMLQuantizationType

from localspec.gguf.synthetic.shapes import Shapes


@dataclass(frozen=True)
class TypeMix:
    """A role is a tensor's name without its block and suffix, such as ffn_up."""

    usual: str  # for a role that is not listed
    roles: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # how many matrices have each type
    mtp: str | None = None  # for every matrix of the MTP block
    known: Mapping[str, str] = field(default_factory=dict)  # by tensor. They are among their role's counts

    def assign(self, shapes: Shapes, rng: np.random.Generator) -> dict[str, GGMLQuantizationType]:
        """Each role is shuffled by itself, so the matrices of one layer often differ in type."""
        mtp_blocks = tuple(name.partition("nextn.")[0] for name in shapes if "nextn." in name)
        types, names_of_role = {}, defaultdict(list)
        for name, shape in shapes.items():
            if len(shape) == 1 or name.endswith(("conv1d.weight", "conv_base")) or ".paro_" in name:
                types[name] = "F32"
            elif self.mtp and name.startswith(mtp_blocks):
                types[name] = self.mtp
            else:
                names_of_role[re.sub(r"^(v\.)?blk\.\d+\.|\.weight(\.1)?$", "", name)].append(name)
        for role, names in names_of_role.items():
            known = {name: self.known[name] for name in names if name in self.known}
            assigned = _apportion(self.roles.get(role, Counter(known.values()) or {self.usual: 1}), len(names))
            for each in known.values():
                assigned.remove(each)
            rng.shuffle(assigned)
            types |= known | dict(zip((name for name in names if name not in known), assigned, strict=True))
        return {name: GGMLQuantizationType[types[name]] for name in shapes}


def _apportion(counts: Mapping[str, int], total: int) -> list[str]:
    """`counts` itself if it adds up to `total`. Otherwise in proportion, with at least one of each type."""
    assigned = list(counts)
    while len(assigned) < total:
        assigned.append(max(counts, key=lambda name: counts[name] / (assigned.count(name) + 0.5)))
    return assigned
