import pytest
from store.fake_hub import FakeHub
from store.helpers import Origin, serving

from modelcache.sources import open_store
from support.proxy import R2Proxy


@pytest.fixture
def local(tmp_path):
    return Origin(str(tmp_path / "origin"))


@pytest.fixture
def remote(bucket):
    return Origin(f"{bucket.location}/some prefix", bucket.endpoint)


@pytest.fixture(params=["local", "remote"])
def origin(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def r2(s3, bucket):
    with serving(R2Proxy(s3.port)) as proxy:
        proxy.origin = Origin(f"r2://{bucket.name}", proxy.url)
        proxy.direct = open_store(bucket.location, bucket.endpoint)
        yield proxy


@pytest.fixture
def hub(monkeypatch, tmp_path):
    from huggingface_hub import constants

    with serving(FakeHub()) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf-home"))
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        yield server


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("modelcache.sources.retry.backoff", lambda failures: 0.001)
