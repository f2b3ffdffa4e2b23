"""A secret's base64 is masked wherever its lines were broken."""

import base64
import itertools
import json
import random

import pytest

from job_wrapper.masking.masker import MaskedStream, Masker

SECRETS = {
    "short": "hunter22",
    "token": "tk-9f8e7d6c5b4a3210zyxw",
    "long": base64.b64encode(random.Random(1).randbytes(150)).decode(),
}


def wrapped(secret, before, width=76, line_break="\n"):
    text = base64.b64encode(b"." * before + secret.encode() + b"." * 9).decode()
    lines = [text[at : at + width] for at in range(0, len(text), width)]
    return (line_break.join(lines) + line_break).encode()


@pytest.mark.parametrize("kind", SECRETS)
@pytest.mark.parametrize(
    ("width", "line_break"), [(76, "\n"), (64, "\r\n"), (60, "\n    "), (40, "\n"), (76, "\\n\\t")]
)
def test_a_break_anywhere_hides_nothing_from_the_mask(kind, width, line_break):
    masker = Masker([secret := SECRETS[kind]])
    for before in range(60):
        on_one_line = masker.mask(wrapped(secret, before, 9999))
        masked = masker.mask(wrapped(secret, before, width, line_break))
        assert b"***" in masked
        assert masked.replace(line_break.encode(), b"") == on_one_line.strip()


@pytest.mark.parametrize("kind", SECRETS)
@pytest.mark.parametrize("line_break", ["\n", "\\n"])
@pytest.mark.parametrize("size", [1, 7, 77])
def test_a_stream_gives_away_at_most_three_more_characters(kind, line_break, size):
    masker = Masker([secret := SECRETS[kind]])
    for before in range(60):
        data, stream = wrapped(secret, before, 76, line_break), MaskedStream(masker)
        chunks = (data[at : at + size] for at in range(0, len(data), size))
        streamed = b"".join([*map(stream.feed, chunks), stream.flush()])
        start, mask, end = masker.mask(data).partition(b"***")
        assert mask
        extra = streamed.removeprefix(start).removesuffix(mask + end)
        assert len(extra.replace(line_break.encode(), b"")) <= 3


@pytest.mark.parametrize("seed", range(3))
def test_no_chunking_lets_one_of_several_wrapped_secrets_through(seed):
    chance = random.Random(seed)
    secrets = [base64.b64encode(chance.randbytes(size)).decode() for size in (9, 18, 30, 60)]
    masker = Masker(secrets)
    for before, secret in itertools.product(range(57), secrets):
        data, stream = wrapped(secret, before), MaskedStream(masker)
        cuts = sorted(chance.sample(range(len(data)), chance.randrange(len(data))))
        chunks = (data[a:b] for a, b in itertools.pairwise([0, *cuts, None]))
        streamed = b"".join([*map(stream.feed, chunks), stream.flush()])
        start, _, end = masker.mask(data).partition(b"***")
        assert len(streamed.removeprefix(start).removesuffix(b"***" + end).replace(b"\n", b"")) <= 3


def test_a_line_that_ends_like_the_start_of_a_secret_is_not_held_back():
    line = b"done " + base64.b64encode(SECRETS["token"].encode())[:3] + b"\n"
    assert MaskedStream(Masker([SECRETS["token"]])).feed(line) == line


def test_a_form_is_masked_where_it_overlaps_itself_or_follows_a_backslash():
    assert Masker(["abc" * 4]).mask(base64.b64encode(b"abc" * 7)) == b"***"
    form = base64.b64encode(b"..gunter2222")[3:]
    assert form.startswith(b"n")
    assert Masker(["gunter2222"]).mask(b"\\" + form) == b"\\***"


def test_base64_without_the_secret_stays_whole():
    data = base64.encodebytes(random.Random(2).randbytes(200_000))
    assert Masker(SECRETS.values()).mask(data) == data


def test_the_base64_command_leaks_into_no_log_result_or_artifact(shell):
    secret = SECRETS["token"]
    (shell.dir / "r").write_text(json.dumps({"auth": wrapped(secret, 45).decode()}))
    script = f'printf "{"." * 45}%s........." "$API_TOKEN" | base64 | tee auth'
    flags = ["--artifact-path", "auth", "--upload", f"file://{shell.root}/store"]
    run = shell.run(f"{script}; cp r $TEST_OUTPUT_JSON", *flags, env={"API_TOKEN": secret})
    assert (shell.dir / "auth").read_bytes() == wrapped(secret, 45)
    masked = Masker([secret]).mask(wrapped(secret, 45, 9999)).decode()
    assert "***" in masked
    assert run.stdout == shell.record()["results"]["auth"] == masked
    assert next((shell.root / "store").rglob("auth")).read_text() == masked
