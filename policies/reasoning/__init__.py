"""Strategies that search a language model's reasoning under a budget of tokens."""

from moorage.policies.reasoning.adaptive import Adaptive
from moorage.policies.reasoning.consistency import SelfConsistency
from moorage.policies.reasoning.dpts import Dpts
from moorage.policies.reasoning.ssdp import Ssdp
from moorage.policies.reasoning.tree import Strategy

STRATEGIES: dict[str, Strategy] = {
    "adaptive": Adaptive(),
    "dpts": Dpts(),
    "ssdp": Ssdp(),
    "self-consistency": SelfConsistency(),
}
# Raise it when a strategy changes, so that results from before and after are never mixed.
REVISION = 1
