"""Scores solutions with a reward model that has one of transformers' own classification heads."""

from collections.abc import Sequence

from moorage.errors import BadInputError
from moorage.llm.search.extra import network, package, pretrained
from moorage.units import printable

_HEADS = "ForSequenceClassification", "ForTokenClassification"


class RewardModel:
    def __init__(self, name: str, device: str | None, batch: int) -> None:
        config = pretrained("AutoConfig", "--scorer", name)
        kind = (config.architectures or ["unknown"])[0]
        head = next(filter(kind.endswith, _HEADS), None)
        if head is None or config.num_labels > 2:
            raise BadInputError(
                f"--scorer=reward:{printable(name)}: it is a {printable(kind)}, not a classifier "
                "with one or two labels; call it from a scorer of your own"
            )
        self._model = network(f"AutoModel{head}", "--scorer", name, device)
        # The newest step is the one to judge, so a long text loses its start.
        self._tokenizer = pretrained(
            "AutoTokenizer", "--scorer", name, padding_side="right", truncation_side="left"
        )
        context_tokens = getattr(config, "max_position_embeddings", None) or 1 << 20
        self._most_tokens = min(self._tokenizer.model_max_length, context_tokens)
        # A decoder finds a padded text's last token by this.
        pad = self._tokenizer.pad_token_id
        self._batch = batch if pad is not None and pad == config.pad_token_id else 1

    def __call__(self, question: str, solutions: Sequence[str]) -> list[float]:
        firsts = range(0, len(solutions), self._batch)
        batches = (solutions[first : first + self._batch] for first in firsts)
        return [score for batch in batches for score in self._scores(question, batch)]

    def _scores(self, question: str, solutions: Sequence[str]) -> list[float]:
        torch, tokenizer = package("torch"), self._tokenizer
        options = {"padding": len(solutions) > 1, "truncation": True, "return_tensors": "pt"}
        options["max_length"] = self._most_tokens
        if tokenizer.chat_template:
            asked = {"role": "user", "content": question}
            chats = [[asked, {"role": "assistant", "content": each}] for each in solutions]
            inputs = tokenizer.apply_chat_template(chats, return_dict=True, **options)
        else:
            inputs = tokenizer([question] * len(solutions), list(solutions), **options)
        with torch.inference_mode():
            logits = self._model(**inputs.to(self._model.device)).logits.float()
        if logits.ndim == 3:
            logits = logits[range(len(logits)), inputs["attention_mask"].sum(1) - 1]
        good = logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(1)
        return list(good[:, -1].tolist())
