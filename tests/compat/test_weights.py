import contextlib
import io

import pytest
import torch
from torch import nn

from rankwise.compat import load_state_dict


class Net(nn.Module):
    def __init__(self, classes=2):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, classes, bias=False)
        self.register_buffer("relative_position_index", torch.zeros(1))


def load(*args, **options):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert load_state_dict(*args, **options) is None
    return output.getvalue().splitlines()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("prefix", ["", "module."])
def test_what_fits_is_loaded_and_the_rest_reported(prefix):
    source, model = Net(classes=5), Net()
    state = source.state_dict(prefix=prefix)
    del state[f"{prefix}body.bias"], state[f"{prefix}relative_position_index"]
    state[f"{prefix}extra.weight"] = torch.ones(1)
    if prefix:
        state["decoder.weight"] = torch.ones(1)
    keys, metadata, head = list(state), dict(state._metadata), model.head.weight.clone()
    *lines, shapes = load(model=model, state_dict=state, prefix=prefix)
    assert lines == [
        f"Weights of Net not initialized from pretrained model: ['{prefix}body.bias']",
        f"Weights from pretrained model not used in Net: ['{prefix}extra.weight']",
        f"Ignored weights of Net not initialized from pretrained model: ['{prefix}relative_position_index']",
        "Weights that do not fit Net, and were skipped:",
    ]
    assert f"size mismatch for {prefix}head.weight" in shapes
    assert model.body.weight.equal(source.body.weight)
    assert model.head.weight.equal(head)
    assert (list(state), state._metadata) == (keys, metadata)


def test_a_match_prints_nothing():
    assert load(Net(), dict(Net().state_dict())) == []


@pytest.mark.parametrize(
    ("ignored", "headings"), [("weight|bias", ["Ignored"]), ("", ["Ignored"]), ("bias", ["Weights", "Ignored"])]
)
def test_ignore_missing_lists_substrings(ignored, headings):
    assert [line.split()[0] for line in load(nn.Linear(1, 1), {}, ignore_missing=ignored)] == headings


@pytest.mark.parametrize("prefix", ["", "a.b."])
def test_modules_get_their_metadata_and_may_adapt_a_shape(prefix):
    class Adapting(nn.Linear):
        _version = 7

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.version = metadata["version"]
            state[f"{prefix}bias"] = state[f"{prefix}bias"][:1]
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    model, source = Adapting(1, 1), Adapting(1, 1)
    model.child, source.child = Adapting(1, 1), Adapting(1, 1)
    state = source.state_dict(prefix=prefix)
    state[f"{prefix}bias"] = torch.tensor([4.0, 5.0])
    assert load(model, state, prefix) == []
    assert (model.version, model.child.version, model.bias.item(), len(state[f"{prefix}bias"])) == (7, 7, 4, 2)
