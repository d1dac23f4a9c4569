import gc

import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def quick_trainers():
    torch.set_num_threads(1)
    # Both trainers collect garbage in every run, which would walk all that the imports have made.
    gc.freeze()
    yield
    gc.unfreeze()
