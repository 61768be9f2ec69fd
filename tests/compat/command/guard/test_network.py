import socket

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
    """
    output = home.run(code, imports="import requests", environment=server.environment)
    assert sorted(server.seen) == ["GET /file"] * 5 + ["POST /api/paths-info/main"] * 2
    assert output.count("note network") == 1


def test_raw_sockets_send_nothing_unless_they_are_unix_sockets(home):
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        home.run(f"""
            import socket
            stream = socket.create_connection({tcp.getsockname()})
            stream.sendall(b"secret")
            assert stream.send(b"secret") == stream.sendmsg([b"sec", b"ret"]) == 6
            assert stream.sendfile(open("train.log", "rb")) == 3
            assert stream.recv(1) == b""
            assert socket.socket(type=socket.SOCK_DGRAM).sendto(b"loss:1", {udp.getsockname()}) == 6
            left, right = socket.socketpair()
            left.sendall(b"kept")
            assert right.recv(4) == b"kept"
        """)
        with tcp.accept()[0] as connection:
            assert connection.recv(1) == b""
        with pytest.raises(BlockingIOError):
            udp.recv(1, socket.MSG_DONTWAIT)
