"""Edits YAML in the style that it finds, and never through an anchor."""

import re

from localspec.harnesses import splice
from localspec.harnesses.changes import KeyPath, is_words
from localspec.harnesses.yaml_nodes import Node, parse

_PROPERTIES = re.compile(r"(?:[&!]\S*(?:\s+|\Z)(?:#[^\r\n]*\s*)*)*")  # an anchor and a tag, ahead of a node
_BLOCK_SCALAR = ("|", ">")


def put(text: str, path: KeyPath, value: object) -> str:
    """Whatever shares a node on the path is first given its own copy, and then the text is parsed again."""
    root = parse(text)
    if root is None:
        return splice.append(text, _block(value))
    node, parent = root, None
    for depth in range(len(path) + 1):
        if node.target and depth < len(path):
            return put(_replace(text, node, _copy(text, node.target)), path, value)
        if alias := next((each for each in root.walk() if each.target is node), None):
            return put(_move_anchor(text, node, alias), path, value)
        if depth == len(path):
            break
        key, rest = path[depth], path[depth + 1 :]
        if child := _child(node, key):
            node, parent = child, node
        elif rest:
            return put(_add(text, node, f"{key}: {_copy(text, _inherited(node, key))}"), path, value)
        else:
            entry = [value] if isinstance(key, int) else {key: value}
            if node.is_block:
                return _add(text, node, _block(entry))
            if node.in_flow or not re.fullmatch(r"\[\s*\]|\{\s*\}", text[node.start : node.end]):
                return _add(text, node, _flow(entry)[1:-1])
            value = entry  # an empty [] or {} has no style to keep
    if node.in_flow or not isinstance(value, dict | list) or (is_words(value) and not node.is_block):
        return _replace(text, node, _flow(value))
    indent = " " * (_column(text, parent) + 2 if parent else 0)
    return _replace_with_block(text, node, splice.indented(_block(value), indent))


def _child(node: Node, key: str | int) -> Node | None:
    if isinstance(key, int):
        return node.children[key] if key < len(node.children) else None
    # Of duplicate keys the last one counts.
    return next((value for name, value in reversed(node.pairs) if _name(name) == key), None)


def _name(key: Node) -> str | None:
    return getattr((key.target or key).event, "value", None)


def _inherited(mapping: Node, key: str | int) -> Node:
    """The value that merge keys give it."""
    pending = [mapping]
    while pending:
        source = pending.pop()
        source = source.target or source
        if source.kind == "sequence":
            pending += reversed(source.children)
        elif found := _child(source, key):
            return found
        else:
            pending += [value for name, value in source.pairs if _name(name) == "<<"]
    raise ValueError(f"`{key}` is in a form that cannot be edited")


def _move_anchor(text: str, node: Node, first_alias: Node) -> str:
    """The first alias becomes an anchored copy, which the later ones then name."""
    anchor = f"&{node.event.anchor}"
    if first_alias.start < node.end:
        raise ValueError(f"{anchor} contains itself")
    text = _replace(text, first_alias, f"{anchor} {_copy(text, node)}")
    start = text.index(anchor, node.start)
    end = start + len(anchor)
    if text[end] == " ":
        return splice.replace(text, start, end + 1, "")
    return splice.replace(text, len(text[:start].rstrip(" ")), end, "")


def _copy(text: str, node: Node) -> str:
    """In flow style on one line, without anchors. Scalars keep their spelling, as `no` and `010` vary by reader."""
    if node.target:
        return f"*{node.event.anchor}"
    tag = node.event.tag
    prefix = "" if not tag else re.sub(r"^tag:yaml\.org,2002:", "!!", tag) + " "
    if node.kind == "mapping":
        # An alias's name may end in a colon.
        pairs = (f"{_copy(text, key)}{' ' * bool(key.target)}: {_copy(text, value)}" for key, value in node.pairs)
        return prefix + "{" + ", ".join(pairs) + "}"
    if node.kind == "sequence":
        return prefix + "[" + ", ".join(_copy(text, child) for child in node.children) + "]"
    plain = not node.event.style
    if plain and not node.event.value and not tag:
        return "null"
    if plain and re.fullmatch(r"(?![:?]|.*:$)[^,?\[\]{}\n]+", node.event.value):
        return prefix + str(node.event.value)
    return prefix + splice.scalar(node.event.value)


def _add(text: str, collection: Node, entry: str) -> str:
    if not collection.is_block:
        items = collection.children
        last = (items[-2 if collection.kind == "mapping" else -1].start, items[-1].end) if items else None
        return splice.add_item(text, (collection.event.end_mark.index - 1, collection.end - 1), last, entry, "  ")
    column, (*_, leaf) = _column(text, collection), collection.walk()
    position = _last_line_end(text, collection)
    # Comments that are indented further belong to the entry above.
    below = re.compile(rf"(?:\s*[\r\n] {{{column + 1},}}#[^\r\n]*)*").match(text, position)
    edited = splice.insert_below(text, below.end() if below else position, splice.indented(entry, " " * column))
    if position == len(text) and getattr(leaf.event, "style", None) in _BLOCK_SCALAR:
        # The line break that now follows it must not become part of its value.
        start = _content_start(text, leaf)
        header = text[start:].split(maxsplit=1)[0]
        return splice.replace(edited, start, start + len(header), re.sub("[+-]", "", header) + "-")
    return edited


def _replace(text: str, node: Node, new: str) -> str:
    """Comments within the span of a scalar stay: after its anchor or tag, and on a block scalar's header."""
    start, end = node.start, node.end
    if start == end:
        return splice.replace(text, start, end, " " * (text[start - 1] != " ") + new)
    head_end = _content_start(text, node)
    if getattr(node.event, "style", None) in _BLOCK_SCALAR:
        head_end, end = splice.line_end(text, head_end), len(text[:end].rstrip())
    comments = "".join(re.findall(r"[ \t]+#[^\r\n]*", text[start:head_end]))
    return splice.replace(text, start, max(end, head_end), new + comments)


def _replace_with_block(text: str, node: Node, lines: str) -> str:
    if splice.on_own_line(text, node.start):
        start = splice.line_start(text, node.start)
        if node.start == node.end:  # an empty document, which stands where the next token does
            return splice.replace(text, start, start, lines + "\n")
        end = splice.line_end(text, node.end)
        comment = text[node.end : end].strip()
        return splice.replace(text, start, end, f"{text[start : node.start]}{comment}\n" * bool(comment) + lines)
    start = len(text[: node.start].rstrip(" \t"))
    if node.start < node.end:
        text = text[:start] + _replace(text, node, "")[node.start :]
    return splice.insert_below(text, start, lines)


def _content_start(text: str, node: Node) -> int:
    properties = _PROPERTIES.match(text, node.start, node.end)
    return properties.end() if properties else node.start


def _last_line_end(text: str, node: Node) -> int:
    """A block scalar ends after its last line break."""
    head = text[: node.end]
    return splice.line_end(text, len(head.removesuffix("\n").removesuffix("\r")))


def _column(text: str, block: Node) -> int:
    """Of its keys or dashes."""
    mark = block.event.end_mark  # past the first dash, if the dashes are level with the key above them
    return int(mark.column) - (block.kind == "sequence" and text[mark.index : mark.index + 1] != "-")


def _block(value: object) -> str:
    if isinstance(value, list):
        return "\n".join("- " + _block(each).replace("\n", "\n  ") for each in value)
    if isinstance(value, dict):
        return "\n".join(
            f"{key}:\n{splice.indented(_block(each), '  ')}"
            if isinstance(each, dict | list)
            else f"{key}: {_block(each)}"
            for key, each in value.items()
        )
    return splice.scalar(value)


def _flow(value: object) -> str:
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_flow(each)}" for key, each in value.items()) + "}"
    return splice.scalar(value)
