import os
import socket
import subprocess

import pytest


@pytest.mark.parametrize("server", ["http", "https"], indirect=True)
def test_every_client_downloads_and_none_uploads(home, server):
    code = """
        import asyncio, urllib.request, aiohttp, httpx
        url = os.environ["URL"]
        assert urllib.request.urlopen(f"{url}/up", b"secret").read() == b"{}"
        assert urllib.request.urlopen(f"{url}/file").read() == b"real"
        for client in (requests.Session(), httpx.Client()):
            assert client.get(f"{url}/file").text == "real"
            assert client.post(f"{url}/up", json={"loss": 1}).json() == {}
            assert client.delete(f"{url}/up").status_code == 200
            assert client.post(f"{url}/api/paths-info/main", data={"paths": "a"}).text == "real"

        async def main():
            async with aiohttp.ClientSession() as session, httpx.AsyncClient() as client:
                async with session.put(f"{url}/up", data=b"secret") as response:
                    assert await response.json() == {}
                assert await (await session.get(f"{url}/file")).text() == "real"
                assert (await client.put(f"{url}/up")).json() == {}
                assert (await client.get(f"{url}/file")).text == "real"

        asyncio.run(main())
        assert os.popen("/usr/bin/env curl -s $URL/file").read() == "real"
        for options in ("-d secret", "-T train.log", "-X DELETE", "-T - < train.log"):
            assert os.popen(f"/usr/bin/env curl -s $URL/up {options}").read() == "{}"
    """
    home.run(code, imports="import requests", environment=server.environment)
    assert sorted(server.seen) == ["GET /file"] * 6 + ["HEAD /file"] * 6 + ["POST /api/paths-info/main"] * 2
    assert home.proxy.dropped.exists()


@pytest.mark.parametrize(("method", "requests"), [("HEAD", 1), ("GET", 2)])
def test_a_download_is_paid_for_once_until_it_changes(home, server, method, requests):
    code = f"print(os.popen('curl -s $URL/file/tagged-in-{method}').read())"
    assert [home.run(code, environment=server.environment) for _ in range(2)] == ["real\n"] * 2
    assert server.seen.count(f"GET /file/tagged-in-{method}") == requests
    assert [path.read_text() for path in home.cache.iterdir()] == ["real"]
    server.content = b"news"
    assert home.run(code, environment=server.environment) == "news\n"


@pytest.mark.parametrize(("tag", "second"), [("5f3a-4", "news"), ("0a" * 16, "real")])
def test_only_a_hash_shows_that_two_queries_name_one_file(home, server, tag, second):
    for query, expected in (("first", "real"), ("second", second)):
        code = f"os.system('curl -s $URL/file/with-tag/{tag}?{query}')"
        assert home.run(code, environment=server.environment) == expected
        server.content = b"news"


@pytest.mark.parametrize("server", ["https"], indirect=True)
def test_a_server_with_an_untrusted_certificate_is_not_fetched_from(home, server, monkeypatch):
    monkeypatch.delenv("REQUESTS_CA_BUNDLE")
    assert "SSLError" in home.run("os.system('curl -s $URL/file')", environment=server.environment)
    assert not server.seen


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["stream", "datagram"])
@pytest.mark.parametrize("place", ["internet", "path", "abstract"])
def test_native_sockets_reach_the_jobs_own_servers_and_no_other(home, place, kind):
    family = socket.AF_INET if place == "internet" else socket.AF_UNIX
    stem = f"/tmp/shardgate-{os.getpid()}" if place == "path" else f"\0shardgate-{os.getpid()}"
    own = {"internet": ("127.0.0.1", 0), "path": "own", "abstract": f"{stem}-own"}[place]
    with socket.socket(family, kind) as theirs:
        theirs.bind(own if place == "internet" else stem)
        if kind == socket.SOCK_STREAM:
            theirs.listen()
        try:
            home.run(f"""
                import contextlib, _socket  # No hook of ours is in this module.
                def send(address):
                    for way in ("send", "sendto", "sendmsg"):
                        with contextlib.suppress(OSError):
                            client = _socket.socket({family}, {kind})
                            if way == "send":
                                client.connect(address)
                                client.send(b"data")
                            elif way == "sendto":
                                client.sendto(b"data", _socket.MSG_FASTOPEN, address)
                            else:
                                client.sendmsg([b"data"], [], _socket.MSG_FASTOPEN, address)
                send({theirs.getsockname()!r})
                ours = _socket.socket({family}, {kind})
                ours.bind({own!r})
                ours.settimeout(10)
                if {kind} == _socket.SOCK_STREAM:
                    ours.listen()
                send(ours.getsockname())
                received = ours._accept()[0] if {kind} == _socket.SOCK_STREAM else ours.fileno()
                assert os.read(received, 4) == b"data"
            """)
        finally:
            if place == "path":
                os.unlink(stem)  # noqa: PTH108
        theirs.setblocking(False)
        with pytest.raises(BlockingIOError):
            theirs.accept() if kind == socket.SOCK_STREAM else theirs.recv(1)


def test_signals_reach_the_jobs_own_processes_and_no_other(home):
    with subprocess.Popen(["sleep", "100"], start_new_session=True) as theirs:
        try:
            home.run(f"""
                import subprocess
                assert not os.system("kill {theirs.pid} && kill -9 -{theirs.pid} && ! kill -0 {theirs.pid}")
                os.kill({theirs.pid}, 9)
                ours = subprocess.Popen(["sleep", "100"], start_new_session=True)
                os.killpg(ours.pid, 15)
                assert ours.wait() == -15
            """)
            assert theirs.poll() is None
            assert "signals" in home.notes
        finally:
            theirs.kill()
