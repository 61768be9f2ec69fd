"""Each format, read back by a parser of its own. tests/browser/page.py has what takes a browser."""

import io
import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from shardgate_compat.protocol import TensorError
from shardgate_matrix.common.terminal import safe, show
from shardgate_matrix.formats.markdown import prose
from shardgate_matrix.formats.plots import error_plot, weight_table
from shardgate_matrix.gate.display import render_verdict
from shardgate_matrix.gate.formats import FORMATS
from shardgate_matrix.matrix.pivot import pivot
from tests.matrix.gate.helpers import (
    BUMP,
    FAULT,
    HOSTILE,
    PASS,
    UNCHECKED,
    demand,
    evidence,
    hostile_verdict,
    large_verdict,
    verdict,
    waiver,
)
from tests.matrix.support import seeded

CELL = demand()
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    def handle_comment(self, data):
        self.tags.append("comment")


def terminal(judged):
    show(render_verdict(judged, 100), stream := io.StringIO())
    return stream.getvalue()


@pytest.mark.parametrize("write", [*FORMATS.values(), terminal])
def test_no_format_passes_on_an_escape_or_an_invisible_character(write):
    text = write(hostile_verdict())
    assert text.replace("\n", "").isprintable() and "onerror=alert(1)" in text and "7*7" in text


def test_markup_stays_text_in_the_page_which_asks_for_nothing():
    page = Page(FORMATS["html"](hostile_verdict()))
    assert not {"img", "comment"} & {*page.tags} and page.tags.count("script") == 2
    assert all(value.startswith(("#", "data:")) for name, value in page.attributes if name in ("href", "src"))
    assert page.text.count("</script><img src=x onerror=alert(1)> <!-- ]]> &amp;") > 15


def test_a_sentences_punctuation_stays_outside_code_spans():
    text = prose("In a_b, c/d: (e_f) and (see g_h), f(x_y).")
    assert text == "In `a_b`, `c/d`: (`e_f`) and (see `g_h`), `f(x_y)`."


def test_markup_stays_text_in_markdown():
    tokens = MARKDOWN.parse(FORMATS["markdown"](hostile_verdict()))
    inline = [child for token in tokens for child in token.children or ()]
    assert {each.type for each in inline} == {"text", "code_inline", "strong_open", "strong_close"}
    assert not any(re.search(r"[@#$<*]|http", each.content) for each in inline if each.type == "text")
    assert not {"html_block", "fence"} & {token.type for token in tokens}
    assert "h1" not in {token.tag for token in tokens}


@settings(seeded, max_examples=150)
@given(st.text("`\\|<>&*_~[]()!#@:. \n1a", min_size=1).map(lambda text: f"a{text}"))
def test_any_reason_reads_back_from_markdown_and_from_a_table(text):
    judged = verdict(
        [CELL], [evidence(CELL, replace(FAULT, reason=text))], bump=replace(BUMP, last_release=text)
    )
    page = Page(MARKDOWN.render(FORMATS["markdown"](judged)))
    plain = Page(MARKDOWN.render(FORMATS["markdown"](verdict([CELL], [evidence(CELL, FAULT)]))))
    assert [tag for tag in page.tags if tag != "code"] == [tag for tag in plain.tags if tag != "code"]
    shown, wanted = (re.sub(r"[`\s]", "", each) for each in (page.text, text))
    assert f"Found:{wanted}python" in shown and f"after{wanted}." in shown


def test_markup_stays_text_in_junit_and_json():
    root = ElementTree.fromstring(FORMATS["junit"](hostile_verdict()))
    assert {each.tag for each in root.iter()} == {
        "testsuites",
        "testsuite",
        "testcase",
        "failure",
        "error",
        "skipped",
    }
    assert safe(HOSTILE) in [each.get("message") for each in root.iter("failure")]
    assert json.loads(FORMATS["json"](hostile_verdict()))["results"][0]["reason"] == HOSTILE


@pytest.mark.parametrize(
    ("judged", "word", "counts"),
    [
        (verdict([CELL], [evidence(CELL, PASS)]), "PASS", "0 0 0"),
        (verdict([CELL], [evidence(CELL, FAULT)], waiver()), "PASS", "0 0 1"),
        (verdict([CELL], [evidence(CELL, FAULT)]), "BLOCKED", "2 0 0"),
        (verdict([CELL], [evidence(CELL, UNCHECKED)]), "BLOCKED", "0 2 0"),
        (verdict([CELL], [evidence(CELL, PASS)], unreadable=["x"]), "BLOCKED", "0 1 0"),
        (verdict([], [], audit=None, bump=None), "BLOCKED", "0 4 0"),
    ],
)
def test_every_format_gives_the_same_verdict(judged, word, counts):
    assert f"<h1>{word}</h1>" in FORMATS["html"](judged)
    assert FORMATS["markdown"](judged).startswith(f"## shardgate: {word}\n")
    assert terminal(judged).splitlines()[-1].startswith(f"{word}: ")
    assert (json.loads(FORMATS["json"](judged))["status"] == "pass") == (word == "PASS")
    root = ElementTree.fromstring(FORMATS["junit"](judged))
    assert " ".join(root.get(name) for name in ("failures", "errors", "skipped")) == counts


def test_a_large_report_fits_a_comment_and_says_what_it_leaves_out():
    judged = large_verdict()
    text = FORMATS["markdown"](replace(judged, blockers=judged.blockers * 9, notes=("a" * 5000,) * 99))
    assert len(text) < 65_536 and text.count("more are left out here") == 2
    grid = pivot(judged.cells)
    assert (grid.across, grid.down, len(grid.rows)) == ("accelerate", ("transformers",), 20)
    assert [key for key, _ in grid.rows][9:11] == [("4.9.0",), ("4.10.0",)]


def test_a_sparse_matrix_is_a_list_and_loses_no_cell():
    cells = [demand(f"5.{i}", accelerate=f"1.{i}") for i in range(4)] + [demand()]
    grid = pivot(verdict(cells, []).cells)
    assert grid.across == "" and sum(len(own) for _, own in grid.rows) == 5


def test_the_plots_put_each_figure_in_its_place():
    over, within = error_plot(FAULT).bars
    assert within.error_at < within.tolerance_at == over.tolerance_at < over.error_at
    assert (over.is_over, within.is_over) == (True, False)
    assert dict(error_plot(FAULT).ticks)[-7] == within.error_at
    (odd,) = error_plot(replace(FAULT, tensors=(TensorError("w", None, 0.0),))).bars
    assert (odd.error, odd.is_over) == ("not finite", True) and 0 < odd.tolerance_at < odd.error_at < 100
    assert [[(each.ratio, each.way) for each in row] for row in weight_table(FAULT)] == [
        [("4", "more"), ("4", "more")],
        [("1", "same"), ("0", "less")],
    ]
