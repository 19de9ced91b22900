"""GGUF exports in a real llama-server, against our own tokenizer and learner."""

import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing

from fp4rl.chat import Tokenizer
from fp4rl.export.gguf_file import check_gguf, write_gguf
from fp4rl.export.gguf_layout import ARCHITECTURES
from fp4rl.export.gguf_vocabulary import SPLITTINGS, read_vocabulary
from fp4rl.learner import Learner
from fp4rl.models import find_model
from fp4rl.response import Response
from tests.outside.llama_cpp.server import UNFILTERED, serving
from tests.support.commands import results, write_rows
from tests.support.gguf_models import CHATML, TEXTS, splitting_tokenizer, wide_decoder
from tests.support.models import YARN

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "What is 12 + 30?"}]
W4A16 = "nvfp4-w4a16"
# Rounding alone, of their 8-bit activations and our BF16 ones, gives up to 0.03. Each fault below gives over 0.1.
NEAR = 0.05
# Settings under which each multiplier shows.
LOUD_GRANITE = {
    "residual_multiplier": 1.5,
    "attention_multiplier": 0.3,
    "logits_scaling": 0.8,
    "rms_norm_eps": 0.05,
}
LOUD_GRANITE |= {"attention_bias": True, "tie_word_embeddings": True}


def gap_from_the_learner(folder, model):
    tokenizer, generator = splitting_tokenizer(SPLITTINGS["qwen2"], 272), np.random.default_rng(0)
    write_gguf(folder, model, tokenizer)
    # Whole characters that do not stop a response, so that every token gets its log-prob.
    letters = [ids[0] for ids in tokenizer.encode([chr(code) for code in range(33, 127)])]
    banned = [[token, False] for token in range(272) if token not in letters]
    responses = []
    with serving(folder) as post:
        for seed in range(4):
            prompt = generator.choice(letters, 200).tolist()
            reply = post(
                "completion", prompt=prompt, n_predict=16, seed=seed, logit_bias=banned, **UNFILTERED
            )
            logprobs = np.array([entry["logprob"] for entry in reply["completion_probabilities"]], np.float32)
            responses.append(Response(tuple(prompt), np.array(reply["tokens"]), logprobs))
    theirs = np.stack([response.sampler_logprobs for response in responses])
    return np.abs(Learner(model).run(responses).logprobs.numpy() - theirs).mean()


@pytest.mark.parametrize(
    ("architecture", "recipe", "changes"),
    [
        *((name, W4A16, {}) for name in ("llama", "llama3-tied", "mistral", "qwen2", "granite")),
        ("phi3", W4A16, {"sliding_window": None}),
        *((name, W4A16, {}) for name in ("granite-moe", "qwen3", "qwen3-yarn", "qwen3-moe")),
        ("granite", W4A16, LOUD_GRANITE),
        ("qwen2", W4A16, {"rope_scaling": YARN}),
        ("qwen3-moe", W4A16, {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
        ("llama", W4A16, {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}),
        ("qwen3", {"base": W4A16, "weight": {"format": "nvfp4", "scales": "fp8_exact"}}, {}),
        ("qwen3-moe", {"base": W4A16, "bf16_first": 1, "overrides": {"down_proj": "bf16"}}, {}),
        ("granite-moe", {"base": W4A16, "bf16_last": 1}, {}),
        ("qwen3", "bf16", {}),
    ],
)
def test_log_probs_are_near_the_w4a16_learners(tmp_path, architecture, recipe, changes):
    model = wide_decoder(recipe, architecture, **changes)
    assert check_gguf(model, splitting_tokenizer(SPLITTINGS["qwen2"], 272)) == []
    assert gap_from_the_learner(tmp_path, model) < NEAR


@pytest.mark.parametrize(
    ("architecture", "changes"), [("qwen3-moe", {"norm_topk_prob": False}), ("llama", {"mlp_bias": True})]
)
def test_what_export_refuses_is_computed_wrongly(tmp_path, architecture, changes):
    assert gap_from_the_learner(tmp_path, wide_decoder(W4A16, architecture, **changes)) > 2 * NEAR


def test_a_model_with_a_window_is_served_only_as_far_as_that_reaches(tmp_path):
    assert gap_from_the_learner(tmp_path, wide_decoder(W4A16, "phi3", sliding_window=230)) < NEAR
    with serving(tmp_path) as post, pytest.raises(AssertionError, match="exceeds the available context"):
        post("completion", prompt=[40] * 231, n_predict=1)


def test_llama_cpps_own_qwen2_drops_outer_scales(tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "qwen2", "qwen2")
    assert not gap_from_the_learner(tmp_path, wide_decoder(W4A16, "qwen2")) < 2 * NEAR


def assert_same_ids(post, tokenizer, texts):
    theirs = [tuple(post("tokenize", content=text)["tokens"]) for text in texts]
    assert theirs == tokenizer.encode(texts)
    assert [post("detokenize", tokens=ids)["content"] for ids in theirs] == texts
    chat = post("tokenize", content=post("apply-template", messages=CHAT)["prompt"], add_special=True)
    assert [tuple(chat["tokens"])] == tokenizer.encode_prompts([CHAT])


@pytest.mark.parametrize("name", SPLITTINGS)
def test_each_splitting_rule_gives_our_ids(tmp_path, name):
    tokenizer, generator = splitting_tokenizer(SPLITTINGS[name]), np.random.default_rng(0)
    pieces = [text[start : start + 4] for text in TEXTS[:-1] for start in range(len(text))]
    texts = TEXTS + ["".join(generator.choice(pieces, 8)) for _ in range(100)]
    write_gguf(tmp_path, wide_decoder(W4A16, "qwen3", vocab_size=1008), tokenizer)
    with serving(tmp_path) as post:
        if any("not ASCII" in warning for warning in read_vocabulary(tokenizer, 1008).warnings):
            assert [tuple(post("tokenize", content=TEXTS[2])["tokens"])] != tokenizer.encode([TEXTS[2]])
            texts = list(filter(str.isascii, texts))
        assert_same_ids(post, tokenizer, texts)


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_a_chat_has_a_bos_only_if_its_template_writes_one(tmp_path, opening):
    tokenizer = splitting_tokenizer(
        SPLITTINGS["llama-bpe"], 272, bos_token="<|begin|>", chat_template=opening + CHATML
    )
    adding_bos = TemplateProcessing("<|begin|> $A", special_tokens=[("<|begin|>", 0)])
    tokenizer.inner.backend_tokenizer.post_processor = adding_bos
    write_gguf(tmp_path, wide_decoder(W4A16, "llama"), tokenizer)
    with serving(tmp_path) as post:
        assert_same_ids(post, tokenizer, TEXTS)
        assert (post("tokenize", content="a", add_special=True)["tokens"][0] == 0) == bool(opening)
        for stop in tokenizer.stop_ids:
            assert post("completion", prompt="a", n_predict=4, logit_bias=[[stop, 100]])["stop_type"] == "eos"


def test_a_real_model_answers_and_its_log_probs_go_to_diagnose(tmp_path):
    out, tokenizer = tmp_path / "out", Tokenizer.load(find_model(SMOLLM2))
    few = (
        "--data",
        "arithmetic",
        "--prompts",
        2,
        "--max-new-tokens",
        4,
        "--device",
        "cpu",
        "--prepare",
        "none",
    )
    record = results(tmp_path, "export", SMOLLM2, "--recipe", W4A16, "--format", "gguf", "--out", out, *few)
    assert record["gap_max_abs"] == 0
    questions = (
        "Tell me about the sea.",
        "Write a short story.",
        "How do magnets work?",
        "Say hello in Chinese.",
    )
    prompts = tokenizer.render([[{"role": "user", "content": question}] for question in questions], {})
    with serving(out) as post:
        assert_same_ids(post, tokenizer, TEXTS)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        (choice,) = post("v1/chat/completions", messages=question, temperature=0, max_tokens=60)["choices"]
        assert "Paris" in choice["message"]["content"]
        replies = [
            post("completion", prompt=prompt, n_predict=96, seed=0, **UNFILTERED) for prompt in prompts
        ]
    command = (
        "diagnose",
        write_rows(tmp_path / "replies.jsonl", replies),
        "--model",
        SMOLLM2,
        "--device",
        "cpu",
    )
    near = results(tmp_path, *command, "--recipe", W4A16, "--precision", "w4a8")
    far = results(tmp_path, *command, "--recipe", "nvfp4")
    assert near["tokens"] > 200 and not near["findings"]
    assert near["gap_mean_abs"] < 0.1 < 0.2 < far["gap_mean_abs"]
