"""A YAML file as a tree of texts that know their lines. Nothing is constructed, so nothing is evaluated."""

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
    """Scalars stay text, quoted or not: YAML 1.1 would make numbers of 010 and 1:30. Mappings are keyed by `word`."""

    source: str
    line: int
    content: "str | list[Node] | dict[str, Entry]"

    @property
    def word(self) -> str | None:
        """A scalar in lower case."""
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
    """What a merge key brings in. The first of several mappings wins."""
    entries: dict[str, Entry] = {}
    for part in reversed(node.content) if isinstance(node.content, list) else [node]:
        if not isinstance(part.content, dict):
            raise part.fault(f"{_MERGE} merges a mapping or a list of mappings, got {part}")
        entries |= part.content
    return entries


class _Composer:
    """Builds on the parser's events: PyYAML's composer has no limits, and forgets tags and the lines of aliases."""

    def __init__(self, parser: yaml.BaseLoader, source: str) -> None:
        self._parser, self._source = parser, source
        self._anchors: dict[str, Node | None] = {}  # None until the node is complete
        self._repeated_size = 0

    def document(self) -> Node:
        """Empty documents, as after a stray `---`, do not count."""
        found = None
        while self._parser.check_event():
            if isinstance(self._parser.get_event(), yaml.DocumentStartEvent) and (node := self._node(0)).word != "":
                if found is not None:
                    raise node.fault("a second YAML document; a file holds one table")
                found = node
        if found is None:
            raise TableError(f"{self._source}: the file is empty, or holds only comments")
        return found

    def _node(self, depth: int) -> Node:
        event: Any = self._parser.get_event()
        line, anchor = event.start_mark.line + 1, event.anchor
        self._check_depth(depth, line)
        if isinstance(event, yaml.AliasEvent):
            return self._copy(self._anchored(anchor, line), line, depth)
        if event.tag is not None:
            raise _fault(self._source, line, f"tags are not allowed, got {_shortened(event.tag, _LONGEST_QUOTE * 2)!r}")
        if anchor in self._anchors:
            raise _fault(self._source, line, f"the anchor &{_shortened(anchor, _LONGEST_QUOTE)} is repeated")
        if anchor is not None:
            self._anchors[anchor] = None
        node = Node(self._source, line, self._content(event, depth + 1))
        if anchor is not None:
            self._anchors[anchor] = node
        return node

    def _content(self, event: yaml.Event, depth: int) -> str | list[Node] | dict[str, Entry]:
        if isinstance(event, yaml.ScalarEvent):
            return event.value.strip()
        content = self._items(depth) if isinstance(event, yaml.SequenceStartEvent) else self._entries(depth)
        self._parser.get_event()
        return content

    def _items(self, depth: int) -> list[Node]:
        items = []
        while not self._parser.check_event(yaml.SequenceEndEvent):
            items.append(self._node(depth))
        return items

    def _entries(self, depth: int) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        while not self._parser.check_event(yaml.MappingEndEvent):
            key = self._node(depth)
            if not (word := key.word):
                raise key.fault(f"a key must be a name, got {key}")
            if word in entries:
                raise key.fault(f"the key {key} is repeated; it is first on line {entries[word].key.line}")
            entries[word] = Entry(key, self._node(depth))
        merge = entries.pop(_MERGE, None)
        return entries if merge is None else _merged(merge.value) | entries

    def _check_depth(self, depth: int, line: int) -> None:
        if depth > MAX_DEPTH:
            raise _fault(self._source, line, f"nested more than {MAX_DEPTH} deep")

    def _anchored(self, anchor: str, line: int) -> Node:
        node = self._anchors.get(anchor)
        if node is None:
            problem = "is inside its own anchor" if anchor in self._anchors else "has no anchor before it"
            raise _fault(self._source, line, f"the alias *{_shortened(anchor, _LONGEST_QUOTE)} {problem}")
        return node

    def _copy(self, node: Node, line: int, depth: int) -> Node:
        """The copy has the alias's line: what was right at the anchor can be wrong only where it is used."""
        content = node.content
        self._check_depth(depth, line)
        self._repeated_size += _NODE_SIZE + len(content)
        if self._repeated_size > MAX_SIZE:
            raise _fault(self._source, line, "aliases expand the file to over 1 MB")
        if isinstance(content, list):
            content = [self._copy(item, line, depth + 1) for item in content]
        elif isinstance(content, dict):
            content = {word: Entry(*(self._copy(n, line, depth + 1) for n in entry)) for word, entry in content.items()}
        return Node(self._source, line, content)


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
        message += f", {error.context} that starts on line {begun.line + 1}"
    return _fault(source, line, message)


def compose(text: str, source: str, is_shipped: bool = False) -> Node:
    """libyaml is much faster. But some installations lack it, and it takes other files, so users' go without."""
    _check_size(len(text), source)
    text = _OTHER_SPACES.sub(" ", text)
    try:
        parser: Any = yaml.CBaseLoader(text) if is_shipped and yaml.__with_libyaml__ else yaml.BaseLoader(text)
    except yaml.reader.ReaderError as error:
        line = _line_after(text[: error.position])
        raise _fault(source, line, f"the character U+{error.character:04X} is not allowed") from None
    try:
        return _Composer(parser, source).document()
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
