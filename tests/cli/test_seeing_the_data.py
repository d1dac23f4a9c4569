import json
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

import tokenloom as tl

GARBAGE = "<script>document.title='ran'</script><img src=x> \x1b[2J \u202e"
ARABIC = "يولد جميع الناس أحرارًا"
NAME = '<b title="x">'


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    texts = {"web": "An ordinary sentence.", "code": "print(1 + 1)", "arabic": ARABIC}
    for name, text in texts.items():
        lines = [json.dumps({"text": GARBAGE if (name, n) == ("code", 41) else f"{text} {n}"}) for n in range(120)]
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
        tl.prepare(folder / f"{name}.jsonl", folder / name, tokenizer="bytes")
    sources = {NAME if name == "web" else name: {"corpus": name, "layout": "Packed", "length": 96} for name in texts}
    (folder / "run.yaml").write_text(json.dumps({"sources": sources, "loader": {"batch_size": 2, "world_size": 3}}))
    return folder / "run.yaml"


@pytest.fixture(scope="module")
def spike(recipe):
    """The step in which a rank meets the garbage."""
    for batches in zip(*(tl.Loader.from_recipe(recipe, rank=rank, tensors="numpy") for rank in range(3)), strict=True):
        if any(b"<script>" in bytes(batch["input_ids"].clip(0, 255).ravel().tolist()) for batch in batches):
            return batches[0].step


@pytest.fixture(scope="module")
def page(cli, recipe, spike):
    cli("report", recipe, "-o", recipe.with_suffix(".html"), "--step", spike, "--step", 0)
    return recipe.with_suffix(".html")


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.titles, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.titles += [value for name, value in attributes if name == "title"]

    def handle_data(self, data):
        self.text += data


def test_a_step_leads_to_its_line_and_the_line_back_to_its_step(cli, recipe, spike):
    assert re.search(
        r"code: document 41, .*code\.jsonl:42\n +<script>", cli("show", recipe, "--step", spike, "--rows", 0).stdout
    )
    spans = json.loads(cli("show", recipe, "--step", spike, "--json").stdout)
    assert ("code", 42) in [(span["source"], span["line"]) for span in spans]
    assert cli("find", recipe, "code.jsonl:42").stdout.endswith(f"code document 41, steps {spike}\n")
    assert "the last before" in cli("find", recipe, "code.jsonl:999").stdout
    assert "No document comes from" in cli("find", recipe, "ode.jsonl:42", check=False).stderr


def test_plan_prints_the_ledger_and_its_warnings(cli, recipe):
    assert (
        json.loads(cli("plan", recipe, "--json").stdout)
        == tl.Loader.from_recipe(recipe, rank=0, tensors="numpy").ledger()
    )
    result = cli("plan", recipe.parent / "code", "--length", 32, "--tokens", "5e4")
    assert re.search(r"main +1,972 .* 100\.0% +2\d\.\d\d\n", result.stdout)
    assert "warning: The corpus is repeated" in result.stderr


def test_the_report_is_self_contained_and_keeps_text_as_text(page):
    parsed = Page(page.read_text())
    assert not parsed.tags & {"script", "img", "link", "a"}
    for expected in (
        ARABIC,
        NAME,
        r"</script><img src=x> \x1b[2J \u202e",
        "Ledger",
        "The mixture over time",
        "Packed, in order",
    ):
        assert expected in parsed.text
    assert any(re.fullmatch(r"id 60; code, document 41, .*code\.jsonl:42", title) for title in parsed.titles)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_a_browser_runs_nothing_and_lays_arabic_out_from_the_right(page, tmp_path):
    # The page's own policy forbids scripts, so it is measured in a copy without one.
    probe = """<script>
    const row = [...document.querySelectorAll('.text')].find(each => /يولد/.test(each.textContent));
    const [first, , third] = [...row.querySelectorAll('.scored>span')].map(each => each.getBoundingClientRect().x);
    document.body.dataset.found = [document.title, first > third, document.documentElement.scrollWidth <= innerWidth];
    </script>"""
    (tmp_path / "copy.html").write_text(re.sub("<meta http-equiv[^>]*>", "", page.read_text()) + probe)
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        "chromium",
        *flags,
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
        (tmp_path / "copy.html").as_uri(),
    ]
    rendered = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert 'data-found="What the model will see,true,true"' in rendered


def test_a_notebook_shows_corpora_and_batches_in_the_same_way(recipe, spike):
    assert ARABIC in Page(tl.Corpus.open(recipe.parent / "arabic")._repr_html_()).text
    loader = tl.Loader.from_recipe(recipe, world_size=1, batch_size=6, tensors="numpy", batch_first=False)
    shown = Page(loader.batch_at(spike)._repr_html_())
    assert "<script>" in shown.text
    assert "script" not in shown.tags
    assert "Filler" in loader.filler()._repr_html_()


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        (
            ["--batch-size", 7, "--drop-last", "--block-shuffle"],
            {"batch_size": 7, "drop_last": True, "shuffle": "block"},
        ),
        (["--max-tokens", 64, "--accumulate", 3], {"max_tokens": 64, "accumulate": 3}),
    ],
)
def test_every_setting_that_moves_steps_has_an_option(cli, recipe, options, settings):
    loader = tl.Loader(tl.Padded(tl.Corpus.open(recipe.parent / "code")), tensors="numpy", **settings)
    shown = cli("show", recipe.parent / "code", "--layout", "Padded", "--step", 20, "--json", *options)
    assert json.loads(shown.stdout) == loader.explain(20)


def test_show_says_that_a_step_is_skipped(cli, recipe):
    skipping = recipe.with_name("skipping.yaml")
    skipping.write_text(recipe.read_text().replace('"batch_size"', '"skip": [3], "batch_size"'))
    assert "Step 3 is in skip" in cli("show", skipping, "--step", 3, "--json").stderr


@pytest.mark.parametrize(
    ("lengths", "labels"),
    [([7], "7"), ([0, 1], "0 1"), ([3, 4, 5], "3 4 5"), ([3, 1002], "3 1,002"), ([*range(9, 20), 998], "9 99 998")],
)
def test_a_histogram_labels_few_lengths_each_and_many_by_their_range(lengths, labels):
    shown = tl.Corpus.from_documents([[1] * length for length in lengths])._repr_html_()
    assert re.findall("<text .*?>(.*?)</text>", shown) == labels.split()
