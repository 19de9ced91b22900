"""Shards that are written side by side."""

import threading

import pytest
import torch

from fp4rl.models.files import tensors
from fp4rl.models.files.tensors import TensorReader, write_tensors
from fp4rl.publishing import publishing


def numbered(count):
    """From one buffer, which is overwritten as soon as the writer asks for more."""
    buffer = torch.empty(4)
    return ((str(number), buffer.fill_(number)) for number in range(count))


def test_shards_hold_the_bytes_of_any_type_and_layout(tmp_path, device):
    matrix = torch.randn(256, 512, device=device, requires_grad=True)
    given = {str(dtype): matrix.to(dtype).T for dtype in (torch.float32, torch.bfloat16, torch.float8_e4m3fn)}
    given |= {"codes": (matrix > 0).byte(), "scalar": matrix[0, 0], "empty": matrix[:0]}
    write_tensors(tmp_path, given.items(), shard_bytes=1 << 17)
    reader = TensorReader(tmp_path)
    assert len(set(reader.files.values())) == 5 and not list(tmp_path.glob("*.partial"))
    for name, tensor in given.items():
        stored = reader.read(name)
        assert stored.dtype == tensor.dtype and torch.equal(stored.float(), tensor.cpu().float())


def test_three_shards_are_written_at_once_and_no_more_are_held(tmp_path, monkeypatch):
    save_file, together = tensors.save_file, threading.Barrier(3, timeout=60)
    written = []

    def save_together(shard, *arguments, **options):
        together.wait()
        save_file(shard, *arguments, **options)
        written.extend(shard)

    def watched():
        for number, entry in enumerate(numbered(9)):
            assert number - len(written) <= 3
            yield entry

    monkeypatch.setattr(tensors, "save_file", save_together)
    write_tensors(tmp_path, watched(), shard_bytes=16)
    reader = TensorReader(tmp_path)
    for number in range(9):
        assert reader.files[str(number)].name == f"model-{number + 1:05d}-of-00009.safetensors"
        assert reader.read(str(number)).tolist() == [number] * 4


@pytest.mark.parametrize("shard", [0, 5])
@pytest.mark.parametrize("step", ["_write_shard", "flush"])
def test_a_shard_that_fails_leaves_the_folder_as_it_was(tmp_path, monkeypatch, step, shard):
    (tmp_path / "model.safetensors").write_text("earlier")
    works = getattr(tensors, step)

    def fail(path, *arguments):
        if path.name == f"model-{shard}.partial":
            raise OSError("the disk is full")
        return works(path, *arguments)

    monkeypatch.setattr(tensors, step, fail)
    with pytest.raises(OSError, match="disk is full"), publishing(tmp_path, replace=True) as folder:
        write_tensors(folder, numbered(6), shard_bytes=16)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
