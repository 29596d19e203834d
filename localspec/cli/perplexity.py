"""localspec perplexity"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from localspec.cli.completion import Model, any_model
from localspec.cli.options import FOR_IMAGES, Json, OptionsFor, engine_options, option_group
from localspec.cli.output import write_result
from localspec.cli.progress import ProgressDisplay
from localspec.errors import LocalspecError
from localspec.files.text import read_text
from localspec.tui.wording import counted

if TYPE_CHECKING:
    from localspec.perplexity.measure import Results, Side

_LARGEST_MIB = 8
_FOR_REPLIES = ("draft", "draft_max", "draft_len", "device_draft", "parallel", "cache_ram", "chat_template_file")


@option_group("options_for", engine_options, without=(*_FOR_REPLIES, *FOR_IMAGES, "cache_disk", "context"))
def perplexity(
    model: Model,
    text: Annotated[Path | None, Argument(metavar="TEXT", help="A text file, such as wiki.test.raw.")] = None,
    *,
    file: Annotated[Path | None, Option("--file", "-f", hidden=True)] = None,
    against: Annotated[
        str | None,
        Option(
            "--against",
            metavar="MODEL",
            autocompletion=any_model,
            help="The base, for KL divergence. Its KV cache and prefill are f16, so it may be the same model.",
        ),
    ] = None,
    context: Annotated[
        int | None, Option("--ctx-size", "-c", metavar="N", help="Tokens in a chunk: 512. The second half is scored.")
    ] = None,
    chunks: Annotated[int | None, Option("--chunks", metavar="N", min=1, help="Score only the first N chunks.")] = None,
    json: Json = False,
    options_for: OptionsFor,
) -> None:
    """Measure what a quantization, a cache type or int8 prefill costs in quality."""
    if (path := text or file) is None or (text and file):
        raise LocalspecError("perplexity needs one text file: localspec perplexity MODEL TEXT")
    content = read_text(path, _LARGEST_MIB)

    from localspec.perplexity.measure import measure

    with ProgressDisplay() as display:
        results = measure(options_for(model), content, against, context, chunks, display, display.step, display.note)
    write_result(asdict(results), _describe(results), json)


def _describe(results: "Results") -> str:
    from localspec.bench.tables import table

    lines = [_side("Model", results)]
    rows = [["Perplexity", f"{results.perplexity.value:.4f} ± {results.perplexity.error:.4f}"]]
    if other := results.against:
        lines.append(_side("Base", other.base))
        divergence, same = other.kl_divergence, other.same_top_token
        rows += [
            ["Perplexity of the base", f"{other.base.perplexity.value:.4f} ± {other.base.perplexity.error:.4f}"],
            ["Ratio of the two", f"{other.perplexity_ratio.value:.4f} ± {other.perplexity_ratio.error:.4f}"],
            ["KL divergence, mean", f"{divergence.value:.6f} ± {divergence.error:.6f}"],
            ["  99th percentile", f"{other.kl_divergence_99th_percentile:.6f}"],
            ["  maximum", f"{other.kl_divergence_maximum:.6f}"],
            ["Same top token", f"{same.value:.2%} ± {same.error:.2%}"],
        ]
    scored = f"{results.tokens:,} tokens scored, in {counted(results.chunks, 'chunk')} of {results.context:,}"
    return "\n".join([*lines, "", *table(rows, text_columns=2), "", f"{scored}. ± is one standard error."])


def _side(title: str, side: "Side") -> str:
    return f"{title}: {side.model} on {side.device}; KV cache {side.cache_type_k}, {side.cache_type_v}"
