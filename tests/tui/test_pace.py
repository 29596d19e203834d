import pytest

from localspec.tui.pace import Pace


@pytest.mark.parametrize(("throttled", "pauses"), [(False, [0.1, 0.1, 0.1]), (True, [0.1, 0.2, 0.4])])
def test_costly_redraws_are_spaced_out_only_when_no_core_is_spare(monkeypatch, throttled, pauses):
    with monkeypatch.context() as patch:
        patch.setattr("time.process_time", iter([0, 0.001, 0.011, 5]).__next__)
        pace = Pace()
        pace.throttled = throttled
        assert [pace.pause() for _ in pauses] == pytest.approx(pauses)
