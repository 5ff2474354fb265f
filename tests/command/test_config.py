import argparse
import codecs
import re
from pathlib import Path

import pytest

from epd_proxy import Config, ConfigError, load_config
from epd_proxy.config.flags import add_serve_flags, load_from_flags
from epd_proxy.config.schema import Section

ROOT = Path(__file__).parents[2]
GOOD = "fleets:  # café\n  a:\n    api_key: 0123\n    decode:\n      workers: [http://d:1/]\n"


def load(tmp_path, content):
    file = tmp_path / "p.yaml"
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(file)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_saved_on_windows_works(tmp_path, encoding):
    fleet = load(tmp_path, GOOD.replace("\n", "\r\n").encode(encoding)).fleets["a"]
    assert (fleet.api_key, fleet.decode.workers[0].url) == ("0123", "http://d:1")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            GOOD.replace("decode", "decoder"),
            "line 4: fleets.a.decoder: unknown key; did you mean decode?",
        ),
        (GOOD + "    metadata_format: jsno\n", "line 6: .*did you mean json?"),
        (GOOD + "listen: {port: eighty}\n", "line 6: listen.port: expected a valid integer"),
        (
            GOOD.replace("http://", ""),
            r"line 5: fleets.a.decode.workers\[0\].url: expected one URL",
        ),
        (GOOD.replace("1/", "1/v1"), "leave /v1 out"),
        (GOOD.replace("    decode", "\tdecode"), "line 4: .*spaces, not tabs"),
        (GOOD + "    api_key: x\n", "line 6: api_key is given twice"),
        (GOOD.replace("0123", "${NOT_SET}"), "line 3: fleets.a.api_key: set NOT_SET"),
        (GOOD + "  b: {decode: {workers: [http://e]}}\n", "a and b both serve any model"),
        (GOOD + "    encode: {workers: []}\n", "encode.workers needs at least one URL"),
        (GOOD + "timeouts: {encode: -1}\n", "timeouts.encode: expected greater than 0"),
        (GOOD + "    dynamic_registration: true\n", "admin_key"),
        (GOOD.replace("0123", "${KEY:-}"), "line 3: .*no default"),
        (GOOD + "processes: !!int two\n", "leave the tag out"),
        ("", "at least `fleets:`"),
        ("listen: {}", "fleets: is required"),
        (codecs.BOM_UTF8 + b"\x00\x01", "not a YAML text file"),
    ],
    ids=range(17),
)
def test_a_bad_file_names_its_line_or_key(tmp_path, content, expected):
    with pytest.raises(ConfigError, match=expected):
        load(tmp_path, content)


def test_the_environment_is_read_as_text_and_never_as_yaml(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "a: [b #c\n")
    monkeypatch.setenv("PORT", "9000")
    text = GOOD.replace("0123", "${KEY}") + "    cache_epoch: $${x}\nlisten:\n  port: ${PORT}\n"
    config = load(tmp_path, text)
    assert (config.fleets["a"].api_key, config.listen.port) == ("a: [b #c", 9000)
    assert config.fleets["a"].cache_epoch == "${x}"


def from_flags(line):
    parser = argparse.ArgumentParser()
    add_serve_flags(parser)
    args = parser.parse_args(line.split())
    return load_from_flags(args)


def test_the_example_proxys_flags_and_variables(monkeypatch):
    monkeypatch.setenv("ENCODER_MAX_BATCH_SIZE", "3")
    monkeypatch.setenv("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "8")
    config = from_flags(
        "--host h --port 1 --encode-servers-urls http://e1,http://e2 --prefill-servers-urls Disable"
        " --decode-servers-urls http://d1,http://d2 --no-rewrite --decode-retries 0 --log-requests"
        " --enable-per-video-kwargs-slicing --probe-interval 0 --ec-consumer-dp-size 2"
        " --ec-consumer-zmq-addrs tcp://a:1,tcp://a:2,tcp://b:1,tcp://b:2"
    )
    (fleet,) = config.fleets.values()
    assert (fleet.prefill, fleet.metadata_format, fleet.encode.max_batch_images) == (None, "raw", 3)
    assert fleet.decode.workers[1].ec_zmq_addrs == ("tcp://b:1", "tcp://b:2")
    assert (config.retries.per_request, config.timeouts.worker_keep_alive) == (0, 4)


def test_flags_override_the_file(tmp_path):
    (tmp_path / "p.yaml").write_text(GOOD + "listen: {host: kept, port: 1}\n", "utf-8")
    config = from_flags(f"--config {tmp_path}/p.yaml --port 2 --decode-servers-urls http://x")
    assert (config.listen.host, config.listen.port) == ("kept", 2)
    assert [worker.url for worker in config.fleets["a"].decode.workers] == ["http://x"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--encode-servers-urls http://e", "--decode-servers-urls"),
        ("--dynamic-registration", "ADMIN_API_KEY"),
        ("--dynamic-registration --decode-servers-urls http://d", "excludes"),
        ("--decode-servers-urls http://d --ec-consumer-zmq-addrs tcp://a:1,tcp://a:2", "needs 1"),
        ("--config /no/such/file", "No such file"),
    ],
)
def test_flags_that_cannot_work(line, expected):
    with pytest.raises(ConfigError, match=expected):
        from_flags(line)


@pytest.mark.parametrize("file", sorted(ROOT.glob("config/*.yaml")), ids=lambda file: file.name)
def test_the_example_files_load(file, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", file.read_text()):
        monkeypatch.setenv(name, "value")
    assert load_config(file).fleets


def test_the_reference_lists_every_key_and_no_other():
    def sections(kind):
        return [found for child in kind.__subclasses__() for found in (child, *sections(child))]

    keys = {key for section in sections(Section) for key in section.model_fields}
    text = (ROOT / "docs/configuration.md").read_text()
    rows = re.findall(r"^\| `([a-z][\w.]*)` \|(?: `([^`]*)` \|)?", text, flags=re.MULTILINE)
    assert {word for path, _ in rows for word in path.split(".")} == keys
    defaults = load_config({"fleets": {"a": {"decode": {"workers": "http://d"}}}})
    for path, default in rows:
        section, _, key = path.partition(".")
        if (
            section in Config.model_fields
            and section not in ("fleets", "tenants")
            and key
            and default
        ):
            value = getattr(getattr(defaults, section), key)
            assert default == {(): "[]", None: "null", "": '""'}.get(value, str(value))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_value_comes_from_a_file_as_people_save_it(tmp_path, encoding):
    (file := tmp_path / "my key").write_text("a: ${b}\r\n", encoding)
    auth = {"admin_key": f"${{file:{file}}}", "read_key": f"$${{file:{file}}}"}
    auth = load_config({"auth": auth, "fleets": {"f": {"decode": {"workers": "http://d"}}}}).auth
    assert (auth.admin_key, auth.read_key) == ("a: ${b}", f"${{file:{file}}}")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("none", "No such file"),
        ("", "is not a file"),
        ("blank", "is empty"),
        ("large", "more than"),
    ],
)
def test_a_file_that_cannot_give_a_value_is_named(tmp_path, name, words):
    (tmp_path / "blank").write_text("\n")
    (tmp_path / "large").write_text("k" * 100_000)
    with pytest.raises(ConfigError, match=f"auth.admin_key: .*{words}"):
        load_config({"auth": {"admin_key": f"${{file:{tmp_path / name}}}"}})
