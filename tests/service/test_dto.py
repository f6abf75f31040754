"""Bodies that the protocol's own validators accept and refuse."""

import json
from pathlib import Path

import pytest
from pydantic import ValidationError

from coordinator.runners import dto, management_dto

CASES = json.loads(Path(__file__).with_name("dto_cases.json").read_text())
MODELS = vars(dto) | vars(management_dto)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['schema']}: {case['why']}")
def test_case(case):
    name = case["schema"].removesuffix("Schema")
    model = MODELS[name[0].upper() + name[1:]]
    if case["valid"]:
        kept = model.model_validate(case["body"]).model_dump(exclude_unset=True, by_alias=True)
        model.model_validate(kept)
    else:
        with pytest.raises(ValidationError):
            model.model_validate(case["body"])
