"""--upload_model, through the real client, to a mock of the Hub on loopback."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlparse

import huggingface_hub
import pytest
from markdown_it import MarkdownIt
from support import call, edit_json, ppo, run, snapshot, stopped
from transformers import pipeline

from lm_human_preference_details.settings.records import training_record

UPLOAD = "--upload_model --exp_name try --save_path out"
NAME = "me/try__data__seed1"


@pytest.fixture
def hub(monkeypatch):
    """`repos` holds each repository's files, by their path."""
    state = SimpleNamespace(repos={}, public=set(), is_down=False)
    orgs = [{"name": "lab", "roleInOrg": "write"}, {"name": "club", "roleInOrg": "read"}]

    def answer(path, token, body):
        owner, model, action, *_ = [*path.removeprefix("/api/models/").split("/"), "", ""]
        files = state.repos.get(f"{owner}/{model}")
        if token not in ("write", "read"):
            return 401, {}
        if path == "/api/whoami-v2":
            return 200, {"name": "me", "orgs": orgs, "auth": {"accessToken": {"role": token}}}
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            name = "{organization}/{name}".format(**json.loads(body))
            if name not in state.repos and json.loads(body).get("visibility") != "private":
                state.public.add(name)
            state.repos.setdefault(name, {".gitattributes": b""})
            return 200, {"url": f"{address}/{name}"}
        if files is None:
            return 404, {}
        if action == "tree":
            return 200, [{"type": "file", "path": name, "size": 0, "oid": "0"} for name in files]
        if action == "preupload":
            modes = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return 200, {"files": modes}
        if action == "commit" and state.is_down:
            return 403, {}
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        name = f"{owner}/{model}"
        commit = {"commitUrl": f"{address}/{name}/commit/0", "commitOid": "0"}
        return 200, {"id": name, "private": name not in state.public} | commit

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            status, reply = answer(urlparse(self.path).path, token, body)
            self.send_response(status)
            if status == 404:
                self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        for name, value in {"ENDPOINT": address, "HF_HUB_DISABLE_XET": True, "HF_TOKEN_PATH": "none"}.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "write")
        yield state
        server.shutdown()


def card_of(hub):
    return huggingface_hub.ModelCard(hub.repos[NAME]["README.md"].decode())


@pytest.mark.parametrize(("flags", "name"), [("", NAME), ("--hf_entity lab", "lab/try__data__seed1")])
def test_what_arrives_is_the_saved_model(hub, flags, name):
    run(ppo, f"{UPLOAD} {flags}")
    files = (path for path in Path("out").rglob("*.*") if path.name != "training.json")
    saved = {str(path.relative_to("out")): path.read_bytes() for path in files}
    assert hub.repos == {name: saved | {".gitattributes": b""}}
    assert [path for path in saved if path.endswith(".safetensors") and "/" not in path] == [
        "model.safetensors"
    ]  # vLLM
    Path("fetched/value_head").mkdir(parents=True)
    for path, content in hub.repos[name].items():
        Path("fetched", path).write_bytes(content)
    assert pipeline("text-generation", "fetched")("the", max_new_tokens=2)[0]["generated_text"].startswith("the")


def test_the_card_gives_the_base_the_data_the_settings_and_the_figures(hub):
    paths = f"--base_model {Path('base').resolve()} --task.query_dataset {Path('more').resolve()}"
    first, last = run(ppo, f"{UPLOAD} {paths} --rewards.kl_coef 0.25").metrics
    card, accuracy = card_of(hub), training_record(Path("reward"))["held_out"]["accuracy"]
    assert {
        "| Base model | base |",
        "| Queries | more |",
        "| The reward model's comparisons | data |",
        f"| Its held-out accuracy | {accuracy:.1%} |",
        "| Episodes | 32 |",
        f"| Score | {first['objective/scores']:.2f} | {last['objective/scores']:.2f} |",
        f"| KL from the reference model, nats a response | 0.00 | {last['objective/kl']:.2f} |",
    } <= set(card.text.splitlines())
    settings = json.loads(card.text.partition("```json")[2].partition("```")[0])
    assert (settings["rewards.kl_coef"], settings["ppo.lr"], settings["seed"]) == (0.25, 0.01, 1)
    assert (card.data.pipeline_tag, card.data.base_model) == ("text-generation", None)
    assert [path for path, content in hub.repos[NAME].items() if str(Path.cwd()).encode() in content] == []


def test_a_base_from_the_hub_is_linked_and_odd_names_stay_text(hub):
    odd = "<b>*a* | [b](c) _d_\n# e"
    Path("more").rename(odd)
    call(ppo, "--exp_name try --save_path out --task.query_dataset", odd)
    edit_json("out/training.json", base_model="someone/model")
    call(ppo, f"{UPLOAD} --resume --task.query_dataset", odd)
    card = card_of(hub)
    page = MarkdownIt().enable("table").render(card.text)
    assert "<td>&lt;b&gt;*a* | [b](c) _d_\n# e</td>" in page
    assert card.data.base_model == "someone/model"


@pytest.mark.parametrize(
    ("token", "flags", "message"),
    [
        ("", "", "hf auth login"),
        ("expired", "", "Invalid user token"),
        ("read", "", "can only read"),
        ("write", "--hf_entity club", "cannot write to club"),
        ("write", "--save_path=", "give a --save_path"),
        ("write", "--exp_name a+b", "change --exp_name"),
        ("write", "--seed 2", "on the Hub already"),
    ],
)
def test_what_would_stop_the_upload_is_found_before_training(hub, refused, monkeypatch, token, flags, message):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.repos["me/try__data__seed2"] = {"README.md": b"mine"}
    refused(ppo, f"{UPLOAD} {flags}", message)
    assert hub.repos == {"me/try__data__seed2": {"README.md": b"mine"}}


def test_a_failed_upload_is_finished_without_training_again(hub, capsys):
    hub.is_down = True
    status, message = stopped(ppo, UPLOAD, capsys)
    assert (status, "--resume" in message) == (2, True)
    hub.is_down, runs = False, snapshot("runs")
    Path("out/README.md").write_text("My own card")
    call(ppo, f"{UPLOAD} --resume")
    assert (snapshot("runs"), card_of(hub).text) == (runs, "My own card")


def test_only_what_the_run_wrote_is_sent_and_it_holds_no_absolute_path(hub):
    flags = f"--base_model {Path('base').resolve()} --rewards.trained_model {Path('reward').resolve()} "
    flags += "--exp_name try --save_path out --lora_rank 2 --critic.separate"
    call(ppo, flags)
    for name in (".env", "labels.jsonl", "adapter/notes.txt"):
        Path("out", name).write_text("secret")
    call(ppo, f"{flags} --resume --upload_model")
    assert {"adapter/adapter_config.json", "critic/config.json"} < hub.repos[NAME].keys()
    for leak in (b"secret", str(Path.cwd()).encode()):
        assert [path for path, content in hub.repos[NAME].items() if leak in content] == []


def test_an_upload_is_public_only_on_request(hub, refused):
    run(ppo, f"{UPLOAD} --seed 2")
    run(ppo, f"{UPLOAD} --overwrite --hf_public")
    assert (len(hub.repos), hub.public) == (2, {NAME})
    refused(ppo, f"{UPLOAD} --overwrite", "is public")


def test_overwriting_leaves_no_weights_of_the_earlier_model(hub):
    hub.repos[NAME] = {"critic/model.safetensors": b"old", "notes.txt": b"mine"}
    run(ppo, f"{UPLOAD} --overwrite")
    assert hub.repos[NAME].keys() & {"critic/model.safetensors", "notes.txt"} == {"notes.txt"}
