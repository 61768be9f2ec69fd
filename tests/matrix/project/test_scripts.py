"""Which scripts ``init`` lets the gate depend on."""

from pathlib import Path

import pytest

from shardgate_matrix.project.starter import first_table
from shardgate_matrix.project.toml import parse_toml

LOOP = "def main():\n    loss.backward()\n    optimizer.step()\n\nif __name__ == '__main__':\n    main()\n"


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def of(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        return first_table()

    return of


@pytest.mark.parametrize(
    ("files", "command"),
    [
        ({"scripts/train.py": LOOP}, "python scripts/train.py"),
        ({"a/train.py": f"import gpt.model\n{LOOP}", "gpt/model.py": ""}, "PYTHONPATH=. python a/train.py"),
        ({"train.py": f"import gpt\n{LOOP}", "src/gpt/__init__.py": ""}, "PYTHONPATH=src python train.py"),
        ({"train.py": f"import src.gpt\n{LOOP}", "src/gpt.py": ""}, "python train.py"),
        ({"train.py": "Trainer(model).fit()"}, "python train.py"),
        ({"train.py": f"open('a.csv')\n{LOOP}", "a.csv": ""}, "python train.py"),
        ({"train.py": f"os.environ['A'] = os.environ['RANK']\n{LOOP}"}, "python train.py"),
        ({"a/train.py": LOOP, "a/go.sh": "python $HERE/train.py"}, "bash a/go.sh"),
        ({"a/train.py": LOOP, "go.sh": "python b/train.py\n# python a/train.py"}, "python a/train.py"),
    ],
)
def test_a_job_that_needs_nothing_is_declared(table, files, command):
    assert parse_toml(table(files), "").get("tool", "shardgate", "commands") == [command]


@pytest.mark.parametrize(
    "files",
    [
        {"benchmark/scripts/train.py": LOOP},
        {"python/examples/train.py": LOOP},
        {"tests/training/train.py": LOOP},
        {"library/train.py": LOOP, "library/__init__.py": ""},
        {"train.py": f"open('data/train.jsonl')\n{LOOP}"},
        {"train.py": f"ImageFolder('/mnt/images')\n{LOOP}"},
        {"train.py": f"os.environ['DATA']\n{LOOP}"},
        {"train.py": f"import fire\n{LOOP}"},
        {"train.py": LOOP, "go.sh": "srun python train.py"},
        {"train.py": LOOP, "go.sh": "python train.py --data /path/to/data"},
        {"a/train.py": LOOP, "a/go.sh": "python train.py"},
        {"examples/train.py": LOOP, "go.sh": "python examples/train.py"},
    ],
)
def test_one_that_may_not_run_is_only_named(table, files):
    text = table(files)
    assert "\ncommands" not in text and text.count("# Also trains") == 1


@pytest.mark.parametrize(
    "text",
    [
        '"""\ntrainer.train()\n"""',
        "def run():\n    trainer.fit()\n\nstart_method = '__main__'",
        LOOP.replace("optimizer.step()", "model.train()"),
        "load().train()",
        "trainer.train(",
    ],
)
def test_what_does_not_train_is_not_named(table, text):
    assert "job.py" not in table({"job.py": text})


def test_a_library_under_test_is_taken_from_its_own_tree(table):
    files = {"setup.py": "setup(name='accelerate')", "requirements.txt": "torch>=2\ntorch>=2\n"}
    text = table(files)
    assert 'accelerate = "./"' in text and "dependencies: >=2\n" in text
