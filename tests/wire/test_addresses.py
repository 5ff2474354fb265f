"""The address policy, as pure functions: nothing here opens a connection."""

from ipaddress import ip_address

import pytest

from epd_proxy.config.schema import MediaRules
from epd_proxy.wire.addresses import HostRules, RefusedUrlError, literal_address, parse_url

PRIVATE = [
    *("127.0.0.1", "127.1", "2130706433", "0x7f.1", "0177.0.0.01", "0X7F000001", "127.0.0.1.", "0"),
    *("①②⑦.0.0.1", "127。0。0。1", "localhost", "LOCALHOST.", "a.localhost", "u:p@127.0.0.1"),
    *(
        "[::1]",
        "[::]",
        "[::ffff:127.0.0.1]",
        "[::ffff:7f00:1]",
        "[::127.0.0.1]",
        "[64:ff9b::a00:1]",
    ),
    *("[2002:a00:1::]", "[fc00::1]", "[fec0::1]", "[ff02::1]", "224.0.0.1", "255.255.255.255"),
    *("10.1.2.3", "172.16.0.1", "192.168.0.1", "100.64.0.1", "198.18.0.1"),
]
NEVER = [
    *("169.254.169.254", "2852039166", "0xa9.254.43518", "[::ffff:169.254.169.254]", "[fe80::1]"),
    *("[fe80::1%25eth0]", "[fd00:ec2::254]", "[64:ff9b::a9fe:a9fe]", "100.100.100.200"),
    *("168.63.129.16", "Metadata.Google.Internal."),
]


def judge(host, allowed=(), resolves_to="93.184.216.34"):
    rules = HostRules(MediaRules(allowed_hosts=allowed).allowed_hosts)
    name = parse_url(f"http://{host}/a.png").raw_host
    rules.check_name(name)
    if literal_address(name) is None:
        rules.check_address(name, ip_address(resolves_to))
    return True


@pytest.mark.parametrize("allowed", [(), ("*",), ("cdn.example",)])
@pytest.mark.parametrize("host", PRIVATE)
def test_private_addresses_are_refused_in_every_spelling(host, allowed):
    with pytest.raises(RefusedUrlError, match="allowed_hosts"):
        judge(host, allowed)


@pytest.mark.parametrize("host", NEVER)
def test_metadata_addresses_are_refused_even_when_listed(host):
    with pytest.raises(RefusedUrlError, match="never"):
        judge(host, ("0.0.0.0/0", "::/0", "*.internal"))


@pytest.mark.parametrize(
    ("host", "allowed", "resolves_to", "is_allowed"),
    [
        ("cdn.example", (), "93.184.216.34", True),
        ("[2606:2800:220:1::1]", (), "::1", True),
        ("cdn.example", (), "10.0.0.1", False),
        ("cdn.example", ("*",), "10.0.0.1", False),
        ("cdn.example", ("other.example",), "93.184.216.34", False),
        ("cdn.example", ("10.0.0.0/8",), "93.184.216.34", False),
        ("cdn.example", ("*", "10.0.0.0/8"), "93.184.216.34", True),
        ("CDN.example.", ("Cdn.Example",), "10.0.0.1", True),
        ("cdn.example", ("cdn.example",), "169.254.169.254", False),
        ("a.b.example", ("*.example",), "10.0.0.1", True),
        ("evilexample", ("*.example",), "93.184.216.34", False),
        ("cdn.example", ("10.0.0.0/8",), "10.0.0.1", True),
        ("0xa.1", ("10.0.0.1",), "::1", True),
    ],
)
def test_allowed_hosts(host, allowed, resolves_to, is_allowed):
    if is_allowed:
        assert judge(host, allowed, resolves_to)
    else:
        with pytest.raises(RefusedUrlError):
            judge(host, allowed, resolves_to)


@pytest.mark.parametrize(
    "url",
    [
        *("http://good.example\\@10.0.0.1/", "http://a\t.example/", "http://%31%32%37.0.0.1/"),
        *(
            "http:///a",
            "http:10.0.0.1",
            "ftp://a.example/",
            "file:///etc/passwd",
            "http://a:99999/",
        ),
        *("http://[::1/", "http://a..example/", "http://\ud800/"),
    ],
    ids=range(11),
)
def test_urls_that_parsers_could_read_differently(url):
    with pytest.raises(RefusedUrlError):
        parse_url(url)


def test_a_signed_url_is_not_quoted_again():
    url = "https://b.example/a%2Fb%7E.png?sig=a%2Bb%3D&x=%2F"
    assert str(parse_url(url)) == url
