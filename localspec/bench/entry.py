"""The lines of models.toml that keep a setting."""

import re
from pathlib import Path

from localspec.bench.plan import Setting
from localspec.engine.events import ModelInfo
from localspec.engine.requests import EngineOptions
from localspec.harnesses.splice import scalar
from localspec.hub.catalogue import load_catalogue


def models_toml(setting: Setting, info: ModelInfo, options: EngineOptions) -> str:
    """An entry holds only for its name, so a model that has none gets one."""
    entries, name, own = load_catalogue().entries, info.name, list[str]()
    if name not in entries or options.model.lower() not in (name, *entries[name].aliases):
        name = re.sub(r"[^\w.-]+", "-", name.lower())
        name += "-tuned" * (name in entries)
        own = [f"path = {_quoted(str(info.path))}  # use the model by the name above"]
    own.append(
        f"draft_only = [{', '.join(_quoted(info.drafter_sources.get(each, each)) for each in setting.drafters)}]"
    )
    if setting.draft_len:
        own.append(f"draft_len = {setting.draft_len}")
    elif setting.drafters and options.draft_max is not None:
        own.append(f"draft_max = {options.draft_max}")
    return "\n".join([f"[models.{scalar(name)}]", *own])


def _quoted(name: str) -> str:
    """The report is for sharing, so it leaves out the user's name."""
    path = Path(name)
    return scalar(f"~/{path.relative_to(Path.home())}" if path.is_relative_to(Path.home()) else name)
