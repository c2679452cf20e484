"""Hypothesis, seeded and quick."""

import hypothesis

SEEDED = hypothesis.settings(derandomize=True, deadline=None, database=None, max_examples=40)


def given(*strategies, **named):
    return lambda test: SEEDED(hypothesis.given(*strategies, **named)(test))
