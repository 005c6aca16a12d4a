"""A YAML file as a tree of texts that know their lines. Nothing is constructed, so nothing is evaluated."""

import itertools
import json
import re
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from .errors import TableError

MAX_SIZE = 1_000_000
MAX_DEPTH = 20
_NODE_SIZE = 8  # what an alias is charged for each node that it repeats, besides the text
_LONGEST_QUOTE = 40
_MERGE = "<<"
# Text copied from a web page has these, and they look like spaces.
_OTHER_SPACES = re.compile(r"[\xa0\u2000-\u200a\u202f\u3000]")


class Entry(NamedTuple):
    key: "Node"
    value: "Node"


@dataclass(frozen=True, slots=True)
class Node:
    """Holds a scalar, a list or a mapping with its line. Mappings are keyed by `word`.

    Scalars stay text, quoted or not: YAML 1.1 would make numbers of 010 and 1:30.
    """

    source: str
    line: int
    content: "str | list[Node] | dict[str, Entry]"

    @property
    def word(self) -> str | None:
        """Returns a scalar in lower case, or `None` for a list or a mapping."""
        return self.content.lower() if isinstance(self.content, str) else None

    def fault(self, message: str) -> TableError:
        return _fault(self.source, self.line, message)

    def __str__(self) -> str:
        if isinstance(self.content, list):
            return f"a list of {len(self.content)}"
        if isinstance(self.content, dict):
            return "a mapping"
        return repr(_shortened(self.content, _LONGEST_QUOTE)) if self.content else "nothing"


def _fault(source: str, line: int, message: str) -> TableError:
    return TableError(f"{source}, line {line}: {message}")


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[:length] + "..."


def _line_after(text: str) -> int:
    return 1 + len(re.findall(r"\r\n?|\n", text))


def _check_size(size: int, source: str) -> None:
    if size > MAX_SIZE:
        raise TableError(f"{source}: the file is over 1 MB")


def _merged(node: Node) -> dict[str, Entry]:
    """Returns what a merge key brings in. The first of several mappings wins."""
    entries: dict[str, Entry] = {}
    for part in reversed(node.content) if isinstance(node.content, list) else [node]:
        if not isinstance(part.content, dict):
            raise part.fault(f"{_MERGE} merges a mapping or a list of mappings, got {part}")
        entries |= part.content
    return entries


def _entries(pairs: list[tuple[Node, Node]]) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for key, value in pairs:
        if not (word := key.word):
            raise key.fault(f"a key must be a name, got {key}")
        if word in entries:
            raise key.fault(f"the key {key} is repeated; it is first on line {entries[word].key.line}")
        entries[word] = Entry(key, value)
    merge = entries.pop(_MERGE, None)
    return entries if merge is None else _merged(merge.value) | entries


class _LimitedComposer(yaml.composer.Composer, yaml.resolver.BaseResolver):
    """Converts and checks each node as PyYAML composes it, since composing all of a hostile file takes too long."""

    def __init__(self, parser: Any, source: str) -> None:
        yaml.composer.Composer.__init__(self)
        yaml.resolver.BaseResolver.__init__(self)
        self.check_event, self.peek_event, self.get_event = parser.check_event, parser.peek_event, parser.get_event
        self._source, self._depth, self._expanded_size = source, 0, 0
        self._anchored: dict[str | None, Node] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        line = event.start_mark.line + 1
        self._check_limits(self._depth, line)
        if tag := getattr(event, "tag", None):
            raise _fault(self._source, line, f"tags are not allowed, got {_shortened(tag, _LONGEST_QUOTE * 2)!r}")
        self._depth += 1
        composed: Any = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            if (node := self._anchored.get(event.anchor)) is None:
                raise _fault(self._source, line, "an alias is inside its own anchor")
            self._expand(node, self._depth, line)
            return node
        content = _entries(composed.value) if isinstance(composed, yaml.MappingNode) else composed.value
        node = Node(self._source, line, content.strip() if isinstance(content, str) else content)
        if event.anchor is not None:
            self._anchored[event.anchor] = node
        return node

    def _expand(self, node: Node, depth: int, line: int) -> None:
        """Counts what the alias on a line repeats against the limits."""
        content = node.content
        self._expanded_size += _NODE_SIZE + len(content)
        self._check_limits(depth, line)
        if not isinstance(content, str):
            for child in content if isinstance(content, list) else itertools.chain(*content.values()):
                self._expand(child, depth + 1, line)

    def _check_limits(self, depth: int, line: int) -> None:
        if depth > MAX_DEPTH:
            raise _fault(self._source, line, f"nested more than {MAX_DEPTH} deep")
        if self._expanded_size > MAX_SIZE:
            raise _fault(self._source, line, "aliases expand the file to over 1 MB")


def _only_document(composer: Any, source: str) -> Node:
    """Returns the root of the one document. Empty ones, as after a stray `---`, do not count."""
    root = None
    while composer.check_node():
        if (node := composer.get_node()).word != "":
            if root is not None:
                raise node.fault("a second YAML document; a file holds one table")
            root = node
    if root is None:
        raise TableError(f"{source}: the file is empty, or holds only comments")
    return root


def _syntax_fault(error: yaml.MarkedYAMLError, text: str, source: str) -> TableError:
    found: Any = error.problem_mark
    begun: Any = error.context_mark or found
    if text.startswith("\t", found.index):
        return _fault(source, found.line + 1, "a tab; YAML indents and separates with spaces only")
    # A missing colon or closing quote shows only later, and the end of the file is on no line.
    shows_late = isinstance(error, yaml.scanner.ScannerError) or found.index >= len(text)
    line = (begun if shows_late else found).line + 1
    message = f"not valid YAML: {_shortened(str(error.problem), _LONGEST_QUOTE * 3)}"
    if error.context is not None and error.context_mark is not None:
        message += f", {_shortened(error.context, _LONGEST_QUOTE * 2)} that starts on line {begun.line + 1}"
    return _fault(source, line, message)


def compose(text: str, source: str, is_shipped: bool = False) -> Node:
    """Returns the root of a YAML text.

    Only shipped tables are parsed by libyaml. It is much faster, but may be missing and accepts slightly other files.
    """
    _check_size(len(text), source)
    text = _OTHER_SPACES.sub(" ", text)
    try:
        parser: Any = yaml.CBaseLoader(text) if is_shipped and yaml.__with_libyaml__ else yaml.BaseLoader(text)
    except yaml.reader.ReaderError as error:
        line = _line_after(text[: error.position])
        raise _fault(source, line, f"the character U+{error.character:04X} is not allowed") from None
    try:
        return _only_document(_LimitedComposer(parser, source), source)
    except TableError:
        raise
    except yaml.MarkedYAMLError as error:
        raise _syntax_fault(error, text, source) from None
    except (ValueError, OverflowError):  # the scanner's own chr() and int(), as for "\UFFFFFFFF"
        raise _fault(source, parser.line + 1, "not valid YAML: an escape or a directive is out of range") from None


def read_text(path: Path, source: str) -> str:
    try:
        regular = stat.S_ISREG(path.stat().st_mode)
        if regular:  # opening a FIFO would wait for a writer
            with path.open("rb") as file:
                data = file.read(MAX_SIZE + 1)
    except (OSError, ValueError) as error:
        raise TableError(f"{source}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if not regular:
        raise TableError(f"{source}: not a regular file")
    _check_size(len(data), source)
    encoding = json.detect_encoding(data)  # YAML tells UTF-8, -16 and -32 apart as JSON does
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = _line_after(error.object[: error.start].decode(encoding, "replace"))
        raise _fault(source, line, f"not valid {error.encoding.upper()}; save the file as UTF-8") from None
