import json
import re
import shlex
import string
from argparse import Namespace
from pprint import pformat
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchward.findings import Evidence, Finding, Fix
from torchward.record.masking import Masker, mask_finding, mask_text

SECRET = "Zq81xKfe77Lm20PwAa93"


def mask(text, command=(), **environ):
    return Masker(command, environ).mask(text)


@pytest.mark.parametrize(
    "template",
    [
        "--api-key {}",
        "--hf_token={}",
        "--wandb-key {}",
        "--db-pass {}",
        "--hub.token '{} and more'",
        "AWS_SECRET_ACCESS_KEY={}",
        "export DB_PASSWORD={}; python train.py",
        "logger.api_key={}",
        '{{"accessToken": "{}", "lr": 0.1}}',
        '"{{\\"token\\": \\"{}\\"}}"',
        "Namespace(lr=0.1, password='{}')",
        "['train.py', '--token', '{}']",
        "os.environ['HF_TOKEN'] = '{}'",
        "key=a,token={}",
        "postgres://me:{}@db:5432/x",
        "redis://:{}@cache",
        "https://{}@example.org/repo.git",
        "https://bucket.example/a.pt?X-Amz-Signature={}&b=1",
        "https://blob.example/a.pt?sv=1&sig={}",
        "AccountName=a;AccountKey={}==;Suffix=b",
        "Authorization: Bearer {}",
        "{{'Authorization': 'Basic {}'}}",
        "wandb login {}",
        "posting to https://hooks.slack.com/services/T0/B0/{}",
        "hf_{}",
        "ghp_{}",
        "sk-proj-{}",
        "eyJhbGciOiJIUzI1NiJ9.{}.c2ln",
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n-----END RSA PRIVATE KEY-----",
    ],
)
def test_a_secret_is_masked_however_it_is_written(template):
    masked = mask(template.format(SECRET))
    assert SECRET not in masked
    assert "***" in masked


@pytest.mark.parametrize(
    "text",
    [
        "--tokenizer gpt2 --max-tokens 512 --label-key label --token-file secrets.txt",
        "eos_token_id=2 pad_token='<pad>' use_auth_token=True token=None, or pass `token=True`.",
        "time per token: 12 ms, forward pass: 3 ms",
        "KeyError: 'model.fc.weight'",
        'Missing key(s) in state_dict: "module.conv1.weight"',
        "key: model.layers.12.self_attn.q_proj.weight",
        "ckpt/task-specific-finetuning-of-a-model/step-00000500.pt",
        "commit 3f786850e387550fdab836ed7e6dc881de23001b",
        "tcp://10.0.0.1:29500 http://localhost:8000/@me git@example.org:a/b.git",
        "--use-token --epochs 3",
        "try `wandb login --relogin`; waiting on key: store_based_barrier_key:1",
        "PWD=/home/ada/project OLDPWD=/tmp SSH_AUTH_SOCK=/tmp/ssh-Xy12Ab34Cd/agent.1 TOKENIZERS_PARALLELISM=false",
        "{'pwd': '/data/run7', 'max_tokens': 512, 'tokenizer': 'gpt2', 'token': None, 'password': ''}",
        "Namespace(max_new_tokens=64, eos_token='</s>', think_token='<think>', mask_token='[MASK]', hub_token=None)",
        "hub_token=<HUB_TOKEN>, mean_token_accuracy=0.71 num_tokens=1048576 tokens_per_second: 51234.5",
        "--instance_token sks --placeholder_token cat-toy --two-pass yes --no-auth train.py",
        "--password-file /run/secrets/db --private-key ~/.ssh/id_rsa --credentials service.json",
        "GOOGLE_APPLICATION_CREDENTIALS=/etc/gcp/key.json HF_TOKEN_PATH=/root/.cache/token LABEL_KEY=category",
        "size mismatch for cls_token: copying a param with shape torch.Size([1, 1, 768]) from checkpoint",
        "size mismatch for model.token_embedding.weight: copying a param with shape torch.Size([50257, 768])",
        "size mismatch for dist_token: copying a param; size mismatch for attn.key.weight: copying a param",
        'Unexpected key(s) in state_dict: "cls_token", "mask_token", "reg_token", "encoder.layer.0.attention.key.bias"',
        "key=datasets/imagenet2012/train key: InceptionV3/Conv2d_1a_3x3/BatchNorm cond_stage_key: caption",
        "cache_key=3f786850e387550fdab836ed7e6dc881de23001b revision=3f786850e387550fdab836ed7e6dc881de23001b",
        "sha256: 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08",
        "columns: ['token', 'label', 'password', 'text'] pass@1: 0.31 pass=2 pass_rate=0.5 secret_loss: 0.31",
        "Invalid token: expired. Failed to load credentials: [Errno 28] No space left on device",
        "the password is wrong; Token is required; password authentication failed for user bob",
        "Access denied for user 'bob'@'db' (using password: YES)",
        "login(token=args.hf_token); f(token=token, api_key=os.environ['API_KEY']); export HF_TOKEN=$HF_TOKEN",
        'File "/lib/huggingface_hub/utils/_auth.py", line 12, in get_token',
        "auth.py:12: UserWarning: NoCredentialsError: Unable to locate credentials",
        "token = tokenizer.decode(ids)",
        "error: argument --password: expected one argument",
        "python -u train.py; docker run -u 1000:1000 --user root:root -p 8888:8888 img; mkdir -p out; ssh -p 22 node",
        "docker://nvcr.io/pytorch:24.01@sha256:9f86d081 hf://datasets/a/b@main http://[::1]:8000/@me",
        "Bearer authentication is required; torch/nn/modules/hooks/base.py; forward_pass=slow",
        "/scratch/ada/tokens/key/secret/checkpoint-500/model-00001-of-00002.safetensors",
    ],
)
def test_what_only_sounds_like_a_secret_is_kept(text):
    assert mask(text) == text
    assert Masker(text.split(), {}).command == text.split()


# Each secret is between « and ». All of it must go, and everything else must stay.
EXACT = r"""
--db-pwd «1234» --lr 3
--password «correct horse battery» --lr 3 --passwd «abc» train.py
curl -u admin:«admin» -u :«abc» && http -a bob:«abc» example.org
Namespace(user='bob:«a b»', lr=0.1)
api_key: «correct horse»
Using token: «swordfish»
'token: «abc»\npassword: «def»\nlr: 3'
--password «ab,cd=ef» --cookie «a=1;b=2» x
credentials={«'user': 'bob', 'nested': {'a': 'x'}, 'b': 'y'»} end
api_keys: [«abc, def»]
https://example.org/a?key=«abc»&sig=«d%2Fe»&page=2
--user bob:«hunter2» https://example.org
curl -sSu bob:«hunter2» -o a.pt
curl -u 'bob:«correct horse»' -b '«a=1; b=2»' https://example.org
['curl', '--user', 'bob:«hunter2»', '-O']
mysql -h db -p«hunter2» train
sshpass -p '«a b»' ssh node
docker login -u bob -p «hunter2» registry
redis-cli -h cache -a «hunter2» ping
--password «-x7!» --lr 3
--password=«a\ b» --lr 3
--auth «bob:hunter2» --api-keys «abcdef»
java -Ddb.password=«hunter2» -jar a.jar
+db.password=«hunter2» trainer.max_epochs=3
aws configure set aws_secret_access_key «wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY»
AWS_SECRET_ACCESS_KEY=«/JalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY» AWS_REGION=eu-west-1
MYSQL_PWD=«hunter2» PGPASSWORD=«1234» SERVICE_AUTH=«opensesame» DBPASS=«x1» ACME_KEY=«made-up-value»
HF_TOKEN_WRITE=«abc» API_KEY_2=«def» PASSWORD_DB=«ghi» SECRET_KEY_BASE=«jkl» GITHUB_PAT=«mno»
DB_PASSWORD=«correct horse battery staple»
password=«a&b,c;d"e)f\g» user=bob
password: «correct horse, battery staple»
[rank0]: INFO db password: «correct horse», host: db
passphrase = «correct horse» # comment
(password: «hunter2») was refused
{'pwd': '«hunter2»', 'pass': '«a b»', 'lr': 0.1}
{'password': "«it's a secret»", 'token': b'«abc»', 'pin_memory': True}
{"clientSecret":"«a\"b c»","refreshToken":"«abc»","n":1}
{"password": «123456», "n": 1}
"{\"password\": \"«a b»\", \"n\": 1}"
Namespace(api_keys=[«'abc', 'd]ef'»], auth=(«'bob', 'hunter2'»), lr=0.1)
Config(password=SecretStr(«'hunter2'»), lr=0.1)
requests.get(url, cookies={«'a': 'x', 'b': 'y'»}, timeout=3)
HTTPBasicAuth('bob', '«hunter2»')
[('password', '«hunter2»'), ('lr', '3')]
api_key: str = "«abc»"
{"name": "DB_PASSWORD", "value": "«hunter2»"}
{'api_key': {'value': '«abc»'}}
password: '«it''s mine»'
password='«cut off before the closing quo»
  wandb_api_key ................ «abc»
| password | «a b» |
password        : «hunter2»
<password>«a b»</password><user>bob</user>
API key: «abc123»
Using token «abc123def» for the hub
the password is «hunter2»
machine example.org login bob password «opensesame»
CREATE USER bob WITH PASSWORD '«a b»';
Cookie: «a=1; session=abc; csrf="d e"; z=9»
Set-Cookie: «id=abc; Path=/»
curl -H "Cookie: «a=1; b=2»" -H 'X-Api-Key: «abc»' -H "PRIVATE-TOKEN: «def»" https://example.org
Authorization: «Digest username="bob", response="6629fae4"»
Proxy-Authorization: «AWS4-HMAC-SHA256 Credential=a/b, Signature=c»
send: b'GET / HTTP/1.1\r\nCookie: «a=1; b=2»\r\nHost: example.org'
postgres://bob:«p@ss@word»@db:5432/x
postgres://bob@example.org:«p/a#s?s:w@rd»@db/x
git+https://bob:«hunter2»@example.org/repo.git@main
amqp://a:«one»@h1,amqp://b:«two»@h2
bob:«hunter2»@tcp(db:3306)/x
jdbc:oracle:thin:bob/«hunter2»@db
https://example.org/a?access_token=«abc»&page=2&X-Amz-Security-Token=«d%2Fe»
https://example.org/?next=a%3Ftoken%3D«abc»
Server=db;Uid=bob;Pwd=«a b»;Initial Catalog=x
Driver={x};PWD={«a;b=c»};UID=bob
host=db password=«hunter2» dbname=x
SLACK_WEBHOOK_URL=«https://example.org/abc»
https://discordapp.com/api/webhooks/«123/abc» https://a.webhook.office.com/webhookb2/«a@b/c»
Max retries exceeded with url: /services/«T01/B02/abc» (Caused by
https://api.telegram.org/«bot123456789:AAaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa»/sendMessage
key=«123e4567-e89b-12d3-a456-426614174000» step=3
"""
EXACT_MULTILINE = [
    "db:\n  password: |\n    «line one»\n«    line two»\n  host: db",
    "- name: API_TOKEN\n  value: «abc»\n- name: LR\n  value: 3",
    '[\n  "--password",\n  "«a b»",\n  "--lr"\n]',
    "train.py --token \\\n  «abc» --lr 3",
    "«-----BEGIN PRIVATE KEY-----»\n«MIIEvQIBADANBgkqhkiG9w0B»\nOSError: No space left on device",
    f"[rank0]: «{'MIIEvQ1B' * 8}»\n[rank0]: «AbC=»\n[rank0]: -----END PRIVATE KEY-----",
]


@pytest.mark.parametrize("case", [*EXACT.strip().split("\n"), *EXACT_MULTILINE])
def test_the_whole_secret_is_masked_and_nothing_else(case):
    expected = re.sub("«.*?»", "***", case)
    assert mask(re.sub("[«»]", "", case)) == expected
    assert mask(expected) == expected


@pytest.mark.parametrize(
    "case",
    [
        "train.py --db-pwd «x» --lr 3",
        "curl -u bob:'«a b\"c»' --user=eve:«hunter2» https://example.org",
        "env DB_PASSWORD='«a b; c=d»' python train.py db.password='«e f»' data.csv",
        "docker run --env=API_TOKEN=«abc» -e MYSQL_PWD=«hunter2» image",
        "mysql -p'«a b»' train",
        "sh -c 'HF_TOKEN=«abc» python train.py'",
        "train.py --db postgres://bob:«p@ss»@db/x --header 'Cookie: «a=1; b=2»' --tokenizer gpt2",
        """train.py --config '{"password": "«a b»", "lr": 3}'""",
        """train.py --password "«'a»" --token «abc» password=«x» token=«y» --secret '«[1, 2]»'""",
    ],
)
def test_the_whole_secret_is_masked_in_a_command_and_nothing_else(case):
    assert Masker(shlex.split(re.sub("[«»]", "", case)), {}).command == shlex.split(re.sub("«.*?»", "***", case))


@pytest.mark.parametrize(
    ("name", "value", "printed"),
    [
        ("MYSQL_PWD", "hunter2", "hunter2"),
        ("SERVICE_AUTH", "bob:opensesame", "opensesame"),
        ("SERVICE_AUTH", "Bearer opensesame", "opensesame"),
        ("ALERT_WEBHOOK", "https://example.org/abc", "https://example.org/abc"),
        ("DATABASE_URL", "postgres://bob:open%40sesame@db/x", "open@sesame"),
        ("DB_PASSWORD", "open sesame/é", "open%20sesame%2F%C3%A9"),
        ("DB_PASSWORD", "open\\sesame", "open\\\\sesame"),
        ("DB_PASSWORD", "opensesame\udcff\n", "opensesame\udcff"),
    ],
)
def test_a_secret_from_the_environment_is_masked_in_each_printed_form(name, value, printed):
    assert mask(f"got {printed} back", **{name: value}) == "got *** back"


def test_ordinary_variables_and_short_passwords_do_not_hide_ordinary_text():
    text = "/home/ada/run /tmp/old/run kerberos category /root/a.pt loss 0.123456 step 1234"
    environ = {"PWD": "/home/ada/run", "OLDPWD": "/tmp/old/run", "DB_AUTH": "kerberos", "LABEL_KEY": "category"}
    assert mask(text, **environ, A_PASSWORD="root", B_PASSWORD="123456", C_PASSWORD="1234") == text


def test_every_text_of_a_finding_is_masked(monkeypatch):
    def finding(text):
        return Finding("disk-full", "certain", "error", text, (Evidence(text, text, 3),), (Fix(text, text),), (text,))

    monkeypatch.setenv("MYSQL_PWD", "opensesame")
    assert mask_finding(finding("opensesame token=abc")) == finding("*** token=***")
    assert mask_text("opensesame") == "***"


def test_a_secret_option_is_masked_whole_in_the_command_and_wherever_the_job_repeats_it():
    command = ["python", "--password", "correct horse", "--token=a b", "sh -c 'x --api-key hunter2222'", "--lr", "3"]
    masker = Masker(command, {})
    assert masker.command == ["python", "--password", "***", "--token=***", "sh -c 'x --api-key ***'", "--lr", "3"]
    assert masker.mask("tried correct horse, then hunter2222") == "tried ***, then ***"


def test_the_value_of_a_secret_variable_is_masked_without_its_name(tmp_path):
    environ = {"WANDB_API_KEY": "0123456789abcdef", "TOKENIZERS_MODE": "parallel", "KEY_FOLDER": str(tmp_path)}
    assert mask(f"0123456789abcdef parallel {tmp_path}", **environ) == f"*** parallel {tmp_path}"


@given(st.text(), st.text(string.ascii_letters + string.digits + "/+_", min_size=12), st.text())
def test_a_password_is_masked_whatever_surrounds_it(before, secret, after):
    assert secret not in mask(f"{before.replace(secret, '')}\npassword={secret} {after.replace(secret, '')}")


NAMES = st.sampled_from(["password", "db_pwd", "clientSecret", "HF_TOKEN", "api_key", "cookie", "service_auth"])
# Any printable characters around the letter Ж, which occurs nowhere else and so shows every leak.
PASSWORDS = st.lists(st.text(string.punctuation + " a1", max_size=4), min_size=1, max_size=5).map(
    lambda pieces: f"Ж{'Ж'.join(pieces)}Ж"
)
FORMATS = [
    lambda name, value: repr({"lr": 1, name: value, "epochs": 3}),
    lambda name, value: repr(Namespace(**{name: value}, epochs=3)),
    lambda name, value: json.dumps({name: value, "epochs": 3}, ensure_ascii=False),
    lambda name, value: json.dumps({name: value, "epochs": 3}, ensure_ascii=False, indent=2),
    lambda name, value: json.dumps(json.dumps({name: value, "epochs": 3}, ensure_ascii=False), ensure_ascii=False),
    lambda name, value: pformat({name: value, "zepochs": 3}, width=200),
    lambda name, value: repr(["train.py", f"--{name}", value, "--epochs"]),
    lambda name, value: shlex.join(["train.py", f"--{name}", value, "--epochs"]),
    lambda name, value: f"export {name}={shlex.quote(value)}\nepochs",
    lambda name, value: f"https://example.org/?{name}={quote(value, safe='').replace('%D0%96', 'Ж')}\nepochs",
]


@given(NAMES, PASSWORDS, st.sampled_from(FORMATS))
def test_no_part_of_a_secret_survives_in_any_format(name, value, write):
    masked = mask(write(name, value))
    assert "Ж" not in masked
    assert "epochs" in masked


@given(NAMES, PASSWORDS, st.booleans())
def test_no_part_of_a_secret_argument_survives(name, value, joined):
    option = [f"--{name}={value}"] if joined else [f"--{name}", value]
    masker = Masker(["train.py", *option, "--epochs", "3"], {})
    assert " ".join(masker.command) == f"train.py --{name}{'=' if joined else ' '}*** --epochs 3"
    assert len(value) < 4 or masker.mask(f"got {value} back") == "got *** back"


PIECES = [
    *"-a \n\"'\\=:@/([{,;.",
    *("key=", "--key ", "://a:", "eyJ-", 'token="', "sk-", "key=a1,", "token", "password ", "pwd=1 ", "key: ['"),
    *("Cookie: ", '="', "-u a", "mysql ", "curl ", "bearer ", "-----BEGIN PRIVATE KEY-----", "hooks.a/", "key: |\n "),
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=30))
def test_any_text_keeps_its_lines_and_any_command_its_arguments(pieces):
    text = "".join(pieces)
    masker = Masker(pieces, {"PASSWORD": text})
    assert masker.mask(text).count("\n") == mask(text).count("\n") == text.count("\n")
    assert len(masker.command) == len(pieces)


@pytest.mark.parametrize("piece", PIECES)
def test_a_long_repetitive_line_does_not_stall_the_masking(piece):
    assert mask(piece * (40_000 // len(piece)) + f"\npassword={SECRET}").endswith("***")
