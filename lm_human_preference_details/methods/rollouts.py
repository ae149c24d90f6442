"""Sampling responses, scoring them, and measuring them under the policy and the reference."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..engine.logprobs import read_responses
from ..engine.models import BarePolicy, Policy
from ..engine.packing import send
from ..engine.placing import in_use
from ..engine.sampling import is_end, sample
from ..engine.zero import independent_passes
from ..settings.policy import PPO, Args, PolicyTask
from ..text.queries import CutQuery
from ..train_policy_accelerate import PAD, Rollout, left_pad, masks, penalise, truncate

Scorer = Callable[[Sequence[CutQuery], Tensor], Tensor]  # queries, and their cut responses [B, T] -> scores [B]


def select(rollout: Rollout, rows: Tensor) -> Rollout:
    return Rollout(*(tensor[send(rows, tensor.device)] for tensor in rollout))


def with_ids_on_host(rollout: Rollout) -> Rollout:
    ids = torch.cat([rollout.prompts, rollout.responses], dim=1).cpu()  # one wait for both
    prompts, responses = ids.tensor_split([rollout.prompts.shape[1]], dim=1)
    return rollout._replace(prompts=prompts, responses=responses)


def longest_first(prompts: Tensor, responses: Tensor, together: bool = False) -> Tensor:
    """An order of the rows [B] in which neighbours need little padding, or else those of one prompt stay `together`."""
    order = (torch.cat([prompts, responses], dim=1) == PAD).sum(1).argsort(stable=True)
    return order[prompts[order].unique(dim=0, return_inverse=True)[1].argsort(stable=True)] if together else order


def keeps_sampled_logprobs(args: Args) -> bool:
    """G6: the pass before the only step finds the rollout's log-probs, and until then sampling's stand in for them.

    Those round differently. A reward can bear that only in fp32, and if no group's deviation magnifies it.
    """
    is_in_reward = args.ppo.kl_in == "reward" and args.rewards.kl_coef > 0
    is_bearable = not is_in_reward or (args.ppo.advantage, args.dtype) == ("rloo", "fp32")
    return args.ppo.has_one_step() and args.dropout == 0 and is_bearable


@dataclass
class Collector:
    policy: Policy | BarePolicy
    reference: PreTrainedModel | None
    score: Scorer
    task: PolicyTask
    ppo: PPO
    ends: Sequence[int] = ()  # the tokens that end a response, if any do
    truncate_token: int | None = None
    clip: float | None = None
    stay_sharded: bool = False
    compiled: tuple[int, int] | None = None  # see `sample`
    sampled_logprobs: Tensor | None = None  # [B, T], of the latest rollout, as the sampler found them

    def cut(self, responses: Tensor) -> tuple[Tensor, Tensor]:
        """A15, B11: what is scored of each response [B, T], and which have come to an end [B]."""
        scored, ended = truncate(responses, self.truncate_token, self.task.truncate_after)
        return scored, ended & is_end(responses, self.ends).any(1) if self.ends else ended

    @torch.no_grad()
    def collect(
        self,
        queries: Sequence[CutQuery],
        prompt_ids: list[list[int]],
        lap: Callable[[str], None] = lambda phase: None,
        as_sampled: bool = False,
    ) -> Rollout:
        """Sample, then measure the samples in micro-batches, or leave the log-probs `as_sampled`. A29: on each rank."""
        task, ppo, lm = self.task, self.ppo, self.policy.lm
        prompts = left_pad(prompt_ids, lm.device)
        with independent_passes(lm, self.stay_sharded):
            how = task.response_length, task.temperature, self.ends, self.compiled
            chunks = [sample(lm, part, *how) for part in prompts.split(ppo.local_rollout_batch_size)]
        responses, sampled = (torch.cat(tensors) for tensors in zip(*chunks, strict=True))
        self.sampled_logprobs = sampled
        lap("sample")

        scored, ended = self.cut(responses)
        scores = self.score(queries, scored).to(ended.device)
        if self.clip is not None:
            scores = scores.clamp(-self.clip, self.clip)  # C9
        scores = penalise(scores, ended, is_end(responses[:, 0], self.ends), task.penalty_reward_value)

        ids = prompts.cpu(), responses.cpu()
        order = longest_first(*ids, together=ppo.group_size > 1)
        # The reference reads the micro-batches that the policy does, so that the two round alike.
        batches = order.chunk(ppo.gradient_accumulation_steps) if as_sampled else order.split(ppo.pass_size())
        passes = [(ids[0][rows], ids[1][rows], task.temperature) for rows in batches]

        def join(results: Iterable[Tensor]) -> Tensor:
            return torch.cat(list(results))[order.argsort()]

        values = kl = torch.zeros(responses.shape, device=responses.device)
        if as_sampled:
            logprobs = sampled.clone()
        else:
            logprobs, _, values = map(join, zip(*(self.policy(*one) for one in passes), strict=True))
        if self.reference is not None:
            with in_use(self.reference, prompts.device):
                kl = logprobs - join(read_responses(self.reference, *one)[0] for one in passes)
        lap("score")
        _, has_value = masks(responses)
        return Rollout(prompts, responses, logprobs, values.where(has_value, 0), kl, scores, ended)
