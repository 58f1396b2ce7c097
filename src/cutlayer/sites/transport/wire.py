"""This module turns messages into frames, and checks what arrives. Nothing is ever unpickled.

A message is a prefix, its fields as JSON, and its tensors as safetensors, cut into frames. An empty
frame only says that its sender is alive.
"""

import cmath
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import safetensors.numpy
import safetensors.torch
import torch
from pydantic import ValidationError
from torch import Tensor

from cutlayer.errors import describe
from cutlayer.memory import in_units
from cutlayer.models import Weights
from cutlayer.sites.transport.messages import ANY_MESSAGE, Message
from cutlayer.training.storage import savable

PROTOCOL = 1
PROTOCOLS = (PROTOCOL,)  # every version that this release speaks
FRAME_BYTES, MOST_FIELD_BYTES = 1_000_000, 16_000_000
_IN_NUMPY = {torch.float64, torch.float32, torch.float16, torch.int64, torch.int8}
_MARK = b"cutlayer"
_PREFIX = struct.Struct("<8sHIIQ")  # the mark, the protocol, the task, and the two parts' sizes


class LostError(Exception):
    """The connection is over. Its text goes on from the other side's name."""

    final = False


class RefusalError(LostError):
    """The connection is over for good, since the other side would do the same again."""

    final = True


class LeftError(RefusalError):
    """The site has left the run, and is not to be waited for again."""


class NotFiniteError(RefusalError):
    """What was sent is NaN or infinite, or makes the receiver's own numbers so."""


class Packet(NamedTuple):
    message: Message
    tensors: Weights
    task: int  # an answer has its request's, which tells a late one apart


def pack(tensors: Mapping[str, Tensor]) -> bytes:
    if any(tensor.dtype not in _IN_NUMPY for tensor in tensors.values()):
        return safetensors.torch.save(savable(tensors))
    # The same bytes in half the time, which counts at every step.
    arrays = {name: tensor.contiguous().numpy(force=True) for name, tensor in tensors.items()}
    return safetensors.numpy.save(arrays) if arrays else b""


def frames(message: Message, packed: bytes = b"", task: int = 0) -> Iterator[bytes]:
    fields = message.model_dump_json().encode()
    head = _PREFIX.pack(_MARK, PROTOCOL, task, len(fields), len(packed)) + fields
    for part in [head + packed] if len(head) + len(packed) <= FRAME_BYTES else [head, packed]:
        yield from (part[at : at + FRAME_BYTES] for at in range(0, len(part), FRAME_BYTES))


def size_on_the_wire(message: Message, packed: bytes) -> int:
    return _PREFIX.size + len(message.model_dump_json().encode()) + len(packed)


class Decoder:
    """A decoder joins frames. It checks a message's size at the first, before it keeps any more."""

    def __init__(self) -> None:
        self.most_tensor_bytes = 0
        self._parts: list[bytes] = []
        self._task = self._field_bytes = self._left = 0

    def feed(self, frame: bytes) -> Packet | None:
        """Return the message once this frame completes it. Raise only `RefusalError`."""
        if len(frame) > FRAME_BYTES:
            raise _oversized("a frame", len(frame), FRAME_BYTES)
        if not frame:
            return None
        if not self._parts:
            self._begin(frame)
            frame = frame[_PREFIX.size :]
        self._parts.append(frame)
        self._left -= len(frame)
        if self._left < 0:
            raise _malformed("it is longer than it says")
        if self._left:
            return None
        body, self._parts = b"".join(self._parts), []
        fields, body = body[: self._field_bytes], body[self._field_bytes :]
        return Packet(_message(fields), _tensors(body), self._task)

    def _begin(self, frame: bytes) -> None:
        if len(frame) < _PREFIX.size or not frame.startswith(_MARK):
            raise _malformed("it does not begin as cutlayer's do")
        _, protocol, self._task, self._field_bytes, tensor_bytes = _PREFIX.unpack_from(frame)
        if protocol != PROTOCOL:
            raise RefusalError(f"speaks protocol {protocol}, and this cutlayer {PROTOCOL}")
        if self._field_bytes > MOST_FIELD_BYTES:
            raise _oversized("fields", self._field_bytes, MOST_FIELD_BYTES)
        if tensor_bytes > self.most_tensor_bytes:
            raise _oversized("tensors", tensor_bytes, self.most_tensor_bytes)
        self._left = self._field_bytes + tensor_bytes


def _message(fields: bytes) -> Message:
    try:
        return ANY_MESSAGE.validate_json(fields)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise _malformed(f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()) from error


def _tensors(body: bytes) -> Weights:
    try:
        return safetensors.torch.load(body) if body else {}
    except Exception as error:
        raise _malformed(describe(error)) from error


def _malformed(cause: str) -> RefusalError:
    return RefusalError(f"sent a malformed message ({cause:.200})")


def _oversized(what: str, size: int, most: int) -> RefusalError:
    return RefusalError(
        f"sent an oversized message ({what} of {in_units(size)}, over {in_units(most)})"
    )


def checked(tensors: Weights, like: Mapping[str, Tensor]) -> Weights:
    """Require the names, shapes and types of `like`. Return them in its order, on its device."""
    if odd := sorted(tensors.keys() ^ like.keys()):
        raise _malformed(f"it {'lacks' if odd[0] in like else 'should not have'} {odd[0]!r}")
    for name, wanted in like.items():
        found = tensors[name]
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            forms = (f"{tensor.dtype} {list(tensor.shape)}" for tensor in (found, wanted))
            raise _malformed("{!r} is {}, and should be {}".format(name, *forms))
        # A mask or a running minimum may be infinite, and then so is the example.
        if not is_finite(found) and (is_finite(wanted) or found.isnan().any()):
            raise NotFiniteError(
                f"sent NaN or infinite values in {name!r}. If training diverged, lower train.lr"
            )
    return {name: tensors[name].to(wanted.device) for name, wanted in like.items()}


def is_finite(tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    values = tensor.detach().float() if tensor.itemsize == 1 else tensor.detach()
    return cmath.isfinite(values.sum().item()) or bool(values.isfinite().all())  # a sum is quicker
