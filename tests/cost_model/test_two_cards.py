from localspec.cost_model.two_cards import two_card_budget


def test_two_cards_halve_the_bytes_wait_for_each_other_twice_a_layer_and_fit_their_contexts():
    budget = two_card_budget()
    forecast, *counts = budget.targets
    assert forecast.name.endswith(": ms") and [target.met for target in counts] == [True] * 4
    plain, drafted = budget.rounds[:2]
    assert (plain.exchanges, plain.payload_bytes) == (129, 16 * (128 * 1707 + 41_387))
    assert drafted.exchanges <= 140 and drafted.payload_bytes > 8 * plain.payload_bytes
    assert all(each.computing_ms < each.least_ms_fast < each.least_ms_safe for each in budget.rounds)
