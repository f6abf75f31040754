"""What a model's latest calls with exact counts say about those that have none.

It goes by medians, so that an odd call changes nothing. A caller with a few calls is judged by its
own, and none has more than a few of those by which newcomers are judged.
"""

import functools
from collections import OrderedDict
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from coordinator.service.inference.tally import BYTES_PER_TOKEN, Text

_PROFILES = 2048
_SAMPLES = 15
_FEW = 4
_TEMPLATE_TOKENS, _LONGEST_TEMPLATE = 12, 1000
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

    def input_tokens(self, size: int) -> int:
        template, per_byte = self._prompt_line
        return round(template + per_byte * size)

    def output_tokens(self, text: Text) -> int:
        known = [each for each in self.samples if each.text.size and each.output_tokens > _FEW]
        # The token that ends an answer is counted and not sent.
        per_piece = [(s.output_tokens - 1) / s.text.pieces for s in known if s.text.pieces]
        one_each = (
            0.8 <= median_low(per_piece) <= 1.05 if per_piece else text.size < 7 * text.pieces
        )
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
        """A quarter above the longest but one."""
        high = self.lengths[-2] * 5 // 4 + 1 if len(self.lengths) > 1 else 0
        return high if len(self.lengths) > _FEW else max(high, UNKNOWN_LENGTH)

    @functools.cached_property
    def _prompt_line(self) -> tuple[float, float]:
        """The template's tokens and the tokens in a byte, from the shortest and longest thirds."""
        prompts = sorted(each.prompt for each in self.samples if each.prompt)
        per_byte = 1 / BYTES_PER_TOKEN
        if not prompts:
            return _TEMPLATE_TOKENS, per_byte
        third = (len(prompts) + 2) // 3
        short, few = map(median_low, zip(*prompts[:third], strict=True))
        long, many = map(median_low, zip(*prompts[-third:], strict=True))
        if len(prompts) > _FEW and long - short >= max(_TELLING_BYTES, short / 2):
            per_byte = _plausible((many - few) / (long - short))
        elif short >= _TELLING_BYTES:
            per_byte = _plausible(median_low((n - _TEMPLATE_TOKENS) / size for size, n in prompts))
        template = median_low(tokens - per_byte * size for size, tokens in prompts)
        return min(max(template, 0), _LONGEST_TEMPLATE), per_byte


class Calibration:
    def __init__(self) -> None:
        self._profiles: OrderedDict[tuple[str, str, str | None], Profile] = OrderedDict()

    def profile(self, model: str, route: str, caller: str) -> Profile:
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
