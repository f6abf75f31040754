"""What one call to one model is charged: an estimate at admission, and its use at the end."""

import time
from statistics import median_low
from typing import Any

from coordinator.service.inference.calibration import UNKNOWN_LENGTH, Calibration, Profile, Sample
from coordinator.service.inference.model_call import ModelCall
from coordinator.service.inference.scanner import Scanner
from coordinator.service.inference.tally import Tally

_TOKENS_PER_IMAGE = 500
_MOST_TOKENS = 10**9
_SECONDS_TO_BEGIN = 2


class Meter:
    def __init__(self, calibration: Calibration, call: ModelCall, model: str, caller: str) -> None:
        self._calibration = calibration
        self._call, self._demand = call, call.demand
        self._model, self._caller = model, caller
        self._sent_at: float | None = None
        profile = self._profile()
        on_llama = profile.kind == "llama-server"
        self._bound = self._demand.llama_bound if on_llama else self._demand.bound
        self.input_tokens = self._input_tokens(profile)
        self._margin = profile.margin(self.input_tokens)
        self._max_output_tokens = self._in_all_answers(self._bound or profile.high_length)

    def admission_options(self, *, with_margin: bool = True) -> dict[str, Any]:
        """Without a margin, many calls at once would each take a little more than was left."""
        return {
            "estimated_input_tokens": self.input_tokens + self._margin * with_margin,
            "max_output_tokens": self._max_output_tokens,
            "open_ended": (self._demand.answers > 0 and not self._bound) or None,
        }

    def likely_output_tokens(self) -> int:
        return min(self._in_all_answers(self._profile().usual_length), self._max_output_tokens)

    def usual_size(self) -> tuple[int, int]:
        """Its input and output, but no more than is usual: others may fit where it would not."""
        profile = self._calibration.profile(self._model, self._call.route, None)
        prompts = [each.prompt[1] for each in profile.samples if each.prompt] or [self.input_tokens]
        return min(self.input_tokens, median_low(prompts)), self.likely_output_tokens()

    def start(self) -> None:
        """The call is on its way to the runtime."""
        self._sent_at = time.monotonic()

    def void(self) -> None:
        """The runtime refused the call, or never got it."""
        self._sent_at = None

    def usage(self, scanner: Scanner | None, kind: str, *, stopped: bool) -> dict[str, int]:
        """`stopped`: the gateway broke the call off, while the runtime was still at work."""
        if self._sent_at is None:
            return {}
        seconds = time.monotonic() - self._sent_at
        tally = scanner.tally if scanner else Tally()
        counts = tally.counts()
        if scanner and (scanner.error or scanner.failure) and not (tally.size or counts):
            return {}  # a refusal in all but its status
        if not self._demand.answers:
            counts.setdefault("output_tokens", 0)
        uncounted = self._demand.answers and tally.uncounted.size
        if "input_tokens" in counts and "output_tokens" in counts and not uncounted:
            if scanner and scanner.complete and not scanner.failure:
                self._learn(kind, counts, tally, seconds)
            return counts

        profile = self._profile()
        counts.setdefault("input_tokens", self._input_tokens(profile))
        unseen = not (scanner.streaming or scanner.ended) if scanner else not self._call.streams
        if uncounted:
            more = max(profile.output_tokens(tally.uncounted), 1)
        elif unseen and (stopped or scanner):
            # A provider finishes the answer and bills it, whether or not anyone waits.
            whole = kind == "remote" or scanner
            more = self.likely_output_tokens() if whole else profile.output_tokens_in(seconds)
            more = min(more, self._max_output_tokens)
        elif stopped and kind == "remote" and not tally.size:  # it may have been reasoning unseen
            more = profile.output_tokens_in(max(seconds - _SECONDS_TO_BEGIN, 0))
        else:
            more = 0
        if self._bound:
            more = min(more, self._max_output_tokens)
        return counts | {"output_tokens": counts.get("output_tokens", 0) + more, "estimated": 1}

    def _learn(self, kind: str, counts: dict[str, int], tally: Tally, seconds: float) -> None:
        demand, output = self._demand, counts["output_tokens"]
        is_text = not (demand.media or demand.token_ids or demand.refers) and demand.answers <= 1
        length = output // max(demand.answers, 1)
        is_cut = self._bound is not None and self._bound <= length < UNKNOWN_LENGTH
        sample = Sample(
            caller=self._caller,
            prompt=(demand.text_bytes, counts["input_tokens"]) if is_text else None,
            text=tally.text,
            output_tokens=output,
            length=None if is_cut else length,
            seconds=seconds,
        )
        self._calibration.learn(self._model, self._call.route, kind, sample)

    def _profile(self) -> Profile:
        return self._calibration.profile(self._model, self._call.route, self._caller)

    def _input_tokens(self, profile: Profile) -> int:
        demand = self._demand
        text = profile.input_tokens(demand.text_bytes) if demand.text_bytes else 0
        return min(text + demand.token_ids + demand.media * _TOKENS_PER_IMAGE, _MOST_TOKENS)

    def _in_all_answers(self, tokens: int) -> int:
        return min(tokens * self._demand.answers, _MOST_TOKENS)
