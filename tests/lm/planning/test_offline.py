"""Planning a model from the Hub with no network. The Hub is a double, and no socket is opened."""

import hashlib
import json
import time

import huggingface_hub as hub
import pytest
from huggingface_hub.utils import _http, httpx
from mlx_lm import utils

from sharded_lm import lora, plan
from tests.support.tiny_model import DATA, write_model

NAME, COMMIT = "owner/name", "c0ffee" * 6 + "0000"
JOB = ["--num-layers=2", "--max-seq-length=32", "--ranks=1", "--memory=1GB", "--json"]


class Hub:
    """Serves a folder as the repository `NAME`, until `fault` is set."""

    def __init__(self, folder):
        paths = filter(lambda path: path.is_file(), folder.rglob("*"))
        self.files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        self.folder, self.fault = folder, None

    def answer(self, request):
        if self.fault:
            raise self.fault("no route to the Hub", request=request)
        path = request.url.path
        if "/resolve/" in path:
            content = self.files[path.partition(f"/{COMMIT}/")[2]]
            headers = {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": COMMIT}
            return httpx.Response(200, headers=headers, content=content)
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(content), "oid": COMMIT}
                for name, content in self.files.items()
            ]
            return httpx.Response(200, json=tree)
        siblings = [{"rfilename": name} for name in self.files]
        return httpx.Response(200, json={"id": NAME, "sha": COMMIT, "siblings": siblings})


@pytest.fixture
def served(tmp_path, monkeypatch):
    folder = write_model(tmp_path / "repository", max_position_embeddings=64)
    (folder / "original").mkdir()
    (folder / "original" / "tokenizer.model").write_text("which mlx-lm never fetches")
    served = Hub(folder)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # Between the client's retries.
    hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(served.answer)))
    yield served
    hub.set_client_factory(_http.default_client_factory)


def planned(model, capsys):
    plan.main(["--model", str(model), *JOB])
    return json.loads(capsys.readouterr().out) | {"model": None, "notes": None}


FAULTS = pytest.mark.parametrize("fault", [httpx.ConnectError, httpx.ProxyError])


@pytest.mark.parametrize("patterns", [None, ["*.json"]], ids=["whole", "without weights"])
def test_a_model_that_mlx_lm_has_cached_is_planned_with_no_network(served, patterns, capsys):
    utils._download(NAME, allow_patterns=patterns)
    served.fault = httpx.ConnectError
    got, want = planned(NAME, capsys), planned(served.folder, capsys)
    if patterns:  # The weights might be float16, whose loss stage 1 cannot scale.
        want["advice"]["zero_stage"] = 2
    assert got == want


@FAULTS
def test_a_model_that_is_not_cached_gets_one_line(served, fault):
    served.fault = fault
    with pytest.raises(SystemExit) as stop:
        plan.main(["--model", NAME, *JOB])
    (line,) = stop.value.code.splitlines()
    assert line.startswith(f"sharded_lm.plan: error: --model: cannot fetch {NAME}")


@FAULTS
def test_training_a_model_that_is_not_cached_gets_one_line(served, fault, tmp_path, capsys):
    served.fault = fault
    job = ["--train", "--zero-stage=3", f"--data={DATA}", f"--adapter-path={tmp_path / 'out'}"]
    with pytest.raises(SystemExit):
        lora.main(["--model", NAME, *job])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"sharded_lm.lora: error: cannot load the model {NAME}")
