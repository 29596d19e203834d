"""llama-server command lines from public set-ups for the R9700.

Only the files, the context (at most 32,768 for these models) and the port differ from their sources.
"""

import shlex

import pytest
from server.running import CHAT, running_server, user

COMPOSE = "--host 0.0.0.0 --n-gpu-layers 999 --ctx-size 32768 --parallel 1 --flash-attn on -b 16384 -ub 2048"
Q4_CACHE = "--cache-type-k q4_0 --cache-type-v q4_0"
# By their source on GitHub: the line, the flags that it is refused for, and the drafters that it has without those.
LINES = {
    "0xSero/local-ai-registry": (
        "-m {model} -ngl 99 -c 32768 --parallel 5 --kv-unified --flash-attn on --spec-type draft-mtp "
        "--spec-draft-n-max 2 --reasoning-effort medium --cache-reuse 256 --cache-ram 8192",
        [],
        ["mtp"],
    ),
    "f5guy/r9700-llama-cpp-vulkan-mtp-deploy": (
        f"--model {{model}} --alias Qwen3.6-27B-Q4K_M {COMPOSE} {Q4_CACHE} --spec-type draft-mtp "
        "--spec-draft-n-max 3 --metrics",
        ["--host"],  # without a key
        ["mtp"],
    ),
    "aguaishuo/AMD-Radeon-AI-PRO-R9700-llama-cpp-Vulkan-MTP, plain": (
        "--model {model} --alias Qwen3.6-35B-Q4K --host 0.0.0.0 --n-gpu-layers 999 --ctx-size 32768 --parallel 1 "
        f"--flash-attn on -b 4096 -ub 512 {Q4_CACHE} --api-key your-api-key --metrics",
        [],
        ["mtp", "lookup"],
    ),
    "aguaishuo/AMD-Radeon-AI-PRO-R9700-llama-cpp-Vulkan-MTP, DFlash2": (
        "--model {model} --model-draft {dflash} --spec-draft-ngl 999 --spec-draft-type-k f16 --spec-draft-type-v f16 "
        f"--alias Qwen3.8-27B-Q4K_M {COMPOSE} {Q4_CACHE} --spec-type draft-dflash --spec-draft-n-max 7 "
        "--api-key your-api-key --metrics",
        [],
        ["dflash2"],
    ),
    "aguaishuo/AMD-Radeon-AI-PRO-R9700-llama-cpp-Vulkan-MTP, MTP": (
        f"--model {{model}} --alias Qwen3.6-27B-Q4K_M {COMPOSE} {Q4_CACHE} --spec-type draft-mtp "
        "--spec-draft-n-max 2 --spec-draft-p-min 0.10 --api-key your-api-key --metrics",
        [],
        ["mtp"],
    ),
    "TheRealBluesun/llama.cpp-r9700-tuning, serve.sh": (
        "--model {model} --device Vulkan1 --ctx-size 32768 --n-gpu-layers 99 --fit off --load-mode mmap "
        "--flash-attn on --cache-type-k f16 --cache-type-v f16 --batch-size 4096 --ubatch-size 2048 --threads 8 "
        "--threads-batch 8 --parallel 1 --cache-ram 8192 --spec-type draft-mtp --spec-draft-n-max 2 "
        "--spec-draft-type-k f16 --spec-draft-type-v f16 --jinja --reasoning on --no-reasoning-preserve --no-webui "
        "--host 127.0.0.1",
        ["--device"],
        ["mtp"],
    ),
    "TheRealBluesun/llama.cpp-r9700-tuning, README": (
        "-m {model} -ngl 99 -fa on -c 32768 --spec-type draft-mtp --spec-draft-n-max 3",
        [],
        ["mtp"],
    ),
    "chrisjohnson/strix-halo-r9700-llm-builds": (
        "-m {seeing} -dev Vulkan0 -ngl 999 -fa 1 --spec-type draft-mtp --spec-draft-n-max 4 --spec-draft-p-min 0.6 "
        "-np 1 -c 32768 -n 16384 -ctk q4_0 -ctv q4_0 --cache-ram 8192 --mmproj {mmproj} "
        "--mmproj-device Vulkan0 --host 0.0.0.0 -a dirk-qwen3.8-27b-q6kxl-r9700-mtp --metrics",
        ["-dev", "--host"],
        ["mtp"],
    ),
    "kyuz0/amd-r9700-ai-toolboxes": ("-m {model} -c 8192 -ngl 999 -fa 1", [], ["mtp", "lookup"]),
    "boxwrench/R9700": (
        "--model {model} --model-draft {dflash} --device Vulkan0 --gpu-layers all --n-cpu-moe 41 "
        "--spec-draft-ngl all --spec-draft-n-cpu-moe 0 --spec-type draft-dspark --spec-draft-n-max 3 --ctx-size 32768 "
        "--parallel 1 --cache-type-k q8_0 --cache-type-v q8_0 --cache-type-k-draft q8_0 --cache-type-v-draft q8_0 "
        "--kv-offload --flash-attn on --fit off --batch-size 2048 --ubatch-size 2048 --threads 16",
        ["--device", "--spec-type"],
        ["dflash2"],
    ),
    "alancqueiroz/qwen38-27b-R9700": (
        "--model {plain} --ctx-size 32768 --n-gpu-layers 999 --host 0.0.0.0 --parallel 1 --jinja --flash-attn on "
        "--model-draft {mtp} --spec-type draft-mtp --spec-draft-ngl 999",
        ["--host"],
        ["mtp"],
    ),
}
QUICK = ("0xSero/local-ai-registry", "aguaishuo/AMD-Radeon-AI-PRO-R9700-llama-cpp-Vulkan-MTP, DFlash2")


def words_of(line, trained, seeing):
    files = {"model": trained.target_with_mtp, "plain": trained.target, "mtp": trained.mtp_side}
    files |= {"seeing": seeing.path, "mmproj": seeing.mmproj}
    return [word.format(**files, dflash=trained.dflash2) for word in shlex.split(line)]


@pytest.mark.parametrize("source", [source for source, (_, refused, _) in LINES.items() if refused])
def test_a_line_that_cannot_start_names_its_flags(source, trained, seeing, localspec):
    line, refused, _ = LINES[source]
    status, _, errors = localspec("serve", *words_of(line, trained, seeing), "--port=0")
    named = [each.removeprefix("localspec: ").split()[0] for each in errors.splitlines() if "not supported" in each]
    assert status and named == [flag for flag in refused if flag != "--host"]
    assert named or "--host" in errors.splitlines()[-1]


@pytest.mark.parametrize(
    "source", [pytest.param(source, marks=[] if source in QUICK else [pytest.mark.full]) for source in LINES]
)
def test_without_those_it_starts_and_answers(source, trained, seeing):
    line, refused, drafters = LINES[source]
    words = words_of(line, trained, seeing)
    for flag in refused:
        del words[words.index(flag) : words.index(flag) + 2]
    with running_server(*words) as server:
        server.http.headers["authorization"] = "Bearer your-api-key"
        reply = server.post(CHAT, messages=user("Hello"), max_tokens=24, ignore_eos=True, return_rounds=True)
        properties = server.http.get("/props").json()

    def value_of(*flags):
        return next((words[at + 1] for at, word in enumerate(words) if word in flags), None)

    assert reply["usage"]["completion_tokens"] == 24
    assert reply["model"] == value_of("--alias", "-a") or not value_of("--alias", "-a")
    assert max(each["drafted"] for each in reply["rounds"]) <= int(value_of("--spec-draft-n-max") or 99)
    assert properties["drafters"] == drafters
    assert properties["default_generation_settings"]["n_ctx"] == int(value_of("-c", "--ctx-size"))
    assert properties["total_slots"] == int(value_of("-np", "--parallel") or 4)
