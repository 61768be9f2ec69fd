"""Small made-up data, in the layouts that the repositories of `repositories.py` read.

Each function fills the working directory. A model or data set that a command names on a hub is stood in for
by a folder of that name, which the libraries look for first.
"""

import gzip
import hashlib
import json
import random
import shutil
import struct
import sys
from pathlib import Path

import numpy as np

DRAW = random.Random(0)
WORDS = ["the", "cat", "dog", "sat", "ran", "under", "mat", "tree", "and", "quickly", "red", "bird", "home"]
LLAMA = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "vocab_size": 50304,
}
CHAT = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


def sentence(words=12):
    return " ".join(DRAW.choices(WORDS, k=words)) + "."


def made(path):
    """A clone's files are shared with its copy, so one is replaced and never written into."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    return path


def rows(path, row, count=400):
    made(path).write_text("".join(json.dumps(row()) + "\n" for _ in range(count)))


def text(path, lines=2000):
    made(path).write_text("\n".join(sentence() for _ in range(lines)))


def instruction():
    return {"instruction": sentence(), "input": "", "output": sentence(DRAW.randint(4, 20))}


def instructions(path, count):
    made(path).write_text(json.dumps([instruction() for _ in range(count)]))


def tokens(path):
    """Some are more common than others, so that there is something to learn."""
    drawn = np.random.default_rng(len(path)).zipf(1.3, 200_000)
    (drawn % 32000).astype(np.uint16).tofile(made(path))


def images(folder, count):
    from PIL import Image

    generator = np.random.default_rng(0)
    for number in range(count):
        pixels = generator.integers(0, 256, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).resize((96, 96)).save(made(f"{folder}/class{number % 4}/{number}.jpg"))


def from_hub(model, name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(model, name)


def hub_model(folder, config):
    """With GPT-2's tokenizer, and no weights."""
    shutil.copy(from_hub("openai-community/gpt2", "tokenizer.json"), made(f"{folder}/tokenizer.json"))
    special = dict.fromkeys(("bos_token", "eos_token", "pad_token"), "<|endoftext|>")
    tokenizer = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT, **special}
    made(f"{folder}/tokenizer_config.json").write_text(json.dumps(tokenizer))
    made(f"{folder}/config.json").write_text(json.dumps(config))


def tiktoken_cache():
    for theirs, ours in (("vocab.bpe", "merges.txt"), ("encoder.json", "vocab.json")):
        address = f"https://openaipublic.blob.core.windows.net/gpt-2/encodings/main/{theirs}"
        name = hashlib.sha1(address.encode()).hexdigest()
        shutil.copy(from_hub("openai-community/gpt2", ours), made(f".tiktoken/{name}"))


def nanogpt():
    tokens("data/openwebtext/train.bin")
    tokens("data/openwebtext/val.bin")


def llama2_c():
    tokens("data/TinyStories_all_data/data00.bin")
    tokens("data/TinyStories_all_data/data001.bin")


def build_nanogpt():
    tiktoken_cache()
    for split in ("train", "val"):
        shard = np.random.default_rng(len(split)).integers(0, 50000, 600_000, np.uint16)
        np.save(made(f"edu_fineweb10B/edufineweb_{split}_000000.npy"), shard)
    endings = [sentence(4) for _ in range(4)]
    rows("hellaswag/hellaswag_val.jsonl", lambda: {"ctx": sentence(), "label": 0, "endings": endings}, 4)


def nanochat():
    import pyarrow as pa
    import pyarrow.parquet as pq

    for shard in range(2):
        table = pa.table({"text": [sentence(DRAW.randint(10, 200)) for _ in range(4000)]})
        pq.write_table(table, made(f".base/base_data_climbmix/shard_{shard:05d}.parquet"), row_group_size=500)
    task = {"label": "t", "icl_task_type": "language_modeling", "dataset_uri": "t.jsonl", "num_fewshot": [0]}
    made(".base/eval_bundle/core.yaml").write_text(json.dumps({"icl_tasks": [task]}))
    made(".base/eval_bundle/eval_meta_data.csv").write_text("Eval Task,Random baseline\nt,0\n")
    rows(".base/eval_bundle/eval_data/t.jsonl", lambda: {"context": sentence(), "continuation": "the cat"}, 4)


def x_transformers():
    """The script takes the first 90 million bytes to train on."""
    block = " ".join(sentence() for _ in range(20_000)).encode()[:1_000_003]
    made("data/enwik8.gz").write_bytes(gzip.compress(block, 1) * 91)


def litgpt_pretrain():
    """The texts are tokenized, as the first run leaves them."""
    from litgpt.data import TextFiles
    from litgpt.tokenizer import Tokenizer

    hub_model("checkpoints/EleutherAI/pythia-160m", LLAMA)
    text("custom_texts/book1.txt", 20_000)
    text("custom_texts/book2.txt", 20_000)
    texts = TextFiles(Path("custom_texts"))
    texts.connect(Tokenizer("checkpoints/EleutherAI/pythia-160m"), max_seq_length=2048)
    texts.prepare_data()


def litgpt_finetune():
    """The checkpoint has phi-2's shapes, and each tensor is a few numbers repeated."""
    import torch
    from litgpt import GPT, Config
    from litgpt.utils import save_config

    folder, config = Path("checkpoints/microsoft/phi-2"), Config.from_name("phi-2")
    hub_model(folder, LLAMA)
    save_config(config, folder)
    with torch.device("meta"):
        shapes = {name: weight.shape for name, weight in GPT(config).state_dict().items()}
    weights = {}
    for name, shape in shapes.items():
        numbers = 0.02 * torch.randn(sum(shape)) + (len(shape) == 1 and name.endswith("weight"))
        weights[name] = numbers.as_strided(shape, [1] * len(shape))
    torch.save(weights, folder / "lit_model.pth")
    instructions("my_custom_dataset.json", 400)


def picotron():
    """What the README's first step leaves. The script pads each weight, and then draws it anew."""
    import torch
    from safetensors.torch import save_file

    name = "HuggingFaceTB/SmolLM-1.7B"
    hub_model(name, LLAMA)
    hub_model(f"hf_model/{name}", LLAMA)
    config = json.loads(Path("template/base_config.json").read_text())
    config["distributed"]["dp_size"], config["environment"]["HF_TOKEN"] = 8, "none"
    config["model"] |= {
        "name": name,
        "num_hidden_layers": 15,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
    }
    config["training"] |= {"gradient_accumulation_steps": 32, "micro_batch_size": 4}
    made("tmp/llama-1B/config.json").write_text(json.dumps(config))
    parts = [f"mlp.{kind}_proj" for kind in ("up", "down", "gate")] + [
        f"self_attn.{kind}_proj" for kind in "qkvo"
    ]
    names = [
        f"layers.{layer}.{part}"
        for layer in range(15)
        for part in (*parts, "input_layernorm", "post_attention_layernorm")
    ]
    weights = {
        f"model.{name}.weight": torch.ones([256] if "norm" in name else [256, 256])
        for name in (*names, "norm")
    }
    weights["model.embed_tokens.weight"] = torch.ones(LLAMA["vocab_size"], 256)
    save_file(weights, made("hf_model_safetensors/model.safetensors"))
    rows("roneneldan/TinyStories/train.jsonl", lambda: {"text": sentence(200)})


def torchtitan():
    rows("tests/assets/c4_test/data.json", lambda: {"text": sentence(DRAW.randint(50, 400))}, 2000)


def swift():
    hub_model(
        "Qwen/Qwen3-4B-Instruct-2507",
        LLAMA | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "vocab_size": 50400},
    )
    # Of a clone with no remote, swift does not ask its hub for the latest version.
    made("Qwen/Qwen3-4B-Instruct-2507/.git/HEAD").touch()
    for language in ("zh", "en"):
        rows(f"AI-ModelScope/alpaca-gpt4-data-{language}/train.jsonl", instruction, 500)
    rows("swift/self-cognition/train.jsonl", lambda: {"query": "Who?", "response": sentence(), "tag": "en"})


def sentence_transformers():
    for split in ("train", "validation", "test"):
        rows(
            f"sentence-transformers/stsb/{split}.jsonl",
            lambda: {"sentence1": sentence(), "sentence2": sentence(), "score": DRAW.random()},
            100,
        )
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "vocab.txt"):
        shutil.copy(
            from_hub("distilbert/distilbert-base-uncased", name), made(f"distilbert-base-uncased/{name}")
        )


def diffusers():
    images("huggan/flowers-102-categories/train", 64)


def mnist(folder="data"):
    generator = np.random.default_rng(0)
    for split, count in (("train", 60_000), ("t10k", 10_000)):
        pixels = struct.pack(">4I", 2051, count, 28, 28) + generator.bytes(count * 28 * 28)
        labels = struct.pack(">2I", 2049, count) + generator.integers(0, 10, count, np.uint8).tobytes()
        made(f"{folder}/MNIST/raw/{split}-images-idx3-ubyte").write_bytes(pixels)
        made(f"{folder}/MNIST/raw/{split}-labels-idx1-ubyte").write_bytes(labels)


def chargpt():
    """The script samples from this prompt."""
    made("input.txt").write_text("\n".join(f"O God, O God! {sentence()}" for _ in range(2000)))


def wikitext():
    for split in ("train", "valid", "test"):
        text(f"data/wikitext-2/{split}.txt", 5000)


def minimind():
    rows("../dataset/pretrain_t2t_mini.jsonl", lambda: {"text": sentence(DRAW.randint(10, 60))})


def imagenet():
    images("imagenet/train", 256)
    images("imagenet/val", 16)


def dit():
    from diffusers import AutoencoderKL

    imagenet()
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    encoder = AutoencoderKL(block_out_channels=[8] * 4, norm_num_groups=4, **blocks)
    encoder.save_pretrained("stabilityai/sd-vae-ft-ema")


def from_scratch():
    tiktoken_cache()
    text("the-verdict.txt", 400)


def llm_c():
    tiktoken_cache()
    drawn = (np.random.default_rng(0).zipf(1.3, 40_000) % 50000).astype(np.uint16)
    header = np.array([20240520, 1, len(drawn)] + [0] * 253, np.int32)
    made("dev/data/tinyshakespeare/tiny_shakespeare_val.bin").write_bytes(header.tobytes() + drawn.tobytes())


def large_imagenet():
    """Several batches of 1,024."""
    images("imagenet/train", 4096)
    images("imagenet/val", 16)


def captions():
    for split, count in (("train", 1024), ("val", 32)):
        images(split, count)
        lines = [f"{file}\t{sentence()}" for file in sorted(Path(split).rglob("*.jpg"))]
        made(f"{split}.csv").write_text("\n".join(["filepath\ttitle", *lines]))


def alpaca():
    hub_model("llama", LLAMA | {"architectures": ["LlamaForCausalLM"]})
    instructions("alpaca_data.json", 2000)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
