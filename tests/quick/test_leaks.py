"""Tokens in addresses, in a script's arguments and in inherited variables reach nothing that is stored or shown."""

import pytest

from tests.quick.test_upgrade_search import resolve
from zeromatrix.actions.upgrade.mixing import Mixer, Resolved
from zeromatrix.base import secrets
from zeromatrix.base.text import displayed, one_line
from zeromatrix.experiments.spec import Side

TOKEN = "q7Zt2Lx9Vb4Nc8Kd3Wm6"


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(secrets, "_known", set())


@pytest.mark.parametrize(
    "address",
    [
        "https://example.invalid/a.whl?token=SECRET",
        "https://example.invalid/simple/?a=1&X-Amz-Signature=SECRET&b=2#sha256=0",
        "https://example.invalid/simple?a=1&amp;code=SECRET",
        "https://example.invalid/a.whl?SECRET",
        "https://example.invalid/SECRET/team/simple/",
        "https://example.invalid/team/wheels/SECRET/",
        "git+https://example.invalid/t/SECRET/a.git@main",
    ],
)
def test_a_token_in_an_address_is_masked_there_and_wherever_it_is_repeated(address):
    written = address.replace("SECRET", TOKEN)
    assert displayed(f"see {written}, and") == f"see {address.replace('SECRET', '****')}, and"
    secrets.expand_address(written)
    assert one_line(f"{TOKEN} was refused") == "**** was refused"


@pytest.mark.parametrize(
    "text",
    [
        "https://example.invalid/meta-llama/Meta-Llama-3-8B-Instruct/resolve/main/config.json?download=true",
        f"https://example.invalid/org/repo/archive/{'0a1b2' * 8}/a.zip?ref={'0a1b2' * 8}",
        "https://example.invalid/whl/cu128/manylinux2014/AutoModelForCausalLM/torch-2.6.0%2Bcpu-cp311.whl",
        "https://example.invalid/${PATH_TOKEN}/simple?token=${TOKEN}",
        f"file:///scratch/{TOKEN}/wheels/",
        "login(token=args.token, api_key=api_key), --max_tokens 4096",
        "KeyError: 'layers.0.self_attn.q_proj.weight', key: model.layers.31.mlp",
    ],
)
def test_names_stay(text):
    assert one_line(text) == text


@pytest.mark.parametrize(
    ("words", "secret"),
    [
        ("--hub_token letmein", True),
        ("--api-key=letmein", True),
        ("--db.password 1234", True),
        ("+wandb.api_key=letmein", True),
        (f"--judge_key {TOKEN}", True),
        ("--max_new_tokens 4096", False),
        ("--eos_token <|end_of_text_0123|>", False),
        ("--text_key conversation_history", False),
        ("--use_auth_token True", False),
        ("--token --bf16", False),
        ("--tokenizer Llama3Tokenizer20240101", False),
    ],
)
def test_an_argument_is_a_secret_by_its_name_and_its_value(words, secret):
    secrets.remember_arguments(["train.py", *words.split()])
    value = words.replace("=", " ").split()[-1]
    assert one_line(f"got {value}") == f"got {'****' if secret else value}"


@pytest.mark.parametrize(
    ("word", "secret"),
    [
        ("Authorization: Bearer SECRET", True),
        ("--header=authorization:Basic SECRET", True),
        ("X-Api-Key: SECRET", True),
        ('{"db": {"user": "me", "password": "SECRET"}}', True),
        ('--kwargs={"headers":{"Authorization":"token SECRET"}}', True),
        ("{'accessToken': 'SECRET'}", True),
        ("--model_args=name=llama,api_key=SECRET,n=1", True),
        ('{"eos_token": "SECRET", "text_key": "SECRET"}', False),
    ],
)
def test_a_secret_inside_an_argument(word, secret):
    word = word.replace("SECRET", "open-sesame")
    assert ("open-sesame" in secrets.with_variables_for_arguments([word])[0]) != secret
    secrets.remember_arguments(["train.py", word])
    assert one_line("got open-sesame") == f"got {'****' if secret else 'open-sesame'}"


@pytest.mark.parametrize("text", ["{'Authorization': 'Bearer open-sesame'}", "{'db': {'password': 'open-sesame'}}"])
def test_a_printed_header_or_setting_is_masked_though_nobody_named_it(text):
    assert one_line(text) == text.replace("open-sesame", "****")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".env", "\ufeffexport DB_PASS='open-sesame'  # the real one\r\nMODEL=distilgpt2\r\n"),
        ("../shared/prod.env", "DATABASE_URL=postgres://me:open-sesame@db/runs\nMODEL=distilgpt2"),
        ("conf/secrets.yaml", "db:\n  password: open-sesame\nmodel: distilgpt2"),
        ("credentials.json", '{"model": "distilgpt2", "client_secret": "open-sesame"}'),
    ],
)
@pytest.mark.parametrize(
    "reading", ["python -c \"open('{}').read()\"", "cat {} > /dev/null"], ids=["Python", "a shell"]
)
def test_a_password_from_a_file_that_the_script_reads_is_not_stored(work, index, name, text, reading):
    index.add("torch", "1.0")
    work.write(name, text)
    work.write("train.sh", f"{reading.format(name)}; echo distilgpt2 open-sesame; exit 1")
    work.matrix({"one": ["torch==1.0"]}, workloads={"it": {"script": "bash train.sh"}})
    assert "distilgpt2 ****" in work.run("run", expect=1).text
    assert not [path for path in work.results.rglob("*.*") if b"open-sesame" in path.read_bytes()]


def test_a_token_at_a_paths_end_or_in_the_form_of_a_hash():
    for path in (f"hooks/{TOKEN}", f"a/b/{'0a1b2' * 8}/simple/"):
        assert "/****" in displayed(f"https://example.invalid/{path}")


def test_a_word_in_an_inherited_variable_does_not_shred_the_text():
    secrets.remember_variables({"DB_PASSWORD": "torch", "TOKENIZERS_PARALLELISM": "false", "KEY_FILE": "keys/a1.pem"})
    assert one_line("torch false keys/a1.pem") == "torch false keys/a1.pem"


@pytest.mark.parametrize("command", [["run"], ["upgrade", "one", "two", "--json"]])
def test_no_secret_is_stored_or_shown(work, index, tmp_path, command):
    kinds = ("query", "argument", "joined", "inherited", "sourced", "config", "unnamed")
    secret = {kind: f"{kind}-p4ss-0123456789" for kind in kinds}
    said = " ".join(secret.values())
    wheel = index.add("torch", "1.0", code=f"print({said!r})\nraise ImportError({said!r})")
    work.write("train.py", "")
    work.write("setup.sh", f"export WANDB_API_KEY={secret['sourced']}")
    work.write("ds.json", f'{{"comet": {{"api_key": "{secret["config"]}"}}}}')
    script = f"train.py --hub_token {secret['argument']} --api-key={secret['joined']} --password ${{MINE}}"
    stack = [f"torch @ {wheel}?token={secret['query']}"]
    workloads = {"train": {"script": script, "ds_config": "ds.json"}}
    work.matrix({"one": stack, "two": stack}, workloads=workloads, setup_script="setup.sh")
    summary = tmp_path / "summary.md"
    variables = {"HF_TOKEN": secret["inherited"], "MINE": secret["unnamed"], "GITHUB_STEP_SUMMARY": str(summary)}
    text = "".join(work.start(*command, env={**variables, "GITHUB_ACTIONS": "true"}).communicate())
    assert "ImportError: ****" in text
    written = [summary, *filter(lambda path: path.is_file(), work.results.rglob("*"))]
    assert not [path for path in written if "p4ss" in path.read_text(errors="replace")] and "p4ss" not in text


@pytest.mark.parametrize(("options", "file"), [([], ".github/workflows"), (["--gitlab"], ".gitlab")])
def test_a_workflow_takes_the_token_of_its_own_install_from_a_secret(work, options, file):
    work.matrix({"one": ["torch"]}, ci={"install": f"https://example.invalid/z-1-py3-none-any.whl?token={TOKEN}"})
    assert "Add the secret ZEROMATRIX_INSTALL_TOKEN_1" in work.run("ci", "--write", *options).out
    text = (work.folder / file / "zeromatrix.yml").read_text()
    assert TOKEN not in text and '"${ZEROMATRIX_INSTALL_TOKEN_1}"' in text


def pins_of(work, tmp_path, monkeypatch, requirements, versions):
    work.write("requirements.txt", requirements)
    work.write("train.py", "")
    sides = resolve(work, tmp_path, monkeypatch, "requirements.txt", "requirements.txt", "train.py")
    old, new = (Resolved(Side(side.project, side.task(2, "train")), versions) for side in sides)
    return Mixer(old, new).requirements_file(new).splitlines()


def test_the_pins_hold_a_variable_in_place_of_each_token(work, tmp_path, monkeypatch):
    lines = [
        f"--extra-index-url https://me:written@example.invalid/{TOKEN}/${{TEAM}}/",
        "--find-links https://me:${PASSWORD}@example.invalid/",
        "a @ https://example.invalid/a-1-py3-none-any.whl?token=short",
        "b @ git+ssh://git@example.invalid/b.git@v1",
    ]
    note, *pins = pins_of(work, tmp_path, monkeypatch, "\n".join(lines), {"a": "1", "b": "1"})
    assert note.startswith("# Set each ADDRESS_TOKEN") and pins == [
        "--extra-index-url https://example.invalid/${ADDRESS_TOKEN_1}/${TEAM}/",
        lines[1],
        lines[2].replace("short", "${ADDRESS_TOKEN_2}"),
        lines[3],
    ]


@pytest.mark.parametrize(("written", "pin"), [("==2.13.0", ""), (">=2", ""), ("==2.13.0+cpu", "+cpu")])
def test_the_pins_name_torchs_cpu_build_only_if_the_user_did(work, tmp_path, monkeypatch, written, pin):
    versions = {"torch": "2.13.0+cpu", "torchvision": "0.28.0+cpu"}
    note, *pins = pins_of(work, tmp_path, monkeypatch, f"torch{written}", versions)
    assert pins == [f"torch==2.13.0{pin}", "torchvision==0.28.0"] and "CPU build" in note
