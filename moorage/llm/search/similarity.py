"""Embeds steps with a sentence-transformers model, for SSDP to tell which are alike."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from moorage.errors import BadInputError
from moorage.llm.search.extra import network, package, pretrained
from moorage.units import printable

# all-MiniLM-L6-v2 was trained on no more.
_MOST_TOKENS = 256
_BATCH = 32


class Embedder:
    def __init__(self, name: str, device: str | None) -> None:
        self._model = network("AutoModel", "--embedder", name, device)
        self._tokenizer = pretrained("AutoTokenizer", "--embedder", name)
        if self._tokenizer.pad_token is None:
            raise BadInputError(
                f"--embedder={printable(name)}: it has no token for padding; "
                "name a sentence-transformers model"
            )

    def __call__(self, texts: Sequence[str]) -> list[NDArray[np.float32]]:
        """The mean over each text's tokens, at length one, so that a product is a cosine."""
        torch = package("torch")
        distinct = sorted(dict.fromkeys(texts), key=len)
        vectors: dict[str, NDArray[np.float32]] = {}
        for first in range(0, len(distinct), _BATCH):
            some = distinct[first : first + _BATCH]
            inputs = self._tokenizer(
                some, padding=True, truncation=True, max_length=_MOST_TOKENS, return_tensors="pt"
            ).to(self._model.device)
            with torch.inference_mode():
                states = self._model(**inputs).last_hidden_state.float()
                sums = (states * inputs.attention_mask[..., None]).sum(1)
                units = torch.nn.functional.normalize(sums).cpu().numpy()
            vectors.update(zip(some, units, strict=True))
        return [vectors[text] for text in texts]
