"""What each harness must be told, and where."""

import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml.scalarstring import DoubleQuotedScalarString as Quoted  # a bare "no" or "1:30" is not text to all

from localspec.harnesses.formats import JSON, TOML, YAML_FORMAT, Format

KEY_VARIABLE = "LOCALSPEC_API_KEY"
NO_KEY = "none"  # harnesses insist on a key, and a server without one takes any
_PROVIDER = "localspec"
_LONGEST_REPLY = 32768
_PREFILL_PATIENCE_MS = 3_600_000
_HERMES_LEAST_CONTEXT = 64_000


@dataclass(frozen=True)
class Server:
    url: str  # without /v1
    model: str
    context: int
    key: str | None = None

    @property
    def api(self) -> str:
        return f"{self.url}/v1"

    @property
    def longest_reply(self) -> int:
        """Harnesses set this much of the context aside."""
        return min(_LONGEST_REPLY, self.context // 4)


@dataclass(frozen=True)
class Configuration:
    path: Path
    format: Format
    settings: object
    command: str  # that starts the harness on this server
    warning: str | None = None


def _folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser()


def _key_prefix(server: Server) -> str:
    return f"{KEY_VARIABLE}={'YOUR_KEY' if server.key else NO_KEY}"


def _pi(server: Server) -> Configuration:
    model = {"id": server.model, "reasoning": True, "contextWindow": server.context, "maxTokens": server.longest_reply}
    provider = {"baseUrl": server.api, "api": "openai-completions", "apiKey": server.key or NO_KEY, "models": [model]}
    path = _folder("PI_CODING_AGENT_DIR", "~/.pi/agent") / "models.json"
    command = f"pi --provider {_PROVIDER} --model {shlex.quote(server.model)}"
    return Configuration(path, JSON, {"providers": {_PROVIDER: provider}}, command)


def _dsh(server: Server) -> Configuration:
    provider = {
        "api": "openai-completions",
        "baseURL": server.api,
        "apiKeyEnv": KEY_VARIABLE,
        "streamIdleTimeoutMs": _PREFILL_PATIENCE_MS,  # it ignores keep-alives
        "models": [{"id": Quoted(server.model), "contextWindow": server.context, "maxTokens": server.longest_reply}],
    }
    patches = [
        {"id": "llm-pi-ai", "config": {"providers": {_PROVIDER: provider}}},
        {"id": "agent-default-model", "config": {"provider": _PROVIDER, "model": Quoted(server.model)}},
    ]
    path = _folder("DSH_HOME", "~/.dsh") / "cordis.patch.yml"
    home = f"DSH_HOME={shlex.quote(str(path.parent))}"  # its build on PyPI has no default
    return Configuration(path, YAML_FORMAT, patches, f"{home} {_key_prefix(server)} dsh")


def _hermes(server: Server) -> Configuration:
    model = {
        "provider": "custom",
        "base_url": server.api,
        "api_key": Quoted(server.key or NO_KEY),
        "default": Quoted(server.model),
        "context_length": server.context,
    }
    warning = None
    if server.context < _HERMES_LEAST_CONTEXT:
        warning = (
            f"Hermes will not start below {_HERMES_LEAST_CONTEXT:,} tokens of context, and this server has "
            f"{server.context:,}. Serve with a larger -c, and connect again."
        )
    path = _folder("HERMES_HOME", "~/.hermes") / "config.yaml"
    return Configuration(path, YAML_FORMAT, {"model": model}, "hermes", warning)


def _opencode(server: Server) -> Configuration:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": server.api, "apiKey": server.key or NO_KEY},
        "models": {server.model: {"limit": {"context": server.context, "output": server.longest_reply}}},
    }
    settings = {"model": f"{_PROVIDER}/{server.model}", "provider": {_PROVIDER: provider}}
    return Configuration(_folder("XDG_CONFIG_HOME", "~/.config") / "opencode/opencode.json", JSON, settings, "opencode")


def _codex(server: Server) -> Configuration:
    provider = {"name": _PROVIDER, "base_url": server.api, "wire_api": "responses", "env_key": KEY_VARIABLE}
    settings = {
        "model": server.model,
        "model_provider": _PROVIDER,
        "model_context_window": server.context,
        "model_providers": {_PROVIDER: provider},
    }
    path = _folder("CODEX_HOME", "~/.codex") / "config.toml"
    return Configuration(path, TOML, settings, f"{_key_prefix(server)} codex")


def _claude(server: Server) -> Configuration:
    variables = {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_AUTH_TOKEN": server.key or NO_KEY,
        "ANTHROPIC_MODEL": server.model,
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(server.longest_reply),
        # Pings keep it waiting for only ten minutes.
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(_PREFILL_PATIENCE_MS),
        "API_TIMEOUT_MS": str(_PREFILL_PATIENCE_MS),
        # A tool that is loaded later changes the start of the prompt, so the whole conversation would be read again.
        "ENABLE_TOOL_SEARCH": "false",
    }
    return Configuration(
        _folder("CLAUDE_CONFIG_DIR", "~/.claude") / "settings.json", JSON, {"env": variables}, "claude"
    )


HARNESSES: dict[str, Callable[[Server], Configuration]] = {
    "pi": _pi,
    "dsh": _dsh,
    "hermes": _hermes,
    "opencode": _opencode,
    "codex": _codex,
    "claude": _claude,
}
