import math
import re
import runpy
import sys
from functools import partial

import pytest
import torch.distributed as dist
from trainers.launching import TESTS, torchrun

EXAMPLES = TESTS.parent / "examples"
UNTRAINED = math.log(256)


@pytest.fixture
def arguments(tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"Line {n} says{' hello' * (n % 5)}.\n" for n in range(200)))
    return [str(tmp_path / "text.txt"), "--folder", str(tmp_path / "run"), "--steps"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["hf_trainer", "lightning_module"])
def test_a_trainers_example_learns_and_goes_on(name, arguments, monkeypatch, capsys):
    losses = [UNTRAINED]
    for steps in ("10", "20"):
        monkeypatch.setattr(sys, "argv", [name, *arguments, steps])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        losses.append(float(re.search(rf"step {steps} \w+ loss ([\d.]+)", capsys.readouterr().out)[1]))
        assert losses[-1] < losses[-2] - 0.1


def test_the_distributed_example_has_the_same_losses_after_a_resume_on_fewer_ranks(arguments, monkeypatch, capsys):
    outputs = [torchrun(2, EXAMPLES / "torch_distributed.py", *arguments, 14)]
    # One rank needs no launch, and so no imports.
    alone = partial(dist.init_process_group, store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(dist, "init_process_group", alone)
    monkeypatch.setattr(sys, "argv", ["torch_distributed", *arguments, "14"])
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("LOCAL_RANK", "0")
    runpy.run_path(str(EXAMPLES / "torch_distributed.py"), run_name="__main__")
    outputs.append(capsys.readouterr().out)
    whole, resumed = ([float(loss) for loss in re.findall(r"step \d+ loss ([\d.]+)", text)] for text in outputs)
    assert whole[-1] < UNTRAINED - 1
    assert resumed == pytest.approx(whole[10:], abs=2e-4)
