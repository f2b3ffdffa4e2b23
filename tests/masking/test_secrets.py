"""Which values are secret, and the forms in which they are found."""

import base64
import json
from urllib.parse import quote

import pytest

from job_wrapper.masking.masker import Masker
from job_wrapper.masking.secrets import find_secrets

RANDOM = "q7Zx81QmPl0aa7TtB4"


@pytest.mark.parametrize(
    "variable",
    [
        "SORT_KEY=customer_id",
        "PARTITION_KEY=order_date",
        "LOOKUP_KEY=orderDate",
        "S3_KEY=data/2024/part-0001.parquet",
        "CACHE_KEY=9f8e7d6c5b4a3210",
        "BUILDKITE_SECRETS_BUCKET_REGION=us-west-2",
        "BUILDKITE_SECRETS_BUCKET=stack-managedsecretsbucket-1x9f8e7d",
        "POSTGRES_PASSWORD=postgres",
        "PGPASSWORD=postgres",
        "KEYCLOAK_PASSWORD=keycloak",
        "DATABASE_URL=postgres://postgres:postgres@db/x",
        "PWD=/tmp/x9f8e7d6c5",
        "OLDPWD=/tmp/x9f8e7d6c5",
        "SSH_AUTH_SOCK=/tmp/ssh-X9f8e7d6c5/agent.1",
        "SSH_KEY=~/.ssh/id_ed25519",
        "TOKENIZER=meta-llama/Llama-3.1-8B",
        "AUTH_MODE=service_account",
        "GIT_AUTHOR_EMAIL=someone@example.com",
        "TOKEN_URL=https://login.example.com/oauth2/token",
        "EOS_TOKEN=<|endoftext|>",
        "MAX_TOKENS=10000000",
        "COMPILER_PASS=loop-unroll",
        "BYPASS=everything",
    ],
)
def test_a_setting_is_no_secret_unless_it_is_named(variable):
    name, value = variable.split("=")
    assert find_secrets({name: value}, (), ()) == set()
    assert find_secrets({name: value}, (), [name]) == {value}


@pytest.mark.parametrize(
    "variable",
    [
        "DB_PASSWORD=correcthorsebattery",
        "DB_PASSWORD=sunshine",
        "DB_PASSWORD_PROD=correct-horse",
        "DB_PASS=correct-horse",
        "MYSQL_PWD=correct-horse",
        "SSHPASS=correct-horse",
        "BASIC_AUTH=me:horses",
        "API_KEY=correct-horse",
        f"GITHUB_PAT={RANDOM}",
        f"STRIPE_KEY={RANDOM}",
        f"TOKEN_FOR_UPLOADS={RANDOM}",
        f"AWS_SECRET_ACCESS_KEY=/{RANDOM}/{RANDOM}",
        f"ANYTHING=ghp_{RANDOM * 2}",
        "SERVICE_KEY=123e4567-e89b-12d3-a456-426614174000",
        "JOB_WRAPPER_WEBHOOK_URL=http://127.0.0.1:9/hook",
        "SLACK_WEBHOOK_URL=https://chat.example.com/services/abc",
        "JOB_WRAPPER_SERVE_TOKEN=password",
    ],
)
def test_secret_variables(variable):
    name, value = variable.split("=")
    assert find_secrets({name: value}, (), ()) == {value}


@pytest.mark.parametrize(
    "way", ["DB_PASSWORD={} tool", "tool --password {}", "psql pg://me:{}@db", "BASIC_AUTH=me:{} x"]
)
@pytest.mark.parametrize(
    ("value", "is_secret"),
    [
        ("hunter2", True),
        ("pa!!wd", True),
        ("hunt2", False),
        ("banana", False),
        ("100000", False),
        ("no-auth", False),
        ("oauth2", False),
    ],
)
def test_a_short_password_is_secret_unless_it_reads_like_ordinary_output(way, value, is_secret):
    assert (value in find_secrets({}, [way.format(value)], ())) is is_secret


def test_a_short_value_needs_a_name_that_leaves_no_doubt():
    env = {"DB_PASSWORD": "hunter2", "STRIPE_KEY": "q7Zx81", "FIRST_PASS": "stage1"}
    assert find_secrets(env, (), ()) == {"hunter2"}


def test_a_named_variable_may_be_short():
    assert Masker(find_secrets({"PIN": "x4711"}, (), ["PIN"])).mask_text("is x4711") == "is ***"


@pytest.mark.parametrize(
    "command",
    [
        "tool --password {}",
        "tool --verbose --token={}",
        "tool --db-password \\\n  '{}' --fast",
        'tool --hf_token "{}"',
        "tool -apiKey {}",
        "curl -H 'Authorization: Bearer {}' x",
        "curl -s -u me:{} x",
        "mysql -u root -p{} db",
        "docker login -u me -p {}",
        "psql postgres://bob:{}@db/x",
    ],
)
def test_a_secret_in_a_command(command):
    assert find_secrets({}, [command.format("correct-horse")], ()) == {"correct-horse"}


@pytest.mark.parametrize(
    "command",
    [
        "tool --sort-key customer_id --key order_date --max-tokens 100000000",
        'tool --password "$PASSWORD" --token --verbose-output',
        "tool --no-auth benchmark.py --token-file /run/x9f8e7d6c5",
        "docker login --password-stdin 9f8e7d6c5b4a.example.com",
        "job-wrapper run --secret MY_LICENCE true",
        "mysql -u root && mkdir -pv something/else",
        'psql "postgres://bob:$DB_PASSWORD@db/x" postgres://bob:${DB_PASSWORD}@db/y',
    ],
)
def test_a_command_without_a_secret(command):
    assert find_secrets({}, [command], ()) == set()


SECRET = "k9/Zq&7<x>?~~~w+Lm???2"


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
@pytest.mark.parametrize("user", ["", "a:", "ab:", "abc:"])
@pytest.mark.parametrize("after", ["", "\n", "more"])
def test_base64_at_any_alignment(encode, user, after):
    encoded = encode(f"{user}{SECRET}{after}".encode())
    before, mask, rest = Masker([SECRET]).mask(encoded).partition(b"***")
    assert mask
    assert len(before + rest) <= len(encoded) - len(SECRET) * 4 // 3 + 1


def test_base64_in_wrapped_lines():
    masker, lines = Masker([RANDOM * 6]), base64.encodebytes(RANDOM.encode() * 6)
    assert masker.mask(lines) == b"***\n"
    assert masker.mask(lines.replace(b"\n", b"\n> ")).split() == [b"***", b">", b"***", b">"]


@pytest.mark.parametrize(
    "form",
    [
        quote(SECRET),
        quote(SECRET, safe=""),
        json.dumps(SECRET)[1:-1].replace("/", "\\/"),
        r"k9/Zq\u00267\u003cx\u003e?~~~w+Lm???2",
        r"k9\/Zq\u00267\u003cx\u003e?~~~w+Lm???2",
        r"k9\/Zq\u00267\u003Cx\u003E?~~~w+Lm???2",
        r"k9\/Zq\u00267<x>?~~~w+Lm???2",
    ],
)
def test_escaped_forms(form):
    assert Masker([SECRET]).mask_text(f"<{form}>") == "<***>"
