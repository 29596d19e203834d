"""The small languages that people, models and other programs write. The first byte picks one."""

import codecs
import os
import random
import re
from contextlib import contextmanager
from functools import cache
from subprocess import CompletedProcess
from unittest.mock import patch

import httpx2
from text.grammar.walker import Walker
from text.vocabularies import byte_level_keys, decode

from localspec.bench.llama_server import cause_in
from localspec.bench.peer_build import assess_build
from localspec.cli.llama_command import FlagError, rewrite
from localspec.cli.llama_flags import flags_by_name
from localspec.conversations.records import Reply, Settings
from localspec.errors import LocalspecError
from localspec.hub import proxies
from localspec.hub.addresses import parse_address
from localspec.hub.mmproj_names import mmproj_in_repo
from localspec.hub.repo_files import gguf_parts
from localspec.service import manager
from localspec.service.unit_files import service_unit
from localspec.text.grammar.gbnf import gbnf_grammar
from localspec.tui import commands
from localspec.tui.rendering.look import DARK, Look
from localspec.tui.settings import describe_settings, with_setting
from localspec.tui.widgets.blocks import ReplyBlock

_OWN = dict.fromkeys(("-c", "--context", "--device", "--draft", "--draft-max", "--gpu-layers"), True) | {
    "--json": False
}


@cache
def walker():
    return Walker(byte_level_keys())


def _walk(new_matcher, text):
    """What the masks let a model write, they also allow in its longest tokens."""
    if (ids := walker().walk(new_matcher(), len(text), most=40)) is not None:
        assert walker().accepts(new_matcher(), decode(walker().tokenizer, ids))


def _gbnf(text):
    _walk(lambda: walker().compiler.compile(gbnf_grammar(text)), text)


def _pattern(text):
    _walk(lambda: walker().matcher({"type": "string", "pattern": text}), text)


def _address(text):
    """Then come the names of its repository's files."""
    address, *files = text.split("\n")
    proxies.parse_url(address, ("https", "socks5"))
    name, source = parse_address(address)
    assert parse_address(name)[1] == source
    for part in gguf_parts(source, files)[:1]:
        assert mmproj_in_repo(part, files) in (None, *files)


def _flags(text):
    """Each character past ASCII stands for a flag, which chance would hardly spell."""
    names = [*flags_by_name()]
    try:
        rewrite(re.sub("[^\0-\x7f]", lambda each: f" {names[ord(each[0]) % len(names)]} ", text).split(), _OWN)
    except FlagError as refusal:
        raise LocalspecError(refusal.message.partition("\n")[0]) from None


def _unit(text):
    """No argument can add a line, and systemd reads back each as it was."""
    words = text.split("|")
    unit = service_unit(words, {"NAME": text})
    assert unit.count("\n") == service_unit(["a"], {"NAME": "a"}).count("\n")
    quoted = re.search("(?m)^ExecStart=(.*)", unit)[1].split('"')[1::2]
    read = [codecs.escape_decode(each.replace("%%", "%").encode())[0].decode() for each in quoted]
    assert read == [":" + words[0], *words[1:]]


def _command(text):
    if parsed := commands.parse(text):
        describe_settings(with_setting(Settings(), parsed[1]), None)


def _markdown(text):
    """However it was streamed, it is drawn as it is whole."""
    rng, growing = random.Random(text), ReplyBlock(Reply(""))
    look = Look(DARK, width=rng.choice([20, 40, 200]))
    text = text.replace("\x01", "word " * 500)  # long enough to be cut
    for end in [*sorted(rng.randrange(len(text) + 1) for _ in range(4)), len(text)]:
        growing.reply.answer = text[:end]
        growing.sections(look)
    streamed, whole = (
        [line.plain for section in block.sections(look) for line in section.lines(look)]
        for block in (growing, ReplyBlock(Reply(answer=text)))
    )
    assert streamed == whole


def _proxy(text):
    """The proxy's variable, and then no_proxy."""
    proxy, _, exempt = text.replace("\0", "").partition("\n")
    with patch.dict(os.environ, https_proxy=proxy, no_proxy=exempt):
        for host in ("a.b", "192.0.2.1:8", "[2001:db8::1]"):
            str(proxies.proxy_for(httpx2.URL(f"https://{host}")))


def _output(text):
    """Of llama.cpp, and of systemctl."""
    assert len(cause_in(text).splitlines()) == 1
    assess_build("b1", text, {"avx2", "avx_vnni"})
    with patch.multiple(manager, _installed_units=lambda: ["a"], _run=lambda *_: CompletedProcess([], 0, text)):
        manager.status()


_SEEDS = {
    _gbnf: [
        'root ::= item ("," item){0,3} # c\nitem ::= [^a-c\\x20\\]]+ | "\\u00e9\\n" | .?',
        'root ::= "(" root* ")" | [\\U0001F600-\\U0001F64F]{2,} | ""',
    ],
    _pattern: [r"^(?=.*\d)(?!ab)[\w.-]{2,5}$", r"(?i)^(?:a|(?P<b>\p{L}+?))\x41\u00e9[^\s\"-]*\z", r"a.|^\/{3,}"],
    _address: [
        "hf.co/a/b-GGUF:Q4_K_M\nb-Q4_K_M.gguf\nb-UD-Q8_K_XL.gguf\nmmproj-b-F16.gguf\nmmproj-BF16.gguf",
        "https://huggingface.co/a/b/blob/refs/pr/1/Q8_0/b%2Dc-00001-of-00002.gguf?download=true#d\n"
        "Q8_0/b-c-00001-of-00002.gguf\nQ8_0/b-c-00002-of-00002.gguf",
        "https://hf.co/a/b.git/tree/main/Q8_0?show_file_info=b.gguf\nb.gguf",
    ],
    _flags: [
        "-m a.gguf -md b.gguf --spec-type draft-mtp,ngram-mod -c4096 -ngl 99 -fa on --device=ROCm0,ROCm1 --json -- a",
        "-hf a/b:Q8_0 --hf-file c.gguf -sm none --no_mmap --spec-type none",
    ],
    _unit: ['/a b/python|--alias|é%h "$HOME" \\x41\n[Unit]'],
    _command: ["/set temp=0.7", "/set --top-k 20", "/SET draft_len auto", "/set seed default"],
    _markdown: [
        '# A\n\n1. *b* [c](d "t") <e@f.g> &amp;\n   > e\n\n| f | g |\n|--:|---|\n| h \\| `i` | 日本 |\n\n---\n',
        '- a\n\n  ```python\n  x = """\x01\n  """\n  ```\n\ndef f():\n    # b\n\treturn ~~1~~\n\n![a][b]\n\n[b]: c',
    ],
    _proxy: ["socks://a:b%40@c:1080\n*.b, http://c:80,192.0.2.0/24,2001:db8::/32", "[::1]:3128\n*"],
    _output: ["system_info: AVX512_VNNI = 1 | A = 0\nan Error", "ActiveState=active\nStatusErrno=5\nListen=a (Stream)"],
}
_PARSERS = [*_SEEDS]


def seeds():
    return [bytes([_PARSERS.index(parser)]) + text.encode() for parser, texts in _SEEDS.items() for text in texts]


@contextmanager
def target(folder):
    yield lambda data: _PARSERS[int.from_bytes(data[:1]) % len(_PARSERS)](data[1:].decode(errors="replace"))
