"""python -m tests.outside.llama_cpp.accuracy EXPORT DATA MAX_NEW_TOKENS: greedy accuracy through the chat endpoint."""

import sys
from pathlib import Path

from fp4rl.tasks import judge, load_problems
from tests.outside.llama_cpp.server import serving


def is_right(post, problem, most):
    reply = post("v1/chat/completions", messages=problem.messages, temperature=0, max_tokens=most)
    text = reply["choices"][0]["message"]["content"]
    return judge(text, problem.label, unmarked=problem.answer_is_last_number).verdict == "correct"


if __name__ == "__main__":
    export, data, most = sys.argv[1:]
    with serving(Path(export)) as post:
        verdicts = [is_right(post, problem, int(most)) for problem in load_problems(data)]
    print(f"{sum(verdicts)} of {len(verdicts)}: {sum(verdicts) / len(verdicts):.3f}")
