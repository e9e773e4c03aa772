"""Attention, forward: softmax(score(Q @ Kᵀ)) @ V, built in or with a user's own score."""

from .operator import attention_operator

OPERATORS = {"attention": attention_operator("")}

__all__ = ["OPERATORS", "attention_operator"]
