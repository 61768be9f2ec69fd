"""What is masked, and what must stay. Every secret here is made up."""

import json
import os
import shlex
import textwrap
import time
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardgate_compat.protocol.secrets import forget, masked, masked_command, masked_data, remember
from tests.matrix.support import seeded

LONG = "FAKE" + "a1B2c3D4e5" * 3


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    monkeypatch.chdir(tmp_path)
    forget()
    yield
    forget()


@pytest.mark.parametrize(
    "text",
    [
        "WANDB_API_KEY=FAKE python train.py",
        "export PGPASSWORD='FAKE FAKE'; python train.py",
        "HF_TOKEN_WRITE=FAKE",
        "DB_PASS=FAKE",
        f"IMAGE_TOKEN={LONG}",
        'TOKEN="${HF_TOKEN:-FAKE}"',
        "train.py --hub_token FAKE --lr 1",
        "train.py --token=FAKE +logger.wandb.api_key=FAKE a.b.token=FAKE",
        "argv: ['train.py', '--api-key', 'FAKE']",
        "settings: {'token': 'FAKE', \"clientSecret\":\"FAKE\"}",
        r'"{\"password\": \"FAKE\"}"',
        "Namespace(hub_token='FAKE', lr=1)",
        "db:\n  password: FAKE\n",
        'os.environ["WANDB_API_KEY"] = "FAKE"',
        "aws_secret_access_key = /FAKE" + "a" * 35,
        f"wandb.login(key='{LONG}')",
        "wandb login --relogin FAKE0123456789 && python train.py",
        "postgresql://me:FAKE@db:5432/runs",
        "https://me:FAKE@FAKE@host/simple",
        "https://me:FAKE/FAKE@host/simple",
        "lib @ git+https://FAKE@host/lib@main",
        "https://host/a.whl?token=FAKE&key=FAKE",
        f"https://host/a?sv=1&t={LONG}",
        "{'Authorization': 'Basic FAKE=='}",
        *(f"it is {prefix}{LONG}." for prefix in ("hf_", "ghp_", "github_pat_", "glpat-", "sk-proj-")),
        "AKIAFAKE0123456789AB",
        f"eyJ{LONG}.eyJ{LONG}.{LONG}",
        f"-----BEGIN PRIVATE KEY-----\n{LONG}\nFAKE==\n-----END PRIVATE KEY-----",
    ],
)
def test_text_gives_a_secret_away(text):
    assert "FAKE" not in masked(text)
    assert masked(masked(text)) == masked(text)


@pytest.mark.parametrize(
    "text",
    [
        "train.py --tokenizer_name gpt2-large --max_new_tokens 128 --num_experts_per_token 2",
        "TOKENIZERS_PARALLELISM=false PWD=/home/me HF_TOKEN_PATH=/run/secrets/token python train.py",
        "train.py --eos_token '</s>' --pad_token PADDING model.bos_token=Start --instance_token sks",
        "train.py --use_auth_token True --token_file secrets/hf --text_key content --second_pass always",
        "train.py --use_auth_token --output_dir out/token/run1 --ssh-private-key ~/.ssh/id",
        "HF_TOKEN=$HF_TOKEN train.py --token ${TOKEN} hub_token=None key=model.layers.10.q_proj",
        "    model = load(name, token=args.hub_token, password=password)",
        '    print({"token": os.environ["HF_TOKEN"]}, token=f"{a}")',
        "    token = self.next_token(logits)",
        "    if token == expected:",
        "usage: train.py [--hub_token HUB_TOKEN]",
        "error: argument --hub_token: expected one argument",
        "KeyError: 'HF_TOKEN'",
        '{"google-auth": "2.30.0rc1", "gcp-secret": "1.0"}',
        "PASS: 9 checks passed.",
        "tests/test_token.py::test_password[a]",
        "hf_hub_download in sk-learn-is-not-a-package-name at 0123456789abcdef0123456789abcdef01234567",
        "git+ssh://git@host/lib@main https://host:8080/lib@main https://host/a?download=true",
    ],
)
def test_harmless_text_stays(text):
    assert masked(text) == text
    if "train.py" in text:
        assert masked_command(text.split()) == shlex.join(text.split())


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("A_TOKEN='x y;Z' python t.py --password ab", "'A_TOKEN=****' python t.py --password '****'"),
        (
            "bash -c 'A_TOKEN=FAKE torchrun t --token \"FAKE\"'",
            "bash -c 'A_TOKEN=**** torchrun t --token \"****\"'",
        ),
        ("python t.py --eos_token end_of_text --steps 3", "python t.py --eos_token end_of_text --steps 3"),
    ],
)
def test_a_command_keeps_all_but_its_secrets(typed, shown):
    assert masked_command(shlex.split(typed)) == shown


@seeded
@given(st.text("aZ9 '\"\\$;&=@/<é\n", max_size=12).map("FAKE{}FAKE".format))
def test_a_command_has_one_name_whatever_its_secret_is_and_whoever_knows_it(secret):
    words = [f"A_TOKEN={secret}", "python", "t.py", "--api_key", secret, f"a.password={secret}"]
    forget()
    name = masked_command(words)
    remember(words)
    assert name == "'A_TOKEN=****' python t.py --api_key '****' 'a.password=****'"
    assert name == masked_command(words) == masked(name) == masked_command(shlex.split(name))


@pytest.mark.parametrize(
    ("file", "content"),
    [
        (".cache/huggingface/token", "FAKE-1\n"),
        (".cache/huggingface/stored_tokens", "[mine]\nhf_token = FAKE-1\n"),
        (".netrc", "machine example.invalid\r\n  login me\r\n  password FAKE-1\r\n"),
        (".git-credentials", "https://me:FAKE-1@example.invalid\n"),
        (".kaggle/kaggle.json", '{"username":"me","api_key":"FAKE-1"}'),
        (".env", "\ufeffWANDB_API_KEY=FAKE-1\n"),
        ("job.sh", "python t.py --hub_token \\\n  FAKE-1\n"),
        ("job.sh", 'export WANDB_API_KEY="$(cat kept)"\n'),
        ("job.yaml", "logger:\n  api_key: FAKE-1  # Mine.\n"),
        ("job.py", 'token = tokens\nlogin(token="FAKE-1")\n'),
    ],
)
def test_a_value_from_a_file_is_masked_where_it_stands_alone(file, content):
    Path("kept").write_text("FAKE-1\n")
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(content, encoding="utf-8")
    remember(files=Path().glob("job.*"))
    assert masked("It sent FAKE-1 for me, with 3 tokens.") == "It sent **** for me, with 3 tokens."


def test_a_known_value_is_masked_when_it_is_cut_wrapped_or_escaped():
    secret = "FAKE\"q7\\é&Zp04Lm'x93KdT1vB6nW8sYc2RgH5jU"
    os.environ.update(SERVICE_TOKEN=secret, PIP_INDEX_URL="https://me:FAKE%40url@example.invalid/simple")
    for form in (repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(secret, safe=""), "FAKE@url"):
        assert masked(f"got {form}.") == "got ****."
    assert masked(f"{secret[:9]}... and ...{secret[-9:]}") == "****... and ...****"
    assert masked(textwrap.fill(secret * 2, 20)).split() == ["****"] * 4


def test_a_password_that_is_a_word_leaves_names_and_our_own_fields_alone():
    os.environ["DB_PASSWORD"] = "trainer"
    data = {"subject": "trainer", "reason": "In lib/trainer.py, trainer was refused.", "api_key": "abc"}
    assert masked_data(data) == data | {"reason": "In lib/trainer.py, **** was refused.", "api_key": "****"}


@pytest.mark.parametrize(
    "unit", ["a", "token", "token=", "token='", "://a:", "sk-", "-----BEGIN PRIVATE KEY----- a"]
)
def test_long_output_takes_no_longer_than_its_length(unit):
    start = time.process_time()
    masked(unit * (30_000 // len(unit)))
    assert time.process_time() - start < 5
