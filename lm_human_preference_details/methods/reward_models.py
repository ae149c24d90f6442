"""Our reward model, or any sequence classifier, as a source of reward. Each reads text as it did in training."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from ..engine.models import RewardModel
from ..engine.packing import HOST, has_plain_attention, hidden_states, send
from ..engine.pretrained import Pretrained, open_pretrained
from ..engine.resuming import fingerprint
from ..engine.stock import check_scores, with_its_head
from ..settings.common import RewardSource, Task
from ..settings.errors import require, warn, warn_later
from ..settings.inheriting import saved_folder
from ..settings.records import check_version
from ..text.chat import Prompter, as_chat
from ..text.codec import Query
from ..text.cutting import SHORTEN, fit_turns
from ..train_policy_accelerate import PAD, left_pad, model_inputs, reads_eos, unpadded

Encoded = tuple[list[int], list[int] | None]  # ids and, for a pair of texts, the types that tell its parts apart


def find_label(label: str, names: dict[int, str], model_flag: str) -> int:
    flag = model_flag.rpartition(".")[0] + ".label"
    require(names or not label, f"{flag} is for a classifier, and {model_flag} gives one score; drop it")
    found = [index for index, name in names.items() if label.casefold() == name.casefold()]
    found += [index for index in names if label == str(index)]
    unnamed = f"the classifier's labels are {list(names.values())[:20]}; give {flag} the one to reward"
    require(found or (not label and len(names) <= 1), unnamed)
    return found[0] if found else 0


class ScoringModel:
    """Opening it loads no weights."""

    def __init__(
        self,
        source: RewardSource,
        flag: str,
        task: Task,
        trust_remote_code: bool = False,
        base: Pretrained | None = None,
    ) -> None:
        """A source with no name is an untrained head on the `base`, and reads as that does."""
        self.name, self.source = saved_folder(source.trained_model), source
        if base and not self.name:
            opened = open_pretrained(base.name, flag, trust_remote_code, bos=base.config.reads_bos)
        else:
            opened = open_pretrained(self.name, flag, trust_remote_code)
        config, tokenizer = opened.config, opened.codec.tokenizer
        self.saved: dict[str, Any] = getattr(config, "reward_model", {})  # what the reward trainer recorded
        self.is_ours = bool(self.saved) or not self.name
        unfit = f"{self.name} is not a reward model; give {flag} a saved reward model or a sequence classifier"
        require(self.is_ours or opened.is_classifier, unfit)
        check_version(self.saved, self.name)
        self.label = find_label(source.label, {} if self.is_ours else config.id2label, flag)
        kind = type(config)
        self.is_causal = kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        self.is_causal &= kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING
        self.is_causal_scorer = self.is_causal and config.num_labels == 1

        if self.saved:  # it reads text in the form that it was trained on, whatever form the policy writes in
            self.wants_eos, has_template = reads_eos(self.saved, False), self.saved.get("chat_template")
            as_stock = self.saved.get("whole_exchange", False)
        else:
            self.wants_eos, has_template = task.stop_at_eos, task.chat_template or not self.is_ours
            as_stock = bool(self.name) or not base or base.codec.in_context
        if not has_template:
            tokenizer.chat_template = None
        self.codec = replace(
            opened.codec,
            trusts_text=self.saved.get("trust_special_tokens", task.trust_special_tokens),
            added_tokens=self.saved.get("added_tokens", task.added_tokens and not self.saved),
        )
        self.pretrained, self.prompter = replace(opened, codec=self.codec), Prompter(self.codec)
        self.reads_exchange = self.codec.has_template and as_stock
        is_encoder = not (self.is_ours or self.is_causal or self.codec.has_template)
        not_encoder = f"--rewards.pair is for an encoder, which {opened.name} is not; drop it"
        require(is_encoder or source.pair is None, not_encoder)
        self.reads_pair = is_encoder and (config.num_labels == 1 if source.pair is None else source.pair)
        if self.reads_pair and source.pair is None:
            one_output = f"{self.name} has one output, so it reads a pair of texts"
            warn_later(flag, f"{one_output}; --rewards.pair False joins them into one")
        if not task.lengths_from_data or (self.is_ours and not self.reads_exchange):  # else it is cut to fit
            longest = task.query_length + task.response_length + len(self.join(Query(""), [], []))
            opened.require_fit(longest, "a query with its response", SHORTEN)
        self.model: Any = None
        self.shortened = 0  # texts that were too long to score whole

    def fingerprint(self) -> Any:
        return fingerprint(self.name)

    def reward_model(self, dtype: torch.dtype = torch.float32, hollow: bool = False) -> RewardModel:
        if not self.name:
            return RewardModel(self.pretrained.load(AutoModelForCausalLM, dtype, hollow))
        classifier = self.pretrained.load(AutoModelForSequenceClassification, dtype, hollow)
        return with_its_head(classifier, self.pretrained, check=not hollow)

    def load(self, place: Callable[[Any], Any], batch_size: int, dtype: torch.dtype, hollow: bool = False) -> None:
        """Unless it has been given a `model`."""
        self.batch_size = batch_size
        if not self.name:
            warn("--rewards.trained_model is empty, so scores come from an untrained head")
        if self.model:
            return
        if self.is_ours:
            self.model = self.reward_model(dtype, hollow)
        else:
            self.model = self.pretrained.load(AutoModelForSequenceClassification, dtype, hollow)
            if not hollow:
                check_scores(self.model, self.classify, self.codec.tokenizer, self.log_odds)
        self.model = place(self.model)

    def join(self, query: Query, query_ids: list[int], response: list[int]) -> list[int]:
        """A3: our reward model reads no prefix or suffix. B8: it reads EOS if it was trained to."""
        return self.prompter(query, query_ids) + response + ([self.codec.eos] if self.wants_eos else [])

    def encode(self, query: Query, response: str) -> Encoded:
        """The whole exchange in a chat template, a pair, or one text with the special tokens of stock use."""
        codec, options = self.codec, {"split_special_tokens": not self.codec.trusts_text, "verbose": False}
        if self.reads_exchange:
            return as_chat(codec, query, response), None
        if self.reads_pair:
            pair = codec.tokenizer([query.text], [response], **options)  # in lists, or an empty response would be none
            return pair.input_ids[0], pair.get("token_type_ids", [None])[0]
        if query.messages and not codec.has_template and query.text[-1:].strip() and response[:1].strip():
            response = f" {response}"  # a turn's first word must not be glued to the last one's
        if self.is_ours:
            return self.join(query, codec.encode(query.text), codec.encode_response(response, query.text)), None
        ids = codec.tokenizer.encode(query.text + response, **options)
        if self.wants_eos and self.is_causal_scorer and ids[-1:] != [codec.eos]:
            ids.append(codec.eos)
        return ids, None

    def fitted(self, query: Query, response: str) -> Encoded:
        """Text can take more of the reward's tokens than the policy's. The query's start goes first, and is counted."""
        encoded, limit = self.encode(query, response), self.pretrained.context
        if len(encoded[0]) <= limit:
            return encoded
        self.shortened += 1
        if self.codec.has_template:
            query, (response,) = fit_turns(query, [response], lambda *pair: self.encode(*pair)[0], limit, SHORTEN)
            return self.encode(query, response)
        while len(encoded[0]) > limit:
            if not query.text:
                response = response[: len(response) * 15 // 16]
            query = replace(query, text=query.text[len(query.text) // 16 + 1 :])
            encoded = self.encode(query, response)
        return encoded

    def score_texts(self, queries: Sequence[Query], responses: Sequence[str]) -> Tensor:
        """Bare queries, and responses without their closing EOS -> scores [B]."""
        return self.score(list(map(self.fitted, queries, responses)))

    @torch.no_grad()
    def score(self, rows: Sequence[Encoded]) -> Tensor:
        self.pretrained.require_fit(max(len(ids) for ids, _ in rows), "a query with its response", SHORTEN)
        parts = []
        for start in range(0, len(rows), self.batch_size):
            batch, types = zip(*rows[start : start + self.batch_size], strict=True)
            ids = left_pad(batch, HOST)
            parts.append(self.model(ids) if self.is_ours else self.classify(ids, list(types) if all(types) else None))
        scores = torch.cat(parts)
        require(scores.isfinite().all(), f"{self.name} gave a score that is NaN or infinite; check its weights")
        return scores

    def classify(self, ids: Tensor, types: list[Any] | None = None) -> Tensor:
        """[B, L] -> the label's log-odds [B]. `types` tell the two parts of each pair apart."""
        if self.is_causal:
            config = self.model.config.get_text_config()
            if config.pad_token_id is None or not self.reads_exchange:
                config.pad_token_id = PAD  # the stock head would skip our closing EOS, if that doubles as the pad
            if has_plain_attention(self.model):  # as its own pass, but it reads a shared query once
                last = ((ids != PAD) & (ids != config.pad_token_id)).cumsum(1).argmax(1, keepdim=True)
                return self.log_odds(self.model.score(hidden_states(self.model.base_model, ids, last))[:, 0])
            return self.log_odds(self.model(**send(model_inputs(ids), self.model.device), use_cache=False).logits)
        rows = {"input_ids": unpadded(ids)} | ({"token_type_ids": types} if types else {})
        # An encoder reads its first column.
        batch = self.codec.tokenizer.pad(rows, padding_side="right", return_tensors="pt")
        return self.log_odds(self.model(**batch.to(self.model.device)).logits)

    def log_odds(self, logits: Tensor) -> Tensor:
        logits, others = logits.float(), [index for index in range(logits.shape[1]) if index != self.label]
        if not others or self.pretrained.config.problem_type in ("multi_label_classification", "regression"):
            return logits[:, self.label]
        return logits[:, self.label] - logits[:, others].logsumexp(1)
