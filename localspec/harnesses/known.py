"""Each harness's settings, and the file that holds them."""

import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from localspec.harnesses.formats import JSON, TOML, YAML, Format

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
    vision: bool | None = None  # None is not known, and leaves a harness's setting as it is

    @property
    def api(self) -> str:
        return f"{self.url}/v1"

    @property
    def longest_reply(self) -> int:
        """Harnesses set this much of the context aside."""
        return min(_LONGEST_REPLY, self.context // 4)

    @property
    def inputs(self) -> list[str]:
        return ["text", "image"] if self.vision else ["text"]

    def if_vision_is_known(self, **settings: object) -> dict[str, object]:
        return {} if self.vision is None else settings


@dataclass(frozen=True)
class Configuration:
    path: Path
    format: Format
    settings: object
    command: str  # that starts the harness on this server
    warning: str | None = None
    holds_key: bool = False  # so only the user may read the file
    overruled: Callable[[Any], str | None] = lambda _: None  # a warning if the merged file overrides them


def _folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser()


def _key_prefix(server: Server) -> str:
    return f"{KEY_VARIABLE}={'YOUR_KEY' if server.key else NO_KEY}"


def _pi(server: Server) -> Configuration:
    model = {
        "id": server.model,
        "reasoning": True,
        "thinkingLevelMap": {"off": "none"},  # else Pi sends no effort for "off", and the model thinks by default
        "contextWindow": server.context,
        "maxTokens": server.longest_reply,
        **server.if_vision_is_known(input=server.inputs),
    }
    key = re.sub(r"\$|^!", r"$\g<0>", server.key or NO_KEY)  # else Pi expands $NAME, and runs !COMMAND
    provider = {"baseUrl": server.api, "api": "openai-completions", "apiKey": key, "models": [model]}
    path = _folder("PI_CODING_AGENT_DIR", "~/.pi/agent") / "models.json"
    command = f"pi --provider {_PROVIDER} --model {shlex.quote(server.model)}"
    return Configuration(path, JSON, {"providers": {_PROVIDER: provider}}, command, holds_key=bool(server.key))


def _dsh(server: Server) -> Configuration:
    model = {"id": server.model, "contextWindow": server.context, "maxTokens": server.longest_reply}
    provider = {
        "api": "openai-completions",
        "baseURL": server.api,
        "apiKeyEnv": KEY_VARIABLE,
        "streamIdleTimeoutMs": _PREFILL_PATIENCE_MS,  # it ignores keep-alives
        "models": [model | server.if_vision_is_known(input=server.inputs)],
    }
    patches = [
        {"id": "llm-pi-ai", "config": {"providers": {_PROVIDER: provider}}},
        {"id": "agent-default-model", "config": {"provider": _PROVIDER, "model": server.model}},
    ]
    path = _folder("DSH_HOME", "~/.dsh") / "cordis.patch.yml"
    home = f"DSH_HOME={shlex.quote(str(path.parent))}"  # its build on PyPI has no default
    return Configuration(path, YAML, patches, f"{home} {_key_prefix(server)} dsh", _hidden_providers(path))


def _hidden_providers(patch: Path) -> str | None:
    """DSH applies this patch after a profile's own, and replaces an entry's config whole."""
    profiles = sorted(patch.parent.glob(f"profiles/*/{patch.name}"))
    hidden = [str(each) for each in profiles if each.is_file() and b"llm-pi-ai" in each.read_bytes()]
    return f"{patch} hides any providers in {', '.join(hidden)}. Move them into it to use both." if hidden else None


def _hermes(server: Server) -> Configuration:
    model = {
        "provider": "custom",
        "base_url": server.api,
        "api_key": server.key or NO_KEY,
        "default": server.model,
        "context_length": server.context,
        **server.if_vision_is_known(supports_vision=server.vision),
    }
    warning = None
    if server.context < _HERMES_LEAST_CONTEXT:
        warning = (
            f"Hermes will not start below {_HERMES_LEAST_CONTEXT:,} tokens of context, and this server has "
            f"{server.context:,}. Serve with a larger -c, and connect again."
        )
    path = _folder("HERMES_HOME", "~/.hermes") / "config.yaml"
    return Configuration(path, YAML, {"model": model}, "hermes", warning, holds_key=bool(server.key))


def _opencode(server: Server) -> Configuration:
    model = {
        "limit": {"context": server.context, "output": server.longest_reply},
        **server.if_vision_is_known(attachment=server.vision, modalities={"input": server.inputs, "output": ["text"]}),
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": server.api, "apiKey": server.key or NO_KEY},
        "models": {server.model: model},
    }
    settings = {"model": f"{_PROVIDER}/{server.model}", "provider": {_PROVIDER: provider}}
    path = _folder("XDG_CONFIG_HOME", "~/.config") / "opencode/opencode.jsonc"  # it overrides opencode.json
    path = path if path.exists() else path.with_suffix(".json")
    return Configuration(path, JSON, settings, "opencode", holds_key=bool(server.key), overruled=_provider_turned_off)


def _provider_turned_off(data: Any) -> str | None:
    if isinstance(enabled := data.get("enabled_providers"), list) and _PROVIDER not in enabled:
        return f'opencode will not use the server until you add "{_PROVIDER}" to enabled_providers.'
    if isinstance(disabled := data.get("disabled_providers"), list) and _PROVIDER in disabled:
        return f'opencode will not use the server until you take "{_PROVIDER}" out of disabled_providers.'
    return None


def _codex(server: Server) -> Configuration:
    provider = {"name": _PROVIDER, "base_url": server.api, "wire_api": "responses", "env_key": KEY_VARIABLE}
    settings = {
        "model": server.model,
        "model_provider": _PROVIDER,
        "model_context_window": server.context,
        "model_providers": {_PROVIDER: provider},
        **server.if_vision_is_known(features={"view_image": server.vision}),
    }
    path = _folder("CODEX_HOME", "~/.codex") / "config.toml"
    return Configuration(path, TOML, settings, f"{_key_prefix(server)} codex", overruled=_default_profile)


def _default_profile(data: Any) -> str | None:
    if "profile" not in data:
        return None
    return "The profile that `profile` names overrides these settings, or stops a newer Codex. Remove that line."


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
    path = _folder("CLAUDE_CONFIG_DIR", "~/.claude") / "settings.json"
    return Configuration(path, JSON, {"env": variables}, "claude", holds_key=bool(server.key))


HARNESSES: dict[str, Callable[[Server], Configuration]] = {
    "pi": _pi,
    "dsh": _dsh,
    "hermes": _hermes,
    "opencode": _opencode,
    "codex": _codex,
    "claude": _claude,
}
