"""The secret by which a job's ranks know each other, and every use of it. All of it is HMAC with SHA-256.

Nothing that a peer has sent may reach `pickle` or `marshal` until one of these has verified it: `Stream.verify` for
a header, or `verify_digest` for the bytes that a verified header has announced.
"""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import os
import secrets
import struct
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from rankwise.allowed import allowed
from rankwise.errors import LaunchError, RankwiseError
from rankwise.launchers import registry

VARIABLE, OF_RUN = "RANKWISE_KEY", "RANKWISE_RUN_KEY"
FRAME = struct.Struct("<32sQ")
"""What comes before each message of a stream: its tag and its length."""
HOW_TO_SHARE = (
    f"If the hosts share no home folder, set {VARIABLE} to the same secret on all of them, such as the output of "
    "`openssl rand -hex 32`. If you trust everyone on the network, set RANKWISE_ALLOW=no-key on all of them instead."
)
_FILE = "~/.config/rankwise/key"
_FEWEST_CHARACTERS, _MOST_BYTES = 16, 4096  # Whoever sees a tag can try short keys at leisure.


class UnverifiedError(RankwiseError):
    """A peer's bytes are not as a holder of the key has sent them."""

    def __init__(self, *_: object) -> None:
        super().__init__(
            "A message from another rank is damaged or repeated, or comes from a process without the job's key, so it "
            "was not read. If this happens again, tell the network's administrator."
        )


@dataclass(frozen=True)
class Key:
    secret: bytes = field(repr=False)
    source: str
    """Where it is from, for messages."""

    def tag(self, *parts: object) -> str:
        """Proves to another holder that a holder has said this. `parts` are texts, numbers and bytes."""
        return hmac.digest(self.secret, ascii(parts).encode(), "sha256").hex()

    def has_made(self, tag: object, *parts: object) -> bool:
        return isinstance(tag, str) and tag.isascii() and hmac.compare_digest(tag, self.tag(*parts))

    def derive(self, *purpose: object) -> Key:
        return Key(self.tag("derive", *purpose).encode(), self.source)


NO_KEY = Key(b"", "no key")
"""Everyone has it. With it, the same checks find only accidents."""


class Stream:
    """One direction of one connection. A tag covers all messages so far, so none can be repeated or left out."""

    def __init__(self, key: Key) -> None:
        self._so_far = hmac.new(key.secret, digestmod="sha256")

    def sign(self, message: bytes) -> bytes:
        self._so_far.update(b"%d:" % len(message) + message)
        return FRAME.pack(self._so_far.digest(), len(message)) + message

    def verify(self, signed: memoryview) -> memoryview:
        """Returns the message. What follows it is ignored."""
        tag, length = FRAME.unpack_from(signed)
        message = signed[FRAME.size : FRAME.size + length]
        self._so_far.update(b"%d:" % length + message)
        if not hmac.compare_digest(self._so_far.digest(), tag):
            raise UnverifiedError
        return message


def nonce() -> str:
    return secrets.token_hex(16)


def digest(data: bytes | bytearray | memoryview) -> bytes:
    return hashlib.sha256(data).digest()


def verify_digest(data: bytes | bytearray | memoryview, announced: bytes) -> None:
    if digest(data) != announced:
        raise UnverifiedError


def find_key(world_size: int) -> Key:
    """For a job of this size. Each process decides from its own environment, so a stranger cannot talk it down."""
    env = os.environ
    run, _, secret = env.get(OF_RUN, "").partition(" ")
    if secret and (run, str(world_size)) == (env.get("TORCHELASTIC_RUN_ID"), env.get("WORLD_SIZE")):
        return Key(secret.encode(), "the key of `rankwise run`")
    if world_size == 1 or "no-key" in allowed():
        return NO_KEY
    if given := env.get(VARIABLE, "").strip():
        return _checked(os.fsencode(given), VARIABLE)
    if any(registry.named(claim.launcher).is_private for claim in registry.claims(env)):
        return NO_KEY
    path = Path(os.path.expanduser(_FILE))
    try:
        if not path.is_absolute():
            raise OSError(0, "this user has no home folder")
        return _checked(_read_or_make(path), str(path))
    except OSError as error:
        raise LaunchError(f"The job's key {path} cannot be read or made: {error.strerror}. {HOW_TO_SHARE}") from None


def hand_to_ranks(key: Key, run_id: str) -> None:
    """For `rankwise run`. Its ranks get a key that is good for this launch alone."""
    os.environ[OF_RUN] = f"{run_id} {key.derive('ranks', run_id).secret.decode()}"


def _checked(secret: bytes, source: str) -> Key:
    secret = secret.strip().strip(b"\"'")
    if len(secret) < _FEWEST_CHARACTERS:
        raise LaunchError(
            f"The key in {source} has fewer than {_FEWEST_CHARACTERS} characters, so it could be guessed. Replace it "
            "by the output of `openssl rand -hex 32`."
        )
    return Key(secret, f"the key in {source}")


def _read_or_make(path: Path) -> bytes:
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".key-") as draft:
            print(secrets.token_hex(32), file=draft, flush=True)
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):  # Of all ranks that try, one wins, and its file is whole.
                os.link(draft.name, path)
    with path.open("rb") as file:
        if os.name == "posix" and os.fstat(file.fileno()).st_mode & 0o077:
            raise LaunchError(
                f"Other users can read or change the job's key {path}. Delete the file: the next job makes a new one."
            )
        return file.read(_MOST_BYTES)
