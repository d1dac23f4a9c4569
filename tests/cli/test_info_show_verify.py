import json
import os
import re

import pytest

import tokenloom as tl

HOSTILE = "a\x1b[2Jb\r\x07\u202e[bold]c[/bold] :smile:"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in ["hello", HOSTILE, "wörld"]))
    tl.prepare(tmp_path / "in.jsonl", tmp_path / "corpus", tokenizer="bytes")
    return tmp_path / "corpus"


def test_info_gives_the_figures(cli, folder):
    figures, corpus = json.loads(cli("info", folder, "--json").stdout), tl.Corpus.open(folder)
    assert (figures["documents"], figures["tokens"], figures["fingerprint"]) == (
        3,
        corpus.num_tokens,
        corpus.fingerprint,
    )
    assert [figures["lengths"][name] for name in ("shortest", "median", "longest")] == sorted(corpus.lengths)
    assert figures["tokenizer"] == "bytes"
    assert re.search(r"documents +3\n", cli("info", folder).stdout)


def test_show_escapes_text_and_marks_documents_masks_and_padding(cli, folder):
    arguments = ["show", folder, "--length", 64, "--no-shuffle", "--set", "isolate=true"]
    shown = cli(*arguments).stdout
    assert r"\x1b[2Jb\r\x07\u202e[bold]c[/bold] :smile:" in shown
    assert not re.search("[\x1b\r\x07\u202e]", shown)
    assert re.search(r"document 0, .*in\.jsonl:1\n +unscored h *\n +scored +ello", shown)
    assert re.search(r"padding +\d+ positions", shown)
    coloured = cli(*arguments, env=os.environ | {"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": ""}).stdout
    assert len(set(re.findall(r"\x1b\[1;(\d+)m +document", coloured))) == 3


def test_verify_finds_a_flipped_bit_a_cut_file_and_a_missing_one(cli, folder):
    assert "intact" in cli("verify", folder).stdout
    flipped, cut, missing = (next(folder.glob(f"shards/*.{name}")) for name in ("values.npy", "offsets.npy", "arrow"))
    flipped.write_bytes(flipped.read_bytes()[:-1] + bytes([flipped.read_bytes()[-1] ^ 4]))
    cut.write_bytes(cut.read_bytes()[:-1])
    missing.unlink()
    result = cli("verify", folder, "--json", check=False)
    assert (result.returncode, len(json.loads(result.stdout)["faults"])) == (1, 3)
    for path, fault in ((flipped, "has changed"), (cut, "is cut"), (missing, "is missing")):
        assert f"{path.name} {fault}" in result.stderr


def test_a_fault_is_a_message_and_a_failure(cli, folder):
    result = cli("show", folder, "--layout", "paked", check=False)
    assert result.returncode == 1
    assert "Did you mean 'Packed'?" in result.stderr
