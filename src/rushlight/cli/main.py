"""The commands' arguments and help. Each imports its work only when it runs, to start quickly."""

import io
import re
import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import click

import rushlight
from rushlight.errors import plain
from rushlight.system import write_utf8

_PATH = click.Path(path_type=Path, readable=False)


class _Deferred(click.Command):
    """The command `run` is done by the function `run` in `cli/run.py`, and so on."""

    def invoke(self, ctx: click.Context) -> None:
        module = import_module(f"rushlight.cli.{self.name}")
        ctx.invoke(getattr(module, str(self.name)), **ctx.params)


class _BackendName(click.ParamType):
    name = "backend"

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        from rushlight.backends.names import NAMES

        return click.Choice(NAMES).convert(value, param, ctx)


_count_option = partial(click.option, type=click.IntRange(min=1), metavar="N")
_off_switch = partial(click.option, flag_value=False, default=True)

_model = click.argument("model", type=_PATH)
_method = click.option("--method", metavar="NAME", help="The method to call.  [default: forward]")
_threads = _count_option("--threads", help="[default: one for each core]")
_data = click.option(
    "--data", type=_PATH, multiple=True, help="A .ptd file of weights.  [default: the model's own]"
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_seconds = click.option(
    "--seconds",
    type=click.FloatRange(0, 3600),
    metavar="S",
    default=2.0,
    help="How long to measure for.  [default: 2]",
)
_verbose = click.option(
    "-v", "--verbose", is_flag=True, help="Show PyTorch's logs, and any traceback."
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(rushlight.__version__)
def commands() -> None:
    """Export PyTorch models to .pte files, and run them without PyTorch.

    \b
    Examples:
      rushlight export microsoft/resnet-50 -o resnet.pte
      rushlight run resnet.pte photo.jpg
      rushlight build resnet.pte --target wasm32 -o web
    """


@commands.command(cls=_Deferred)
@click.argument("source")
@click.option("-o", "--output", type=_PATH, required=True, help="The .pte or .tflite to write.")
@_count_option(
    "--context",
    help="The most tokens that a language model holds.  [default: 4096, or its own limit]",
)
@click.option(
    "--quantize",
    type=click.Choice(["int8", "int8-dynamic", "int4"]),
    help="int8 suits CNNs and needs --calibration; the others suit transformers.",
)
@click.option("--calibration", type=_PATH, help="Typical inputs: pictures, a .npz file, or text.")
@click.option(
    "--keep-float", metavar="MODULE", multiple=True, help="Leave a module in float. Repeatable."
)
@click.option(
    "--backend",
    metavar="NAME",
    type=_BackendName(),
    help="Write delegates, for a device that runs ExecuTorch itself: xnnpack, neutron, or "
    "ethos-u55-128 and its kin.",
)
@_off_switch(
    "--no-fallback", "allow_fallback", help="Fail if an NPU leaves any operator on the CPU."
)
@_off_switch("--no-host-graph", "host_graph", help="Leave out what lets an NPU's file run here.")
@click.option("--external-weights", is_flag=True, help="Put the weights in a .ptd file beside it.")
@_off_switch("--no-verify", "verify", help="Do not run the file against PyTorch.")
@click.option(
    "--float32-cache", is_flag=True, help="Keep a quantized language model's cache in float32."
)
@_json
@_verbose
def export() -> None:
    """Turn a PyTorch model into a .pte file.

    \b
    SOURCE is one of:
      a Hugging Face name or folder  a causal language model, an image classifier,
                                     or a text encoder or classifier
      file.py:function               returns (module, example_inputs[, dynamic_shapes]),
                                     or an ExportedProgram
      file.pt2                       saved by torch.export.save

    \b
    Examples:
      rushlight export microsoft/resnet-50 -o resnet.pte
      rushlight export microsoft/resnet-50 -o resnet.pte --quantize int8 --calibration photos
      rushlight export HuggingFaceTB/SmolLM2-135M-Instruct -o chat.pte --quantize int4
      rushlight export sentence-transformers/all-MiniLM-L6-v2 -o minilm.pte
      rushlight export my_model.py:build -o model.pte
      rushlight export my_model.py:build -o model.tflite
    """


@commands.command(cls=_Deferred)
@_model
@click.argument("inputs", type=_PATH, nargs=-1)
@click.option("-o", "--output", type=_PATH, help="Save the results in this .npz file.")
@_method
@_threads
@_data
@_json
def run() -> None:
    """Run a model once, on pictures or arrays.

    A .npy file is the next input, and a .npz file gives inputs by name. So is a picture, if the
    model carries its preprocessing.

    \b
    Examples:
      rushlight run resnet.pte photo.jpg
      rushlight run model.pte x.npy y.npy -o results.npz
      rushlight run minilm.pte tokens.npz --json
    """


@commands.command(cls=_Deferred)
@_model
@click.option("--prompt", metavar="TEXT", help="Answer this, and leave.")
@click.option("--system", metavar="TEXT", help="Instructions that open the conversation.")
@_count_option("--max-tokens", help="The longest reply.")
@click.option(
    "--temperature",
    type=click.FloatRange(min=0),
    metavar="T",
    help="0 always takes the likeliest token.  [default: the model's]",
)
@click.option("--top-k", type=click.IntRange(min=0), metavar="K", help="Draw from K tokens.")
@click.option(
    "--top-p",
    type=click.FloatRange(0, 1),
    metavar="P",
    help="Draw from the likeliest tokens whose probabilities add up to P.",
)
@click.option(
    "--repetition-penalty",
    type=click.FloatRange(0, min_open=True),
    metavar="R",
    help="Above 1, discourage tokens that have already appeared.",
)
@click.option("--seed", type=click.IntRange(min=0), metavar="N", help="Make the draws repeatable.")
@click.option(
    "--parse-special", is_flag=True, help="Read special tokens that a message spells out as tokens."
)
@click.option(
    "--tokenizer", type=_PATH, help="A Hugging Face folder, tokenizer.json or tokenizer.model."
)
@_threads
@_data
@_json
def chat() -> None:
    """Talk with a language model.

    Each line is a message. Ctrl-C stops a reply and keeps the conversation, /clear starts a new
    one, and Ctrl-D leaves (on Windows, Ctrl-Z and then Enter).

    \b
    Examples:
      rushlight chat chat.pte
      rushlight chat chat.pte --prompt "Why is the sky blue?" --max-tokens 100
      rushlight chat chat.pte --json < messages.txt
    """


@commands.command(cls=_Deferred)
@_model
@click.argument("inputs", type=_PATH, nargs=-1)
@_seconds
@_method
@_threads
@_data
@_json
def bench() -> None:
    """Time a model on this machine.

    INPUTS are as for `run`. Without them, each input is made up at its largest shape.

    \b
    Examples:
      rushlight bench resnet.pte --threads 1
      rushlight bench minilm.pte tokens.npz --json
    """


@commands.command(cls=_Deferred)
@_model
@click.argument("inputs", type=_PATH, nargs=-1)
@click.option("--trace", type=_PATH, help="Write a timeline that Perfetto opens.")
@_count_option("--top", default=15, help="The rows in each table.  [default: 15]")
@_seconds
@_method
@_threads
@_data
@_json
def profile() -> None:
    """Show where a model's time goes, and how near each part is to this machine's limits.

    INPUTS are as for `bench`.

    \b
    Examples:
      rushlight profile resnet.pte --threads 1
      rushlight profile minilm.pte tokens.npz --trace trace.json
    """


@commands.command(cls=_Deferred)
@_model
@click.option("--html", type=_PATH, help="Write a page with the graph, sizes and memory plan.")
@_json
def inspect() -> None:
    """Show a file's methods, operators and sizes.

    Nothing is compiled, so this also works on programs that Rushlight cannot run.

    \b
    Examples:
      rushlight inspect resnet.pte
      rushlight inspect resnet.pte --html resnet.html
      rushlight inspect resnet.pte --json
    """


@commands.command(cls=_Deferred)
@click.argument("source")
@_model
@click.argument("inputs", type=_PATH, nargs=-1, required=True)
@_method
@_data
@_json
@_verbose
def compare() -> None:
    """Show each layer's error against the float model, worst first.

    SOURCE is as for `export`, and INPUTS are pictures, arrays or folders of them. A layer's "own"
    signal-to-noise ratio counts only the noise that it adds, and "total" all the noise up to it.

    \b
    Examples:
      rushlight compare microsoft/resnet-50 resnet.pte photos
      rushlight compare my_model.py:build model.pte samples.npz --json
    """


def _bytes(text: str) -> int:
    """A bare K or M is binary, as in a linker script."""
    units = {
        "": 1,
        "b": 1,
        "kb": 10**3,
        "mb": 10**6,
        "k": 2**10,
        "m": 2**20,
        "kib": 2**10,
        "mib": 2**20,
    }
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]*)", text.lower())
    if not match or match[2] not in units:
        raise ValueError(f"{text!r} is not a size, such as 65536, 64kB or 64KiB.")
    return int(float(match[1]) * units[match[2]])


def _list_targets(context: click.Context, parameter: click.Parameter, wanted: bool) -> None:
    if wanted:
        from rushlight.cli.build import list_targets

        list_targets()
        context.exit()


@commands.command(cls=_Deferred)
@_model
@click.option("--target", metavar="T", required=True, help="The device: see --list-targets.")
@click.option("-o", "--output", type=_PATH, required=True, help="The folder to write to.")
@click.option("--cpu", metavar="LEVEL", help="The instructions to use: see --list-targets.")
@click.option("--name", metavar="NAME", help="Starts every name.  [default: the file's stem]")
@click.option(
    "--ram", metavar="N", type=_bytes, help="Trade speed to fit N bytes, such as 64kB or 256KiB."
)
@click.option(
    "--list-targets",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_list_targets,
    help="List the targets and their CPU levels.",
)
@_data
@_json
def build() -> None:
    """Turn a .pte file into a library for C, a phone, a microcontroller or a browser.

    The library holds this model's code and weights, and needs no Python and no runtime.

    \b
    Examples:
      rushlight build --list-targets
      rushlight build resnet.pte --target x86_64-linux -o resnet
      rushlight build resnet.pte --target aarch64-android --cpu neon-dot -o resnet
      rushlight build resnet.pte --target wasm32 -o web
    """


def main(prog_name: str | None = None) -> NoReturn:
    """Run a command. A refusal exits with 1 and a wrong argument with 2, after one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    write_utf8()
    try:
        # On Windows, click would otherwise replace `*`, `~` and `%NAME%`, even in a prompt.
        sys.exit(commands.main(None, prog_name, standalone_mode=False, windows_expand_args=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "rushlight"
        _fail(f"{error.format_message()} See `{command} --help`.", 2)
    except rushlight.Error as error:
        _fail(str(error), 1)
    except MemoryError:
        _fail("there is not enough memory", 1)
    except OSError as error:  # such as a full disk behind standard output
        _fail(str(error), 1)
    except click.Abort:
        _fail("interrupted", 130)


def _fail(message: str, status: int) -> NoReturn:
    line = " ".join(part.strip() for part in message.split("\n") if part.strip())
    click.echo(f"error: {plain(line)}", err=True)
    sys.exit(status)
