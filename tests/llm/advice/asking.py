"""Questions for the advice, about the models that its benchmark knows."""

from moorage.llm import traffic
from moorage.llm.advice import architecture, engine, gpus, load, ranking
from moorage.llm.advice.sharding import Layout

GIB = 2**30


def question(config, gpu="H100", count=1, per_node=8, preset="chat", **flags):
    flags = engine.Flags(**flags)
    model, gpu = architecture.read(config, flags.quantization), gpus.find(gpu)
    settled = engine.resolve(flags, model, gpu)
    lengths = load.summarise(traffic.load(preset), settled.max_model_len)
    return ranking.Question(model, settled, gpu, count, per_node, lengths)


def judged(config, tp=1, pp=1, gpu="H100", **options):
    return ranking.judge(question(config, gpu, tp * pp, **options), Layout(1, tp, pp))


def quantised(config, method, **fields):
    return config | {"quantization_config": {"quant_method": method, **fields}}
