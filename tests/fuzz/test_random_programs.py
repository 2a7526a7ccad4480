import pytest

from tests.fuzz.campaign import check

# torch.export refuses the programs of the seeds that are left out.
SEEDS = [seed for seed in range(40) if seed not in (2, 4, 26, 36)]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_trains_as_in_pytorch(seed, tmp_path):
    assert check(seed, tmp_path).startswith("passed")
