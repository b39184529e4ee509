"""New arrays that lie in memory as they do in their file, so that the disk fills them itself."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from moorage.checkpoint.arena import ALIGN_BYTES, HUGE_BYTES, LARGE_BYTES, MAPPING_BYTES, Mapping
from moorage.checkpoint.chunks import Chunk
from moorage.checkpoint.manifest import Array, File
from moorage.checkpoint.providers.contract import Bytes

# A smaller gap between two arrays is not worth breaking a huge page for.
_GAP_BYTES = 64 << 10


@dataclass
class _Image:
    """A run of whole chunks of one file, from `origin` on."""

    origin: int
    mapping: Mapping
    # The start and the end of each array in the mapping.
    taken: list[tuple[int, int]] = field(default_factory=list)
    chunks: set[Chunk] = field(default_factory=set)


class Images:
    def __init__(self) -> None:
        # Where a chunk is to be read to.
        self.homes: dict[Chunk, Bytes] = {}
        self._images: dict[str, list[_Image]] = defaultdict(list)
        self._placed: set[tuple[str, int]] = set()

    def place(
        self, piece: Array, file: File, reserve: Callable[[int], bool]
    ) -> tuple[Bytes, set[Chunk]] | None:
        """The array, and chunks of which it needs no copy. Their other bytes must be reserved."""
        start, end, step = piece.start, piece.start + piece.size_bytes, file.chunk_bytes
        # A chunk that is not whole huge pages would cost more memory than is reserved for it.
        is_aligned = start % ALIGN_BYTES == step % HUGE_BYTES == 0
        if piece.size_bytes < LARGE_BYTES or not is_aligned or (file.name, start) in self._placed:
            return None
        chunks = {(file.name, index) for index in range(start // step, -(-end // step))}
        first, last = start - start % step, end + -end % step
        image = self._image_over(file, first, last)
        if not reserve(len(chunks - image.chunks if image else chunks) * step - piece.size_bytes):
            return None
        if image is None:
            image = _Image(first, Mapping(max(last - first, MAPPING_BYTES)))
            self._images[file.name].append(image)
        self._placed.add((file.name, start))
        image.taken.append((start - image.origin, end - image.origin))
        for chunk in chunks:
            # A chunk in two images is read to the first, and copied to the second.
            if chunk not in self.homes:
                self.homes[chunk] = image.mapping.view(chunk[1] * step - image.origin, step)
                image.chunks.add(chunk)
        return image.mapping.take(start - image.origin, piece.size_bytes), image.chunks

    def _image_over(self, file: File, first: int, last: int) -> _Image | None:
        for image in reversed(self._images[file.name]):
            if image.origin <= first and last <= image.origin + image.mapping.size_bytes:
                return image
        return None

    def trim(self) -> None:
        """Once the chunks have been read: give back what lies between the arrays."""
        for image in (image for images in self._images.values() for image in images):
            done, size_bytes = 0, image.mapping.size_bytes
            for start, end in [*sorted(image.taken), (size_bytes, size_bytes)]:
                if start - done >= _GAP_BYTES:
                    image.mapping.give_back(done, start)
                done = end
        self.homes.clear()
        self._images.clear()
