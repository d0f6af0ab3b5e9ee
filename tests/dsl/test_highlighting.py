from onnxgraft.catalogue.loader import load_rules
from onnxgraft.dsl.highlighting import highlight_tokens
from onnxgraft.dsl.printer import format_as_written


def test_tokens_are_classified():
    text = 'rule r { y = com.microsoft.Gelu(Neg?(const x))  where rank(x) not in [2]  y => N  misses "a" # why\n}'
    assert [token for token in highlight_tokens(text) if token[0] != "plain"] == [
        ("keyword", "rule"),
        ("operator", "com.microsoft.Gelu"),
        ("operator", "Neg"),
        ("keyword", "const"),
        ("keyword", "where"),
        ("keyword", "not in"),
        ("number", "2"),
        ("keyword", "=>"),
        ("keyword", "misses"),
        ("string", '"a"'),
        ("comment", "# why"),
    ]


def test_highlighting_preserves_the_text():
    for text in ("y = $ x", *(format_as_written(rule) for _, rule in load_rules().list_rules())):
        assert "".join(token for _, token in highlight_tokens(text)) == text
