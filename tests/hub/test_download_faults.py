"""Odd answers from the hub, or from something in its place."""

# ruff: noqa: F811

import gzip
import hashlib
import json
import random
import time
from email.utils import formatdate

import pytest
from hub.mock_hub import (
    PAGE,
    REPO,
    STEPS,
    answer,
    hang_up,
    page,
    redirect_loop,
    redirect_to_a_page,
    reset,
    stay_silent,
)
from hub.test_download import CONTENT, FILE, MIB, MODEL, hub, interrupt  # noqa: F401
from huggingface_hub import constants

from localspec.cli.main import execute
from localspec.errors import LocalspecError
from localspec.hub import download, transfer
from localspec.hub.cache import PARTIAL_SUFFIX, cache_folder
from localspec.hub.resolve import resolve_model
from localspec.hub.sources import Repo

SIZE, REST = len(CONTENT), CONTENT[MIB:]
RANGE = {"Content-Range": f"bytes {MIB}-{SIZE - 1}/{SIZE}"}
NO_LENGTH = {"Content-Length": None}
FOR_GOOD = 6  # one more than the retries

# Faults that any request may meet, with the words for each.
ANYWHERE = {
    **{str(status): (answer(status), f"answered HTTP {status}") for status in (408, 429, 500, 502, 503, 504, 522)},
    "503 page": (page(503), "answered HTTP 503"),
    "503 odd JSON": (answer(503, {}, b'["busy"]'), "answered HTTP 503"),
    "503 binary": (answer(503, {}, b"\x80\xff" * 9), "answered HTTP 503"),
    "511": (page(511), "the network wants you to sign in"),
    "hang-up": (hang_up, "the connection to .* failed"),
    "reset": (reset, "the connection to .* failed"),
    "not HTTP": (lambda handler: handler.wfile.write(b"SSH-2.0\r\n\r\n"), "the connection to .* failed"),
    "page": (page(), "web page|not the hub's"),
    "206 page": (page(206), "web page|not the hub's"),
    "redirect to a page": (redirect_to_a_page, "web page|not the hub's"),
    "redirect loop": (redirect_loop, "redirected in a loop"),
    "redirect to nowhere": (answer(302), "redirect to nowhere"),
    "redirect to a bad port": (answer(302, {"Location": "http://127.0.0.1:99999/"}), "invalid address"),
    "redirect to a bad host": (answer(302, {"Location": "http://[/"}), "invalid address"),
    "redirect to another scheme": (answer(302, {"Location": "portal://login"}), "invalid address"),
    "204": (answer(204), "not the hub's|something else"),
}
# Answers to a request for all but the first MiB.
IN_PLACE_OF_THE_REST = {
    "page without a length": (page(200, NO_LENGTH), "a web page"),
    "page without a type": (answer(200, NO_LENGTH, PAGE * 9000), "a web page"),
    "page with the range": (page(206, RANGE), "a web page"),
    "page with the range and no length": (page(206, RANGE | NO_LENGTH), "a web page"),
    "page of the right length": (answer(206, RANGE, PAGE.ljust(len(REST))), "a web page"),
    "page that is cut": (answer(206, RANGE | {"Content-Length": len(REST)}, PAGE), "a web page"),
    "notice": (answer(200, {}, b"Blocked"), "something else"),
    "notice with the range": (answer(206, RANGE | NO_LENGTH, b"Blocked"), "something else"),
    "another file": (answer(200, {}, CONTENT[1:]), "something else"),
    "the rest as the whole": (answer(200, {}, REST), "something else"),
    "a later range": (answer(206, {"Content-Range": f"bytes {MIB + 1}-{SIZE - 1}/{SIZE}"}, REST[1:]), "something else"),
    "an earlier range": (answer(206, {"Content-Range": f"bytes 0-9/{SIZE}"}, CONTENT[:10]), "something else"),
    "another total": (answer(206, {"Content-Range": f"bytes {MIB}-{SIZE - 1}/{SIZE + 1}"}, REST), "something else"),
    "an invalid range": (answer(206, {"Content-Range": "bytes"}, REST), "something else"),
    "too much": (answer(206, RANGE | NO_LENGTH, CONTENT), "something else"),
    "an unknown encoding": (answer(206, RANGE | {"Content-Encoding": "compress"}, REST), "something else"),
    "false gzip": (answer(206, RANGE | {"Content-Encoding": "gzip"}, REST), "compression is damaged"),
    "416": (answer(416, {"Content-Range": "bytes */9"}), "HTTP 416"),
    "an expired address": (answer(403, {}, b"<Error>Request has expired</Error>"), f"HTTP 403 for {FILE}"),
}


def partials():
    return [path.read_bytes() for path in sorted(cache_folder().glob(f"*/blobs/*{PARTIAL_SUFFIX}"))]


def failure(name=MODEL):
    with pytest.raises(LocalspecError) as caught:
        resolve_model(name)
    assert "\n" not in str(caught.value)
    return caught


def fetches_it():
    return resolve_model(MODEL).path.read_bytes() == CONTENT and partials() == []


@pytest.fixture
def begun(hub):
    """The hub, with the first MiB on disk."""
    with pytest.raises(KeyboardInterrupt):
        resolve_model(MODEL, interrupt)
    assert partials() == [CONTENT[:MIB]]
    hub.transfers.clear()
    return hub


@pytest.mark.parametrize(
    ("step", "fault", "words"),
    [pytest.param(step, *case, id=f"{step}-{name}") for step in STEPS for name, case in ANYWHERE.items()]
    + [pytest.param("storage", *case, id=name) for name, case in IN_PLACE_OF_THE_REST.items()],
)
def test_a_fault_is_retried_and_then_named_and_progress_is_kept(begun, step, fault, words):
    begun.faults[step] = [fault] * (FOR_GOOD + 1)
    assert failure().match(words)
    assert begun.waits == [1, 2, 4, 8, 8]
    assert partials() == [CONTENT[:MIB]]
    assert fetches_it()  # past the one fault that is left
    assert (begun.waits[5:], begun.transfers) == ([1], [(FILE, MIB)])


@pytest.mark.parametrize("step", STEPS)
def test_a_time_out_is_retried(hub, monkeypatch, step):
    setting = "HF_HUB_ETAG_TIMEOUT" if step in ("listing", "head") else "HF_HUB_DOWNLOAD_TIMEOUT"
    monkeypatch.setattr(constants, setting, 0.2)
    hub.faults[step], subjects = [stay_silent], []
    assert resolve_model(MODEL, lambda _, subject, *rest: subjects.append(subject)).path.read_bytes() == CONTENT
    assert any("timed out" in subject for subject in subjects)


@pytest.mark.parametrize(
    ("status", "headers", "wait"),
    [
        (429, {"Retry-After": "30"}, 31),
        (503, {"Retry-After": "2.5"}, 3),
        (429, {"RateLimit": '"resolvers";r=0;t=280', "Retry-After": "1"}, 281),
        (429, {"RateLimit": '"resolvers";r=7;t=280'}, 1),
        *[(429, {"Retry-After": odd}, 1) for odd in ("soon", "-5", "nan", "inf", "²", "Wed, 21 Oct 2015 07:28:00 GMT")],
    ],
)
def test_the_hub_says_how_long_to_wait(hub, status, headers, wait):
    hub.faults |= {step: [answer(status, headers)] for step in STEPS}
    assert fetches_it()
    assert hub.waits == [wait, wait, wait, max(wait, 2)]  # the last two are one transfer's


def test_a_wait_may_be_a_date_and_a_very_long_one_is_not_sat_out(hub):
    dates = [formatdate(time.time() + 300, usegmt=True), "86400"]
    hub.faults["head"] = [answer(429, {"Retry-After": date}) for date in dates]
    assert failure().match("HTTP 429, and asks for a pause of 1,440 minutes")
    assert hub.waits == [pytest.approx(300, abs=60)]


def test_pull_tells_of_a_wait_before_it_waits(hub, capfd, monkeypatch):
    hub.faults["storage"], told = [answer(429, {"Retry-After": "30"})], []
    monkeypatch.setattr("localspec.hub.faults.sleep", lambda _: told.append(capfd.readouterr().err))
    assert execute(["pull", MODEL]) == 0
    host = hub.url.removeprefix("http://")
    assert told[0].splitlines()[-1] == f"Downloading {MODEL} (retry 1 of 5 in 31 s: {host} answered HTTP 429)"


@pytest.mark.parametrize("step", ["listing", "head"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (page(403), "HTTP 403 with a web page"),
        (page(404), "HTTP 404 with a web page"),
        (page(407), "proxy wants a valid user name"),
        (answer(403, {"X-Error-Message": "Access to this resource is disabled."}), r"\(Access .* is disabled\)"),
        (answer(429, {"X-Error-Code": "EgressLimitReached"}), "used up its downloads"),
        (answer(401), "was not found on the hub"),
    ],
)
def test_a_lasting_refusal_is_not_retried(hub, step, fault, words):
    hub.faults[step] = [fault]
    assert failure().match(words)
    assert hub.waits == []


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"\x80", b"[]", b"null", b"7", b'{"error": "sign in"}', b"[" * 100_000]
    + [
        json.dumps({"id": REPO, "sha": "a" * 40, "siblings": []} | change).encode()
        for change in [
            *({"sha": sha} for sha in (None, 7, "../..", "a" * 300)),
            *({"siblings": files} for files in (None, 7, ["a"], [{}])),
            *({"siblings": [{"rfilename": name}]} for name in (7, f"../../{FILE}", f"/{FILE}", f"\0{FILE}")),
        ]
    ],
    ids=lambda body: repr(body[-40:]),
)
def test_an_invalid_listing_is_not_taken_for_the_repository(hub, body):
    hub.faults["listing"] = [answer(200, {}, body)] * FOR_GOOD
    assert failure().match("not the hub's list of files|no valid hash")
    assert not cache_folder().exists()


def described(hub, **changes):
    headers = {"X-Repo-Commit": hub.commit, "X-Linked-Etag": hashlib.sha256(CONTENT).hexdigest(), "X-Linked-Size": SIZE}
    changes = {name.replace("_", "-"): value for name, value in changes.items()}
    return answer(302, headers | {"Location": f"/storage/{FILE}"} | changes)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"X_Repo_Commit": None}, "not the hub's"),
        ({"X_Linked_Etag": "../x"}, "no valid hash"),
        ({"X_Linked_Size": -1}, "no size"),
        ({"X_Linked_Size": 9}, "something else"),
    ],
)
def test_a_faulty_description_costs_no_progress(begun, change, words):
    begun.faults["head"] = [described(begun, **change)] * FOR_GOOD
    assert failure().match(words)
    assert CONTENT[:MIB] in partials()
    begun.faults.clear()
    assert fetches_it()
    assert begun.transfers[-1] == (FILE, MIB)


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_size_that_is_not_described_is_asked_for(hub, honours_ranges):
    hub.faults["head"], hub.honours_ranges = [described(hub, X_Linked_Size=None)], honours_ranges
    assert fetches_it()
    assert hub.waits == []


@pytest.mark.parametrize(
    "odd",
    [
        answer(200, {}, CONTENT),
        answer(200, NO_LENGTH, CONTENT),
        answer(200, {"Content-Type": "text/html"}, CONTENT),
        answer(200, {"Content-Encoding": "gzip"}, gzip.compress(CONTENT, 0)),
        answer(200, RANGE, REST),
        answer(206, {}, REST),
        answer(206, RANGE | NO_LENGTH, REST),
        answer(206, {"Content-Range": f"bytes 5-{SIZE - 1}/*"}, CONTENT[5:]),
    ],
)
def test_an_odd_answer_that_is_the_file_is_used(begun, odd):
    begun.faults["storage"] = [odd]
    assert fetches_it()
    assert (begun.waits, begun.transfers) == ([], [])


@pytest.mark.parametrize("headers", [{}, NO_LENGTH])
def test_a_file_that_starts_over_and_breaks_off_overwrites_nothing(begun, headers):
    begun.faults["storage"] = [answer(200, headers, CONTENT, MIB // 2)] * FOR_GOOD
    failure()
    assert partials() == [CONTENT[:MIB]]


def test_the_few_bytes_of_each_short_answer_add_up(hub):
    hub.files[FILE], hub.hang_up_after = CONTENT[:10_000], 1000
    assert resolve_model(MODEL).path.read_bytes() == CONTENT[:10_000]
    assert hub.waits == [1] * 9


def test_a_very_large_file_comes_in_several_requests(hub, monkeypatch):
    monkeypatch.setattr(transfer, "_MAX_REQUEST_BYTES", MIB)
    assert fetches_it()
    assert (hub.waits, [first for _, first in hub.transfers]) == ([], [0, MIB, 2 * MIB])


def test_a_file_that_changes_is_not_spliced(begun):
    begun.faults["redirect"] = [described(begun, X_Linked_Etag="b" * 64)]
    assert failure().match("changed during the download")
    assert partials() == [CONTENT[:MIB]]


def test_nor_is_one_from_a_mirror_whose_etags_are_no_hashes(hub):
    old, new = ({"X-Repo-Commit": hub.commit, "ETag": f'"{etag}"'} for etag in ("v1", "v2"))
    hub.faults["head"] = [answer(200, old, CONTENT)]
    hub.faults["redirect"] = [answer(200, old, CONTENT, MIB), answer(206, new | RANGE, REST[::-1])]
    assert failure().match("changed during the download")


def test_damage_after_a_resumption_leaves_what_came_before(begun):
    begun.corrupts = True
    assert failure().match("arrived damaged")
    assert partials() == [CONTENT[:MIB]]
    begun.corrupts = False
    assert fetches_it()
    assert begun.transfers[-1] == (FILE, MIB)


@pytest.mark.parametrize("damaged", [PAGE, CONTENT[::-1], CONTENT + b"!"], ids=["page", "whole", "too long"])
def test_a_damaged_partial_file_is_replaced_by_a_download_that_itself_resumes(begun, damaged):
    next(cache_folder().glob("*/blobs/*")).write_bytes(damaged)
    with pytest.raises(KeyboardInterrupt):
        resolve_model(MODEL, lambda *report: "damaged" in report[1] and interrupt(*report))
    assert sorted(partials()) == sorted([damaged, CONTENT[:MIB]])
    assert fetches_it()
    assert begun.transfers[-1] == (FILE, MIB)


@pytest.mark.parametrize("fault", [page(), answer(200, NO_LENGTH, b"No"), answer(200, {}, b"x" * 70), answer(503)])
def test_a_small_file_is_checked_too(hub, fault):
    hub.files = {"config.json": b"{}".ljust(len(PAGE))}
    listing = download.list_repo(Repo(REPO))
    hub.faults["redirect"] = [fault] * FOR_GOOD
    with pytest.raises(LocalspecError):
        download.download(listing, ["config.json"], lambda *_: None)
    hub.faults.clear()
    download.download(listing, ["config.json"], lambda *_: None)
    assert (listing.snapshot / "config.json").read_bytes() == hub.files["config.json"]


@pytest.mark.parametrize("fault", [answer(503), answer(429), page(403), page()])
def test_a_passing_fault_does_not_change_the_revision(hub, user_catalogue, fault):
    user_catalogue.write_text(f"[models.a]\nrepo = '{REPO}'\nfile = '{FILE}'\nknown_revision = 'v1'")
    hub.faults["listing"] = [fault] * FOR_GOOD
    assert failure("a").match(f"Cannot download {REPO} at v1")


@pytest.mark.parametrize("seed", range(8))
def test_a_split_model_arrives_through_any_mix_of_faults_and_never_loses_ground(hub, seed):
    rng, faults = random.Random(seed), [fault for fault, _ in ANYWHERE.values()]
    hub.files = {f"m-Q8_0-0000{index + 1}-of-00003.gguf": CONTENT[index * MIB :] for index in range(3)}
    hub.hang_up_after = rng.randrange(MIB // 4, MIB)
    for step in STEPS:
        hub.faults[step] = [each for _ in range(6) for each in (*rng.sample(faults, rng.randrange(2)), None)]
    amounts = []
    folder = resolve_model(MODEL, lambda *report: amounts.append(report[2])).path.parent
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == hub.files
    assert amounts == sorted(amounts)
    assert len(hub.transfers) == len(set(hub.transfers))
