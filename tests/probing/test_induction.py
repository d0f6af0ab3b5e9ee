"""Unsupported forms are induced from accepted and rejected nodes, and matched against features."""

from onnxgraft.catalogue.forms import is_matching_form
from onnxgraft.probing.induction import induce_forms


def test_only_accepted_number_generalises_to_all_others():
    forms = induce_forms([{"alpha": 1.0, "rank": 2}], [{"alpha": 0.5, "rank": 2}])
    assert forms == [{"alpha": {"not": [1.0]}}]
    assert is_matching_form(forms[0], {"alpha": 3.0}) and not is_matching_form(forms[0], {"rank": 2})


def test_conjunction_is_found_where_each_feature_alone_is_accepted():
    accepted = [{"mode": "cubic", "rank": 4}, {"mode": "linear", "rank": 5}]
    assert induce_forms(accepted, [{"mode": "cubic", "rank": 5}]) == [{"mode": ["cubic"], "rank": [5]}]


def test_feature_that_explains_most_rejections_is_chosen():
    accepted = [{"rank": 2, "w": "constant"}]
    rejected = [{"rank": 3, "w": "variable"}, {"rank": 2, "w": "variable"}]
    assert induce_forms(accepted, rejected) == [{"w": ["variable"]}]


def test_rejection_that_no_feature_explains_gives_no_form():
    assert induce_forms([{"rank": 2}], [{"rank": 2}]) == []
