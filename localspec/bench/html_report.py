"""A benchmark's results as one page, which has no script and fetches nothing."""

import re
import time
from pathlib import Path

import jinja2
import platformdirs

from localspec.bench import curves, plots, ranking_text
from localspec.bench.prompts import Prompts
from localspec.bench.report import measurements
from localspec.bench.results import Results
from localspec.conversations.printable import printable
from localspec.files.disk import atomic_output
from localspec.tui.wording import describe_rate

_TEMPLATE = Path(__file__).with_name("report.html.jinja")


def default_path(model: str) -> Path:
    name = re.sub(r"[^\w.-]+", "-", model, flags=re.ASCII)[-80:]
    return platformdirs.user_data_path("localspec") / "reports" / f"{time.strftime('%Y%m%d-%H%M%S')}-{name}.html"


def write_report(path: Path, results: Results, prompts: Prompts, version: str) -> None:
    """`prompts` are those that it may show."""
    ranking = results.ranking
    template = jinja2.Template(_TEMPLATE.read_text("utf-8"), autoescape=True, undefined=jinja2.StrictUndefined)
    page = template.render(
        results=results,
        ranking=ranking,
        version=version,
        date=time.strftime("%Y-%m-%d"),
        text=ranking_text,
        plots=plots,
        drafted=curves.by_position(ranking),
        describe_rate=describe_rate,
        measurements="\n\n".join(map("\n".join, measurements(results))),
        prompts=prompts,
    )
    content = printable(page).replace(f"{Path.home()}/", "~/").encode()  # as in an error of llama-server's
    with atomic_output(path, len(content)) as temporary:
        temporary.write_bytes(content)
