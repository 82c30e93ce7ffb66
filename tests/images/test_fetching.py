"""What a URL may reach. Every connection here goes to the test's own server, and no name is really looked up."""

import asyncio
import base64
import os
import socket
from functools import partial
from urllib.parse import quote

import pytest

from octavo.core.errors import InvalidRequestError
from octavo.media import fetch
from octavo.media.fetch import MediaFetcher, is_public
from octavo.protocols.body import RequestMemory
from octavo.protocols.errors import HttpError

DNS = {"inside.test": ["127.0.0.1"], "cdn.test": ["127.0.0.1"]}


@pytest.fixture(autouse=True)
def lookups(monkeypatch):
    made = []

    def getaddrinfo(host, port, *arguments, **options):
        made.append(host)
        if host not in DNS:
            return real(host, port, *arguments, **options | {"flags": socket.AI_NUMERICHOST})
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (address, port or 0)) for address in DNS[host]]

    real = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return made


def download(url, *hosts):
    return asyncio.run(MediaFetcher(None, hosts).download(url, lambda size: None))


def test_which_addresses_are_public():
    internal = (
        "127.0.0.1 10.1.2.3 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 255.255.255.255 "
        "192.0.0.200 ::1 :: fe80::1%eth0 fd00::1 fec0::1 ff0e::1 "
        "::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 2002:a00:1:: 2001::1"
    )
    assert not list(filter(is_public, internal.split()))
    assert all(map(is_public, ["93.184.216.34", "2606:2800:220:1::1", "64:ff9b::93.184.216.34"]))


@pytest.mark.parametrize("host", ["127.0.0.1", "inside.test", "2130706433", "0x7f.1", "127.1", "[::ffff:127.0.0.1]"])
def test_no_spelling_of_loopback_is_reached_by_default(site, host):
    with pytest.raises(InvalidRequestError, match=r"not public.*--allowed-media-domains"):
        download(f"http://{host}:{site.port}/fern.png")
    assert not site.paths


def test_a_listed_host_is_reached_and_no_other(site):
    assert download(f"http://inside.test:{site.port}/to/{quote('/fern.png', safe='')}", "Inside.Test") == site.content
    for url in (site.url, f"http://inside.test@cdn.test:{site.port}/", f"http://inside.test:{site.port}/to/{site.url}"):
        with pytest.raises(InvalidRequestError, match="does not list"):
            download(url, "inside.test")
    assert len(site.paths) == 3


def test_a_public_host_is_looked_up_once_and_cannot_redirect_inside(site, monkeypatch, lookups):
    verdicts = iter([True, True, False])  # loopback stands in for a public address
    monkeypatch.setattr(fetch, "is_public", lambda address: next(verdicts))
    assert download(f"http://cdn.test:{site.port}/fern.png") == site.content
    assert lookups == ["cdn.test"]  # a second answer could be another address
    with pytest.raises(InvalidRequestError, match=r"'inside\.test', whose address is not public"):
        download(f"http://cdn.test:{site.port}/to/http://inside.test:{site.port}/secret")
    assert "/secret" not in site.paths


def test_one_internal_address_among_several_is_enough(site, monkeypatch):
    monkeypatch.setitem(DNS, "cdn.test", ["127.0.0.1", "127.0.0.2"])
    monkeypatch.setattr(fetch, "is_public", lambda address: address == "127.0.0.1")
    with pytest.raises(InvalidRequestError, match="not public"):
        download(f"http://cdn.test:{site.port}/")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("{}/missing", "status 404"),
        ("{}/loop", "more than 5 times"),
        ("{}/to/file:///fern.png", "http or https"),
        ("{}/fern.png", "larger than 1000 bytes"),
        ("{}/" + "x" * 20_000, "longer than"),
        ("http://127.0.0.1:99999/", "not valid"),
        ("http://unknown.test/", "not found"),
    ],
    ids=lambda value: value[:30],
)
def test_a_failed_download_names_its_cause(site, monkeypatch, url, cause):
    monkeypatch.setattr(fetch, "MAX_FILE_BYTES", 1000)
    with pytest.raises(InvalidRequestError, match=cause):
        download(url.format(site.url), "127.0.0.1", "unknown.test")


def test_a_download_stops_at_its_time_limit(site, monkeypatch):
    monkeypatch.setattr(fetch, "MAX_DOWNLOAD_SECONDS", 0.05)
    with pytest.raises(InvalidRequestError, match=r"more than 0\.05 s"):
        download(f"{site.url}/slow", "127.0.0.1")


def test_a_download_counts_against_the_memory_budget_while_its_caller_holds_it(site):
    memory, fetcher = RequestMemory("images"), MediaFetcher(None, ["127.0.0.1"])
    reserve = partial(memory.reserve, limit=len(site.content) * 3 // 2)

    async def download_two():
        await fetcher.download(f"{site.url}/fern.png", reserve)
        with pytest.raises(HttpError, match="all their memory"):
            await asyncio.create_task(fetcher.download(f"{site.url}/fern.png", reserve))

    asyncio.run(download_two())


def test_data_urls_as_clients_write_them():
    content, read = bytes(range(256)) + b"\xfb\xff\xfe\xff", MediaFetcher(None, ()).read
    plain = base64.b64encode(content).decode()
    spellings = plain.rstrip("="), quote(plain, safe=""), base64.encodebytes(content).decode()
    for payload in (plain, *spellings, base64.urlsafe_b64encode(content).decode()):
        assert read(f"data:image/jpg;charset=utf-8;base64,{payload}") == content
    for url, cause in (("data:,abc", "not base64"), ("data:;base64,é", "not valid base64"), ("fern.png", "not a URL")):
        with pytest.raises(InvalidRequestError, match=cause):
            read(url)


def test_a_file_is_read_only_inside_the_allowed_folder(tmp_path):
    allowed, outside = tmp_path / "media", tmp_path / "media-private"
    for folder in (allowed, outside):
        folder.mkdir()
        (folder / "a fern").write_bytes(folder.name.encode())
    (allowed / "link").symlink_to(outside / "a fern")
    (allowed / "folder").symlink_to(outside)
    (allowed / "alias").symlink_to(allowed / "a fern")
    os.mkfifo(allowed / "pipe")
    read = MediaFetcher(str(allowed), ()).read
    assert read((allowed / "a fern").as_uri()) == read(f"file://localhost{allowed}/alias") == b"media"
    names = "link", "folder/a fern", "../media-private/a fern", "%2e%2e/media-private/a fern", "pipe", "", "none", "%00"
    for url in (*(f"file://{allowed}/{name}" for name in names), (outside / "a fern").as_uri()):
        with pytest.raises(InvalidRequestError, match="not a readable file under"):
            read(url)
    for unset in (None, ""):
        with pytest.raises(InvalidRequestError, match="needs --allowed-local-media-path"):
            MediaFetcher(unset, ()).read((allowed / "a fern").as_uri())
