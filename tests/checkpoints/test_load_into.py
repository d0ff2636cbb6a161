"""Warm starts: from steps, single files and safetensors, also into a sharded model on the meta device."""

import pytest
import safetensors.torch
import torch
from checkpoints.run import RUNS_FSDP
from checkpoints.test_frozen import whole
from checkpoints.test_steps import flip_a_bit
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import rankwise as rw
from rankwise.cli import main

pytestmark = pytest.mark.slow
needs_fsdp = pytest.mark.skipif(not RUNS_FSDP, reason="this FSDP2 cannot run on the CPU")
SOURCES = ["run", "run/step-00000001", "last.pt", "bare.pt", "model.safetensors"]


def tied(seed=0, device="cpu"):
    torch.manual_seed(seed)
    with torch.device(device):
        model = nn.Sequential(nn.Embedding(7, 3), nn.BatchNorm1d(3), nn.Linear(3, 7))
    model[2].weight = model[0].weight
    return model


def write_all(folder, model):
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "counts": {"seen": 5}}
    model(torch.arange(4)).sum().backward()
    state["optimizer"].step()
    rw.Checkpoints(folder / "run", state).save(1)
    plain = {name: each if name == "counts" else each.state_dict() for name, each in state.items()}
    rw.save_checkpoint(plain, folder / "last.pt")
    rw.run_on_main(torch.save, {f"module.{key}": each for key, each in plain["model"].items()}, folder / "bare.pt")
    assert rw.run_on_main(main, ["checkpoint", "export", str(folder / "run"), str(folder)]) == 0
    return state


def refused(text):
    return pytest.raises(rw.RankwiseError, match=text)


@needs_fsdp
@pytest.mark.ranks(2)
def test_a_sharded_model_on_the_meta_device_is_filled_stays_tied_and_trains(tmp_path):
    write_all(tmp_path, saved := tied())
    for source in SOURCES:
        model = fully_shard(tied(device="meta"))
        optimizer, random = torch.optim.SGD(model.parameters(), lr=1), torch.manual_seed(9).get_state()
        rw.load_into(model, tmp_path / source)
        assert (whole(model), model[1].running_var.tolist()) == (whole(saved), saved[1].running_var.tolist())
        assert model[0].weight is model[2].weight
        assert torch.equal(torch.get_rng_state(), random)
        torch.testing.assert_close(model(torch.arange(4)), tied_copy(saved)(torch.arange(4)))
        model(torch.arange(4)).square().sum().backward()
        optimizer.step()
        assert whole(model) != whole(saved)


def tied_copy(model):
    other = tied(1)
    other.load_state_dict(model.state_dict())
    return other


@pytest.mark.ranks(1, 2)
def test_wrapped_models_other_dtypes_and_other_entries(tmp_path):
    saved = write_all(tmp_path, tied())
    for source in SOURCES:
        rw.load_into({"model": (model := rw.ddp(tied(1).bfloat16()))}, tmp_path / source)
        assert whole(model) == whole(tied_copy(saved["model"]).bfloat16())
    for source in "run", "last.pt":
        optimizer, counts = torch.optim.Adam((model := tied(1, "meta")).parameters()), {}
        rw.load_into({"model": model, "optimizer": optimizer, "counts": counts}, tmp_path / source)
        torch.testing.assert_close(optimizer.state_dict()["state"], saved["optimizer"].state_dict()["state"])
        assert (counts, model[0].weight is model[2].weight) == ({"seen": 5}, True)
        with refused("does not fit"):
            rw.load_into({"model": model, "optimizer": torch.optim.SGD(model.parameters())}, tmp_path / source)
        with refused(r"ema.* has model, optimizer, counts"):
            rw.load_into({"ema": model}, tmp_path / source)


@pytest.mark.ranks(2)
def test_what_does_not_fit_is_refused_and_nothing_is_changed(tmp_path):
    write_all(tmp_path, tied())
    wider, longer, shorter, masked = tied(1), tied(1), tied(1)[:2], tied(1, "meta")
    wider[2].bias = nn.Parameter(torch.zeros(8))
    longer.append(nn.Linear(7, 1))
    masked[1].register_buffer("mask", torch.empty(3, device="meta"), persistent=False)
    for source in SOURCES:
        for model, text in [
            (wider, r'\["2.bias"\] is torch.float32 \[7\], and not torch.float32 \[8\]'),
            (longer, r'lacks state\["model"\]\["3.weight"\], and 1 more'),
            (shorter, r'also has state\["model"\]\["2.'),
        ]:
            before = whole(model)
            with refused(text):
                rw.load_into(model, tmp_path / source)
            assert whole(model) == before
        with refused(r'state\["model"\].1.mask is on the meta device, and no file fills it'):
            rw.load_into(masked, tmp_path / source)
        with refused("lacks"):
            rw.load_into(on_meta := tied(1, "meta").append(nn.Linear(7, 1, device="meta")), tmp_path / source)
        assert all(each.is_meta for each in on_meta.parameters())
    with pytest.raises(FileNotFoundError, match="downloads nothing"):
        rw.load_into(wider, "openai-community/gpt2")


@pytest.mark.ranks(2)
def test_each_rank_may_reach_it_by_another_path_and_layers_may_be_checkpointed(tmp_path):
    write_all(tmp_path / "0", saved := tied())
    rw.run_on_main((tmp_path / "1").symlink_to, "0")
    for source in SOURCES:
        model = tied(1, "meta")
        model[1] = checkpoint_wrapper(model[1])
        rw.load_into(model, tmp_path / str(rw.rank()) / source)
        assert whole(model) == whole(saved)


@pytest.mark.ranks(1)
def test_a_new_head_can_be_allowed_but_not_on_the_meta_device(tmp_path):
    write_all(tmp_path, saved := tied())
    for source in SOURCES:
        model = tied(1).append(head := nn.Linear(7, 1))
        with rw.allow("incomplete-state"):
            rw.load_into(model, tmp_path / source)
            assert whole(model) == whole(saved) + whole(head)
            with refused("lacks .*3.weight"):
                rw.load_into(tied(1).append(nn.Linear(7, 1, device="meta")), tmp_path / source)
            with refused("lacks"):
                rw.load_into(nn.Linear(1, 1), tmp_path / source)


@pytest.mark.ranks(1)
def test_weights_that_differ_are_not_loaded_into_tied_ones(tmp_path):
    untied = tied()
    untied[2].weight = nn.Parameter(torch.ones(7, 3))
    write_all(tmp_path, untied)
    for source in SOURCES:
        with refused("tie"):
            rw.load_into(tied(), tmp_path / source)


@pytest.mark.ranks(2)
def test_damage_and_files_that_differ_between_hosts_are_refused(tmp_path):
    write_all(tmp_path, tied())
    rw.run_on_main(flip_a_bit, tmp_path / "run/step-00000001/__1_0.distcp")
    rw.run_on_main(lambda: (file := tmp_path / "model.safetensors").write_bytes(file.read_bytes()[:-1]))
    torch.save(tied(rw.rank()).state_dict(), tmp_path / f"{rw.rank()}.pt")
    for source, text in [
        *((each, "does not match its checksum") for each in SOURCES[:2]),
        ("model.safetensors", "truncated"),
        (f"{rw.rank()}.pt", "not the same file on all ranks"),
    ]:
        with refused(text):
            rw.load_into(tied(), tmp_path / source)


@pytest.mark.ranks(1)
def test_a_module_with_its_own_way_of_loading_gets_it(tmp_path):
    class Doubled(nn.Linear):
        def _save_to_state_dict(self, state, prefix, keep_vars):
            state[f"{prefix}twice"] = self.weight.detach() * 2

        def _load_from_state_dict(self, state, prefix, *_):
            self.weight.detach().copy_(state[f"{prefix}twice"] / 2)

    rw.Checkpoints(tmp_path / "run", {"model": (saved := Doubled(2, 2, bias=False))}).save(1)
    safetensors.torch.save_file(saved.state_dict(), tmp_path / "model.safetensors")
    for source in "run", "model.safetensors":
        rw.load_into(model := Doubled(2, 2, bias=False), tmp_path / source)
        assert whole(model) == whole(saved)


@needs_fsdp
@pytest.mark.ranks(2)
def test_a_hugging_face_model_is_tuned_stopped_resumed_and_exported(tmp_path):
    import accelerate
    import transformers as hf

    sizes = {"hidden_size": 8, "intermediate_size": 9, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=31, tie_word_embeddings=True, **sizes)
    rw.seed(0, per_rank=False)
    base, tokens = hf.LlamaForCausalLM(config), torch.randint(31, (16, 5))
    rw.run_on_main(base.save_pretrained, tmp_path / "base", max_shard_size=2000)
    logits = {}
    for stop in 2, 6:
        with accelerate.init_empty_weights():
            model = hf.LlamaForCausalLM(config)
        model.tie_weights()
        for part in *model.model.layers, model:
            fully_shard(part)
        rw.load_into(model, tmp_path / "base")
        assert whole(model) == whole(base)
        state = {"model": model, "optimizer": (optimizer := torch.optim.AdamW(model.parameters(), lr=0.01))}
        with rw.Checkpoints(tmp_path / "run", state, keep=1) as checkpoints:
            for batch in checkpoints.loop(loader := rw.TrainLoader(tokens, 4), steps=stop):
                model(batch, labels=batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                with torch.no_grad():
                    logits[loader.step] = model(tokens).logits
                checkpoints.save(loss=abs(loader.step - 4))
    rw.run_on_main(config.save_pretrained, tmp_path / "best")
    assert rw.run_on_main(main, ["checkpoint", "export", str(tmp_path / "run"), str(tmp_path / "best"), "--best"]) == 0
    assert "lm_head.weight" not in safetensors.torch.load_file(tmp_path / "best/model.safetensors")
    torch.testing.assert_close(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "best")(tokens).logits, logits[4])
    rw.load_into(backbone := hf.LlamaModel(config), tmp_path / "base")
    assert whole(backbone) == whole(base.model)
