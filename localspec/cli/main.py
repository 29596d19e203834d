"""The entry point. Commands import their heavy parts when they run, so that --help is quick."""

import signal
import sys
from typing import Annotated, NoReturn

import typer

from localspec.cli.bench import bench
from localspec.cli.bench_server import bench_server
from localspec.cli.cache import cache
from localspec.cli.chat import chat
from localspec.cli.connect import connect
from localspec.cli.convert import convert
from localspec.cli.doctor import doctor
from localspec.cli.fit import fit
from localspec.cli.listing import list_models
from localspec.cli.llama_command import LlamaCommand
from localspec.cli.output import note, version_text
from localspec.cli.perplexity import perplexity
from localspec.cli.ps import ps, stop
from localspec.cli.pull import pull
from localspec.cli.rm import rm
from localspec.cli.run import run
from localspec.cli.serve import serve
from localspec.cli.service import service
from localspec.cli.show import show
from localspec.cli.tune import tune
from localspec.errors import USER_ERRORS
from localspec.tui.wording import describe_error

_EPILOG = """\b
To start:
  localspec chat                    pick a model and talk to it
  localspec run smollm2-135m "Hi"   one reply, for scripts and pipes
  localspec COMMAND --help          a command's options"""

app = typer.Typer(epilog=_EPILOG, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
_RUNNING = (chat, run, serve, connect, ps, stop, bench, bench_server, perplexity)
for command in (*_RUNNING, pull, list_models, show, rm, cache, convert, fit, doctor, tune):
    kind = LlamaCommand if command in (chat, run, serve, bench, bench_server, perplexity, pull, show, fit) else None
    app.command("list" if command is list_models else None, cls=kind)(command)
app.add_typer(service)


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Run GGUF models on your own machine, with exact speculative decoding."""
    if version:
        print(f"localspec {version_text()}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


def main() -> NoReturn:
    # Unwinding, where the default is to die at once, removes half-written files and ends child processes.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # under nohup, SIGHUP stays ignored
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    sys.exit(execute(sys.argv[1:]))


def execute(arguments: list[str]) -> int:
    """Runs one command line and gives its exit status. User errors are reported without a traceback."""
    try:
        status = typer.main.get_command(app).main(arguments, prog_name="localspec", standalone_mode=False)
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        note(f"localspec: {error.format_message()}\nSee '{context.command_path if context else 'localspec'} --help'.")
        return 2
    except USER_ERRORS as error:
        note(f"localspec: {describe_error(error)}")
        return 1
    return status if isinstance(status, int) else 0
