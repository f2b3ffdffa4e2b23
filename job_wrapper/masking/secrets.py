"""Which values are secret, and the forms in which they may turn up."""

import base64
import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote, quote_plus, unquote

# Shorter values would garble ordinary words. A user who names the variable accepts more of that.
SHORTEST = 8
_SHORTEST_PASSWORD = 6
_SHORTEST_NAMED = 4
_BASE64_LINE = 76
_LONGEST_WRAPPED = 1024

# It begins the name of a value that a command passes, as ARG_TOKEN for `--token X`.
ARGUMENT = "ARG_"

_HEADERS = "RAY_PROMETHEUS_HEADERS"
_LITERAL = r"""('[^']*'|"[^"$`]*"|[^\s'"$`;&|<>()]+)"""
# Upper case only: `key=len` in a script is no variable.
_ASSIGNMENT = re.compile(rf"(?<![\w-])([A-Z0-9_]{{1,200}})={_LITERAL}")
_FLAG = re.compile(rf"(?<![\w-])--?([A-Za-z][\w.-]{{1,200}})(?:=|(?:[ \t]|\\\n)+(?!-)){_LITERAL}")
# The ways of particular programs, by the name that the secret goes by.
_ARGUMENTS = [
    ("ARG_HEADER_TOKEN", r"""(?i:authorization: *\w+ +|(?:api-key|-token): *)([^\s'"$`\\]+)"""),
    (
        "ARG_CURL_PASSWORD",
        r"""\bcurl\b[^\n;|]{0,500}? (?:-u|--user)[ =]?['"]?[^\s:]*:([^\s'"$`]+)""",
    ),
    ("ARG_MYSQL_PASSWORD", rf"\b(?:mysql|mariadb)\w*(?= )[^\n;|&]{{0,500}}? -p{_LITERAL}"),
    (
        "ARG_LOGIN_PASSWORD",
        rf"\b(?:sshpass|(?:docker|podman) login[^\n;|&]{{0,500}}?) -p ?{_LITERAL}",
    ),
]
# `http://host:80?to=a@b` and `docker://image:tag@sha256:...` only look as if they had a password.
NO_PORT, NO_DIGEST = r"(?![0-9]{1,5}\?\w{1,50}=)", r"(?!sha256:)"
_URL_PASSWORD = re.compile(rf"://([^\s/:@]*):{NO_PORT}([^\s/]+)@{NO_DIGEST}")
# In a command, this stands for a password that is kept elsewhere.
_PLACEHOLDER = r"""["']*(\$[A-Z_][A-Z\d_]*|\$[a-z_]+|\$?\{.*\}|\$\(.*\)|`.*`)["']*"""

_OURS = ("JOB_WRAPPER_WEBHOOK_URL", "JOB_WRAPPER_SERVE_TOKEN")


def _words(pattern: str) -> re.Pattern[str]:
    """A pattern for a name in upper case whose words are joined by underscores."""
    return re.compile(rf"(?<![A-Z])({pattern})(?![A-Z])")


_PASSWORD = (
    r"[A-Z]*(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?)|(DB|PG|SSH|USER|ADMIN)?PASS"
    r"|PWD?|PAT|CREDS|(BASIC)?AUTH|AUTHORIZATION|BEARER|JWT|COOKIE|WEBHOOK(_URL)?"
)
_KEY_KINDS = (
    "API|ACCESS|SECRET|PRIVATE|ENCRYPTION|SIGNING|LICEN[CS]E|MASTER|SSH|DEPLOY|AUTH|APP|ACCOUNT"
)
_VARIANT = r"\d+|PROD|PRODUCTION|STAGING|DEV|TEST|CI|RO|RW|ADMIN|OLD|NEW|VALUE|B64|BASE64|JSON"
# The name ends in a word for a secret, as DB_PASSWORD and API_KEY_PROD do.
_SAYS_SECRET = _words(rf"({_PASSWORD}|[A-Z]*({_KEY_KINDS})_?KEY)(_({_VARIANT}))*$")
# Such a word is somewhere in the name, so only the value can tell: STRIPE_KEY, TOKEN_STRATEGY.
_HINTS_AT_SECRET = _words(rf"({_PASSWORD}|[A-Z]*(?<!MON)(?<!HOT)KEY)S?")
# These say where a secret is or how it is used, or mean another sort of key, token or pass.
_HARMLESS = _words(
    r"(FILE|PATH|DIR|SOCK|SOCKET|STDIN|REGION|BUCKET|NAME|ARN|MODE|TYPE|METHOD)$|^PWD$"
    r"|(SORT|PARTITION|CACHE|JOIN|SHARD|GROUP|STEP|PUBLIC|IDEMPOTENCY)_KEYS?$"
    r"|(EOS|BOS|PAD|UNK|SEP|CLS|MASK|STOP)_TOKENS?$"
)
# A switch such as --no-auth takes no value, so what follows it is something else.
_DOUBTFUL = _words(
    r"^(ARG_)?(NO|USE|SKIP|WITH|ENABLE|DISABLE|REQUIRE|ASK|MAX|MIN|NUM)|PER_TOKEN"
    r"|(FIRST|SECOND|LAST|FORWARD|BACKWARD|COMPILER|LLVM|OPT|RENDER)_PASS"
)

# Everybody knows these defaults and settings, and they are common words in names and logs.
_WELL_KNOWN = (
    r"(?i)postgres(ql)?|password|changeme|minioadmin|rabbitmq|clickhouse|cassandra|localstack"
    r"|disabled|required|optional|external|kerberos|anonymous|undefined|placeholder"
    r"|oauth2|sha\d{3}|base64"
)
_ISSUED = re.compile(
    r"(gh[pousr]_|hf_)[A-Za-z0-9]{30,}|(github_pat_|glpat-|xox[abps]-|sk-(ant|proj)-)[\w-]{20,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----.*",
    re.DOTALL,
)
# As in customer_id, us-west-2a, orderDate, sha256 and 20240131.
_PLAIN_WORD = (
    r"([a-z]{1,14}|[A-Z]{1,12}|([a-z]{2,12})?([A-Z][a-z]{2,12}){1,5}(I[dD])?)\d{0,4}"
    r"|\d{1,12}|[a-z]{0,6}\d{1,3}[a-z]{1,2}"
)


def find_secrets(env: Mapping[str, str], commands: Iterable[str], more: Iterable[str]) -> set[str]:
    """The secrets in the environment and in commands, and the values of the variables `more`."""
    commands, named = list(commands), set(more)
    variables = [*env.items(), *values_in(commands)]
    asked_for = {value for name, value in variables if name in named}
    judged = [(name, value) for name, value in variables if looks_secret(name, value)]
    passwords = {value for name, value in judged if says_secret(name)}
    # BASIC_AUTH=user:password also gives the password.
    passwords |= {
        value.partition(":")[2]
        for name, value in judged
        if name.upper().endswith("AUTH") and "://" not in value
        if not is_well_known(value.partition(":")[2])
    }
    passwords.update(_url_passwords(value for _, value in variables))
    passwords.update(p for p in _url_passwords(commands) if not re.fullmatch(_PLACEHOLDER, p))
    secrets = passwords | {value for _, value in judged}
    # This variable holds a JSON object or list of pairs, such as {"Authorization": "Bearer ..."}.
    secrets |= set(re.findall(r'"Authorization"\s*[:,]\s*"([^"]+)"', env.get(_HEADERS, ""), re.I))
    secrets |= {value for secret in secrets | asked_for for value in _secrets_in_json(secret)}
    return {
        *(secret for secret in secrets if len(secret) >= SHORTEST),
        *(password for password in passwords if _stands_out(password)),
        *(secret for secret in asked_for if len(secret.strip()) >= _SHORTEST_NAMED),
    }


def looks_secret(name: str, value: str) -> bool:
    """Judge a variable, a flag or a field by its name and by its value."""
    if name in _OURS or _ISSUED.fullmatch(value):
        return True
    words = in_capitals(name)
    if not _HINTS_AT_SECRET.search(words) or _HARMLESS.search(words):
        return False
    if is_well_known(value) or value.upper() in words.split("_") or _is_path(value):
        return False
    return says_secret(name) or not is_plain(value)


def says_secret(name: str) -> bool:
    """Whether the name alone leaves no doubt."""
    words = in_capitals(name)
    return bool(_SAYS_SECRET.search(words)) and not _DOUBTFUL.search(words)


def in_capitals(name: str) -> str:
    """API_KEY for apiKey and api-key."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).upper()


def is_well_known(value: str) -> bool:
    return bool(re.fullmatch(_WELL_KNOWN, value))


def is_plain(value: str) -> bool:
    """Whether it reads like a name or a setting, which nobody would take for a secret."""
    words = filter(None, re.split(r"[-_.,:/ ]", value))
    return all(re.fullmatch(_PLAIN_WORD, word) and word.lower() != "secret" for word in words)


def _is_path(value: str) -> bool:
    """A key in base64 may begin with a slash too."""
    if value.startswith("/"):
        return is_plain(value) or bool(os.path.splitext(value)[1]) or os.path.exists(value)
    return value.startswith(("./", "../", "~/"))


def _stands_out(password: str) -> bool:
    """Whether a short password can be masked: `hunter2` can, but not `banana` or `100000`."""
    if len(password.strip()) < _SHORTEST_PASSWORD:
        return False
    return not is_plain(password) or bool(re.search(r"[A-Za-z]\d|\d[A-Za-z]", password))


def _url_passwords(texts: Iterable[str]) -> Iterator[str]:
    """The passwords worth masking wherever they stand. Inside its URL, any password is masked."""
    for text in texts:
        for user, password in _URL_PASSWORD.findall(text):
            if password != user and not is_well_known(password):
                yield from (password, unquote(password))


def _secrets_in_json(text: str) -> list[str]:
    """Such as the private key of a service account."""
    fields: list[tuple[str, object]] = []
    if text.lstrip().startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(text, object_pairs_hook=fields.extend)
    return [v for name, v in fields if isinstance(v, str) and looks_secret(name, v)]


def values_in(commands: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The literal values that commands assign or pass, each with a name fit for a variable."""
    for command in commands:
        found = _ASSIGNMENT.findall(command)
        for flag, text in _FLAG.findall(command):
            # Our own --secret and Docker's take the name of a secret.
            if flag != "secret" or not (is_plain(text) or text.startswith("id=")):
                found.append((ARGUMENT + in_capitals(flag), text))
        if ":" in command or " -p" in command:  # compiling these would slow every run's start
            found += [(name, text) for name, way in _ARGUMENTS for text in re.findall(way, command)]
        yield from ((name, text[1:-1] if text[0] in "'\"" else text) for name, text in found)


def forms_of(secret: str) -> set[bytes]:
    """The secret as it is, and as a shell, JSON, a URL or base64 would rewrite it."""
    raw, words = os.fsencode(secret), secret.split()
    forms = {
        secret,
        secret.strip(),
        *secret.splitlines(),
        *words,
        " ".join(words),
        # These three are how a script's own `set -x` shows it.
        secret.replace("'", "'\\''"),
        " ".join(map(_as_bash_traces, words)),
        _with_octal_escapes(raw),
        *_in_json(secret),
        repr(secret)[1:-1],
        *(quote(raw, safe=safe) for safe in ("", "/", "!*'()")),
        quote_plus(raw),
        *in_base64(secret),
        *_base64_lines(raw.strip()),
    }
    shortest = max(1, min(SHORTEST, len(secret.strip())))
    return {os.fsencode(form) for form in forms if len(form.strip()) >= shortest}


def _in_json(secret: str) -> Iterator[str]:
    """JSON leaves several escapes to the writer, and each library combines them in its own way."""
    for text in {json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1]}:
        # PHP can escape the second of these sets, Go escapes the third, and Gson the last.
        for escaped, digits in itertools.product(("", "&", "&<>", "&<>='"), ("04x", "04X")):
            form = text.translate({ord(each): f"\\u{ord(each):{digits}}" for each in escaped})
            yield from (form, form.replace("/", "\\/"))


def in_base64(secret: str) -> Iterator[str]:
    """The characters that the secret alone decides, at each place in a group of three bytes."""
    raw = os.fsencode(secret).strip()
    for offset, first in enumerate((0, 2, 3)):
        text = base64.b64encode(bytes(offset) + raw).decode()[first : (offset + len(raw)) * 4 // 3]
        if len(text) >= SHORTEST:
            yield from (text, text.replace("+", "-").replace("/", "_"))


def _base64_lines(raw: bytes) -> list[str]:
    """The lines that the base64 command makes of the secret alone, which a logger may prefix."""
    text = base64.b64encode(raw).decode()[: len(raw) * 4 // 3]
    lines = [text[at : at + _BASE64_LINE] for at in range(0, len(text), _BASE64_LINE)]
    return [line for line in lines if len(line) >= SHORTEST and len(raw) <= _LONGEST_WRAPPED]


def _as_bash_traces(word: str) -> str:
    if re.search(r"""['"\\|&;()<>!{}*\[?\]^$`]|^[#~]""", word):
        return "'" + word.replace("'", "'\\''") + "'"
    return word


def _with_octal_escapes(raw: bytes) -> str:
    """The bytes as bash traces them where its locale cannot print them."""
    return "".join(chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}" for byte in raw)
