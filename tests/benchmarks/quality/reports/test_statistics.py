"""Confidence intervals and verdicts, on simulated candidates with known accuracies."""

from random import Random
from statistics import fmean

import pytest
from scipy import stats

from sennit.adapters.testing import Scripted
from sennit.benchmarks import Item, evaluate
from sennit.benchmarks.quality.reports.statistics import estimate_accuracy, estimate_difference

TRIAL_COUNT = 300


def simulate_scores(random, item_count, repeats, accuracies):
    """Return each candidate's item scores, correlated through a random effect for each item."""
    scores = [[] for _ in accuracies]
    for _ in range(item_count):
        item_effect = random.uniform(-1, 1)
        for candidate_scores, accuracy in zip(scores, accuracies, strict=True):
            probability = accuracy + item_effect * min(accuracy, 1 - accuracy)
            candidate_scores.append(fmean(random.random() < probability for _ in range(repeats)))
    return scores


@pytest.mark.parametrize(
    ("item_count", "repeats", "accuracy_a", "accuracy_b"),
    [(30, 1, 0.5, 0.5), (200, 1, 0.9, 0.8), (50, 5, 0.6, 0.4)],
)
def test_intervals_have_about_95_percent_coverage(item_count, repeats, accuracy_a, accuracy_b):
    random, accuracy_coverage, difference_coverage = Random(1), 0, 0
    for _ in range(TRIAL_COUNT):
        scores_a, scores_b = simulate_scores(random, item_count, repeats, (accuracy_a, accuracy_b))
        accuracy = estimate_accuracy(scores_a)
        difference = estimate_difference([x - y for x, y in zip(scores_a, scores_b, strict=True)])
        accuracy_coverage += accuracy.low <= accuracy_a <= accuracy.high
        difference_coverage += difference.low <= accuracy_a - accuracy_b <= difference.high
    assert 0.92 <= accuracy_coverage / TRIAL_COUNT <= 0.99
    assert 0.92 <= difference_coverage / TRIAL_COUNT <= 0.99


@pytest.mark.parametrize(
    ("correct_count", "item_count"), [(0, 1), (0, 40), (14, 40), (999, 1000), (7, 7)]
)
def test_intervals_match_scipy(correct_count, item_count):
    scores = [1] * correct_count + [0] * (item_count - correct_count)
    accuracy, difference = (
        estimate_accuracy(scores),
        estimate_difference([score / 2 for score in scores]),
    )
    wilson = stats.binomtest(correct_count, item_count).proportion_ci(method="wilson")
    low, high = stats.ttest_1samp(
        [*(score / 2 for score in scores), -1, 1], 0
    ).confidence_interval()
    assert (accuracy.low, accuracy.high) == pytest.approx(wilson)
    assert (difference.low, difference.high) == pytest.approx((max(low, -1), min(high, 1)))


async def test_equal_candidates_have_no_significant_difference():
    random = Random(1)
    models = {str(n): Scripted(lambda _: random.choice("01")) for n in range(20)}
    report = await evaluate(models, [Item("?", "1")] * 100)
    assert {pair.verdict for pair in report.pairs} == {"cannot tell"}


async def test_identical_repeats_do_not_narrow_intervals():
    models = {"a": Scripted("0", repeat=True), "b": Scripted("1", repeat=True)}
    items = [Item(f"{n}?", str(n % 3)) for n in range(10)]

    single, repeated = [await evaluate(models, items, repeats=repeats) for repeats in (1, 8)]

    assert repeated.models["a"].accuracy == single.models["a"].accuracy
    assert repeated.pairs == single.pairs
    assert (repeated.models["a"].items, repeated.models["a"].attempts) == (10, 80)


@pytest.mark.parametrize(
    ("item_count", "verdict"), [(1, "cannot tell"), (3, "cannot tell"), (9, "a is better")]
)
async def test_verdict_requires_enough_items(item_count, verdict):
    models = {"a": Scripted("1", repeat=True), "b": Scripted("2", repeat=True)}
    assert (await evaluate(models, [Item("?", "1")] * item_count)).pairs[0].verdict == verdict
