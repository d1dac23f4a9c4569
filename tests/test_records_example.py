import csv
import subprocess
import sys
from pathlib import Path


def test_every_record_gets_a_score_and_the_odd_ones_the_highest(tmp_path):
    script = Path(__file__).parents[1] / "examples" / "records.py"
    subprocess.run([sys.executable, script, "--folder", tmp_path, "--records", "500", "--epochs", "4"], check=True)
    scores = {
        int(row["id"]): float(row["score"])
        for row in csv.DictReader((tmp_path / "scores.csv").read_text().splitlines())
    }
    assert list(scores) == list(range(500))
    assert sorted(sorted(scores, key=scores.get)[-5:]) == [50, 150, 250, 350, 450]
