"""A sample of survey.py: one model type for each way in which models use attention."""

import pytest

pytest.importorskip("transformers")

import survey  # noqa: E402
from cubinet.transformers import _attention  # noqa: E402

SERVED = [
    "llama",
    "mistral",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "deepseek_v3",
    "bert",
    "bart",
    "vit",
    "qwen2_moe",
    "modernbert",
    "pixtral",
    "layoutlm",
    "lasr_encoder",
    "deepseek_v32",
    "glm_moe_dsa",
    "deepseek_v4",
    "minimax_m3_vl_text",
]
REFUSED = {
    "codegen": "computes with the attention mask",
    "gpt_neox_japanese": "computes with the attention mask",
    "gptj": "has its own attention",
    "t5": "position_bias",
}


@pytest.mark.parametrize("kind", SERVED)
def test_a_served_model_matches_eager(kind):
    verdict, words = survey.classify(kind)
    assert verdict == survey.MATCHES, words


@pytest.mark.parametrize("kind", REFUSED)
def test_another_is_refused_with_the_cause(kind):
    verdict, words = survey.classify(kind)
    assert verdict == survey.REFUSED and REFUSED[kind] in words, words


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({"window": 0}, survey.WRONG),
        ({"first_keys": None}, survey.WRONG),
        ({"colour": 1}, survey.CRASHED),
    ],
)
def test_the_survey_notices_a_broken_back_end(monkeypatch, change, verdict):
    attend = _attention.attention
    monkeypatch.setattr(
        _attention,
        "attention",
        lambda *args, **options: attend(*args, **options | change),
    )
    assert survey.classify("mistral")[0] == verdict
