import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "examples" / "pretrain.py"


def test_the_loss_falls_and_a_killed_run_reproduces_it(tmp_path, shared):
    def train(folder, killed_at=None):
        options = ["--folder", tmp_path / folder, "--steps", "14", "--length", "16", "--save-every", "4"]
        command, losses = [sys.executable, SCRIPT, shared("data/wikitext-2/wiki.valid.tokens"), *options], {}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout:
                losses[int(line.split()[1])] = float(line.split()[3])
                if killed_at in losses:
                    process.kill()
        assert (process.returncode == 0) == (killed_at is None)
        return losses

    whole, before, after = train("whole"), train("killed", killed_at=5), train("killed")
    assert whole[13] < whole[0] - 0.5
    assert min(after) in (4, 8)
    assert before.items() | after.items() == whole.items()
