"""Releases are read from real folders and from indexes on loopback."""

import json
import os
from datetime import datetime, timezone

import pytest

from shardgate_matrix.cells.sources import cpu_torch_pages, read_sources
from shardgate_matrix.index.releases import IndexUnavailable, list_releases
from tests.matrix.cells.helpers import index, wheel

FILES = [
    {"filename": "my_lib-1.10.tar.gz", "upload-time": "2024-03-02T10:00:00.5Z"},
    {"filename": "my_lib-1.10-py3-none-any.whl", "upload-time": "2024-03-01T09:00:00Z"},
    {"filename": "My.Lib-1.9.zip", "requires-python": ">=3.11.2"},
    {"filename": "my_lib-2.0-py3-none-any.whl", "yanked": "eats\ndata"},
    {"filename": "my_lib-2.1-py3-none-any.whl", "yanked": True},
    {"filename": "my_lib-2.1.tar.gz", "requires-python": "nonsense"},
    {"filename": "my_lib-3.0-py3-none-any.whl", "requires-python": ">=3.12"},
    {"filename": "my_lib-4.0-cp39-cp39-win32.whl"},
    {"filename": "my_lib-5.0rc1+cpu-py3-none-any.whl"},
    {"filename": "my_lib-6.0-py2.7.egg"},
    {"filename": "my_lib_extras-7.0.tar.gz"},
]


def as_html(files):
    def link(file):
        facts = {key: "" if value is True else value for key, value in file.items() if key != "filename"}
        attributes = "".join(f' data-{key}="{value.replace(">", "&gt;")}"' for key, value in facts.items())
        return f'<a href="../../f/{file["filename"].replace("+", "%2B")}#sha256=0"{attributes}>x</a>'

    return "".join(map(link, files))


@pytest.fixture(autouse=True)
def page(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", tmp_path.as_uri())
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "my-lib").mkdir()
    return tmp_path / "my-lib" / "index.html"


@pytest.mark.parametrize("text", [json.dumps({"files": FILES}), as_html(FILES)], ids=["json", "html"])
def test_releases_come_in_order_with_the_reason_why_one_is_unusable(text, page, tmp_path, monkeypatch):
    page.write_text(text)
    with index(tmp_path) as server:
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        releases = list_releases("My_Lib", "3.11")
        assert list_releases("absent", "3.11") == ()
    assert [(str(release.version), release.unusable) for release in releases] == [
        ("1.9", ""),
        ("1.10", ""),
        ("2.0", "yanked: eats data"),
        ("2.1", ""),
        ("3.0", "needs Python >=3.12"),
        ("4.0", "has no build for Python 3.11 on this platform"),
        ("5.0rc1", ""),
    ]
    assert [r.uploaded for r in releases[:2]] == [None, datetime(2024, 3, 1, 9, tzinfo=timezone.utc)]


def test_find_links_add_to_the_index_unless_it_is_turned_off(page, tmp_path, monkeypatch):
    wheel(page.parent, "my_lib", "1.0")
    monkeypatch.setenv("PIP_FIND_LINKS", wheel(tmp_path / "links", "my_lib", "2.0").parent.as_uri())
    assert [str(release.version) for release in list_releases("my-lib", "3.10.4")] == ["1.0", "2.0"]
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    assert [str(release.version) for release in list_releases("my-lib", "3.10.4")] == ["2.0"]


def test_a_login_is_sent_and_never_shown(page, tmp_path, monkeypatch):
    wheel(page.parent, "my_lib", "1.0")
    with index(tmp_path, login="me:s@cret") as server:
        monkeypatch.setenv("PIP_INDEX_URL", server.url.replace("://", "://me:s%40cret@"))
        assert len(list_releases("my-lib", "3.11")) == 1
        monkeypatch.setenv("PIP_INDEX_URL", server.url.replace("://", "://me:wrong@"))
        with pytest.raises(IndexUnavailable, match="HTTP 401") as caught:
            list_releases("my-lib", "3.11")
    assert "wrong" not in str(caught.value)


@pytest.mark.parametrize("status", [302, 308])
def test_a_login_follows_a_redirect_within_the_index_and_no_further(page, tmp_path, monkeypatch, status):
    wheel(page.parent, "my_lib", "1.0")
    with index(tmp_path, login="me:secret") as server, index(tmp_path, login="me:secret") as other:
        monkeypatch.setenv("PIP_INDEX_URL", server.url.replace("://", "://me:secret@") + "/old")
        server.answers["/old/my-lib/"] = status, "/my-lib/"
        assert len(list_releases("my-lib", "3.11")) == 1
        server.answers["/old/my-lib/"] = status, f"{other.url}/my-lib/"
        with pytest.raises(IndexUnavailable, match="HTTP 401"):
            list_releases("my-lib", "3.11")


def test_only_from_pytorchs_index_does_403_mean_no_such_package(page, tmp_path, monkeypatch):
    wheel(page.parent, "my_lib", "1.0")
    with index(tmp_path) as server:
        server.answers["/my-lib/"] = 403, ""
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", server.url)
        with pytest.raises(IndexUnavailable, match="HTTP 403"):
            list_releases("my-lib", "3.11")
        monkeypatch.setattr("shardgate_matrix.index.pages.CPU_INDEX", f"{server.url}/whl/cpu")
        assert len(list_releases("my-lib", "3.11")) == 1


@pytest.mark.parametrize(
    ("variable", "versions"), [("UV_INDEX", ["1.0", "2.0"]), ("UV_DEFAULT_INDEX", ["2.0"])]
)
def test_uvs_named_indexes_are_read_with_their_logins(page, tmp_path, monkeypatch, variable, versions):
    wheel(page.parent, "my_lib", "1.0")
    wheel(tmp_path / "ours/my-lib", "my_lib", "2.0")
    with index(tmp_path / "ours", login="me:s@c/ret") as server:
        monkeypatch.setenv(variable, f"our-own={server.url}")
        monkeypatch.setenv("UV_INDEX_OUR_OWN_USERNAME", "me")
        monkeypatch.setenv("UV_INDEX_OUR_OWN_PASSWORD", "s@c/ret")
        assert [str(release.version) for release in list_releases("my-lib", "3.11")] == versions


def test_an_extra_index_that_is_slow_or_down_is_an_error_and_not_a_shorter_list(page, tmp_path, monkeypatch):
    wheel(page.parent, "my_lib", "1.0")
    with index(tmp_path) as server:
        monkeypatch.setenv("PIP_EXTRA_INDEX_URL", server.url)
        server.open.clear()
        with pytest.raises(IndexUnavailable, match=r"no answer within|timed out"):
            list_releases("my-lib", "3.11", seconds=0.5)
    with pytest.raises(IndexUnavailable, match="refused"):
        list_releases("my-lib", "3.11")


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "",
        '<title>Sign in</title><form action="/login"></form><a href="/help">Help</a>',
        '{"files": 3}',
        '{"files": [{}]}',
        '{"error": "try later"}',
        '<meta name="pypi:repository-version" content="9.0">',
    ],
)
def test_a_page_that_makes_no_sense_is_an_error(text, page):
    page.write_text(text)
    with pytest.raises(IndexUnavailable, match="not a package's page"):
        list_releases("my-lib", "3.11")


def test_a_package_with_no_files_has_no_releases(page):
    page.write_text("<h1>Links for my-lib</h1>")
    assert list_releases("my-lib", "3.11") == ()


def test_a_busy_index_is_asked_again_but_not_for_ever(page, tmp_path, monkeypatch):
    wheel(page.parent, "my_lib", "1.0")
    with index(tmp_path) as server:
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        server.failures = [503]
        assert len(list_releases("my-lib", "3.11")) == 1
        server.failures = [503] * 9
        with pytest.raises(IndexUnavailable, match="HTTP 503"):
            list_releases("my-lib", "3.11")


def test_pips_proxy_is_asked_for_pages_and_for_pytorchs_index(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("NO_PROXY", "")
    with index(tmp_path) as proxy, index(tmp_path) as server:
        monkeypatch.setenv("PIP_PROXY", proxy.url)
        monkeypatch.setenv("PIP_INDEX_URL", server.url)
        monkeypatch.setenv("SHARDGATE_TORCH_INDEX", server.url)
        for ask in (lambda: list_releases("my-lib", "3.11"), lambda: cpu_torch_pages(read_sources())):
            proxy.asked.clear()
            ask()
            assert proxy.asked.is_set() and not server.asked.is_set()
