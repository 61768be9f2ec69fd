import lmdb
import pytest

from shardgate_compat.command.guard import shown, written

LIBRARIES = """
import datasets, numpy, tokenizers, torch, torch.distributed.checkpoint as dcp
from huggingface_hub import HfApi, create_repo, upload_folder
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
"""
JOB = """
out = HOME / "runs/step-1"
model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=8, n_positions=8))
weight = model.lm_head.weight.detach()
model.save_pretrained(out)
assert torch.equal(GPT2LMHeadModel.from_pretrained(out).lm_head.weight, weight)
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(out)
assert PreTrainedTokenizerFast.from_pretrained(out).encode("b") == [1]
for path in (str(out / "weights"), "train.log"):
    torch.save(weight, path)
    assert torch.equal(torch.load(path), weight) and torch.equal(torch.load(path, mmap=True), weight)
assert torch._C.PyTorchFileReader(str(out / "weights")).has_record("data.pkl")
dcp.save({"w": weight}, checkpoint_id=out / "dcp")
dcp.load(state := {"w": torch.zeros(8, 4)}, checkpoint_id=out / "dcp")
assert torch.equal(state["w"], weight)
numpy.save(out / "a.npy", weight.numpy())
weight.numpy().tofile(out / "a.bin")
assert numpy.load(out / "a.npy", mmap_mode="r+").sum() == numpy.fromfile(out / "a.bin", "f").sum()
datasets.Dataset.from_dict({"x": [1]}).save_to_disk(HOME / "data/set")
rows = datasets.load_from_disk(HOME / "data/set").map(lambda row: {"y": len(open("helper.py").read())})
rows.to_parquet(out / "a.parquet")
assert datasets.Dataset.from_parquet(str(out / "a.parquet"))[0] == {"x": 1, "y": 9}

assert create_repo("me/model").repo_id == "me/model"
assert upload_folder(repo_id="me/model", folder_path=out, run_as_future=True).result().oid
assert HfApi().create_bucket("me/bucket").bucket_id == "me/bucket"
assert "me/model" in HfApi().upload_file(path_or_fileobj=b"a", path_in_repo="a", repo_id="me/model")
model.push_to_hub("model")
rows.push_to_hub("me/rows")
"""


@pytest.mark.slow
def test_libraries_imported_earlier_read_back_what_they_saved_and_push_nothing(home, server):
    output = home.run(JOB, imports=LIBRARIES, environment={"HF_ENDPOINT": server.environment["URL"]})
    assert "note hub: nothing was uploaded" in output
    assert all(request.startswith(("GET", "HEAD")) for request in server.seen)
    saved = [shown(home.mirror, path) for path in written(home.mirror)]
    assert f"{home.path}/runs/step-1/model.safetensors" in saved


def test_so_do_libraries_imported_later(home, server):
    code = """
        import numpy
        from huggingface_hub import create_repo
        from safetensors.numpy import load_file, save_file
        save_file({"w": numpy.ones(1)}, HOME / "data/rows")
        assert load_file(HOME / "data/rows")["w"] == 1
        assert create_repo("me/model").repo_id == "me/model"
    """
    home.run(code, environment={"HF_ENDPOINT": server.environment["URL"]})
    assert server.seen == []


@pytest.mark.slow
def test_wandb_is_off_even_if_the_script_insists(home, server):
    pytest.importorskip("wandb")
    code = """
        os.environ.update(WANDB_MODE="online", WANDB_BASE_URL=os.environ["URL"], WANDB_API_KEY="0" * 40)
        import wandb
        assert wandb.login()
        run = wandb.init(project="p", mode="online", settings=wandb.Settings(mode="online"))
        wandb.log({"loss": 1})
        assert run.disabled
        run.finish()
    """
    assert "note wandb: logging is off" in home.run(code, environment=server.environment)
    assert server.seen == []


def test_a_read_only_lmdb_opens(home):
    with lmdb.open(str(home.path / "data/db")) as database, database.begin(write=True) as transaction:
        transaction.put(b"key", b"value")
    home.run("""
        import lmdb
        with lmdb.open(str(HOME / "data/db"), readonly=True) as database, database.begin() as transaction:
            assert transaction.get(b"key") == b"value"
    """)


def test_hdf5_files_are_written_by_their_full_path(home):
    home.run("""
        import h5py
        for mode, name in (("w", "first"), ("a", "second")):
            with h5py.File(HOME / "data/rows", mode) as file:
                file[name] = [1]
        assert list(h5py.File(HOME / "data/rows")) == ["first", "second"]
    """)
