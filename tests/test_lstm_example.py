import runpy
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "examples" / "lstm.py"


@pytest.mark.filterwarnings("ignore:This is not the published")
def test_the_lstm_beats_the_unigram_model_at_both_context_lengths(tmp_path, monkeypatch, capsys):
    (tmp_path / "data").mkdir()
    for split, lines in {"train": 60, "valid": 4, "test": 4}.items():
        (tmp_path / f"data/{split}.txt").write_text((" ".join(f"w{n}" for n in range(70)) + "\n") * lines)
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), str(tmp_path / "data"), "--steps", "15"])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    unigram, *contexts = (float(line.split()[-1]) for line in lines if "perplexity" in line)
    assert 70 < unigram < 73
    assert len(contexts) == 2
    assert max(contexts) < unigram / 2
