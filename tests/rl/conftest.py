import json
import shutil

import numpy as np
import pytest
import torch

from timeloom.pipeline.formats.dataset import Actions, Slates
from timeloom.pipeline.formats.feature import Feature
from timeloom.pipeline.storage.artifacts import drafting
from timeloom.rl.models.files import ModelManifest, publish_model


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    return request.param


@pytest.fixture(scope="session")
def random_logs(make_dataset):
    """A dataset for each kind of action: 30 episodes of 4 random steps, with 3 features and 3 choices."""
    random, rows = np.random.default_rng(0), 120
    state, chosen = random.normal(size=(rows, 3)), np.arange(rows) % 3
    shared = {
        "mdp_id": np.arange(rows) // 4,
        "sequence_number": np.arange(rows) % 4,
        "terminal": np.arange(rows) % 4 == 3,
        "state": state,
        "next_state": np.roll(state, -1, axis=0),
        "reward": random.normal(size=rows),
        "action_probability": np.full(rows, 0.5),
    }
    allowed = np.arange(3) != (chosen[:, None] + 1) % 3
    vectors = random.uniform(-1, 1, (rows, 3, 2))
    candidates = [vectors[row, : 1 + row % 3].ravel() for row in range(rows)]
    slates = Actions(
        kind="slate",
        features=[Feature(id=index, name=str(index), type="untouched") for index in range(2)],
        slates=Slates(size=1, most_candidates=3, columns=("position_rewards",)),
    )
    shown = {
        "action": chosen[:, None],
        "candidates": candidates,
        "position_rewards": shared["reward"][:, None],
    }
    return {
        "slate": make_dataset(shared | shown, actions=slates),
        "discrete": make_dataset(shared | {"action": chosen, "allowed": allowed}),
        "parametric": make_dataset(shared | {"action": vectors[:, 0], "candidates": candidates}),
        "continuous": make_dataset(shared | {"action": vectors[:, 0]}),
    }


@pytest.fixture(scope="session")
def two_splits(make_dataset):
    """A dataset whose train split and another hold different rows."""

    def build(train_rows, eval_rows, split="eval", also=(), **options):
        folder = make_dataset(train_rows, splits=("train", *also), **options)
        other = make_dataset(eval_rows, splits=(split,), **options)
        shutil.copytree(other / split, folder / split)
        ours, theirs = (json.loads((each / "manifest.json").read_text()) for each in (folder, other))
        ours["files"] |= theirs["files"]
        ours["splits"][split] = theirs["splits"][split]
        (folder / "manifest.json").write_text(json.dumps(ours))
        return folder

    return build


@pytest.fixture
def save_model(tmp_path_factory):
    """Publishes a model as it stands, and gives its folder."""

    def save(model):
        folder = tmp_path_factory.mktemp("model")
        with drafting(folder, ModelManifest, False) as draft:
            publish_model(draft, model, steps=1, dataset_id=None)
        return folder

    return save
