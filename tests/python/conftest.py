import pytest
import torch


@pytest.fixture(autouse=True)
def own_cache_and_seed(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    torch.manual_seed(0)
