"""Which values are secret, and the forms in which they may turn up."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote, quote_plus, unquote

# Shorter values would garble ordinary words.
SHORTEST = 8

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|(?<!MON)(?<!HOT)KEY)S?(?![A-Z])",
    re.IGNORECASE,
)
# These say where a secret is, or name a step, and are wanted in the record.
_HARMLESS_NAME = re.compile(r".*_(FILE|PATH|DIR)|BUILDKITE_(STEP|GROUP)_KEY|.*_CREDENTIALS")
_HEADERS = "RAY_PROMETHEUS_HEADERS"
# Upper case only: `key=len` in a script is no variable.
_ASSIGNMENT = re.compile(r"""(?<![\w-])([A-Z0-9_]{1,200})=('[^']*'|"[^"$`]*"|[^\s'"$`;&|<>()]+)""")
_TRACED_ASSIGNMENT = re.compile(rb"(?<![\w-])([A-Z0-9_]{1,200})=((?:'[^']*'|\\.|[^\s'\\])+)")
# `http://host:80?to=a@b` and `docker://image:tag@sha256:...` only look as if they had a password.
NO_PORT, NO_DIGEST = r"(?![0-9]{1,5}\?\w{1,50}=)", r"(?!sha256:)"
_URL_PASSWORD = re.compile(rf"://[^\s/:@]*:{NO_PORT}([^\s/]+)@{NO_DIGEST}")


def looks_secret(name: str, value: str) -> bool:
    if _HARMLESS_NAME.fullmatch(name) and (not name.endswith("S") or os.path.isabs(value)):
        return False
    words = list(_SECRET_NAME.finditer(name))
    if words and value.replace(".", "").isdecimal():  # as in MAX_TOKENS or TOKEN_TTL
        return words[-1].end(1) == len(name)
    return bool(words)


def find_secrets(env: Mapping[str, str], commands: Iterable[str], more: Iterable[str]) -> set[str]:
    """The secrets in the environment, and in assignments such as `API_TOKEN=... python x.py`."""
    variables = [*env.items(), *assignments_in(commands)]
    named = set(more)
    secrets = {value for name, value in variables if name in named or looks_secret(name, value)}
    # A JSON object or list of pairs, such as {"Authorization": "Bearer ..."}.
    secrets |= set(re.findall(r'"Authorization"\s*[:,]\s*"([^"]+)"', env.get(_HEADERS, ""), re.I))
    for _, value in variables:
        for password in _URL_PASSWORD.findall(value):
            secrets |= {password, unquote(password)}
    secrets |= {value for secret in secrets for value in _secrets_in_json(secret)}
    return {secret for secret in secrets if len(secret) >= SHORTEST}


def _secrets_in_json(text: str) -> list[str]:
    """Such as the private key of a service account."""
    try:
        fields = json.loads(text) if text.lstrip().startswith("{") else {}
    except (ValueError, RecursionError):
        return []
    return [v for name, v in fields.items() if isinstance(v, str) and looks_secret(name, v)]


def mask_traced_assignments(trace: bytes, mask: bytes) -> bytes:
    """The trace would show a secret that the script reads from a file, and we know nothing of."""

    def replace(match: re.Match[bytes]) -> bytes:
        name, value = match[1].decode(), os.fsdecode(match[2])
        is_secret = len(value) >= SHORTEST and looks_secret(name, value)
        return match[1] + b"=" + mask if is_secret else match[0]

    return _TRACED_ASSIGNMENT.sub(replace, trace)


def assignments_in(commands: Iterable[str]) -> list[tuple[str, str]]:
    """The names and values of the shell assignments whose value is literal text."""
    found = (match for command in commands for match in _ASSIGNMENT.findall(command))
    return [(name, text[1:-1] if text[0] in "'\"" else text) for name, text in found]


def forms_of(secret: str) -> set[bytes]:
    """The secret as it is, and as a shell, JSON or a URL would rewrite it."""
    raw, words = os.fsencode(secret), secret.split()
    forms = {
        secret,
        secret.strip(),
        *secret.splitlines(),
        *words,
        " ".join(words),
        secret.replace("'", "'\\''"),
        " ".join(map(_as_bash_traces, words)),
        json.dumps(secret)[1:-1],
        json.dumps(secret, ensure_ascii=False)[1:-1],
        repr(secret)[1:-1],
        quote(raw, safe=""),
        quote_plus(raw),
        _with_octal_escapes(raw),
    }
    return {os.fsencode(form) for form in forms if len(form.strip()) >= SHORTEST}


def fragments_of(secret: str) -> set[bytes]:
    """Every shortest piece, for the trace, where `${TOKEN:0:12}` and the like show up."""
    raw = os.fsencode(secret)[:256]
    return {raw[start : start + SHORTEST] for start in range(len(raw) - SHORTEST + 1)}


def _as_bash_traces(word: str) -> str:
    if re.search(r"""['"\\|&;()<>!{}*\[?\]^$`]|^[#~]""", word):
        return "'" + word.replace("'", "'\\''") + "'"
    return word


def _with_octal_escapes(raw: bytes) -> str:
    """As bash traces text that its locale cannot print."""
    return "".join(chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}" for byte in raw)
