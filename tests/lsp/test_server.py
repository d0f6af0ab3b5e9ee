"""Drives `onnxgraft lsp` through its protocol, over stdio."""

import json
import subprocess
import sys
import threading
from itertools import count

import pytest

import onnxgraft
from onnxgraft.dsl.vocabulary import FUNCTIONS
from onnxgraft.lsp.descriptions import describe_function
from tests.support import ROOT

TIMEOUT_SECONDS = 120
COMMON = "# Twice `x`.\nfn twice(x) = Add(x, x)\n"
RULE = 'rule r {\r\n  y = Elu(x, alpha=a)  where "😀\u2028" != "" and attr(y, "alhpa") > a\r\n  y => twice(x)\r\n}\r\n'


class Client:
    def __init__(self, process):
        self.process, self.ids, self.diagnostics = process, count(1), {}

    def send_message(self, method, params, **fields):
        body = json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **fields}).encode()
        self.process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self.process.stdin.flush()

    def read_message(self):
        headers = dict(line.split(b": ") for line in iter(lambda: self.process.stdout.readline().strip(), b""))
        message = json.loads(self.process.stdout.read(int(headers[b"Content-Length"])))
        if message.get("method") == "textDocument/publishDiagnostics":
            params = message["params"]
            self.diagnostics[params["uri"], params.get("version")] = params["diagnostics"]
        return message

    def send_request(self, method, params):
        self.send_message(method, params, id=(request_id := next(self.ids)))
        while (message := self.read_message()).get("id") != request_id:
            pass
        assert "error" not in message
        return message["result"]

    def open_document(self, uri, text):
        document = {"uri": uri, "languageId": "graft", "version": 1, "text": text}
        self.send_message("textDocument/didOpen", {"textDocument": document})

    def change_document(self, uri, version, text):
        params = {"textDocument": {"uri": uri, "version": version}, "contentChanges": [{"text": text}]}
        self.send_message("textDocument/didChange", params)

    def wait_for_diagnostics(self, uri, version):
        while (uri, version) not in self.diagnostics:
            self.read_message()
        return self.diagnostics[uri, version]

    def query_position(self, method, uri, position):
        return self.send_request(f"textDocument/{method}", {"textDocument": {"uri": uri}, "position": position})

    def format_document(self, uri):
        options = {"tabSize": 2, "insertSpaces": True}
        return self.send_request("textDocument/formatting", {"textDocument": {"uri": uri}, "options": options})


def find_position(text, substring):
    *lines, prefix = text[: text.index(substring)].split("\n")
    return {"line": len(lines), "character": len(prefix.encode("utf-16-le")) // 2}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    command = [sys.executable, "-m", "onnxgraft", "lsp", "--stdio"]
    log_path = tmp_path_factory.mktemp("server") / "stderr.log"
    with (
        log_path.open("wb") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, cwd=ROOT) as process,
    ):
        (watchdog := threading.Timer(TIMEOUT_SECONDS, process.kill)).start()
        try:
            client = Client(process)
            result = client.send_request("initialize", {"processId": None, "rootUri": None, "capabilities": {}})
            assert result["capabilities"]["positionEncoding"] == "utf-16"
            client.send_message("initialized", {})
            yield client
            client.send_request("shutdown", None)
            client.send_message("exit", None)
            assert process.wait() == 0
            assert b"Traceback" not in log_path.read_bytes()
        finally:
            watchdog.cancel()
            process.kill()


@pytest.fixture
def uri(client, tmp_path):
    """An open rule file of a pack, whose text on disk is stale."""
    (directory := tmp_path / "größe 1").mkdir()
    capability = {"flag": "acme", "numerics": "exact", "sources": ["r.graft"]}
    pack = {"format": 2, "name": "acme", "sources": ["common.graft"], "capabilities": [capability]}
    for name, text in {"pack.json": json.dumps(pack), "common.graft": COMMON, "r.graft": ""}.items():
        (directory / name).write_text(text)
    client.open_document(uri := (directory / "r.graft").as_uri(), RULE)
    yield uri
    client.send_message("textDocument/didClose", {"textDocument": {"uri": uri}})


def test_diagnostics_follow_edits(client, uri):
    (diagnostic,) = client.wait_for_diagnostics(uri, 1)
    assert "did you mean 'alpha'" in diagnostic["message"]
    assert diagnostic["range"] == {"start": find_position(RULE, '"alhpa'), "end": find_position(RULE, ") > a")}
    client.change_document(uri, 2, broken := RULE.replace("=>", "->"))
    (diagnostic,) = client.wait_for_diagnostics(uri, 2)
    assert (diagnostic["severity"], diagnostic["range"]["start"]) == (1, find_position(broken, "->"))
    client.change_document(uri, 3, RULE.replace("alhpa", "alpha"))
    assert client.wait_for_diagnostics(uri, 3) == []


def test_hover(client, uri):
    expected_texts = {"Elu": "Elu(X, alpha: float = 1)", "alpha": "Coefficient", "attr": "attribute", "twice": "Twice"}
    for word, expected in expected_texts.items():
        hover = client.query_position("hover", uri, position := find_position(RULE, word))
        assert expected in hover["contents"]["value"]
        assert hover["range"]["start"] == position
    assert client.query_position("hover", uri, {"line": 99, "character": 99}) is None


def test_completion_and_definition_in_text_that_does_not_parse(client, uri):
    text = "fn own(x) = x\nrule r {\n  let first = own(twice(view_as(x, [1])))\n  y = com.microsoft.Ge + Gemm(f(x), tr"
    client.change_document(uri, 2, text)
    items = client.query_position("completion", uri, end := find_position(text + "$", "$"))
    labels = [item["label"] for item in items]
    assert labels[:4] == ["alpha=", "beta=", "transA=", "transB="]
    assert {"first", "own", "twice", "view_as", "rank", "Relu", "com.microsoft.Gelu", "where"} <= set(labels)
    assert "is_viewable" not in labels  # private to the prelude
    assert items[0]["textEdit"]["range"] == {"start": find_position(text + "$", "tr$"), "end": end}
    location = client.query_position("definition", uri, find_position(text, "twice"))
    assert location["uri"] == uri.replace("r.graft", "common.graft")
    assert location["range"]["start"] == find_position(COMMON, "twice")
    location = client.query_position("definition", uri, find_position(text, "own(twice"))
    assert (location["uri"], location["range"]["start"]) == (uri, find_position(text, "own"))
    assert client.query_position("definition", uri, find_position(text, "view_as"))["uri"].endswith("/prelude.graft")
    assert client.format_document(uri) == []


def test_unsaved_document_is_checked_and_formatted(client):
    client.open_document(uri := "untitled:Untitled-1", text := "rule r{y=Rleu(x) y=>x} # 😀")
    (edit,) = client.format_document(uri)
    assert edit["newText"] == "rule r {\n  y = Rleu(x)\n  y => x\n}  # 😀\n"
    assert edit["range"] == {"start": find_position(text, "rule"), "end": find_position(text + "$", "$")}
    assert "did you mean 'Relu'" in client.wait_for_diagnostics(uri, 1)[0]["message"]
    assert client.query_position("completion", uri, find_position(text, "😀")) == []


def test_diagnostic_in_a_json_tree(client, tmp_path):
    rule = {
        "name": "r",
        "match": "y = Neg(x)",
        "where": {"call": "supports", "args": [{"string": "Atention"}]},
        "replace": {"root": "y", "value": "x"},
    }
    pack = {"format": 2, "name": "acme", "capabilities": [{"flag": "acme", "numerics": "exact", "rules": [rule]}]}
    client.open_document(uri := (tmp_path / "pack.json").as_uri(), text := json.dumps(pack))
    (diagnostic,) = client.wait_for_diagnostics(uri, 1)
    assert "did you mean 'Attention'" in diagnostic["message"]
    assert diagnostic["range"]["start"] == find_position(text, '{"string"')


def test_every_function_has_a_description():
    assert [name for name in FUNCTIONS if describe_function(name).endswith("```")] == []


def test_missing_extra_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygls", None)
    with pytest.raises(onnxgraft.InputError, match=r"onnxgraft\[lsp\]"):
        onnxgraft.serve_lsp()
