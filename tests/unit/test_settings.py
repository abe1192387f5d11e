import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelcache.errors import Invalid
from modelcache.settings import Settings, load_settings, parse_address, parse_size

odd_text = st.lists(
    st.sampled_from([*"019.%-: /~\0", "Mi", "GB", "i", "e", "nan", "inf", "s3://", "9" * 40]),
    max_size=4,
).map("".join)
odd_values = odd_text | st.integers() | st.floats() | st.booleans() | st.lists(odd_text, max_size=2)


def test_flag_then_environment_then_file_then_default(tmp_path, monkeypatch):
    config = tmp_path / "c.toml"
    config.write_text("gpus = 1\nread_timeout = 1\nrefresh_interval = 1\n")
    monkeypatch.setenv("MODELCACHE_GPUS", "2")
    monkeypatch.setenv("MODELCACHE_READ_TIMEOUT", "2")
    found = load_settings(config, gpus="0", read_timeout=None, volume=())
    assert (found.gpus, found.read_timeout, found.refresh_interval) == (0, 2, 1)
    assert found.cache_size == "75%"


def test_a_file_as_people_save_it(tmp_path):
    config = tmp_path / "c.toml"
    text = '# é\r\norigin = "s3://b/p/"\r\ncache-size = 1000\r\nvolume = "/v/"\r\n'
    config.write_bytes(text.encode("utf-8-sig"))
    found = load_settings(config)
    assert (found.origin, found.volume, found.cache_limit()) == ("s3://b/p", ("/v",), 1000)


def test_lists_and_switches_in_the_environment(monkeypatch):
    monkeypatch.setenv("MODELCACHE_VOLUME", "/a, /b/")
    monkeypatch.setenv("MODELCACHE_NO_PASSTHROUGH", "true")
    monkeypatch.setenv("MODELCACHE_SERVICE_HOST", "set by Kubernetes")
    found = load_settings()
    assert (found.volume, found.no_passthrough) == (("/a", "/b"), True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"cache_siz = 1", "did you mean cache_size"),
        (b"origin = s3://b", "not valid UTF-8 TOML"),
        ("gpus = 1".encode("utf-16"), "not valid UTF-8 TOML"),
        (b"gpus = -1", "gpus"),
        (b"memory_cap = '64Mi'", "too small"),
        (b"cache_size = '101%'", "0% to 100%"),
        (None, "cannot read"),
    ],
)
def test_a_bad_file_says_why(tmp_path, content, message):
    if content:
        (tmp_path / "c.toml").write_bytes(content)
    with pytest.raises(Invalid, match=message):
        load_settings(tmp_path / "c.toml")


def test_a_misspelt_variable_is_caught(monkeypatch):
    monkeypatch.setenv("MODELCACHE_ORIGN", "/o")
    with pytest.raises(Invalid, match="did you mean MODELCACHE_ORIGIN"):
        load_settings()


def test_sizes_and_addresses(tmp_path):
    sizes = {"256Mi": 256 << 20, "4GiB": 4 << 30, "500G": 500 * 10**9, "1.5 GB": 15 * 10**8}
    assert {text: parse_size(text) for text in sizes} == sizes
    half = load_settings(cache_dir=tmp_path / "not/yet", cache_size="50%").cache_limit()
    assert half == shutil.disk_usage(tmp_path).total // 2
    assert parse_address("[::1]:80") == ("::1", 80)


@pytest.mark.parametrize("text", ["²", "9" * 400 + ".0"], ids=["superscript", "overflow"])
def test_a_size_that_is_almost_a_number_is_refused(text):
    with pytest.raises(Invalid):
        parse_size(text)


@pytest.mark.parametrize("location", ["~\0", "/mnt/a\0b"], ids=["home", "absolute"])
def test_a_location_with_a_nul_is_refused(location):
    with pytest.raises(Invalid, match="NUL"):
        load_settings(mountpoint=location)


@pytest.mark.parametrize("name", Settings.__struct_fields__)
@given(value=odd_values)
def test_any_value_is_refused_in_one_line_or_usable(name, value):
    try:
        found = load_settings(**{name: value})
    except Invalid as error:
        assert "\n" not in str(error)
    else:
        assert found.cache_limit() >= 0 and found.read_timeout > 0
