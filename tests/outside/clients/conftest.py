"""A server with the default settings, and a way to dictate what its model writes."""

import os
from types import SimpleNamespace

import numpy as np
import pytest

# The clients read these when they are imported.
os.environ |= {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    # In its other mode, LiteLLM reads any .env file that it finds.
    "LITELLM_MODE": "PRODUCTION",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
    "OPENAI_API_KEY": "unused",
}

THINKING = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>{% endif %}"
    "{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    from fp4rl.models import save_model
    from fp4rl.serving.listening import listen, url_of
    from fp4rl.serving.server import Server
    from fp4rl.serving.service import Service
    from fp4rl.serving.settings import ServerSettings
    from tests.support.chat import chatml_tokenizer
    from tests.support.models import random_decoder

    folder = tmp_path_factory.mktemp("served")
    tokenizer = chatml_tokenizer()
    tokenizer.inner.chat_template = THINKING
    save_model(
        random_decoder("nvfp4-hopper", num_hidden_layers=1, max_position_embeddings=4096), tokenizer, folder
    )
    settings = ServerSettings(model=str(folder), name="tiny", device="cpu")
    model, tokenizer = settings.load()
    service = Service(model, tokenizer, settings)
    with listen("127.0.0.1", 0) as listener, Server(service, listener).in_background():
        url = f"{url_of(listener)}/v1"
        yield SimpleNamespace(url=url, folder=folder, model=model, tokenizer=tokenizer, worker=service.worker)


@pytest.fixture
def dictate(served, monkeypatch):
    """Takes the text of each reply in turn, and returns a list that fills with the prompts."""
    from fp4rl.sampler.burst import Decoded

    def dictate(*replies):
        prompts = []
        submit = served.worker.submit

        def noted(job):
            prompts.append(served.tokenizer.decode([job.requests[0].prompt_ids], True)[0])
            submit(job)

        def run(burst):
            (ids,) = served.tokenizer.encode([replies[len(prompts) - 1] + "<|im_end|>"])
            tokens = np.array(ids)[burst.positions[:1] - burst.prefix_lengths]
            return Decoded(
                burst.room.clip(max=1), tokens, {"logprobs": np.zeros(tokens.shape, np.float32)}, tokens * 0
            )

        monkeypatch.setattr(served.worker, "submit", noted)
        monkeypatch.setattr(served.worker.sampler.runner, "run", run)
        monkeypatch.setattr("fp4rl.sampler.prefill.Prefiller.run", lambda *_: None)
        return prompts

    return dictate
