import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelcache.errors import Invalid
from modelcache.snapshot import layout
from modelcache.snapshot.refs import KINDS, Ref, Repo, decode_pointer, parse_target

ID = "0123456789abcdef" * 4
pieces = st.sampled_from([*KINDS, *"/:-._%aB1é \n\0\udcff", "..", "--", "%2F", "org/name"])
typed = st.lists(pieces, max_size=7).map("".join) | st.text(max_size=12)


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("org/name", "models/org/name/main"),
        ("gpt2:v1", "models/_/gpt2/v1"),
        (" Qwen/Qwen2.5-0.5B_x/\n", "models/Qwen/Qwen2.5-0.5B_x/main"),
        ("datasets/org/name:refs/pr/1", "datasets/org/name/refs%2Fpr%2F1"),
        ("datasets/squad", "datasets/_/squad/main"),
        ("o/n:a b+c%#:é", "models/o/n/a%20b%2Bc%25%23%3A%C3%A9"),
    ],
)
def test_refs_as_people_type_them(text, path):
    assert Ref.parse(text).path == path


@pytest.mark.parametrize(
    "text", ["", "a/b/c", "o/a--b", "../n", "o/n:", "o/n:..", "o/n:a//b", "o/n:" + "é" * 50]
)
def test_bad_refs(text):
    with pytest.raises(Invalid):
        Ref.parse(text)


@given(typed, typed)
def test_any_text_is_refused_or_survives_every_spelling(name, tag):
    for text in (name, f"{name}:{tag}", f"o/n:{tag}"):
        try:
            ref = Ref.parse(text)
        except Invalid as error:
            assert "\n" not in str(error)
            continue
        assert Ref.parse(str(ref)) == Ref.from_path(ref.path) == ref
        assert Repo.from_hub_folder(ref.repo.hub_folder) == ref.repo
        parts = layout.ref_key(ref).split("/")
        assert len(parts) == 5 and not {"", ".", ".."} & set(parts)


@given(typed)
def test_a_ref_has_one_stored_spelling(segment):
    try:
        ref = Ref.from_path(f"models/o/n/{segment}")
    except Invalid as error:
        assert "\n" not in str(error)
    else:
        assert ref.segment == segment


def test_an_id_is_a_target():
    assert parse_target(ID + "\n") == ID
    assert parse_target(ID[1:]) == Ref.parse(ID[1:])


@given(st.sampled_from([b"", b"\xef\xbb\xbf", b" "]), st.sampled_from([b"", b"\n", b"\r\n"]))
def test_a_pointer_as_editors_save_it(before, after):
    assert decode_pointer("key", before + ID.encode() + after) == ID


@given(st.integers(0, 63), st.binary(max_size=3).filter(lambda b: len(b) != 1 or not b.isalnum()))
def test_a_damaged_pointer_is_refused_by_name_or_is_an_id(at, junk):
    try:
        snapshot = decode_pointer("refs/x", ID[:at].encode() + junk + ID[at + 1 :].encode())
    except Invalid as error:
        assert "refs/x" in str(error)
    else:
        assert len(bytes.fromhex(snapshot)) == 32


@given(st.integers(0, 30), st.integers(0, 3), st.binary(max_size=4))
def test_a_damaged_marker_is_refused_by_name_or_is_version_1(at, dropped, inserted):
    data = layout.encode_marker("origin")
    try:
        marker = layout.decode_marker("/store", data[:at] + inserted + data[at + dropped :])
    except Invalid as error:
        assert "/store" in str(error)
    else:
        assert marker.version == 1


def test_an_unknown_store_version_is_named():
    with pytest.raises(Invalid, match="version 2; upgrade"):
        layout.decode_marker("/store", b'{"version": 2, "new": []}')
