import shutil

import pyarrow
import pyarrow.parquet
import pytest

from fp4rl.tasks.data.arithmetic import arithmetic_problems


@pytest.fixture(scope="session")
def model(tiny_model, tmp_path_factory):
    """verl wants a Qwen model's turns to end in Qwen's token."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("verl") / "model")
    for path in folder.glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("<|end|>", "<|im_end|>"))
    return folder


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    rows = [
        {"prompt": problem.messages, "data_source": "sums", "reward_model": {"ground_truth": problem.label}}
        | {"extra_info": {"index": index}}
        for index, problem in enumerate(arithmetic_problems("arithmetic:0-2"))
    ]
    path = tmp_path_factory.mktemp("data") / "sums.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path
