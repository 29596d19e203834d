"""A fill-in-the-middle prompt, laid out as llama-server does it."""

from localspec.engine.requests import Infill
from localspec.errors import LocalspecError
from localspec.text.tokenizer.tokenizer import Tokenizer


def infill_ids(infill: Infill, tokenizer: Tokenizer) -> list[int]:
    """The client's code stays text, even where it spells a control token."""
    fim = tokenizer.vocabulary.fim_ids
    if not {"pre", "suf", "mid"} <= fim.keys():
        raise LocalspecError("This model has no fill-in-the-middle tokens. Use a model that has, such as a Qwen.")
    parts: list[int | str] = []
    if infill.files is not None:
        parts += [fim["rep"], "myproject\n"] if "rep" in fim else []
        for name, text in infill.files:
            parts += [fim["sep"], f"{name}\n", text] if "sep" in fim else ["\n\n--- snippet ---\n\n", text]
        parts += [fim["sep"], "filename\n"] if "sep" in fim else []
    parts += [fim["pre"], infill.prefix, infill.line, fim["suf"], infill.suffix, fim["mid"]]
    ids = [*tokenizer.added_bos]
    for part in parts:
        ids += [part] if isinstance(part, int) else tokenizer.encode(part, add_special=False, parse_special=False)
    return ids
