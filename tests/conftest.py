import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


# The commands under test need the cores.
torch.set_num_threads(1)
