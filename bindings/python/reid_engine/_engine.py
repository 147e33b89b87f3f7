"""A model on one device."""

from collections.abc import Iterable
from os import PathLike
from typing import NamedTuple

from reid_engine import _native
from reid_engine._embeddings import Embeddings, embeddings_of
from reid_engine._extractor import Extractor, Missing
from reid_engine._frame import Described, Format, Frame, Matrix, Range
from reid_engine._gallery import Archive, Gallery
from reid_engine._identities import Identities
from reid_engine._ticket import Ticket


def describe(frames: Frame | Iterable[Frame]) -> list[Described]:
    return [Described(frame) for frame in ([frames] if isinstance(frames, Frame) else frames)]


class Counters(NamedTuple):
    """Times are in seconds. A frame's delay runs from handing it in to its answer.

    The difference between two readings gives the counts of the time between them.
    """

    frames: int
    embedded: int
    suppressed: int
    failed: int
    total_delay: float
    longest_delay: float
    elapsed: float

    @property
    def frames_per_second(self) -> float:
        return self.frames / self.elapsed

    @property
    def boxes_per_second(self) -> float:
        return (self.embedded + self.suppressed + self.failed) / self.elapsed

    @property
    def mean_delay(self) -> float:
        return self.total_delay / max(self.frames, 1)


class Engine:
    """Embeds boxes. Any number of threads may call it at once, without the GIL, and their boxes share batches."""

    def __init__(
        self,
        model: str | PathLike[str] | None = None,
        *,
        device: str = "auto",
        policy: str | PathLike[str] | None = None,
        max_batch: int | None = None,
        threads: int | None = None,
        max_queued: int = 1024,
        max_wait: float = 0.001,
        verify: bool = True,
        centre: bool = True,
        preset: str | None = None,
        onnx_output: str | None = None,
        precision: str = "auto",
    ) -> None:
        """Loads `model`, or the built-in starter model, whose training data is for research only.

        `device` is "auto", "cpu", "cuda" or "cuda:N". `policy` is a forget policy's file. A free engine waits up to
        `max_wait` seconds for `max_batch` boxes, and takes no more calls while `max_queued` boxes wait.
        `max_batch` is 32 by default, or less if the GPU is short of memory. With `verify`, an engine on a GPU first
        checks its kernels against the CPU, and logs a warning and takes slower ones if they differ.

        `precision` is "auto", "float" or "int8". With "auto", a model from `reid-engine quantize` runs in 8 bits where
        that is faster, and `device` says which it took.

        If the model has centred cameras, every frame's `domain` must name one of them, unless `centre` is False.

        An .onnx model does not record how pictures were prepared for it, so name a `preset`, as for `reid-engine
        convert`. `onnx_output` names its embedding, if it has several outputs.
        """
        self._service = _native.Service(
            {
                "model": model,
                "device": device,
                "precision": precision,
                "policy": policy,
                "max_batch": max_batch,
                "threads": threads,
                "max_queued": max_queued,
                "max_wait": max_wait,
                "verify": verify,
                "centre": centre,
                "preset": preset,
                "onnx_output": onnx_output,
            }
        )

    @property
    def dimension(self) -> int:
        """The number of values in an embedding."""
        return self._service.dimension()

    @property
    def device(self) -> str:
        """The device that it took, such as "cuda:0 (Tesla T4)"."""
        return self._service.device()

    def embed(self, frames: Frame | Iterable[Frame]) -> Embeddings:
        """Embeds every box of every frame. Boxes are clipped, and one that is of no use harms no other."""
        described = describe(frames)
        return embeddings_of(self._service.embed(described), self.dimension)

    def submit(self, frames: Frame | Iterable[Frame], *, block: bool = True) -> Ticket:
        """Queues what `embed` would run. If the queue is full it waits for room, or raises `queue.Full`.

        Frames in host memory can be reused at once. Frames on the GPU must not change until the ticket is done.
        """
        described = describe(frames)
        on_gpu = [frame for frame in described if frame.memory == "gpu"]
        return Ticket(self._service.submit(described, block, on_gpu), self.dimension)

    def extractor(
        self,
        format: Format,
        *,
        matrix: Matrix | None = None,
        range: Range | None = None,
        domain: str | None = None,
        missing: Missing = "zeros",
    ) -> Extractor:
        """A `(boxes, frame) -> features` function for frames of this format. OpenCV's are "bgr".

        A box that has no embedding, such as a suppressed one, gets "zeros", or with "random" a unit-length row of its
        own. BoxMOT needs that, since it refuses zeros.
        """
        return Extractor(self, format, matrix, range, domain, missing)

    def set_policy(self, policy: str | PathLike[str]) -> None:
        """Swaps the forget policy, for this engine's galleries and identities too. On an error the old one stays."""
        self._service.set_policy(policy)

    def enrol(
        self, policy: str | PathLike[str], name: str, frames: Frame | Iterable[Frame], *, threshold: float | None = None
    ) -> float | None:
        """Adds the frames' boxes as one person to a policy's file, which is made if need be, and puts that in force.

        A `threshold` is needed unless the policy has one, or the model stores one. Nobody else's threshold rises.
        It returns the share of the person's pictures that the others would recognise, if there are several.
        """
        return self._service.enrol(policy, name, describe(frames), threshold)

    def remove_person(self, policy: str | PathLike[str], name: str) -> None:
        """Removes a person from a policy's file, and puts that in force."""
        self._service.remove_person(policy, name)

    def archive(self, path: str | PathLike[str]) -> Archive:
        """A folder of galleries. The people in this engine's policy are never found in it."""
        return Archive(self._service, path)

    def gallery(self, path: str | PathLike[str] | None = None) -> Gallery:
        """Opens a gallery file, or starts an empty gallery. It is searched on this engine's device."""
        return Gallery(self._service.open_gallery(path), self.dimension)

    def identities(
        self,
        path: str | PathLike[str] | None = None,
        *,
        threshold: float | None = None,
        evidence: int = 10,
        forget_after: float = 86400,
        max_people: int = 10000,
        track_timeout: float = 5,
        hindsight: bool = False,
    ) -> Identities:
        """Starts with the people that `Identities.save` wrote at `path`, or with nobody.

        `threshold` is the similarity that one pair of strangers in a thousand reaches. By default it is the one that a
        centred model stores, or it is measured from tracks that are in view together, and nobody is matched until
        then. A track is matched once it has `evidence` embeddings, and ends after `track_timeout` seconds unseen.
        People are forgotten after `forget_after` seconds unseen, and past `max_people` those seen longest ago are.
        With `hindsight`, no track is given a person until `Identities.settle`, which is more often right.
        """
        settings = {
            "threshold": threshold,
            "evidence": evidence,
            "forget_after": forget_after,
            "max_people": max_people,
            "track_timeout": track_timeout,
            "hindsight": hindsight,
        }
        return Identities(self._service.open_identities(path, settings), self.dimension)

    def counters(self) -> Counters:
        """Its frames, boxes and delays since it was made, which are what `--log json` gives of a live run."""
        (frames, embedded, suppressed, failed), times = self._service.counters()
        return Counters(frames, embedded, suppressed, failed, *times)
