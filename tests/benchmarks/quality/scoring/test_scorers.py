"""Scoring with rules, functions and judges."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sennit.actors import L, Price, Unavailable
from sennit.adapters.testing import Scripted
from sennit.benchmarks import EvalError, Item, Judge, Pairwise, evaluate

ITEMS = [Item("One?", "1"), Item("Two?", "2")]


def create_constant_model(text):
    return Scripted(text, repeat=True)


async def score_reply(scorer, reply, target, *other_targets, **item_fields):
    items = [Item("?", value, **item_fields) for value in (target, *other_targets)]
    report = await evaluate({"m": create_constant_model(reply)}, items, scorer, limit=1)
    return report.models["m"].correct


@pytest.mark.parametrize(
    ("scorer", "reply", "target", "expected"),
    [
        ("exact", ' "PARIS." ', "Paris", True),
        ("exact", "It is Paris", "Paris", False),
        ("exact", "5", ".5", False),
        ("exact", "colour", ("color", "colour"), True),
        ("contains", "It is  new\nYork, I think.", "New York", True),
        ("contains", "I do not know", "no", False),
        ("contains", "It is 4.5 or 14", "4", False),
        ("contains", "It is -5.", "5", False),
        ("contains", "Gate B-5", "5", True),
        ("contains", "首都是北京。", "北京", True),
        ("number", "3 + 4, so $1,200.00.", "2 + 2\n#### 1200", True),
        ("number", "18 or 19", "18", False),
        ("number", "No idea", "0", False),
        ("number", "It is -5", "5", False),
        ("number", "It is 3.5", "3,5", True),
        ("number", "Es sind 3,5.", "3,5", True),
        ("number", "It is 5", "3,5", False),
        ("number", "It is 1234.5", "1.234,50 €", True),
        ("number", "It is -1200", "($1,200)", True),
        ("number", "It is 100000", "1E+05", True),
        ("number", "It is 1234567", "1 234 567", True),
        ("number", "It is 3.5", "3,5 kg", True),
        ("number", "It is 12.5", "１２．５", True),
        ("number", "(5)", "5", True),
        ("number:comma", "It is 1234", "1.234", True),
        ("choice", "(b)", "B", True),
        ("choice", "A good guess is C.", "C", True),
        ("choice", "A is wrong, so the answer is **B**.", "B", True),
        ("choice", "B) Oslo, and not C", "B", True),
        ("choice", "Either A or B", "A", False),
        ("choice", "The answer is A or B", "A", False),
        ("choice:spam,not spam", "This is not spam.", "not spam", True),
        ("choice:spam,not spam", "This is not spam.", "spam", False),
        ("choice:yes,no", "Yes or no? Answer: no", "no", True),
        ("choice:yes,no", "Yes and no", "yes", False),
        ("regex", "Call 555-1234", r"\d{3}-\d{4}", True),
        (r"regex:<a>(.*?)</a>", "<a>x</a> no, <a>Y</a>", "y", True),
        (r"regex:<a>(.*?)</a>", "y", "y", False),
    ],
)
async def test_rule_scores_reply(scorer, reply, target, expected):
    assert await score_reply(scorer, reply, target) == expected


async def test_decimal_separator_is_detected_from_other_targets():
    assert await score_reply("number", "1234", "1.234", "2,5", semicolon_delimited=True) == 1
    assert await score_reply("number", "1234", "1.234", "2.5", semicolon_delimited=True) == 0


@pytest.mark.parametrize(
    ("scorer", "targets", "message"),
    [
        ("number", ["1", "many"], "line 2: The target 'many'"),
        ("number", ["3/4"], "line 1: The target '3/4'"),
        ("number", ["#DIV/0!"], "line 1: The target"),
        ("number", ["1,234"], "line 1: .* number:comma"),
        ("number", ["1,5", "2.5"], "line 1: .* line 2: "),
        ("exact", ["1", ()], "line 2: The target is empty"),
        ("exact", [()], "--target"),
        ("regex", ["("], "line 1: .* not a regular expression"),
        ("choice:a,b", ["c"], "line 1: .* not one of"),
        ("exact", [4], "Item 1 needs a string"),
        ("numbr", ["1"], "Did you mean 'number'"),
        (lambda reply: 1, ["1"], "`scorer` must take"),
    ],
)
async def test_invalid_scorer_or_target_is_rejected_before_any_call(scorer, targets, message):
    items = [
        Item("?", target, location=f"line {number}", semicolon_delimited=True)
        for number, target in enumerate(targets, 1)
    ]
    model = create_constant_model("1")
    with pytest.raises(EvalError, match=message):
        await evaluate({"m": model}, items, scorer)
    assert model.requests == []


async def test_function_can_read_row_and_return_fraction():
    assert await score_reply(lambda reply, target, row: row["w"], "a", "b", row={"w": 0.25}) == 0.25


async def test_function_error_is_unscored_and_out_of_range_result_raises():
    report = await evaluate(
        {"m": create_constant_model("1")}, ITEMS, lambda reply, target: 1 / (2 - int(target))
    )
    assert (report.models["m"].correct, report.models["m"].unscored) == (1, 1)
    assert "ZeroDivisionError" in report.models["m"].list_warnings()[-1]

    with pytest.raises(EvalError, match="got 7"):
        await score_reply(lambda reply, target: 7, "a", "b")


async def test_function_model_calls_count_as_scorer_usage():
    async def score_with_model(reply, target):
        return await L.run(L.assistant, model=create_constant_model("yes")) == "yes"

    report = await evaluate({"m": create_constant_model("1")}, ITEMS, score_with_model)
    assert (report.models["m"].usage.calls, report.scorer_usage.calls) == (2, 2)


def create_judge_model(get_decision, **options):
    def respond(request):
        return json.dumps(
            {"reasoning": "Because.", **get_decision(json.loads(request.messages[-1].text))}
        )

    return Scripted(respond, **options)


async def test_judge_usage_is_reported_separately():
    judge = create_judge_model(
        lambda case: {"correct": case["reply"] == case["reference"]}, price=Price(1, 1)
    )
    model = Scripted("1", repeat=True, price=Price(0, 0))

    report = await evaluate({"m": model}, ITEMS, Judge(judge, "Be strict."))

    assert (report.models["m"].correct, report.models["m"].usage.usd) == (1, 0)
    assert report.scorer_usage.calls == 2
    assert report.scorer_usage.usd > 0
    assert "Be strict." in judge.requests[0].messages[0].text


async def test_invalid_judge_output_is_not_a_candidate_error():
    with pytest.raises(EvalError, match=r"The judge failed on every item\. InvalidOutput"):
        await evaluate(
            {"m": create_constant_model("1")}, ITEMS, Judge(create_constant_model("Hm."))
        )


@pytest.mark.parametrize(
    ("judge_type", "expected_scores"), [(Judge, [1, 1]), (Pairwise, [0.5, 0.5])]
)
async def test_item_with_judge_failure_is_excluded_for_all_candidates(judge_type, expected_scores):
    def get_decision(case):
        if case["question"] == "Two?" and "y" in case.values():
            raise Unavailable("Down.")
        return {"correct": True} if judge_type is Judge else {"better": "tie"}

    report = await evaluate(
        {"a": create_constant_model("x"), "b": create_constant_model("y")},
        ITEMS,
        judge_type(create_judge_model(get_decision)),
    )

    assert [summary.accuracy.value for summary in report.models.values()] == expected_scores
    assert (report.items, report.void, len(report.rounds)) == (1, 1, 2)
    assert (report.models["b"].errors, report.models["b"].unscored) == (0, 1)


async def test_pairwise_position_bias_results_in_tie():
    judge = create_judge_model(lambda case: {"better": "first"})
    report = await evaluate(
        {"a": create_constant_model("x"), "b": create_constant_model("y")}, ITEMS, Pairwise(judge)
    )
    assert (report.pairs[0].win_rate.value, report.pairs[0].verdict) == (0.5, "cannot tell")
    assert len(judge.requests) == 4


async def test_pairwise_win_rates_count_failed_attempt_as_loss():
    judge = create_judge_model(
        lambda case: {"better": "first" if case["first"] == "good" else "second"}
    )
    models = {
        "poor": create_constant_model("poor"),
        "good": create_constant_model("good"),
        "down": create_constant_model(Unavailable("Down.")),
    }

    report = await evaluate(models, [Item(f"Poem {n}?") for n in range(10)], Pairwise(judge))

    assert [summary.accuracy.value for summary in report.models.values()] == [0.5, 1, 0]
    assert [(pair.win_rate.value, pair.better) for pair in report.pairs] == [
        (0, "good"),
        (1, "poor"),
        (1, "good"),
    ]


TEXT_FRAGMENTS = [
    *"019.,-+eE/: \n()[]{}*$%\\'\"AbİßÅ٣²５\u202f\u2212\0",
    *(
        "answer is ",
        "\\boxed{",
        "e999",
        ",000",
        "{99999999999}",
        "(?i)",
        "[[",
        "9" * 5000,
        "(" * 5000,
    ),
]
TEXTS = st.lists(st.sampled_from(TEXT_FRAGMENTS) | st.text(max_size=2), max_size=5).map("".join)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # `re` warns about "[[" in a pattern.
@pytest.mark.parametrize("rule", ["exact", "contains", "number", "choice", "regex"])
@given(TEXTS, st.lists(TEXTS | st.tuples(TEXTS, TEXTS), min_size=1, max_size=2), st.none() | TEXTS)
def test_arbitrary_reply_and_target_yield_score_or_eval_error(rule, reply, targets, option):
    scorer = f"{rule}:{option}" if option and rule in ("choice", "regex") else rule
    try:
        assert asyncio.run(score_reply(scorer, reply, *targets)) in (0, 1)
    except EvalError as error:
        assert len(str(error)) < 500


@given(st.decimals(-(10**12), 10**12, places=2), st.sampled_from([",.", ".,", " ,", "'."]))
def test_number_rule_accepts_spreadsheet_formats(value, separators):
    target = f"{value:,}".translate(str.maketrans(",.", separators))
    assert asyncio.run(score_reply("number", f"So it is {value}.", target)) == 1
    assert asyncio.run(score_reply("number", f"So it is {value + 1}.", target)) == 0
