"""The rule cache holds plain data, and any entry that is not intact is a miss."""

import hashlib
import json
import math
import os
import pickle

import pytest

from onnxgraft.catalogue.cache import load_cached
from onnxgraft.catalogue.loader import load_rules
from onnxgraft.catalogue.serialization import deserialize_graph, serialize_graph
from onnxgraft.dsl import syntax


@pytest.fixture
def rule_file(tmp_path, monkeypatch):
    load_rules()  # the built-in packs stay in memory, so the directory below gets one entry
    monkeypatch.setenv("ONNXGRAFT_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "r.graft"
    path.write_text("rule original { y = Neg(Neg(x)) y => x }")
    return path


@pytest.fixture
def entry_path(rule_file, tmp_path):
    load_rules(rule_file)
    [path] = (tmp_path / "cache").iterdir()
    return path


def load_rule_name(rule_file):
    return load_rules(rule_file).capabilities["r"].rules[0].name


def write_payload(path, payload):
    path.write_bytes(hashlib.sha256(payload).hexdigest().encode() + b"\n" + payload)


def test_cached_catalogue_equals_the_parsed_one(rule_file):
    parsed = load_cached([rule_file], load_rules)
    restored = load_cached([rule_file], lambda: pytest.fail("cache miss"))
    assert repr(restored) == repr(parsed)
    assert [vars(target) for target in restored.targets.values()] == list(map(vars, parsed.targets.values()))
    for (_, actual), (_, expected) in zip(restored.list_rules(), parsed.list_rules(), strict=True):
        assert (actual, actual.plan) == (expected, expected.plan)
        actual_spans, expected_spans = (
            [node.span.text for node in syntax.walk_tree(rule, into_definitions=True)] for rule in (actual, expected)
        )
        assert actual_spans == expected_spans


def test_round_trip_preserves_types_and_shared_references():
    shared = [1, 1.0, True, "1", None, -0.0, math.inf, "\udc80", 2**70]
    root = {"first": shared, ("second", 2): shared, "empty": ((), [], [], {}, frozenset())}
    restored = deserialize_graph(serialize_graph(root, {}), {})
    assert repr(restored) == repr(root)
    assert restored["first"] is restored["second", 2]
    assert restored["empty"][1] is not restored["empty"][2]


def test_pickle_in_an_entry_is_not_executed(rule_file, entry_path, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    for write_entry in (type(entry_path).write_bytes, write_payload):
        write_entry(entry_path, pickle.dumps(DirectoryCreator()))
        assert load_rule_name(rule_file) == "original"
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    "batch", [["PosixPath", 1, 1], ["list", 10**12, 0], ["Catalogue", 1, 1], ["tuple", 1, 9], ["tuple", 1, 2], None]
)
def test_malformed_entry_is_a_miss(rule_file, entry_path, batch):
    write_payload(entry_path, json.dumps([["text"], [batch], -1]).encode() + b"\n" + bytes(8))
    assert load_rule_name(rule_file) == "original"


def test_damaged_entry_is_a_miss_and_is_replaced(rule_file, entry_path):
    entry_path.write_bytes(entry_path.read_bytes().replace(b"original", b"modified"))
    assert load_rule_name(rule_file) == "original"
    assert b"modified" not in entry_path.read_bytes()


@pytest.mark.skipif(os.name != "posix", reason="needs user ids")
def test_entry_of_another_user_is_a_miss(rule_file, entry_path, monkeypatch):
    write_payload(entry_path, entry_path.read_bytes().partition(b"\n")[2].replace(b"original", b"modified"))
    assert load_rule_name(rule_file) == "modified"
    status = entry_path.lstat()
    foreign_status = os.stat_result((*status[:4], os.geteuid() + 1, *status[5:]))
    monkeypatch.setattr(type(entry_path), "lstat", lambda path: foreign_status)
    assert load_rule_name(rule_file) == "original"
