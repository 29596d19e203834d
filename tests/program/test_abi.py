import pytest

from localspec.backends.gpu.calls import interface
from localspec.program.abi import CONSTANTS, dtype


@pytest.mark.parametrize("name", ["ls_control", "ls_verify_result", "ls_drafts"])
def test_the_scan_of_the_header_lays_structs_out_as_cffi_does(name):
    fields = {field: (place.offset, interface().sizeof(place.type)) for field, place in interface().typeof(name).fields}
    assert fields == {field: (offset, kind.itemsize) for field, (kind, offset) in dtype(name).fields.items()}
    assert interface().sizeof(name) == dtype(name).itemsize


def test_the_scan_of_the_header_finds_the_constants_that_cffi_does():
    parsed = interface().dlopen(None)
    assert {name: getattr(parsed, f"LS_{name}") for name in CONSTANTS} == CONSTANTS
    assert CONSTANTS["PAGE_TOKENS"] == parsed.LS_PAGE_TOKENS
