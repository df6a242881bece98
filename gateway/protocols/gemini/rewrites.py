"""The changes to a Gemini request that providers' rules name."""

from gateway.protocols.upstream.draft import Draft
from gateway.protocols.upstream.request import budget_for

_LEVEL, _BUDGET = (f"generationConfig.thinkingConfig.thinking{name}" for name in ("Level", "Budget"))


def budget_thinking(draft: Draft) -> None:
    if level := draft.get(_LEVEL):
        if not draft.has(_BUDGET):
            draft.change(_BUDGET, budget_for(level))
        draft.drop(_LEVEL)


REWRITES = {"budget_thinking": budget_thinking}
