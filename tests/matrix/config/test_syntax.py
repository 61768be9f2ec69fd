"""Files as people save them, files that are broken, and the limits on both."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardgate_compat.protocol import BadInput
from shardgate_matrix.config import load_config
from shardgate_matrix.config.document import Remarks
from shardgate_matrix.config.syntax import MAX_BYTES, parse_document
from tests.matrix.support import EXAMPLES, errors_of, load, seeded

pytestmark = pytest.mark.usefixtures("empty_folder")

SAMPLES = {name: (EXAMPLES / name).read_text() for name in ("ds_config.json", "accelerate_fsdp2.yaml")}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings_change_nothing(name, encoding, newline):
    text = "# café\n" + SAMPLES[name]
    Path(name).write_bytes(text.replace("\n", newline).encode(encoding))
    assert load_config(Path(name)) == load(text, name=f"clean-{name}")


def test_hjson_means_what_json_does():
    text = """
        // no braces, no quotes
        gradient_clipping: 0.5  # a comment
        zero_optimization: {
            stage: 3, /* another */
            'reduce_bucket_size': 5e8,
            sub_group_size: 1e12
            stage3_prefetch_bucket_size: auto
        },
    """
    config = load(text)
    zero = config.deepspeed["zero_optimization"]
    assert config.is_hjson and config.deepspeed["gradient_clipping"] == 0.5
    assert json.dumps(list(zero.values())) == '[3, 500000000, 1000000000000, "auto"]'


@pytest.mark.parametrize("name", ["config", "config.yml", "CONFIG.YAML"])
def test_yaml_is_known_by_its_suffix_or_its_keys(name):
    assert load(SAMPLES["accelerate_fsdp2.yaml"], name=name).backend == "fsdp"


def test_an_accelerate_config_may_be_json():
    assert load({"distributed_type": "MULTI_GPU", "mixed_precision": "fp16"}).precision == "fp16"


def test_a_yaml_merge_is_followed_and_can_be_overruled():
    text = """
additional_args: &base {zero_stage: 1, gradient_clipping: 0.5}
distributed_type: DEEPSPEED
deepspeed_config:
  <<: *base
  zero_stage: 3
"""
    config = load(text, name="a.yaml").deepspeed
    assert (config["zero_optimization"]["stage"], config["gradient_clipping"]) == (3, 0.5)


def _bomb(level):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {level(n, f'*a{n - 1}')}\n" for n in range(1, 25))


BROKEN = {
    "repeat": (
        "a.json",
        '{"fp16": {\n"enabled": true,\n"enabled": false}}',
        ":3: fp16.enabled is also on line 2",
    ),
    "yaml repeat": (
        "a.yaml",
        "distributed_type: FSDP\ndistributed_type: 'NO'",
        ":2: distributed_type is also on",
    ),
    "cut short": (
        "a.json",
        '{\n"fp16": {"enabled": true},\n',
        ":2: is not valid JSON or Hjson: the file ends",
    ),
    "python": (
        "a.json",
        '{\n"fp16": {"enabled": True},\n"bf16": {}\n}',
        ":2: is not valid JSON or Hjson: a value",
    ),
    "extra brace": ("a.json", '{"fp16": {}}\n}', ":2: is not valid JSON or Hjson: there is text"),
    "open comment": ("a.json", '{"fp16": {} /* ', "never closed"),
    "huge": (
        "a.json",
        '{\n"gradient_clipping": 1e999}',
        ":2: is not valid JSON or Hjson: a number is too large",
    ),
    "empty": ("a.json", " // nothing\n", "is empty"),
    "yaml empty": ("a.yaml", "", "is empty"),
    "list": ("a.json", "[1]", "holds no keys"),
    "other file": ("a.json", '{"hidden_size": 64}', "Is it the right file?"),
    "binary": ("a.json", "PK\0\0", "is not a text file"),
    "large": ("a.json", " " * (MAX_BYTES + 1), "larger than the limit of 64 KiB"),
    "deep": ("a.json", '{"a":' * 40 + "1" + "}" * 40, "more than 32 levels"),
    "very deep": ("a.json", "[" * 50_000, "more than 32 levels"),
    "yaml deep": ("a.yaml", "a:\n" + "- " * 2000, "more than 32 levels"),
    "yaml loop": ("a.yaml", "a: &a [*a]", "more than 32 levels"),
    "alias bomb": ("a.yaml", _bomb(lambda n, a: f"[{a}, {a}, {a}]"), "more than 20,000 values"),
    "merge bomb": ("a.yaml", _bomb(lambda n, a: f"{{<<: [{a}, {a}], k{n}: 1}}"), "more than 20,000 values"),
    "tab": ("a.yaml", "a:\n\tb: 1", ":2: is not valid YAML"),
    "two documents": ("a.yaml", "a: 1\n---\nb: 2", ":2: is not valid YAML"),
    "code": ("a.yaml", "a: !!python/name:os.getcwd ''", ":1: is not valid YAML"),
    "bad date": ("a.yaml", "a: 1\nb: 2024-13-45", ":2: is not valid YAML"),
    "escape": ("a.yaml", 'a: 1\nb: "\\U99999999"', ":2: is not valid YAML"),
    "control": ("a.yaml", "a: 1\nb: \x1b", ":2: is not valid YAML"),
}


@pytest.mark.parametrize(("name", "text", "message"), BROKEN.values(), ids=BROKEN)
def test_a_broken_file_is_refused_with_its_cause(name, text, message):
    first = errors_of(text, name=name)[0]
    assert first.startswith(name) and message in first


@pytest.mark.parametrize(("name", "why"), [("absent.json", "no such file"), (".", "is a directory")])
def test_a_file_that_cannot_be_read(name, why):
    with pytest.raises(BadInput, match=why):
        load_config(Path(name))


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=8,
)


@seeded
@given(st.dictionaries(st.text(max_size=5), _VALUES, min_size=1, max_size=4))
def test_json_reads_as_json_does_and_each_key_is_on_its_line(data):
    text = json.dumps(data, indent=1)
    document = parse_document(text, Path("a.json"), Remarks())
    assert document.data == data
    for key, place in document.places.items():
        assert text.split("\n")[place.line - 1].lstrip().startswith(json.dumps(key[-1]) + ":")


@seeded
@given(
    st.sampled_from(sorted(SAMPLES)),
    st.integers(0, 600),
    st.integers(0, 9),
    st.text("{}[]:,'\"\\/*&!<#- \na1.", max_size=4),
)
def test_a_damaged_file_is_read_or_refused_by_name(name, at, cut, inserted):
    text = SAMPLES[name]
    at %= len(text)
    try:
        assert load(text[:at] + inserted + text[at + cut :], name=name).backend
    except BadInput as error:
        assert str(error).startswith(name)
