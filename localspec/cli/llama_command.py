"""A command that also takes llama-server's flags, by rewriting them as its own before they are parsed."""

import re
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from typer import TyperException
from typer.core import TyperCommand, TyperOption

from localspec.cli.llama_flags import CARDS, DRAFTER, FILE, MODEL, REPOSITORY, SPEC_TYPE, Refused, flags_by_name
from localspec.cli.output import note

_SWITCH = re.compile("on|off|auto|true|false|enabled|disabled|-1|0|1", re.IGNORECASE)
# Ours too, but llama.cpp's values need the table.
_RESPELLED = ("--device", "--device-draft", "--gpu-layers", "--n-cpu-moe")


class FlagError(TyperException):
    ctx: object = None


class LlamaCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:  # as it is while the shell completes a word
            options = [each for each in self.get_params(ctx) if isinstance(each, TyperOption)]
            try:
                args, accepted = rewrite(args, {name: not each.is_flag for each in options for name in each.opts})
            except FlagError as error:
                error.ctx = ctx
                raise
            if accepted:
                note(f"Accepted, with no effect here: {', '.join(accepted)}")
        return super().parse_args(ctx, args)


def rewrite(arguments: Sequence[str], own: Mapping[str, bool]) -> tuple[list[str], list[str]]:
    """The command's own arguments, and the flags that were only accepted. `own` says which options take a value."""
    flags, rest = flags_by_name(), deque(arguments)
    kept: list[str] = []
    parts: dict[str, list[str]] = defaultdict(list)
    accepted, refusals = [], []
    while rest and rest[0] != "--":
        word = rest.popleft()
        typed, equals, attached = word.partition("=")
        name = typed.replace("_", "-")  # llama.cpp takes both
        if not word.startswith("-") or word == "-" or (own.get(word[:2]) and word[2:3].isdigit()):  # such as -c4096
            kept.append(word)
        elif name in own and name not in _RESPELLED:
            kept += [name, attached] if equals and own[name] else [name + equals + attached]
            kept += [rest.popleft()] if own[name] and rest and not equals else []
        elif flag := flags.get(name):
            absent = flag.optional and not (rest and _SWITCH.fullmatch(rest[0]))
            count = 0 if absent or equals else flag.values
            if len(rest) < count or any(re.match("--?[a-z]", rest[at]) for at in range(count)):
                raise FlagError(f"{typed} needs a value.")
            if equals and not flag.values:
                raise FlagError(f"{typed} takes no value.")
            value = attached or " ".join(rest.popleft() for _ in range(count))
            outcome = flag.rule(value) if callable(flag.rule) else flag.rule
            if isinstance(outcome, Refused):  # a value that makes no difference may be a secret
                refusals.append(f"{typed}{f' {value}' * callable(flag.rule)} is not supported. {outcome.cure}")
                continue
            accepted += [] if outcome else [typed]
            for option in outcome:
                key, _, given = option.partition("=")
                if not key.startswith("-"):
                    parts[key].append(given)
                elif key in own:
                    kept.append(option)
                else:
                    refusals.append(f"{typed} is not an option of this command.")
        else:
            raise FlagError(
                "\n".join([*refusals, f"No such option: {typed}. {_closest(name, [*own, *flags])}".strip()])
            )
    if refusals:
        raise FlagError("\n".join(refusals))
    return [*_model(parts), *_drafters(parts, kept), *_card(parts, kept), *kept, *rest], accepted


def _closest(name: str, names: Sequence[str]) -> str:
    return "".join(f"Did you mean {close}?" for close in get_close_matches(name, names, 1, 0.75))


def _model(parts: Mapping[str, list[str]]) -> list[str]:
    if parts[MODEL] and parts[REPOSITORY]:
        raise FlagError("-m and -hf each name the model. Leave one out.")
    if parts[FILE] and not parts[REPOSITORY]:
        raise FlagError("--hf-file needs the repository, as -hf owner/name.")
    for repository in parts[REPOSITORY][-1:]:
        if re.match(r"https?://|(hf|huggingface)\.co/", repository):
            return [repository]
        return [f"hf.co/{repository.partition(':')[0]}:{parts[FILE][-1]}" if parts[FILE] else f"hf.co/{repository}"]
    return parts[MODEL][-1:]


def _drafters(parts: Mapping[str, list[str]], kept: list[str]) -> list[str]:
    """A file says itself what kind of drafter it is."""
    files, kinds = parts[DRAFTER][-1:], set(parts[SPEC_TYPE])
    if not (files or kinds):
        return []
    if "--draft" in kept:
        raise FlagError("--draft lists all the drafters, so it takes the place of -md and --spec-type.")
    if kinds == {"none"}:
        kept[:] = [word for word in kept if not word.startswith("--draft-max=")]
        return ["--draft=none"]
    needs_file = bool(kinds & {"simple", "dflash"})
    if needs_file and not files:
        raise FlagError(
            "--spec-type needs the drafter's file. Give -md, such as -md qwen3.8-27b-dflash2, "
            "or leave it out for every drafter that the model has."
        )
    embedded = "mtp" in kinds and (needs_file or not files)
    lookup = any(kind.startswith("ngram-") for kind in kinds)
    return [f"--draft={','.join([*['mtp'] * embedded, *files, *['lookup'] * lookup])}"]


def _card(parts: Mapping[str, list[str]], kept: list[str]) -> list[str]:
    """-ngl 0 takes no card. -sm none takes the first of those that are named, or else hip:0."""
    if not parts[CARDS]:
        return []
    if "0" in parts[CARDS]:
        kept.append("--device=cpu")
    kept[:] = [word.partition(",")[0] if word.startswith("--device=") else word for word in kept]
    return ["--device=hip:0"]  # a later --device wins
