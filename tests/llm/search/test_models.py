"""Real transformers models, made tiny and at random, so that nothing is fetched."""

import math
import shutil
from collections import Counter

import pytest

from moorage.errors import BadInputError
from moorage.llm.search.backend import Refused, Request
from moorage.llm.search.local import Local
from moorage.llm.search.prompt import prompter
from moorage.llm.search.reward import RewardModel
from moorage.llm.search.settings import Settings
from moorage.llm.search.similarity import Embedder
from tests.llm.search.server import stored, write_problems

pytestmark = pytest.mark.xdist_group("search-models")

WORDS = ["</s>", "<s>", "<pad>", "?", "▁1", "▁2", "▁3", "▁so"]
TEMPLATE = "<s>{% for m in messages %}{{ m.content }} so{% endfor %}"
TEXTS = ["1", "so 2 so 3 1 1", "3 2"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    import tokenizers
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("models")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: WORDS.index(w) for w in WORDS}, "?")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    words.decoder = tokenizers.decoders.Metaspace()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", "<s> $A $B", [("<s>", 1)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, bos_token="<s>", eos_token="</s>", pad_token="<pad>"
    )
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    shape |= {"num_attention_heads": 2, "vocab_size": len(WORDS), "max_position_embeddings": 64}
    shape |= {"eos_token_id": 0, "pad_token_id": 2, "initializer_range": 0.15}
    for kind, labels in ("CausalLM", 2), ("SequenceClassification", 1), ("TokenClassification", 2):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(num_labels=labels, **shape)
        getattr(transformers, f"LlamaFor{kind}")(config).save_pretrained(folder / kind)
        tokenizer.chat_template = None if kind == "TokenClassification" else TEMPLATE
        tokenizer.save_pretrained(folder / kind)
    return folder


def local(models, batch=8, temperature=1.0, top_p=1.0):
    name = str(models / "CausalLM")
    return Local(
        Settings("", name, name, "", "", None, "", 8, 16, temperature, top_p, 0, 1), batch, "cpu"
    )


def next_logprobs(models, ids):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(models / "CausalLM")
    return model(torch.tensor([ids])).logits[0].detach().log_softmax(-1)


def test_local_replies_keep_to_their_tokens_whatever_they_are_batched_with(models):
    requests = [Request(TEXTS[seed % 3], 1 + seed % 7, seed) for seed in range(21)]
    together, alone = local(models).generate(requests), local(models, batch=1).generate(requests)

    assert [reply[:3] for reply in together] == [reply[:3] for reply in alone]
    assert [each.logprob for each in together] == pytest.approx(
        [a.logprob for a in alone], abs=1e-4
    )
    assert {reply.finished for reply in together} == {True, False}
    # The batch goes on for a step in which neither row samples.
    early = next(ask for ask, reply in zip(requests, alone, strict=True) if reply.tokens < ask[1])
    tokens = local(models).generate([early])[0].tokens
    assert len(local(models, top_p=0.999).generate([early, Request("1", tokens, 0)])) == 2
    for request, reply in zip(requests, together, strict=True):
        assert reply.tokens == request.most_tokens or (
            reply.finished and reply.tokens < request.most_tokens
        )
        assert not reply.text[:1].isalnum()


def test_local_samples_follow_the_models_distribution(models):
    logprobs = next_logprobs(models, [1, 4])[-1]
    requests = [Request("1", 1, seed) for seed in range(1000)]
    replies = local(models, batch=1000, temperature=0.5).generate(requests)

    texts = ["", *(word.replace("▁", " ") for word in WORDS[1:])]
    counts = Counter(reply.text for reply in replies)
    shares = (2 * logprobs).softmax(0).tolist()
    assert [counts[text] / 1000 for text in texts] == pytest.approx(shares, abs=0.04)
    assert replies[0].logprob == pytest.approx(
        float(logprobs[texts.index(replies[0].text)]), abs=1e-4
    )
    narrow = local(models, batch=50, top_p=0.01).generate(requests[:50])
    assert {reply.text for reply in narrow} == {texts[logprobs.argmax()]}


def test_text_that_would_outgrow_the_model_is_refused_alone(models):
    long, short = local(models).generate([Request(" 1" * 60, 4, 0), Request("1", 60, 0)])

    assert isinstance(long, Refused) and "room for 64" in long.reason
    assert short.tokens


def test_chat_template_is_applied_without_a_second_start(models):
    assert prompter("{question}?", str(models / "CausalLM"))("1") == "1? so"
    with pytest.raises(BadInputError, match=r"it has no chat template.*--template=none"):
        prompter("{question}", str(models / "TokenClassification"))


@pytest.mark.parametrize("kind", ["SequenceClassification", "TokenClassification"])
def test_reward_model_judges_each_solution_by_its_end(models, kind):
    scores = RewardModel(str(models / kind), "cpu", 8)("2", TEXTS)

    assert scores == pytest.approx(RewardModel(str(models / kind), "cpu", 1)("2", TEXTS), abs=1e-5)
    assert len(set(scores)) == 3 and all(0 < score < 1 for score in scores)
    assert RewardModel(str(models / kind), "cpu", 8)("2", [" 1" * 500])


def test_embeddings_are_of_length_one_and_ignore_padding(models):
    embedder = Embedder(str(models / "CausalLM"), "cpu")
    one, other, _ = embedder(TEXTS)

    assert math.isclose(one @ embedder(TEXTS[:1])[0], 1, abs_tol=1e-5) and one @ other < 0.99


def test_embedder_that_cannot_pad_is_named(models, tmp_path):
    from transformers import AutoTokenizer

    folder = shutil.copytree(models / "CausalLM", tmp_path / "unpadded")
    AutoTokenizer.from_pretrained(folder, pad_token=None).save_pretrained(folder)

    with pytest.raises(BadInputError, match="unpadded: it has no token for padding"):
        Embedder(str(folder), "cpu")


def test_all_strategies_run_on_a_local_model_with_a_reward_model(models, command, tmp_path):
    flags = f"--model={models}/CausalLM", f"--embedder={models}/CausalLM", "--strategy=all"
    flags += f"--scorer=reward:{models}/TokenClassification", "--budget=60", "--device=cpu"
    problems = write_problems(tmp_path / "sums.jsonl", 2)
    done = command(problems, *flags, "--step-tokens=3", "--solution-tokens=12")

    results = stored(tmp_path / "out")
    assert (done.status, len(results)) == (0, 8)
    assert all(0 < each["tokens"] <= 60 for each in results)
    assert any(each["answer"] for each in results)


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--model=./absent", "--model=./absent: no such folder"),
        ("--model={}/SequenceClassification", "another kind of model, with no lm_head.weight"),
        ("--model=./cut", "--model=./cut: it cannot be loaded"),
        ("--scorer=reward:{}/CausalLM", "it is a LlamaForCausalLM, not a classifier"),
        ("--device=gpu", "--device=gpu: "),
    ],
)
def test_model_that_cannot_be_used_is_named(models, command, tmp_path, flag, said):
    shutil.copytree(models / "CausalLM", tmp_path / "cut")
    (tmp_path / "cut" / "model.safetensors").write_bytes(b"\1" * 100)
    problems = write_problems(tmp_path / "sums.jsonl", 1)
    done = command(problems, f"--model={models}/CausalLM", flag.format(models))

    assert done.status == 2 and said in done.err
