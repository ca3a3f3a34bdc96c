import numpy as np
import pytest

from timeloom.pipeline.errors import DataError, UsageError
from timeloom.pipeline.replay.buffer import ReplayBuffer
from timeloom.pipeline.replay.prioritized import PrioritizedReplayBuffer
from timeloom.pipeline.replay.saving import load_buffer, save_buffer


def go_on(buffer, steps):
    for step in steps:
        lists = {"a:b": [step] * (step % 3), "scored": {step: 0.5}}
        image = np.full((2, 2), step, np.uint8)
        buffer.append(state=image, action=step, reward=step / 2, terminal=step % 5 == 4, lists=lists)
    batch = buffer.sample(20)
    if "weight" in batch:
        buffer.update_priorities(batch["index"], batch["action"])
    return batch


@pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer])
@pytest.mark.parametrize("capacity", [8, 100, None])
def test_a_loaded_buffer_goes_on_as_the_saved_one(tmp_path, kind, capacity):
    buffer = kind(capacity, multi_steps=2, stack=2, seed=3)
    go_on(buffer, range(13))
    save_buffer(buffer, tmp_path / "buffer")
    loaded = load_buffer(tmp_path / "buffer")
    assert (type(loaded), len(loaded)) == (kind, len(buffer))
    np.testing.assert_equal(go_on(loaded, range(13, 17)), go_on(buffer, range(13, 17)))


def test_an_empty_buffer_round_trips_and_is_not_replaced_by_accident(tmp_path):
    save_buffer(ReplayBuffer(7), tmp_path)
    with pytest.raises(UsageError, match="already exists"):
        save_buffer(ReplayBuffer(9), tmp_path)
    loaded = load_buffer(tmp_path)
    assert (len(loaded), loaded.settings.capacity) == (0, 7)


def test_a_flipped_bit_is_noticed(tmp_path):
    buffer = ReplayBuffer()
    go_on(buffer, range(5))
    save_buffer(buffer, tmp_path)
    (file,) = tmp_path.glob("*.safetensors")
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(DataError, match="damaged"):
        load_buffer(tmp_path)
