"""Names of hub models, and which of a repository's GGUF files they mean."""

import pytest

from opwright.errors import ModelError
from opwright.models.formats.gguf_choice import choose_gguf, choose_projector
from opwright.models.formats.hub_names import parse_hub_name


@pytest.mark.parametrize(
    ("text", "revision", "selector"),
    [
        ("a/b.1", None, None),
        ("a/b.1:Q4_K_M", None, "Q4_K_M"),
        ("a/b.1:latest", None, None),
        ("a/b.1@v1.0", "v1.0", None),
        ("a/b.1@refs/pr/3:x/y 1%20.gguf", "refs/pr/3", "x/y 1%20.gguf"),
        ("a/b.1:Q8_0@main", "main", "Q8_0"),
        ("a/b.1:x@2.gguf", None, "x@2.gguf"),
        ("hf.co/a/b.1", None, None),
        ("hf.co/a/b.1:UD-Q4_K_XL", None, "UD-Q4_K_XL"),
        ("https://huggingface.co/a/b.1/", None, None),
        ("https://huggingface.co/a/b.1?library=transformers#use", None, None),
        ("https://huggingface.co/a/b.1/tree/main", "main", None),
        ("https://huggingface.co/a/b.1/tree/main/Q8_0/", "main", "Q8_0"),
        ("https://huggingface.co/a/b.1/blob/refs%2Fpr%2F3/x%2By.gguf", "refs/pr/3", "x+y.gguf"),
        ("HTTPS://www.HuggingFace.co/a/b.1/resolve/refs/pr/3/x/y.gguf?download=true", "refs/pr/3", "x/y.gguf"),
        ("hf://a/b.1", None, None),
        ("hf://a/b.1@v1/x/y.gguf", "v1", "x/y.gguf"),
    ],
)
def test_the_forms_of_a_name(text, revision, selector):
    assert parse_hub_name(text) == ("a/b.1", revision, selector)


@pytest.mark.parametrize("text", ["b", "a/b.gguf", "a/b/c.gguf", "./a/b", "a/b:", "a/b@", "https://example.org/a/b"])
def test_what_is_no_hub_name(text):
    assert parse_hub_name(text) is None


@pytest.mark.parametrize("text", ["a/b@../c", "a/b:/c.gguf", "a/b:C:c.gguf", "hf.co/a/b/blob/main/%2E%2E/c.gguf"])
def test_a_name_cannot_leave_the_cache(text):
    with pytest.raises(ModelError, match="must name"):
        parse_hub_name(text)


FILES = [
    *("m-BF16.gguf", "m.fp16.gguf", "m_q4_0.gguf", "m-Q4_0_4_4.gguf", "m-IQ2_S.gguf", "m.i1-IQ3_M-imatrix.gguf"),
    *("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf", "m-Q6_K.gguf", "m-Q6_K_L.gguf"),
    *("m-q5_0.gguf", "m-q5_0-00001-of-00002.gguf", "m-q5_0-00002-of-00002.gguf"),
    *("Q8_0/m-00002-of-00002.gguf", "Q8_0/m-00001-of-00002.gguf", "1b-Q3_K_S.gguf", "3b-Q3_K_S.gguf"),
    *("mmproj-F32.gguf", "m.mmproj-Q8_0.gguf", "mtp-m-Q8_0.gguf", "imatrix.gguf", "README.md"),
]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        (None, "m-Q4_K_M.gguf"),
        ("q4_k_m", "m-Q4_K_M.gguf"),
        ("ud-q4_k_m", "m-UD-Q4_K_M.gguf"),
        ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("F16", "m.fp16.gguf"),
        ("Q4_0", "m_q4_0.gguf"),
        ("Q6_K", "m-Q6_K.gguf"),
        ("IQ3_M", "m.i1-IQ3_M-imatrix.gguf"),
        ("Q5_0", "m-q5_0.gguf"),
        ("Q8_0", "Q8_0/m-00001-of-00002.gguf"),
        ("3b-Q3_K_S", "3b-Q3_K_S.gguf"),
    ],
)
def test_a_tag_picks_its_file(tag, file):
    assert choose_gguf(FILES, tag, "a/b") == file


def test_a_tag_that_picks_no_file_gets_choices_that_do():
    with pytest.raises(ModelError, match=r"several Q3_K_S models.*: 1b-Q3_K_S.gguf, 3b-Q3_K_S.gguf$"):
        choose_gguf(FILES, "Q3_K_S", "a/b")
    for tag in ("F32", "Q2_S", "Q4_K", "(", "mmproj"):
        with pytest.raises(ModelError, match="a/b has no") as refusal:
            choose_gguf(FILES, tag, "a/b")
    choices = str(refusal.value).rpartition(": ")[2].split(", ")
    assert len({choice if choice in FILES else choose_gguf(FILES, choice, "a/b") for choice in choices}) == 16


def test_the_projector_is_the_models_own():
    files = ["mmproj-big-F16.gguf", "mmproj-small-Q8_0.gguf", "mmproj-small-f16.gguf", "small-Q8_0.gguf"]
    assert choose_projector(files, "small-Q8_0.gguf") == "mmproj-small-f16.gguf"
