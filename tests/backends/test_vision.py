"""A vision tower's kernels in every build, against the reference."""

import random
from contextlib import suppress

import pytest
from fuzz.targets.towers import try_tower
from support.passes import relative_error, same_bits

from localspec.backends.gpu.checks.cases.kinds import VisionCase
from localspec.backends.reference.device import ReferenceDevice
from localspec.errors import LocalspecError

F16 = 1e-5**0.5


def reference():
    return ReferenceDevice("cpu", 1)


def test_every_op_matches_the_reference(new_device):
    case, results = VisionCase(), []
    for device in (new_device(), reference()):
        device.load_programs(case.programs)
        results.append(case.results(device))
    attention, *others = map(relative_error, *results)  # two devices may round a cached value differently
    assert attention < (F16 if new_device.gpu else 1e-4) and max(others) < (F16 if new_device.gpu else 1e-6)


def test_towers_of_odd_shapes_match_the_reference(new_device, tmp_path):
    rng, errors = random.Random(0), []
    while len(errors) < 6:
        with suppress(LocalspecError):
            expected = try_tower(tmp_path, reference, data := rng.randbytes(20))
            errors.append(relative_error(try_tower(tmp_path, new_device, data), expected))
    assert max(errors) < (F16 if new_device.gpu else 1e-4)


@pytest.mark.parametrize("rows", [1, 2], ids=["7 rows", "33 rows"])
def test_the_size_of_a_pass_changes_no_bit(new_device, tmp_path, rows):
    shape = bytes([0, 1, 2, 0, 0, 1, 0, 0, 0, 0, 2, 0])  # two layers with heads of 72, on 2 x 14 tokens
    assert same_bits(*(try_tower(tmp_path, new_device, shape + bytes([each])) for each in (0, rows)))
