from localspec.cost_model.two_cards import project_two_cards


def test_the_targets_for_two_cards_are_met_and_the_payload_counts():
    budget = project_two_cards()
    assert len(budget.targets) == 5 and [target.name for target in budget.targets if not target.met] == []
    plain, drafted = budget.rounds[:2]
    assert (plain.exchanges, plain.payload_bytes) == (129, 16 * (128 * 1707 + 41_387))
    assert drafted.payload_bytes > 8 * plain.payload_bytes
    assert all(each.computing_ms < each.least_ms_fast < each.least_ms_safe for each in budget.rounds)
