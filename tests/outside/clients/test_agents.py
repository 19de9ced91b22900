"""Tool loops and structured output, written as each client's users write them."""

import asyncio
import json

import agents
import litellm
import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydantic")

CALL = '<tool_call>{"name": "price", "arguments": {"item": "fig"}}</tool_call>'
QUESTION = "What does a fig cost?"
RESULT = "<tool_response>3 coins</tool_response>"
PARAMETERS = {"type": "object", "properties": {"item": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "price", "parameters": PARAMETERS}}]


def price(item: str) -> str:
    """Looks up a price."""
    return {"fig": "3 coins"}[item]


class Fruit(pydantic.BaseModel):
    name: str
    coins: int


@pytest.mark.parametrize(("stream", "as_dict"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_litellms_tool_loop_with_a_model_that_thinks(served, dictate, provider, stream, as_dict):
    prompts = dictate(f"<think>look it up</think>{CALL}", "<think>found</think>It costs 3.")
    messages = [{"role": "user", "content": QUESTION}]

    def ask():
        answer = litellm.completion(
            f"{provider}/tiny", messages, api_base=served.url, api_key="none", tools=TOOLS, stream=stream
        )
        if stream:
            answer = litellm.stream_chunk_builder(list(answer))
        return answer.choices[0].message

    message = ask()
    messages.append(message.model_dump() if as_dict else message)
    for call in message.tool_calls:
        result = price(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "name": "price", "content": result})
    assert ask().content.endswith("It costs 3.")
    assert "<think>look it up</think>" in prompts[1] and CALL in prompts[1] and RESULT in prompts[1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tool_choice", [None, "required", "price"])
def test_the_agents_sdk_runs_a_tool(served, dictate, tool_choice, stream):
    prompts = dictate(' {"item": "fig"}}</tool_call>' if tool_choice else CALL, "It costs 3.")

    async def run():
        async with openai.AsyncOpenAI(base_url=served.url, api_key="none") as client:
            agent = agents.Agent(
                name="Grocer",
                instructions="Be brief.",
                model=agents.OpenAIChatCompletionsModel("tiny", client),
                model_settings=agents.ModelSettings(tool_choice=tool_choice, parallel_tool_calls=False),
                tools=[agents.function_tool(price)],
            )
            config = agents.RunConfig(tracing_disabled=True)
            if not stream:
                return await agents.Runner.run(agent, QUESTION, run_config=config)
            result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
            async for _ in result.stream_events():
                pass
            return result

    assert asyncio.run(run()).final_output == "It costs 3."
    assert CALL in prompts[1] and RESULT in prompts[1]


@pytest.mark.parametrize("strict", [None, True])
def test_langchains_structured_output_by_function_calling(served, dictate, strict):
    prompts = dictate(*[' {"name": "fig", "coins": 3}}</tool_call>'] * 2)
    model = ChatOpenAI(model="tiny", base_url=served.url, api_key="none")
    structured = model.with_structured_output(Fruit, method="function_calling", strict=strict)
    assert structured.invoke(QUESTION) == list(structured.stream(QUESTION))[-1] == Fruit(name="fig", coins=3)
    assert prompts[0].endswith('<tool_call>{"name": "Fruit", "arguments":')


def test_langchains_tool_loop(served, dictate):
    prompts = dictate(CALL, "It costs 3.")
    priced = tool(price)
    model = ChatOpenAI(model="tiny", base_url=served.url, api_key="none").bind_tools([priced])
    messages = [HumanMessage(QUESTION)]
    messages.append(model.invoke(messages))
    messages += map(priced.invoke, messages[-1].tool_calls)
    assert model.invoke(messages).content == "It costs 3." and RESULT in prompts[1]


def test_openais_client_sends_back_a_call_that_it_has_parsed(served, dictate):
    prompts = dictate(
        '<tool_call>{"name": "Fruit", "arguments": {"name": "fig", "coins": 3}}</tool_call>', "Noted."
    )
    messages = [{"role": "user", "content": QUESTION}]
    with openai.OpenAI(base_url=served.url, api_key="none") as client:
        fields = {"model": "tiny", "messages": messages, "tools": [openai.pydantic_function_tool(Fruit)]}
        message = client.chat.completions.parse(**fields).choices[0].message
        (call,) = message.tool_calls
        assert call.function.parsed_arguments == Fruit(name="fig", coins=3)
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "3 coins"}]
        assert client.chat.completions.parse(**fields).choices[0].message.content == "Noted."
    assert RESULT in prompts[1]
