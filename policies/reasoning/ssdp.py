"""Semantic Similarity-Based Dynamic Pruning (Kim et al., 2025): DPTS with like siblings merged."""

from dataclasses import dataclass
from typing import ClassVar

from moorage.policies.reasoning.dpts import Dpts
from moorage.policies.reasoning.tree import Node, Tree


@dataclass(frozen=True)
class Ssdp(Dpts):
    least_cosine: float = 0.75

    needs_similarity: ClassVar[bool] = True

    def kept(self, tree: Tree, parent: Node) -> list[Node]:
        """The best of each cluster, which is a child and those that are like it."""
        clusters: list[list[Node]] = []
        for child in parent.children:
            for cluster in clusters:
                if tree.similarity(cluster[0], child) >= self.least_cosine:
                    cluster.append(child)
                    break
            else:
                clusters.append([child])
        return [max(cluster, key=lambda node: node.score) for cluster in clusters]
