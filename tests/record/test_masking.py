import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchward.record.masking import Masker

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
        "eos_token_id=2 pad_token='<pad>' use_auth_token=True token=None",
        "time per token: 12 ms, forward pass: 3 ms",
        "KeyError: 'model.fc.weight'",
        'Missing key(s) in state_dict: "module.conv1.weight"',
        "key: model.layers.12.self_attn.q_proj.weight",
        "ckpt/task-specific-finetuning-of-a-model/step-00000500.pt",
        "commit 3f786850e387550fdab836ed7e6dc881de23001b",
        "tcp://10.0.0.1:29500 http://localhost:8000/@me git@example.org:a/b.git",
        "--use-token --epochs 3",
        "try `wandb login --relogin`; waiting on key: store_based_barrier_key:1",
    ],
)
def test_what_only_sounds_like_a_secret_is_kept(text):
    assert mask(text) == text
    assert Masker(text.split(), {}).command == text.split()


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


@pytest.mark.parametrize("piece", ["-", "a", "key=", "--key ", "://a:", "eyJ-", 'token="', "sk-", " ", "key=a1,"])
def test_a_long_repetitive_line_does_not_stall_the_masking(piece):
    assert mask(piece * 20_000 + f"\npassword={SECRET}").endswith("***")
