import json
from dataclasses import replace

import pyarrow
import pyarrow.parquet
import pytest
import torch
from transformers.utils import get_json_schema

from fp4rl.chat import Tokenizer
from fp4rl.errors import UsageError
from fp4rl.models import find_model
from fp4rl.sampler import Sampling, group_requests
from fp4rl.tasks import DataSet, PromptSettings
from fp4rl.tasks.data.transcript_tokens import TranscriptEncoder, before_last_turn
from fp4rl.tasks.data.transcripts import load_supervised
from fp4rl.train import TrainConfig, Trainer, WarmStart, WarmStartConfig
from tests.support.chat import chatml_tokenizer
from tests.support.commands import status, write_rows
from tests.support.tools import add

TAGGED = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{% if turn.role == 'assistant' %}"
    "{% generation %}{{ turn.content | trim }}{% for call in turn.tool_calls %}"
    "<tool_call> {{ call.function | tojson }} </tool_call>{% endfor %}<|im_end|>{% endgeneration %}"
    "{% else %}{{ turn.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def with_tool(name, **arguments):
    properties = {key: {"type": "integer"} for key in arguments}
    schema = {"name": name, "description": "", "parameters": {"type": "object", "properties": properties}}
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "3"}]
    messages = [*chat(f"Use {name}."), *turns, *chat("", "It is 3.", "Sure?", "Yes. ")[1:]]
    return {"messages": messages, "tools": [{"type": "function", "function": schema}]}


ROWS = [
    with_tool("add", a=1, b=2),
    with_tool("negate", x=-3),
    {"messages": chat("Hi", "Hello", "Bye", "Bye")},
]


def as_openai(row):
    def turn(message):
        calls = [
            call
            | {
                "id": "1",
                "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])},
            }
            for call in message.get("tool_calls", ())
        ]
        return message | {"content": message["content"] or None, "tool_calls": calls or None}

    return {"messages": list(map(turn, row["messages"])), "tools": json.dumps(row.get("tools"))}


def as_sharegpt(row):
    def turn(message):
        if "tool_calls" in message:
            return {"from": "function_call", "value": json.dumps(message["tool_calls"][0]["function"])}
        role = {"user": "human", "assistant": "gpt", "tool": "observation"}[message["role"]]
        return {"from": role, "value": message["content"]}

    tools = [tool["function"] for tool in row.get("tools", ())]
    return {"conversations": list(map(turn, row["messages"])), "tools": json.dumps(tools)}


def as_trl(row):
    return {"prompt": row["messages"][:1], "completion": row["messages"][1:], "tools": row.get("tools")}


def as_text(row):
    return {"messages": json.dumps(row["messages"]), "tools": [json.dumps(t) for t in row.get("tools", ())]}


def as_pandas(row):
    return {"messages": str(row["messages"]), "tools": str(row.get("tools", ""))}


def loaded(tmp_path, rows, **settings):
    return load_supervised(str(write_rows(tmp_path / "rows.jsonl", rows)), PromptSettings(**settings), print)


def encoded(tokenizer, transcripts, **settings):
    encoder = TranscriptEncoder(tokenizer, PromptSettings(**settings), 4096, range(4096))
    return [example for _, example in encoder.usable(transcripts, "rows")]


def warm_start(tmp_path, rows, notify=print, **settings):
    data = str(write_rows(tmp_path / "rows.jsonl", rows))
    small = {"layers": 1, "width": 64, "recipe": "bf16", "device": "cpu", "steps": 1, "batch_size": 3}
    return WarmStart(WarmStartConfig(data=data, out=str(tmp_path / "out"), **small | settings), notify)


def assert_masked_as_by_transformers(tokenizer, template, rows, examples):
    for row, example in zip(rows, examples, strict=True):
        theirs = tokenizer.inner.apply_chat_template(
            row["messages"],
            row.get("tools"),
            chat_template=template,
            return_dict=True,
            return_assistant_tokens_mask=True,
        )
        # A dialogue ends before the template's last line break.
        assert [*example.prompt_ids, *example.token_ids] == theirs["input_ids"][:-1]
        assert [0] * len(example.prompt_ids) + example.loss_mask.tolist() == theirs["assistant_masks"][:-1]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("layout", [dict, as_openai, as_sharegpt, as_trl, as_text, as_pandas])
def test_every_layout_gives_the_same_conversations(tmp_path, layout, suffix):
    path, rows = tmp_path / f"rows.{suffix}", list(map(layout, ROWS))
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        write_rows(path, rows)
    found = [(t.messages, t.tools) for t in load_supervised(str(path), PromptSettings(), print)]
    if layout is as_openai:
        for messages, _ in found[:2]:
            assert messages[1]["tool_calls"][0].pop("id") == "1"
    assert found == [(row["messages"], row.get("tools", [])) for row in ROWS]


def test_the_mask_is_that_of_transformers(tmp_path):
    tokenizer = chatml_tokenizer()
    tokenizer.inner.chat_template = TAGGED
    assert_masked_as_by_transformers(tokenizer, TAGGED, ROWS, encoded(tokenizer, loaded(tmp_path, ROWS)))


@pytest.mark.hub
def test_smollm2s_template_which_knows_no_tools(tmp_path):
    tokenizer = Tokenizer.load(find_model("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False))
    with_calls, _, plain = encoded(tokenizer, loaded(tmp_path, ROWS))
    body = "+ message['content'] + '<|im_end|>' + '\n'}}"
    tagged = tokenizer.inner.chat_template.replace(
        body,
        "}}{% if message.role == 'assistant' %}{% generation %}{{ message.content }}<|im_end|>{% endgeneration %}"
        "{% else %}{{ message.content }}<|im_end|>{% endif %}{{ '\n' }}",
    )
    assert_masked_as_by_transformers(tokenizer, tagged, ROWS[2:], [plain])
    parts = [with_calls.token_ids[with_calls.loss_mask == kept] for kept in (True, False)]
    prompt, learned, inserted = tokenizer.decode([with_calls.prompt_ids, *parts], special_tokens=True)
    call = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>'
    assert learned == f"{call}<|im_end|>It is 3.<|im_end|>Yes. <|im_end|>"
    assert '"name": "add"' in prompt and "user\n<tool_response>3</tool_response><|im_end|>" in inserted


def test_reasoning_that_the_prompt_opens_is_not_opened_again(tmp_path):
    tokenizer, rows = chatml_tokenizer(), [{"messages": chat("Hi", "<think>\nHm.</think>Hello")}]
    (example,) = encoded(tokenizer, loaded(tmp_path, rows), template_options=("thinking=true",))
    prompt, learned = tokenizer.decode([example.prompt_ids, example.token_ids], special_tokens=True)
    assert prompt.endswith("assistant\n<think>\n") and learned == "Hm.</think>Hello<|im_end|>"


def test_the_loss_is_the_mean_over_the_assistants_tokens(tmp_path):
    start = warm_start(tmp_path, ROWS, micro_batch_tokens=64)
    scores = start.policy.learner.run(
        [replace(example, loss_mask=None) for example in start.examples]
    ).logprobs
    own = torch.cat([row[: len(e)][e.loss_mask] for row, e in zip(scores, start.examples, strict=True)])
    assert "⟦Hello<|end|>⟧\\nBye\\n⟦Bye<|end|>⟧" in warm_start(tmp_path, ROWS[::-1]).describe()[-1]
    assert next(start.run())["loss"] == pytest.approx(-float(own.mean()), rel=1e-6)


def test_a_model_learns_to_say_every_turn(tmp_path):
    rows = [
        {"messages": chat("Hi", "Hello", "Count", str(n)), "answer": n, "system": f"Say {n}"} for n in (1, 2)
    ]
    start = warm_start(
        tmp_path, rows, steps=200, lr=1e-2, target_accuracy=0.9, check_every=40, last_number=True
    )
    assert list(start.run())[-1]["accuracy"] >= 0.9
    prompts = [start.examples[0].prompt_ids, *map(before_last_turn, start.examples)]
    said = start.policy.sampler.generate(
        group_requests(prompts, 1, 0, 0), Sampling(8, start.tokenizer.stop_ids, 0)
    )
    assert start.tokenizer.decode([response.token_ids for response in said]) == ["Hello", "1", "2"]
    assert len((tmp_path / "out" / "problems.jsonl").read_text().splitlines()) == 2


def test_a_training_dialogue_has_the_very_tokens_that_were_taught(tmp_path):
    row = with_tool("add", a=1, b=2)
    row = {"messages": row["messages"][:4], "tools": [get_json_schema(add)]}
    start = warm_start(tmp_path, [row], steps=60, batch_size=1, lr=1e-2, system_prompt="Be brief.")
    list(start.run())
    data = write_rows(tmp_path / "asked.jsonl", [{"question": "Use add.", "answer": 3}])
    settings = {"steps": 1, "prompts_per_step": 1, "group_size": 2, "temperature": 0.05, "max_new_tokens": 40}
    settings |= {"tools": add, "reward_process": False, "last_number": True, "system_prompt": "Be brief."}
    settings |= {"recipe": "bf16", "device": "cpu", "save_rollouts": True}
    trainer = Trainer(TrainConfig(model=start.out, data=data, out=tmp_path / "run", **settings))
    trainer.train()
    played, (taught,) = next(trainer.folder.rows("rollouts.jsonl")), start.examples
    assert tuple(played["prompt_ids"]) == taught.prompt_ids and played["reward"] == 1
    assert (played["token_ids"], played["loss_mask"]) == (
        taught.token_ids.tolist(),
        taught.loss_mask.tolist(),
    )


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("1 + 1?", "#### 2")},
        {"messages": chat("1 + 2?", "3", "1 + 1?"), "answer": 2},
        {"prompt": chat("1 + 2?", "3", "1 + 1?"), "answer": 2},
        {"question": "1 + 1?", "answer": 2, "messages": chat("Hi", "Hello", "1 + 1?", "2")},
    ],
)
def test_labelled_questions_are_still_problems(tmp_path, row):
    data = loaded(tmp_path, [row])
    assert isinstance(data, DataSet) and data.problems[0].label == "2"


def test_a_prompts_settings_apply_as_in_training(tmp_path):
    row = {"chat": chat("Hi", "Hello", "Bye"), "system": "Be brief."}
    (transcript,) = loaded(tmp_path, [row], prompt_column="chat", instruction="Please.")
    assert [turn["content"] for turn in transcript.messages] == ["Be brief.", "Hi\n\nPlease.", "Hello", "Bye"]


def test_rows_that_cannot_be_learned_are_counted(tmp_path):
    turns, notices = chat("Hi", "Hello"), []
    faulty = [turns[:1], turns[::-1], [*turns, turns[1]], chat("Hi", "a<|end|>b"), chat("Hi", "1" * 20)]
    rows = [{"messages": messages} for messages in (*faulty, chat("1" * 4100, "a"), turns, turns, turns)]
    start = warm_start(tmp_path, rows, notices.append, max_solution_tokens=20, max_problems=2)
    reasons = ("no turn", "start with", "in a row", "end-of-turn", "1 to 20 tokens", "4,096 positions")
    for row, (notice, reason) in enumerate(zip(notices, reasons, strict=True), 1):
        assert notice.startswith("Skipped 1 of 9") and reason in notice and notice.endswith(f"row {row}.")
    assert len(start.examples) == 2
    with pytest.raises(UsageError, match=r"no conversation is left\. Skipped 1 of 1"):
        warm_start(tmp_path, rows[:1])


@pytest.mark.parametrize(
    ("turn", "words"),
    [
        ("Hello", "must have a role"),
        ({"role": "narrator", "content": "a"}, "role 'narrator'"),
        ({"role": "assistant", "content": 5}, "must be text"),
        ({"role": "assistant", "content": "a", "weight": 0.5}, "weight 0.5"),
        ({"role": "assistant", "content": "a", "train": "no"}, "train 'no'"),
        ({"role": "user", "content": "a", "train": True}, "has train set"),
        ({"role": "assistant", "text": "a"}, "has 'text' but no 'content'"),
        ({"role": "assistant", "content": "a", "thinking": ["b"]}, "thinking is"),
        ({"role": "assistant", "content": "a", "thinking": "b", "reasoning": "c"}, "reasoning and thinking"),
        ({"role": "user", "content": [{"type": "image"}]}, "only text"),
        ({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{a"}}]}, "as JSON"),
        ({"role": "assistant", "tool_calls": [{"name": "f", "arguments": [1]}]}, "must be an object"),
        ({"role": "assistant", "tool_calls": [{"arguments": {}}]}, "with a name"),
    ],
)
def test_a_faulty_turn_is_refused_with_its_row(tmp_path, turn, words):
    with pytest.raises(UsageError, match=f"row 2: .*{words}"):
        loaded(tmp_path, [ROWS[0], {"messages": [*chat("Hi"), turn]}])


def test_the_command_writes_a_model_and_needs_labels_for_a_target(tmp_path, capsys):
    command = ["warmstart", "--data", write_rows(tmp_path / "rows.jsonl", ROWS), "--out", tmp_path / "out"]
    command += ["--layers", 1, "--width", 64, "--steps", 1, "--batch-size", 2, "--device", "cpu"]
    assert status(*command, "--target-accuracy", 0.5) == 2 and "labels" in capsys.readouterr().err
    assert status(*command) == 0 and "3 conversations" in capsys.readouterr().out
    assert [path.name for path in (tmp_path / "out").glob("*.jsonl")] == ["warmstart.jsonl"]
