"""The protocol side of the language server: documents, positions and messages."""

import asyncio
import os
import re
from importlib.metadata import version
from pathlib import Path

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from onnxgraft.dsl.formatter import format_source
from onnxgraft.dsl.source import RuleError, Source, Span
from onnxgraft.lint.diagnostic import LintDiagnostic
from onnxgraft.lint.workspace import analyze_file
from onnxgraft.lsp.symbols import SymbolTable

_DEBOUNCE_SECONDS = 0.25
_SEVERITIES = {"error": types.DiagnosticSeverity.Error, "warning": types.DiagnosticSeverity.Warning}

type _PositionParams = types.HoverParams | types.DefinitionParams | types.CompletionParams
type _ChangeParams = (
    types.DidOpenTextDocumentParams | types.DidChangeTextDocumentParams | types.DidSaveTextDocumentParams
)


class RuleServer(LanguageServer):
    def __init__(self) -> None:
        # Incremental edits would be misplaced after a form feed or U+2028, at which pygls also splits lines.
        super().__init__("onnxgraft", version("onnxgraft"), types.TextDocumentSyncKind.Full)
        self._revision = 0  # counts changes to any document
        self._diagnostics_task: asyncio.Task[None] | None = None
        self._symbols: dict[str, tuple[int, SymbolTable]] = {}  # by URI, with the revision that they describe

    def _get_text(self, uri: str) -> str:
        """The text of the document `uri`, as `read_text` would return it. A space keeps a BOM's column."""
        return re.sub(r"\r\n?", "\n", re.sub(r"\A\ufeff", " ", self.workspace.get_text_document(uri).source))

    def _get_texts(self) -> dict[Path, str]:
        uris = (document.uri for document in self.workspace.text_documents.values())
        return {_get_path(uri): self._get_text(uri) for uri in uris}

    def _find_symbols(self, params: _PositionParams) -> tuple[SymbolTable, int]:
        """The symbols of the document of `params`, and the offset of its position."""
        uri = params.text_document.uri
        revision, symbols = self._symbols.get(uri, (None, None))
        if symbols is None or revision != self._revision:
            symbols = SymbolTable(_get_path(uri), self._get_texts() | {_get_path(uri): self._get_text(uri)}, symbols)
            self._symbols[uri] = self._revision, symbols
        lines = re.split(r"(?<=\n)", symbols.source.text)
        position = self.workspace.position_codec.position_from_client_units(lines, params.position)
        return symbols, min(sum(map(len, lines[: position.line])) + position.character, len(symbols.source.text))

    def _encode_range(self, span: Span) -> types.Range:
        def encode_position(offset: int) -> types.Position:
            before = span.source.file_text[:offset]
            column = self.workspace.position_codec.client_num_units(before.rpartition("\n")[2])
            return types.Position(before.count("\n"), column)

        start, end = span.source.to_file_offset(span.start), span.source.to_file_offset(span.end)
        return types.Range(encode_position(start), encode_position(max(start, end)))

    def _encode_diagnostic(self, diagnostic: LintDiagnostic) -> types.Diagnostic:
        return types.Diagnostic(
            self._encode_range(diagnostic.span),
            diagnostic.text,
            _SEVERITIES[diagnostic.severity],
            code=diagnostic.kind,
            source="onnxgraft",
        )

    def record_change(self) -> None:
        """Invalidate the symbols at once, before the next request, and schedule new diagnostics."""
        self._revision += 1
        self._diagnostics_task = asyncio.create_task(self._publish_diagnostics(self._revision))

    async def _publish_diagnostics(self, revision: int) -> None:
        """Check every open document, since one may define what another uses. A further change cancels this."""
        await asyncio.sleep(_DEBOUNCE_SECONDS)
        for document in list(self.workspace.text_documents.values()):
            if revision != self._revision:
                return
            path, texts = _get_path(document.uri), self._get_texts()
            is_other_json = path.suffix.lower() == ".json" and not re.search(r'"format"\s*:', texts[path])
            diagnostics = (
                [] if is_other_json else list(map(self._encode_diagnostic, analyze_file(path, texts).diagnostics))
            )
            self.text_document_publish_diagnostics(
                types.PublishDiagnosticsParams(document.uri, diagnostics, document.version)
            )
            await asyncio.sleep(0)

    def close_document(self, uri: str) -> None:
        self._symbols.pop(uri, None)
        self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))

    def describe_position(self, params: types.HoverParams) -> types.Hover | None:
        symbols, offset = self._find_symbols(params)
        if not (result := symbols.describe_word(offset)):
            return None
        return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, result[1]), self._encode_range(result[0]))

    def locate_definition(self, params: types.DefinitionParams) -> types.Location | None:
        symbols, offset = self._find_symbols(params)
        if not (span := symbols.locate_definition(offset)):
            return None
        is_local = span.source.path == symbols.source.path
        uri = params.text_document.uri if is_local else Path(span.source.path).absolute().as_uri()
        return types.Location(uri, self._encode_range(span))

    def list_completions(self, params: types.CompletionParams) -> list[types.CompletionItem]:
        symbols, offset = self._find_symbols(params)
        prefix, completions = symbols.list_completions(offset)
        prefix_range = self._encode_range(prefix)
        return [
            types.CompletionItem(
                label,
                kind=types.CompletionItemKind[kind],
                documentation=types.MarkupContent(types.MarkupKind.Markdown, description) if description else None,
                sort_text=f"{index:05}",
                text_edit=types.TextEdit(prefix_range, label),
            )
            for index, (label, kind, description) in enumerate(completions)
        ]

    def format_document(self, params: types.DocumentFormattingParams) -> list[types.TextEdit]:
        """No edits if the document does not parse; its diagnostics say why."""
        source = Source(params.text_document.uri, self._get_text(params.text_document.uri))
        try:
            text = format_source(source)
        except RuleError:
            return []
        whole_range = self._encode_range(Span(source, 0, len(source.text)))
        return [types.TextEdit(whole_range, text)] if text != source.text else []


def _get_path(uri: str) -> Path:
    """The file of `uri`. A document that is not a pack counts as a rule file, also one that was never saved."""
    path = os.path.abspath(to_fs_path(uri) or re.sub(r"\W", "-", uri))
    return Path(path if path.lower().endswith((".graft", ".json")) else f"{path}.graft")


def create_server() -> RuleServer:
    server = RuleServer()

    @server.feature(types.TEXT_DOCUMENT_DID_OPEN)
    @server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
    @server.feature(types.TEXT_DOCUMENT_DID_SAVE)
    def handle_change(params: _ChangeParams) -> None:
        server.record_change()

    @server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
    def handle_close(params: types.DidCloseTextDocumentParams) -> None:
        server.close_document(params.text_document.uri)
        server.record_change()

    # pygls sets attributes on a handler, which a bound method does not allow.
    server.feature(types.TEXT_DOCUMENT_HOVER)(lambda params: server.describe_position(params))
    server.feature(types.TEXT_DOCUMENT_DEFINITION)(lambda params: server.locate_definition(params))
    server.feature(types.TEXT_DOCUMENT_FORMATTING)(lambda params: server.format_document(params))
    completion_options = types.CompletionOptions(trigger_characters=["."])
    server.feature(types.TEXT_DOCUMENT_COMPLETION, completion_options)(lambda params: server.list_completions(params))
    return server
