"""Reads YAML as Hermes does, with PyYAML: as data, and as nodes that know where they stand in the text."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import yaml

from localspec.harnesses.changes import Tagged

# libyaml's parser takes tabs between tokens, as the harnesses do. A build of PyYAML may lack it.
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_SafeLoader):  # type: ignore[misc]
    def construct_tagged(self, node: yaml.Node) -> Tagged:
        if isinstance(node, yaml.MappingNode):
            return Tagged(node.tag, self.construct_mapping(node))
        return Tagged(node.tag, self.construct_sequence(node) if isinstance(node, yaml.SequenceNode) else node.value)


_Loader.add_constructor(None, _Loader.construct_tagged)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_scalar)  # 2026-13-01 is text to DSH


@dataclass(eq=False)
class Node:
    kind: Literal["scalar", "alias", "mapping", "sequence"]
    event: Any  # its first, which has its anchor, tag and style
    end: int  # of its last token: a block collection does not take in the comments below it
    in_flow: bool  # within brackets
    children: list["Node"] = field(default_factory=list)  # a mapping's keys and values alternate
    target: "Node | None" = None  # of an alias

    @property
    def start(self) -> int:
        return int(self.event.start_mark.index)

    @property
    def is_block(self) -> bool:
        return self.kind in ("mapping", "sequence") and not self.event.flow_style

    @property
    def pairs(self) -> list[tuple["Node", "Node"]]:
        return list(zip(self.children[::2], self.children[1::2], strict=True))

    def walk(self) -> Iterator["Node"]:
        """In the order of the text."""
        yield self
        for child in self.children:
            yield from child.walk()


def read(text: str) -> Any:
    try:
        parse(text)  # where nesting is too deep this raises, and libyaml's composer would overflow the stack
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        place = f" (line {error.problem_mark.line + 1})" if error.problem_mark else ""
        raise ValueError(", ".join(filter(None, [error.context, error.problem])) + place) from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).partition("\n")[0]) from None
    except (KeyError, AttributeError, IndexError, TypeError):  # PyYAML's answer to `!!bool maybe`, or a tagged key
        raise ValueError("a value does not fit its tag") from None


def parse(text: str) -> Node | None:
    """The root, or None for a text of comments alone."""
    events = yaml.parse(text, _Loader)
    anchors: dict[str, Node] = {}

    def build(event: Any, in_flow: bool) -> Node:
        if isinstance(event, yaml.AliasEvent):
            return Node("alias", event, _end(event), in_flow, target=anchors.get(event.anchor or ""))
        node = Node("scalar", event, _end(event), in_flow)
        if event.anchor:
            anchors[event.anchor] = node
        if isinstance(event, yaml.CollectionStartEvent):
            node.kind = "mapping" if isinstance(event, yaml.MappingStartEvent) else "sequence"
            while not isinstance(inner := next(events), yaml.CollectionEndEvent):
                node.children.append(build(inner, bool(event.flow_style)))
            node.end = _end(inner) if event.flow_style else node.children[-1].end
        return node

    return next((build(event, False) for event in events if isinstance(event, yaml.NodeEvent)), None)


def _end(event: Any) -> int:
    return int(event.end_mark.index)
