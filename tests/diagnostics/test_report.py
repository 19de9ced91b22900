from html.parser import HTMLParser

import pytest

from tests.support.commands import status, write_rows

MARKUP = "<script>alert(1)</script><img src=x onerror=y>{{ 7*7 }}$\\frac{$"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [
            value for name, value in attributes if name.endswith(("src", "href")) and value[0] != "#"
        ]

    def handle_data(self, data):
        self.text += data


def test_runs_overlay_on_one_self_contained_page(make, tmp_path):
    names = ["exact", "<b>$mixed^{$"]
    make(names[0]).train()
    make(names[1], sampler_recipe="bf16").train()
    assert status("report", *(tmp_path / name for name in names), "--out", tmp_path / "page.html") == 0
    page = Page(tmp_path / "page.html")
    assert page.tags.count("svg") == 12 and not page.links and not {"script", "b"} & set(page.tags)
    assert all(
        words in page.text
        for words in (names[1], "Reward by time", "agreed to the bit", "at position", "<|end|>")
    )


def test_model_text_stays_text(tmp_path, capsys):
    row = {
        "learner_logprobs": [-1, -9, -1],
        "sampler_logprobs": [-1, -1, -1],
        "tokens": ["a", MARKUP, "\ud800"],
    }
    assert (
        status("diagnose", write_rows(tmp_path / "rows.jsonl", [row]), "--report", tmp_path / "page.html")
        == 0
    )
    page = Page(tmp_path / "page.html")
    assert MARKUP in page.text and not {"script", "img"} & set(page.tags)
    assert status("diagnose", write_rows(tmp_path / "rows.jsonl", [{"\x1b[2J[bold]": 1}])) == 2
    assert "\\x1b[2J[bold]" in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [(), ("missing",), (".", "--out", "metrics.jsonl")])
def test_mistakes_are_refused(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert status("report", *arguments) == 2 and not list(tmp_path.iterdir())
