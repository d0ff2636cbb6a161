"""A tiny Hugging Face language model, with random weights, on uneven data."""

import copy

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import rankwise as rw

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.__version__ < "2.8", reason="FSDP2 does not run on the CPU")]
PAD, ENDS = 0, [1, 2, 3]
PROMPTS = [torch.arange(4, 4 + length) * length % 12 + 4 for length in (3, 5, 2, 6, 4)]


def language_model():
    import transformers  # Only the ranks load it, which takes seconds.

    rw.seed(0, per_rank=False)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, initializer_range=0.5, pad_token_id=PAD, **sizes)
    return transformers.LlamaForCausalLM(config).to(rw.device())


def sharded(model):
    mesh = init_device_mesh(rw.device().type, (rw.world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def generate(net, prompt, **options):
    ids = prompt[None].to(rw.device())
    return net.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, eos_token_id=ENDS, **options)


@pytest.mark.ranks(3, timeout=300)
def test_generating_on_uneven_shards_equals_one_process():
    alone = language_model().eval()
    texts = [generate(alone, prompt)[0] for prompt in PROMPTS]
    assert len({len(text) - len(prompt) for text, prompt in zip(texts, PROMPTS, strict=True)}) > 1
    replicated, fsdp = rw.ddp(copy.deepcopy(alone)), sharded(copy.deepcopy(alone))
    for count in (5, 2):
        expected = torch.nn.utils.rnn.pad_sequence(texts[:count], batch_first=True, padding_value=PAD)
        with rw.evaluating(replicated) as net:
            batches = [generate(net, prompt) for prompt in rw.shard(PROMPTS[:count])]
        assert torch.equal(rw.all_gather(rw.concat_batches(batches, pad=PAD), pad=PAD), expected)

        with rw.evaluating(fsdp) as net:
            own = rw.until_longest(rw.shard(PROMPTS[:count]))
            outputs = [(generate(net, prompt, synced_gpus=True), is_real) for prompt, is_real in own]
        batches = [output for output, is_real in outputs if is_real]
        assert torch.equal(rw.all_gather(rw.concat_batches(batches, pad=PAD), pad=PAD), expected)

    output = rw.all_gather(alone(PROMPTS[rw.rank()][None].to(rw.device()), use_cache=False), pad=0.0)
    assert output.logits.shape == output["logits"].shape == (3, 5, 16)


@pytest.mark.ranks(3, timeout=300)
def test_training_on_stream_shards_of_different_lengths_ends_cleanly():
    for wrap in rw.ddp, sharded:
        model, losses = wrap(language_model()), []
        optimizer = torch.optim.SGD(model.parameters(), 0.02)
        for ids in rw.until_shortest(DataLoader(rw.shard(PROMPTS[1] for _ in range(13)), 2)):
            loss = model(ids.to(rw.device()), labels=ids.to(rw.device())).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        rw.check_replicas(model)
        assert (len(losses), losses[1] < losses[0]) == (2, True)
