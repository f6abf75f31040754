"""What a model's latest calls with exact counts say about those that have none.

It goes by medians, so that an odd call changes nothing. A caller with a few calls is judged by its
own, and none has more than a few of those by which newcomers are judged.
"""

import functools
import itertools
from collections import OrderedDict
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from coordinator.service.inference.tally import BYTES_PER_TOKEN, Text

_PROFILES = 2048
_SAMPLES = 15
_FEW = 4
_TEMPLATE_TOKENS, _LONGEST_TEMPLATE = 16, 1000
_TELLING_BYTES = 200  # less text than this says little about the length of a token
_TOKENS_PER_SECOND = 30.0
UNKNOWN_LENGTH = 1024


class Sample(NamedTuple):
    caller: str
    prompt: tuple[int, int] | None
    """Its bytes and its tokens, if it was all text."""
    text: Text
    output_tokens: int
    length: int | None
    """The tokens of one answer, unless a low bound cut it short."""
    seconds: float


class Profile:
    """Estimates from some samples, or from none."""

    def __init__(self, samples: Sequence[Sample] = (), kind: str | None = None) -> None:
        self.samples = samples
        self.kind = kind
        """That of the runtime that answered last."""
        # Now, so that the next caller does not wait for it.
        self._prompts = sorted(each.prompt for each in samples if each.prompt)
        self._template, self._per_byte = self._prompt_line()

    def input_tokens(self, size: int) -> int:
        return round(self._template + self._per_byte * size)

    def margin(self, input_tokens: int) -> int:
        """By how much an estimate of a prompt may be too low."""
        return input_tokens // 10 if self._prompts else input_tokens // 4 + 2 * _TEMPLATE_TOKENS

    def output_tokens(self, text: Text) -> int:
        known = [each for each in self.samples if each.text.size and each.output_tokens > _FEW]
        # The token that ends an answer is counted and not sent.
        agree = [
            abs(each.output_tokens - 1 - each.text.pieces) <= 1 + each.text.pieces / 20
            for each in known
            if each.text.pieces
        ]
        one_each = median_low(agree) if agree else text.size < 7 * text.pieces
        if one_each and text.pieces:
            return text.pieces
        per_byte = [each.output_tokens / each.text.size for each in known]
        return round(text.size * _plausible(median_low(per_byte or [1 / BYTES_PER_TOKEN])))

    def output_tokens_in(self, seconds: float) -> int:
        speeds = [each.output_tokens / each.seconds for each in self.samples if each.seconds]
        return round(seconds * median_low(speeds or [_TOKENS_PER_SECOND]))

    @functools.cached_property
    def lengths(self) -> list[int]:
        return sorted(each.length for each in self.samples if each.length is not None)

    @property
    def usual_length(self) -> int:
        return median_low(self.lengths or [UNKNOWN_LENGTH])

    @property
    def high_length(self) -> int:
        """Half above the longest but one: of calls that start together, the short end first."""
        high = self.lengths[-2] * 3 // 2 + 1 if len(self.lengths) > 1 else 0
        return high if len(self.lengths) > _FEW else max(high, UNKNOWN_LENGTH)

    def _prompt_line(self) -> tuple[float, float]:
        """The template's tokens and the tokens in a byte."""
        prompts, per_byte = self._prompts, 1 / BYTES_PER_TOKEN
        if not prompts:
            return _TEMPLATE_TOKENS, per_byte
        slopes = [
            (many - few) / (long - short)
            for (short, few), (long, many) in itertools.combinations(prompts, 2)
            if long >= short * 1.5 + _TELLING_BYTES
        ]
        if len(slopes) >= len(prompts):  # so no one prompt is in them all
            per_byte = _plausible(median_low(slopes))
        elif prompts[len(prompts) // 2][0] >= _TELLING_BYTES:
            per_byte = _plausible(median_low((n - _TEMPLATE_TOKENS) / (b or 1) for b, n in prompts))
        template = median_low(tokens - per_byte * size for size, tokens in prompts)
        return min(max(template, 0), _LONGEST_TEMPLATE), per_byte


class Calibration:
    def __init__(self) -> None:
        self._profiles: OrderedDict[tuple[str, str, str | None], Profile] = OrderedDict()

    def profile(self, model: str, route: str, caller: str | None) -> Profile:
        own = self._profiles.get((model.lower(), route, caller))
        if own and len(own.samples) >= _FEW:
            return own
        return self._profiles.get((model.lower(), route, None)) or Profile()

    def learn(self, model: str, route: str, kind: str, sample: Sample) -> None:
        for caller, share in ((sample.caller, _SAMPLES), (None, _FEW)):
            key = model.lower(), route, caller
            samples = [*self._profiles.pop(key).samples] if key in self._profiles else []
            theirs = [at for at, each in enumerate(samples) if each.caller == sample.caller]
            if len(theirs) >= share:
                del samples[theirs[0]]
            self._profiles[key] = Profile([*samples, sample][-_SAMPLES:], kind)
        while len(self._profiles) > _PROFILES:
            self._profiles.popitem(last=False)


def _plausible(tokens_per_byte: float) -> float:
    return min(max(tokens_per_byte, 1 / 12), 1)
