"""Every flag of llama-server that is not localspec's own, and what becomes of it.

A flag is honoured under our spelling, accepted because it cannot change a result here, or refused with its equivalent.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby


@dataclass(frozen=True)
class Refused:
    cure: str


Outcome = list[str] | Refused  # the options that stand in for a flag, as --name=value: none, if it is accepted
Rule = Outcome | Callable[[str], Outcome]  # of the flag's value

ACCEPTED: list[str] = []
# Options that exist only here. Several of llama-server's flags together make one of ours: see llama_command.py.
MODEL, REPOSITORY, FILE, DRAFTER, SPEC_TYPE, CARDS = "model", "repository", "file", "drafter", "spec-type", "cards"


def _as(option: str) -> Callable[[str], Outcome]:
    return lambda value: [f"{option}={value}"]


def _by_value(outcomes: Mapping[str, Outcome], otherwise: Rule) -> Callable[[str], Outcome]:
    """A key holds the values that share an outcome. A number matches however it is written."""
    known = {value: outcome for values, outcome in outcomes.items() for value in values.split(" ")}

    def outcome(value: str) -> Outcome:
        spelled = value.lower()
        with suppress(ValueError):
            spelled = f"{float(value):g}"
        return known[spelled] if spelled in known else otherwise(value) if callable(otherwise) else otherwise

    return outcome


def _unless(off: str, cure: str) -> Callable[[str], Outcome]:
    return _by_value({off: ACCEPTED}, Refused(cure))


def _variable(name: str, value: bool) -> list[str]:
    return [f'--chat-template-kwargs={{"{name}": {str(value).lower()}}}']


def _device(option: str) -> Callable[[str], Outcome]:
    def outcome(value: str) -> Outcome:
        if "vulkan" in value.lower():
            return Refused(
                f"HIP may number the cards otherwise. Leave it out, or give {option} hip:N as doctor shows it."
            )
        if re.fullmatch(r"(rocm|hip|cuda)\d+(,(rocm|hip|cuda)\d+)*", value := value.lower()):
            vendors = groupby(re.findall(r"([a-z]+)(\d+)", value.replace("rocm", "hip")), key=lambda card: card[0])
            value = ",".join(f"{kind}:{','.join(index for _, index in cards)}" for kind, cards in vendors)
        return [f"{option}={'cpu' if value == 'none' else value}"]

    return outcome


def _spec_types(value: str) -> Outcome:
    kinds = [kind.strip() for kind in value.lower().split(",")]
    if not all(re.fullmatch("none|(draft-)?(simple|mtp|dflash)|ngram-.+", kind) for kind in kinds):
        return Refused("The drafters here are draft-mtp, draft-dflash, draft-simple and the ngram kinds.")
    return [f"{SPEC_TYPE}={kind.removeprefix('draft-')}" for kind in kinds]


def _origins(value: str) -> Outcome:
    if "*" in value or "localhost" in value.split(","):
        return Refused("Name each page with --allow-origin, such as http://localhost:3000.")
    return [f"--allow-origin={origin.strip()}" for origin in value.split(",")]


def _sampler_order(order: str, separator: str) -> Callable[[str], Outcome]:
    """llama.cpp's other samplers may stand among ours, as their own flags must leave them off."""
    ours = order.split(";") if separator else list(order)
    return lambda value: (
        ACCEPTED
        if [name for name in (value.split(separator) if separator else value) if name in ours] == ours
        else Refused("The order is penalties, top-k, top-p, min-p, temperature. Turn one off with its own flag.")
    )


_ON, _OFF = "on 1 true enabled", "off 0 false disabled"
_NO_SAMPLER = "The samplers here are --temp, --top-k, --top-p, --min-p and the three penalties."
_ALL_ON_CARD = "Only experts can leave the cards: see --expert-vram and localspec fit. --device cpu takes no card."
_EVERY_LAYER = 9999
_AS_IN_THE_FILE = Refused("A model runs as its file describes it. Leave it out.")
_PINNING = Refused("Start localspec under taskset or numactl.")
_SWITCHING = Refused("Put the models in models.toml. A request that names one switches to it.")
_NO_UI = Refused("There is no web page, and the server runs no tools. Use localspec chat, or localspec connect.")
_ONE_LOG = Refused("The log goes to standard error, and holds no text of a request. Redirect it.")

# A key is a comma list of flags: each flag's spellings, then a word in capitals for each value. [VALUE] may be absent.
FLAGS: dict[str, Rule] = {
    # The model
    "-m --model FILE": _as(MODEL),
    "-hf -hfr --hf-repo REPO, -mu --model-url URL": _as(REPOSITORY),
    "-hff --hf-file FILE": _as(FILE),
    "-hft --hf-token TOKEN": Refused("Set HF_TOKEN."),
    "--offline": Refused("A model on disk is used without the network. To forbid downloads, set HF_HUB_OFFLINE=1."),
    "-dr --docker-repo REPO": Refused("Name a GGUF file, or a repository with -hf."),
    "--models-dir PATH, --models-preset PATH, --no-models-autoload": _SWITCHING,
    "--models-max N": _unless("1", "One chat model is loaded at a time."),
    "--embd-gemma-default, --fim-qwen-1.5b-default, --fim-qwen-3b-default, --fim-qwen-7b-default, --fim-qwen-7b-spec, "
    "--fim-qwen-14b-spec, --fim-qwen-30b-default, --gpt-oss-20b-default, --gpt-oss-120b-default, "
    "--vision-gemma-4b-default, --vision-gemma-12b-default": Refused("Name the model with -hf."),
    "-cl --cache-list": Refused("Run localspec list."),
    "--override-kv KEY, --rope-scale N, --rope-freq-base N, --rope-freq-scale N, --rope-scaling KIND, "
    "--yarn-orig-ctx N, --yarn-ext-factor N, --yarn-attn-factor N, --yarn-beta-slow N, --yarn-beta-fast N": (
        _AS_IN_THE_FILE
    ),
    "--lora FILE, --lora-scaled FILE, --lora-init-without-apply, --control-vector FILE, --control-vector-scaled FILE, "
    "--control-vector-layer-range START END": Refused("Merge it into the model, as llama-export-lora does."),
    "--embedding --embeddings, --pooling KIND": Refused(
        "Give --embedding-model MODEL, which runs beside the chat model."
    ),
    "--embd-normalize N": _unless("2", "Send embd_normalize in the request."),
    "--rerank --reranking": Refused("There is no reranking."),
    # Images. A command that takes them has the first spellings as options of its own
    "-mm --mmproj FILE, -mmu --mmproj-url URL": _as("--mmproj"),
    "--image-min-tokens N": _as("--image-min-tokens"),
    "--image-max-tokens N": _as("--image-max-tokens"),
    "--no-mmproj --no-mmproj-auto": ACCEPTED,
    "--media-path PATH": Refused("The server reads no file for a request. Send each image inline, as base64."),
    # The tower takes only the VRAM that the context leaves, wherever these would put it. A video is always an error
    "--mmproj-offload --no-mmproj-offload, -mmdev --mmproj-device NAME, --mtmd-batch-max-tokens N, --video-fps N, "
    "--video-timestamp-interval N, --video-ffmpeg-dir PATH": ACCEPTED,
    # Where it runs
    "-ngl --gpu-layers --n-gpu-layers N": _by_value(
        {"0": [f"{CARDS}=0"], "-1 -2 all auto": ACCEPTED}, _as("--gpu-layers")
    ),
    "-dev --device LIST": _device("--device"),
    "-devd --device-draft --spec-draft-device LIST": _device("--device-draft"),
    "--list-devices": Refused("Run localspec doctor."),
    "-sm --split-mode KIND": _by_value({"none": [f"{CARDS}=1"], "row": ["--split=tensor"]}, _as("--split")),
    "-mg --main-gpu N": _unless("0", "Name the card with --device hip:N."),
    "-cmoe --cpu-moe": [f"--n-cpu-moe={_EVERY_LAYER}"],
    "-ncmoe --n-cpu-moe N": _by_value({"0": ACCEPTED}, _as("--n-cpu-moe")),
    "--moe-cache-mib N": _by_value({"0": ACCEPTED}, _as("--expert-vram")),
    "-ot --override-tensor PATTERN, -nkvo --no-kv-offload, --rpc SERVERS": Refused(_ALL_ON_CARD),
    "-ncffn --n-cpu-ffn N": _unless("0", _ALL_ON_CARD),
    "-C --cpu-mask M, -Cr --cpu-range RANGE, -Cb --cpu-mask-batch M, -Crb --cpu-range-batch RANGE": _PINNING,
    "--numa KIND": _PINNING,
    "--kv-unified-per-slot N": Refused("The slots share the context of -c, and each may use all of it."),
    "-fitt --fit-target MIB": Refused("To leave more of a card free, give a shorter -c. See localspec fit."),
    # Speculation. None of it can change a reply
    "--spec-type LIST": _spec_types,
    "-md --model-draft --spec-draft-model FILE": _as(DRAFTER),
    "-hfd -hfrd --hf-repo-draft --spec-draft-hf REPO": lambda value: [f"{DRAFTER}=hf.co/{value}"],
    "--spec-draft-n-max --draft-n N": _as("--draft-max"),
    "--spec-synth-len N, --spec-synth-rates LIST": Refused("Drafts are always verified. See localspec bench."),
    "--spec-default, --spec-draft-n-min --draft-min --draft-n-min N, --spec-draft-p-min --draft-p-min P, "
    "--spec-draft-p-split --draft-p-split P, --spec-draft-sampling KIND, --spec-draft-n-ubatch N, "
    "--spec-draft-backend-sampling --no-spec-draft-backend-sampling, -cd --ctx-size-draft N, "
    "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl N, "
    "-ctkd --cache-type-k-draft --spec-draft-type-k TYPE, -ctvd --cache-type-v-draft --spec-draft-type-v TYPE, "
    "-otd --override-tensor-draft --spec-draft-override-tensor PATTERN, -cmoed --cpu-moe-draft --spec-draft-cpu-moe, "
    "-ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe N, "
    "-td --threads-draft --spec-draft-threads N, -tbd --threads-batch-draft --spec-draft-threads-batch N, "
    "-Cd --cpu-mask-draft --spec-draft-cpu-mask M, -Crd --cpu-range-draft --spec-draft-cpu-range RANGE, "
    "-Cbd --cpu-mask-batch-draft --spec-draft-cpu-mask-batch M, --cpu-strict-draft --spec-draft-cpu-strict N, "
    "--cpu-strict-batch-draft --spec-draft-cpu-strict-batch N, --prio-draft --spec-draft-prio N, "
    "--prio-batch-draft --spec-draft-prio-batch N, --poll-draft --spec-draft-poll N, "
    "--poll-batch-draft --spec-draft-poll-batch N, "
    "--spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match N, "
    "--spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits N, "
    "--spec-ngram-simple-size-n --spec-ngram-simple-size-m --spec-ngram-simple-min-hits N, "
    "--spec-ngram-map-k-size-n --spec-ngram-map-k-size-m --spec-ngram-map-k-min-hits N, "
    "--spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-size-m --spec-ngram-map-k4v-min-hits N, "
    "-lcs --lookup-cache-static FILE, -lcd --lookup-cache-dynamic FILE": ACCEPTED,
    # Sampling
    "--predict N": _as("--n-predict"),
    "--temperature X": _as("--temp"),
    "-l BIAS": _as("--logit-bias"),
    "--reverse-prompt TEXT": _as("--stop"),
    "--samplers LIST": _sampler_order("penalties;top_k;top_p;min_p;temperature", ";"),
    "--sampler-seq --sampling-seq LETTERS": _sampler_order("ekpmt", ""),
    "--typical --typical-p P": _unless("1", _NO_SAMPLER),
    "--top-nsigma --top-n-sigma N, --adaptive-target N": _unless("-1", _NO_SAMPLER),
    "--xtc-probability P, --dry-multiplier X, --dynatemp-range X, --mirostat N": _unless("0", _NO_SAMPLER),
    # Those samplers' other settings, which do nothing while they are off
    "--xtc-threshold P, --dry-base X, --dry-allowed-length N, --dry-penalty-last-n N, --dry-sequence-breaker TEXT, "
    "--adaptive-decay X, --dynatemp-exp X, --mirostat-lr X, --mirostat-ent X": ACCEPTED,
    "--grammar TEXT, --grammar-file FILE, -j --json-schema TEXT, -jf --json-schema-file FILE": Refused(
        "Send grammar or json_schema in the request, or use localspec run."
    ),
    "-sp --special": Refused("Control tokens are left out of a reply. For every token, send return_rounds."),
    "--context-shift": Refused("A prompt that is too long gets an error, which makes a harness compact its history."),
    "--spm-infill": Refused("The order is prefix, suffix, middle. For another, send the prompt to /completion."),
    # Templates and thinking
    "--chat-template TEMPLATE, --no-jinja": Refused("A template is Jinja: the model's own, or --chat-template-file."),
    "-rea --reasoning [SWITCH]": _by_value(
        {f"{_ON} ": _variable("enable_thinking", True), _OFF: _variable("enable_thinking", False), "auto": ACCEPTED},
        Refused("It takes on, off or auto."),
    ),
    "--reasoning-preserve": _variable("preserve_thinking", True),
    "--no-reasoning-preserve": _variable("preserve_thinking", False),
    "--reasoning-format KIND": _unless("auto deepseek", "Thinking always comes apart, as reasoning_content."),
    "--reasoning-budget-message TEXT": Refused("Thinking is closed without a message. Leave it out."),
    "--skip-chat-parsing": Refused("For the model's raw text, use /apply-template and /completion."),
    "--no-prefill-assistant": Refused("Send continue_final_message: false in the request."),
    # The server
    "--sleep-idle-seconds N": _by_value({"-1": ACCEPTED}, _as("--idle-unload")),
    "--cors-origins LIST": _origins,
    "--cors-methods LIST, --cors-headers LIST, --cors-credentials": Refused("Name each page with --allow-origin."),
    "--ssl-key-file FILE, --ssl-cert-file FILE, --api-prefix PATH, --reuse-port": Refused(
        "Put a reverse proxy in front."
    ),
    "--no-cache-prompt": Refused("Send cache_prompt: false in the request."),
    "--slot-save-path PATH": Refused("The prefix cache keeps conversations by itself: see --cache-disk."),
    "--no-slots": Refused("/slots is always there, and holds no text of any request. Leave it out."),
    "--props": Refused("/props cannot be written to. Leave it out."),
    "--ui --webui, --path PATH, --ui-config --webui-config JSON, --ui-config-file --webui-config-file FILE, "
    "--ui-mcp-proxy --webui-mcp-proxy, --tools LIST, --tools-runtime KIND, --mcp-servers-config FILE, "
    "--mcp-servers-json JSON, -ag --agent": _NO_UI,
    "--log-file FILE, --log-disable, --log-jsonl, --log-prompts-dir PATH": _ONE_LOG,
    "--usage": ["--help"],
    "--version": Refused("Run localspec --version."),
    "--completion-bash": Refused("Run localspec --install-completion."),
    # What localspec always does
    "--jinja, --metrics, --slots, --cache-prompt, --prefill-assistant, --models-autoload, -cb --cont-batching, "
    "-kvu --kv-unified, -kvo --kv-offload, --no-context-shift, --no-skip-chat-parsing, --no-ui --no-webui, "
    "-no-ag --no-agent, --no-ui-mcp-proxy --no-webui-mcp-proxy, --no-cors-credentials, --no-log-jsonl, "
    "--mmproj-auto": ACCEPTED,
    # How llama.cpp batches, caches, loads and waits. localspec has its own ways
    "-b --batch-size N, -ub --ubatch-size N, -fa --flash-attn [SWITCH], -tb --threads-batch N, -fit --fit [SWITCH], "
    "-fitc --fit-ctx N, --mmap --no-mmap, --mlock, -dio --direct-io -ndio --no-direct-io, -lm --load-mode KIND, "
    "-lzm --lazy-mode KIND, --no-host, --repack -nr --no-repack, --op-offload --no-op-offload, --check-tensors, "
    "--warmup --no-warmup, -nocb --no-cont-batching, -no-kvu --no-kv-unified, -bs --backend-sampling, --keep N, "
    "--swa-full, -dt --defrag-thold X, --cache-reuse N, -ctxcp --ctx-checkpoints --swa-checkpoints N, "
    "-cms --checkpoint-min-step N, -cpent --checkpoint-every-n-tokens N, --cache-idle-slots --no-cache-idle-slots, "
    "-sps --slot-prompt-similarity X, --cpu-strict N, --cpu-strict-batch N, --prio N, --prio-batch N, --poll N, "
    "--poll-batch N, --threads-http N, -to --timeout N, --sse-ping-interval N": ACCEPTED,
    # Its log
    "-v --verbose --log-verbose, -lv --verbosity --log-verbosity N, --log-colors [SWITCH], --perf --no-perf, "
    "--log-prefix --no-log-prefix, --log-timestamps --no-log-timestamps, --tags LIST, "
    "-e --escape --no-escape": ACCEPTED,
}


@dataclass(frozen=True)
class Flag:
    values: int
    optional: bool  # its one value
    rule: Rule


def flags_by_name() -> dict[str, Flag]:
    flags: dict[str, Flag] = {}
    for usages, rule in FLAGS.items():
        for usage in usages.split(", "):
            names = [word for word in usage.split() if word.startswith("-")]
            flags |= dict.fromkeys(names, Flag(len(usage.split()) - len(names), usage.endswith("]"), rule))
    return flags
