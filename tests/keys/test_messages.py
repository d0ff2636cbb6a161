"""No bytes from a peer are decoded until they have been verified."""

import ast
import json
import re
from pathlib import Path

import pytest
import torch.distributed as dist

import rankwise
from rankwise.errors import LaunchError
from rankwise.keys import Key
from rankwise.rendezvous import roll_call
from rankwise.rendezvous.assignment import JoinRequest
from rankwise.rendezvous.devices import DeviceRequest
from rankwise.rendezvous.store import StoreConnection
from rankwise.timeouts import Deadline, in_background

SOURCE = Path(rankwise.__file__).parent
# Each function that decodes, with the way in which its bytes come. Those of a peer have a case below.
DECODERS = {
    "comm/transport.py:trade": "header",
    "collectives/structure.py:forms_in": "header",
    "collectives/structure.py:match": "header",
    "collectives/structure.py:decode_key": "header",
    "collectives/metrics.py:_decode": "header",
    "checks/replicas.py:_describe": "header",
    "checks/same.py:require_same_texts": "header",
    "checks/same.py:by_variant": "header",
    "collectives/payloads.py:unpack": "large pickle",
    "checkpoints/pickles.py:put_together": "large pickle",
    "checkpoints/pickles.py:loads": "random state",
}
READ_ONLY_FILES = (
    "spawning/",
    "checkpoints/reader.py",
    "checkpoints/results.py",
    "checkpoints/single_file.py",
    "compat/guided_diffusion.py",
)
CALLS = {
    "header": "rw.all_gather({(1, 2): [3]})",
    "long header": "long_header()",
    "large pickle": "rw.broadcast('x' * 100_000)",
    "random state": "rw.load_checkpoint('saved.pt')",
}


def test_every_place_that_decodes_is_known():
    decodes = re.compile(r"(marshal|pickle|cloudpickle|torch)\.loads?|.*Unpickler")
    found = {
        f"{file.relative_to(SOURCE)}:{function.name}"
        for file in SOURCE.rglob("*.py")
        for function in ast.walk(ast.parse(file.read_text()))
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if isinstance(node, ast.Name | ast.Attribute) and decodes.fullmatch(ast.unparse(node))
    }
    assert {each for each in found if not each.startswith(READ_ONLY_FILES)} == DECODERS.keys()
    assert {*DECODERS.values()} <= CALLS.keys()


TAMPERING = """
    import marshal, pickle, sys, torch, rankwise as rw
    from rankwise import runtime
    from rankwise.collectives import buffers
    from rankwise.collectives.dispatch import run
    call, how, (least, most) = sys.argv[1], sys.argv[2], eval(sys.argv[3])
    def long_header(): run("long", None, lambda call: call.agree(detail=bytes(300_000)))
    rank = rw.init().rank
    rw.save_checkpoint({}, "saved.pt")
    peers, sent = runtime.current().communicators.job.peers, []
    class Network:
        recv, real = peers.backend.recv, peers.backend
        def send(self, tensors, peer, tag):
            if least <= tensors[0].nbytes <= most and not (how == "one bit" and sent):
                sent.append(tensors[0].clone())
                if how == "one bit":
                    sent[0].view(torch.uint8)[45] ^= 1
                tensors = sent[:1]
            return self.real.send(tensors, peer, tag)
    if rank == 0:
        peers.backend = Network()
    def noting(decode, length):
        return lambda data, **options: decoded.append(length(data)) or decode(data, **options)
    if how == "repeated":
        eval(call)
    decoded = []
    marshal.loads, pickle.loads = noting(marshal.loads, len), noting(pickle.loads, len)
    torch.load = noting(torch.load, lambda file: len(file.getvalue())) if rank else torch.load
    try:
        eval(call)
    except rw.RankwiseError as error:
        print("damaged or repeated" in str(error), sum(least - 110 < each <= most for each in decoded))
"""


@pytest.mark.parametrize(
    ("way", "how", "lengths"),
    [
        ("header", "one bit", (0, 2048)),
        ("header", "repeated", (0, 2048)),
        ("long header", "one bit", (300_000, 400_000)),
        ("large pickle", "one bit", (100_000, 200_000)),
        ("random state", "one bit", (8000, 30_000)),
    ],
    ids=str,
)
def test_a_message_that_was_changed_or_repeated_is_refused_before_it_is_decoded(jobs, way, how, lengths):
    _, receiver = jobs.run_ranks(TAMPERING, 2, CALLS[way], how, lengths)
    assert receiver.stdout == "True 0\n", receiver


KEY = Key(b"the owner's", "a key")


def request(rank, host="own"):
    return JoinRequest(rank, 2, host, rank, DeviceRequest("cpu", "gloo"))


def attend(store, host="own"):
    connection = StoreConnection(store)
    return roll_call.attend(store, request(1, host), KEY, Deadline(60), roll_call.Progress(), connection)


def recorded_job():
    store = dist.HashStore()
    attendee = in_background(lambda: attend(store, "earlier"))
    admissions = roll_call.lead(store, request(0), KEY, Deadline(60)), attendee.result(60)
    assert admissions[0].key == admissions[1].key
    return admissions[0]


@pytest.mark.parametrize("how", ["from an earlier job", "garbage"])
def test_a_request_without_the_rounds_tag_gets_no_rank_and_disturbs_nothing(how):
    earlier, store = recorded_job(), dist.HashStore()
    this_round = dist.PrefixStore("1", store)
    this_round.set(
        f"request/{this_round.add('tickets', 1)}", b"\xff" if how == "garbage" else earlier.store.get("request/1")
    )
    attendee = in_background(lambda: attend(store))
    admission = roll_call.lead(store, request(0), KEY, Deadline(60))
    assert json.loads(admission.store.get("assignment/1"))[1] == "own"
    assert attendee.result(60).key == admission.key != earlier.key


def test_the_answers_of_an_earlier_job_admit_nobody():
    earlier, store = recorded_job().store, dist.HashStore()
    for name in "open", "verdict", "assignment/1":
        dist.PrefixStore("1", store).set(name, earlier.get(name))
    with pytest.raises(LaunchError, match="not made for this process"):
        attend(store)
