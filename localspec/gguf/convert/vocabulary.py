"""What both kinds of tokenizer share: the token list, and the steps of a tokenizer.json."""

from dataclasses import dataclass, field

from gguf import TokenType

from localspec.gguf.convert.settings import Keys, Settings, damaged


@dataclass
class Vocabulary:
    keys: Keys  # after "tokenizer.ggml."
    tokens: dict[int, str]
    types: dict[int, TokenType] = field(default_factory=dict)  # NORMAL where absent
    scores: dict[int, float] | None = None  # SentencePiece only


def steps(component: Settings, list_key: str) -> list[Settings]:
    """A normalizer, pre-tokenizer or post-processor, with its Sequences flattened."""
    if component.get("type", str, None) == "Sequence":
        return [step for child in component.sections(list_key) for step in steps(child, list_key)]
    return [component] if component.values else []


def read_tokens(model: Settings) -> dict[int, str]:
    ids = model.get("vocab", dict)
    if not all(type(token_id) is int for token_id in ids.values()) or len(set(ids.values())) != len(ids):
        raise damaged(model.path, "its vocab does not give each token an id of its own")
    return {token_id: token for token, token_id in ids.items()}


def read_merges(model: Settings) -> list[tuple[str, str]]:
    """In order of rank. Older files write a merge as "left right", newer ones as a pair."""
    pairs = []
    for merge in model.get("merges", list):
        match merge.split(" ") if isinstance(merge, str) else merge:
            case [str(left), str(right)]:
                pairs.append((left, right))
            case _:
                raise damaged(model.path, f"the merge {merge!r} is not a pair of tokens")
    return pairs
