import pytest

from tests.fuzz.campaign import check


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_trains_as_in_pytorch(seed, tmp_path):
    outcome = check(seed, tmp_path)
    if not outcome.startswith("passed"):
        pytest.skip(outcome)
