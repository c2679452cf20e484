"""Exploring by detours, which is εz-greedy (Dabney et al., 2021).

Random steps mostly undo each other, so a chicken that takes them never crosses the road. A detour
holds one random action for a while. Most are short, and a few are very long.
"""

import torch
from torch import Tensor

LONGEST = 100  # steps


class Detours:
    """The detour that each of E games is on, if any."""

    def __init__(self, games: int, device: str) -> None:
        self.action = torch.zeros(games, dtype=torch.int64, device=device)
        self.steps_left = torch.zeros_like(self.action)
        self.odds = torch.arange(1, LONGEST + 1, device=device) ** -2.0  # of each length: Zipf's

    def take(self, planned: Tensor, legal: Tensor, epsilon: float) -> Tensor:
        """The actions to play [E], in place of those `planned`. `legal` is [E, A].

        A game that is not on a detour begins one with the chance ε.
        """
        E = len(planned)
        still_legal = legal.gather(1, self.action[:, None])[:, 0]
        self.steps_left *= still_legal

        begins = (self.steps_left == 0) & (torch.rand(E, device=planned.device) < epsilon)
        action = torch.multinomial(legal.float(), 1)[:, 0]
        length = torch.multinomial(self.odds, E, replacement=True) + 1
        self.action = torch.where(begins, action, self.action)
        self.steps_left = torch.where(begins, length, self.steps_left)

        on_detour = self.steps_left > 0
        self.steps_left = (self.steps_left - 1).clamp(min=0)
        return torch.where(on_detour, self.action, planned)
