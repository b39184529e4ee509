"""Turns a question into the text that the model continues."""

from collections.abc import Callable

from moorage.errors import BadInputError
from moorage.llm.search.extra import pretrained
from moorage.tables.source import open_text
from moorage.units import printable

_SLOT = "{question}"
_USUAL = _SLOT + "\n\nWork it out step by step, and put the final answer in \\boxed{}."
_MAX_BYTES = 1 << 22


def read_prompt(path: str | None) -> str:
    if path is None:
        return _USUAL
    try:
        with open_text(path, _MAX_BYTES) as (file, _):
            prompt = file.read()
        if "\ufffd" in prompt:
            raise BadInputError("it has bytes that are not UTF-8; save it as that")
        if _SLOT not in prompt:
            raise BadInputError(f"it has no {_SLOT}, for where the question goes")
    except BadInputError as error:
        raise BadInputError(f"--prompt={printable(path)}: {error}") from None
    return prompt.rstrip()


def prompter(prompt: str, template: str) -> Callable[[str], str]:
    """The chat template is applied here, since the chat API has no standard way to go on from
    half an answer. `template` names a model, or is `none`."""
    if template == "none":
        return lambda question: prompt.replace(_SLOT, question)
    try:
        tokenizer = pretrained("AutoTokenizer", "--template", template)
        if not tokenizer.chat_template:
            raise BadInputError(f"--template={printable(template)}: it has no chat template")
    except BadInputError as error:
        raise BadInputError(
            f"{error}; give --template the name or folder of a model that has the right one, "
            "or write --template=none"
        ) from None
    # Whoever tokenises the text adds this again.
    start = tokenizer.bos_token if tokenizer.bos_token_id in tokenizer("a").input_ids[:1] else ""

    def wrapped(question: str) -> str:
        turn = {"role": "user", "content": prompt.replace(_SLOT, question)}
        text: str = tokenizer.apply_chat_template(
            [turn], tokenize=False, add_generation_prompt=True
        )
        return text.removeprefix(start)

    return wrapped
