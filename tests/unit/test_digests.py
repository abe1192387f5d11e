from itertools import pairwise

from blake3 import blake3
from hypothesis import given
from hypothesis import strategies as st

from modelcache.snapshot.digests import BlobHasher, digest_of
from support import MIB, noise

DATA = noise(1, 3 * MIB + 1)
near_an_edge = st.builds(
    lambda n, off: max(n * MIB + off, 0), st.integers(0, 3), st.integers(-1, 1)
)


def test_digests_are_what_b3sum_prints():
    assert digest_of(b"") == "af1349b9f5f9a1a6a0404dea36dcc9499bcb25c9adc112b7cc9a93cae41f3262"


@given(near_an_edge, st.lists(near_an_edge | st.integers(0, 3 * MIB), max_size=5))
def test_the_spec_does_not_depend_on_how_the_bytes_arrive(size, cuts):
    data, hasher = DATA[:size], BlobHasher()
    for start, end in pairwise([0, *sorted(min(cut, size) for cut in cuts), size]):
        hasher.update(data[start:end])
    chunks = [data[at : at + MIB] for at in range(0, size, MIB)]
    table = b"".join(blake3(chunk).digest() for chunk in chunks) if size > MIB else b""
    spec = hasher.spec()
    assert hasher.table() == table
    assert spec == (digest_of(data), size, digest_of(table) if table else None)
    assert spec.table_size == len(table)
    assert [spec.chunk_length(n) for n in range(spec.chunks)] == list(map(len, chunks))
