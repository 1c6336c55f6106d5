import os
from dataclasses import replace
from pathlib import Path

import pytest

from megatron_fp4.chat import load_tokenizer
from megatron_fp4.config.data import DataConfig
from megatron_fp4.config.training import RewardConfig
from megatron_fp4.data import PromptSet
from megatron_fp4.rewards import Grade, Grader, exact, maths
from tests.support.grading import PROMPT, grade, open_grader, response_to
from tests.support.runs import read_rows

RIGHT = [
    ("5", r"\boxed{5}"),
    ("5", "Answer: 5"),
    ("5", "#### 5"),
    ("025", "Answer: 25"),
    ("27.0", r"\boxed{27}"),
    ("2,125", "#### 2125"),
    ("2125", "#### 2,125\nHope that helps, 1 more?"),
    (r"\frac43", r"\boxed{\dfrac{4}{3}}"),
    (r"\frac43", "Answer: 4/3"),
    ("5", r"\boxed{4}, or rather \boxed{5}"),
    ("5", "\\boxed{4}. No, wait.\nAnswer: 5"),
    ("5", "The final answer is 4. I hope so. No: $\\boxed{5}$"),
    ("5", r"<think>\boxed{4}</think>The answer is 5."),
    ("5", "\\boxed{5}\nThis answer is correct."),
    ("5", "<answer>5</answer> in 2 steps"),
    ("5", "**Final Answer:**\n\\[\nx = 5\n\\]"),
    ("18", "#### Step 1\nShe sells 9 eggs for $2.\n#### 18"),
    ("18", "Answer: 18 dollars for 9 eggs"),
    ("18", "The answer is 9 * 2 = 18 dollars."),
    ("18", r"\boxed{\$18}"),
    ("-3", "Answer: It falls to -3."),
    ("−３", "Answer: -3"),
    ("1000", "Answer: 1 000"),
    ("1E-03", "Answer: 0.001"),
    ("x^2+1", r"The answer is $1+x^2$ as shown"),
    (r"\{1,2\}", r"Answer: $2$ and $1$"),
    (r"So it is $\boxed{\sqrt{8}}$.", r"\boxed{2\sqrt{2}}"),
    ("yes", "Answer: yes"),
    (["4", "5"], "5"),
    ("12", "\\boxed{12}\nSo this answer is right for all 3 cases."),
    ("12", r"\boxed{12}. This answer is 100% right."),
    ("12", r"\boxed{12}. Check the answer: it holds for all 3 cases."),
    ("12", "The answer is 12. This answer is right for all 3 cases."),
    ("5", r"\boxed{4}. No, the answer is actually 5 apples."),
    ("18", "The answer is that she makes 18 dollars."),
    ("12", "Final Answer: The least $k$ is 12."),
    ("12", "Final Answer: The sum of the first 3 terms is 12."),
    ("18", "Answer: She makes 18 dollars, which is 9 times 2."),
    ("2, 5", r"\boxed{2} and \boxed{5}"),
    ("2, 5", r"So $x = \boxed{5}$ or $x = \boxed{2}$."),
    ("1, 2, 5", r"\(\boxed{1}\), \(\boxed{2}\), and \(\boxed{5}\)"),
    ("2, 5", r"\[\boxed{2} \quad \text{and} \quad \boxed{5}\]"),
    ("5", r"\boxed{5} and \boxed{5}"),
    ("0.5", r"\boxed{\frac12} or \boxed{0.5}"),
    ("1.6e-19", r"\boxed{1.6 \times 10^{-19}}"),
    ("1.6e-19", "Answer: The charge comes to 1.6e-19 coulombs."),
    ("0.00000000000000000016", "1.6e-19"),
    (r"\frac13", "0.333333"),
    (r"\frac{1}{700}", "0.001429"),
    ("12", "Final Answer: After 3 days she has 12 apples."),
    ("12", "Answer: In total 12 apples in 3 boxes"),
    ("12", r"\boxed{12}. If the answer is 13, nothing divides."),
    ("12", r"\boxed{12}, which I put in \boxed{} as asked."),
    ("12", r"\boxed{12.}"),
    ("12", r"$\boxed 12$"),
    ("12", "答案：12"),
    ("-5", "The answer is –5"),
    ("2, 5", r"$x_1=\boxed{2}$; $x_{2}=\boxed{5}$"),
    ("5", "\\[\\boxed{x = 5}\\]\n\\[\\boxed{5}\\]"),
    ("1.6e-19", r"\boxed{q = 1.6e-19 \text{ C}}"),
    ("6.02e23", "Answer: There are 6.02 x 10^23 atoms."),
    ("1024", "Answer: So there are 2^10 ways."),
    ("1000000", r"\boxed{1\,000\,000}"),
    ("1.5", "Answer: 1 1/2 cups"),
    (r"\sqrt{12}", r"Answer: So the side is 2\sqrt{3} long."),
    ("BDAC", r"\boxed{BDAC}"),
    ("7", "Answer: So she has 7 apples (not 5)."),
    ("7", "Answer: not 5 but 7"),
    ("7", "Answer: She pays $7 instead of $5."),
    ("7", "Answer: It is 7, rather than 4 or 5."),
    ("7", "Answer: That makes 7, which is more than 5."),
    ("5", "Answer: She can buy no more than 5."),
    ("5", "Answer: The number who did not go is 5."),
    ("12", "Answer: The area is 12 m^2."),
    ("12", "Answer: It moves at 12 m s^{-1}."),
    ("18", "Answer: That makes 18 g of H2O."),
    ("7", "Answer: So we get 7 for x_1."),
    ("500", "Answer: It costs Rs500."),
    ("x^2", "Answer: So the area is $x^2$."),
    ("2:3", "Answer: The ratio comes to 2:3."),
    ("-5", "Answer: It is negative 5."),
    ("Paris", "The answer is Paris"),
    ("Paris", "The answer is **Paris**, because it has 2 million people."),
    ("Paris", "<answer>The capital is Paris.</answer>"),
    ("Paris", r"\boxed{\text{paris}}"),
    ("Paris", "Paris."),
    ("New York", "Final answer: New York"),
    ("São Paulo", r"\boxed{\text{São Paulo}}"),
    ("no", r"\boxed{No}"),
    ("incorrect", "Answer: incorrect"),
    ("B", "The answer is B because 3 sides are equal."),
    ("xy", r"\boxed{yx}"),
    ("ab", r"\boxed{a \cdot b}"),
    (r"$\frac{3}{7}$.", r"\boxed{\frac{3}{7}}"),
    (r"\(\frac{3}{7}\)", "3/7"),
    (r"$1$ and $2$.", r"\boxed{2, 1}"),
    ("3000000", "The answer is 3 million"),
    ("1500000", r"\boxed{\$1.5 \text{ million dollars}}"),
    ("3 million", r"\boxed{3,000,000}"),
    ("200000", "Answer: 2 hundred thousand people"),
    ("24", r"\boxed{2\ \text{dozen}}"),
    ("Alice, Bob", r"\boxed{\text{Bob and Alice}}"),
    ("z^*", r"\boxed{z^*}"),
    ("£5", r"\boxed{£5}"),
    ("18", "18 dollars."),
    ("18", " **$18**\n"),
    ("18", "\\[\n18\n\\]"),
    ("18", "She sells 9.\n\n**Final Answer**\n\n18"),
    ("5", "Answer: 5 students did not go."),
    ("5", "\\boxed{5}\nSo the answer is verified."),
]
WRONG = [
    ("5", "I cannot solve problem 5"),
    ("5", "5 is wrong."),
    ("5", "Problem 5"),
    ("18", "She sells 9 eggs for $2 and makes $18 a day."),
    ("5", "Answer: I cannot solve problem 5"),
    ("5", "Answer: 5 is wrong."),
    ("5", r"\boxed{5 \text{ is wrong}}"),
    ("5", r"\boxed{\text{I cannot solve problem } 5}"),
    ("5", "I don't think the answer is 5."),
    ("5", "If the answer is 5, nothing divides."),
    ("3", "This answer is right for all 3 cases."),
    ("5", "Answer: 5 apples or 6 apples"),
    ("5", "Answer: 5, maybe 6"),
    ("5", "The answer is 5 or more."),
    pytest.param("5", "Answer: " + "and so on " * 20 + "to 5", id="marked prose"),
    ("3", "The answer is 3 million"),
    ("3", "The answer is $3$ million"),
    ("3", "3 million"),
    ("3", r"\boxed{3 \text{ million}}"),
    ("3", "Answer: 3k dollars"),
    ("3", "The answer is 3 and a half cups."),
    ("3", "The answer is 3 squared."),
    ("3", "The answer is 3 fifths."),
    ("3", "The answer is 3 thousandths."),
    ("ABCD", r"\boxed{BDAC}"),
    ("ABCD", r"\boxed{\mathrm{(BDAC)}}"),
    ("no", r"\boxed{on}"),
    ("no", r"\boxed{x = on}"),
    ("abc", r"\boxed{cba}"),
    ("ab", r"\boxed{-ab}"),
    ("a-bc", r"\boxed{abc}"),
    ("(ab, cd)", r"\boxed{(cd, ab)}"),
    ("New York", r"\boxed{York New}"),
    ("Paris", "The answer is not Paris"),
    ("Paris", "The answer is Paris or London"),
    ("Paris", "I doubt it is Paris"),
    ("4", r"\boxed{4}, or rather \boxed{5}"),
    ("4", "\\boxed{4}. No, wait.\nAnswer: 5"),
    ("5", r"<think>\boxed{5}"),
    ("5", r"<think>\boxed{5}</think>"),
    ("4", "Answer: 4 or 5"),
    ("5", "Answer: 4 or 5"),
    ("5", r"\boxed{4, 5}"),
    ("5", r"5 apples, so \boxed{}"),
    ("5", "Answer: -5"),
    ("5", "55"),
    ("8", "3 5"),
    ("5", ""),
    ("5", r"\boxed{2} or \boxed{5}"),
    ("5", r"$\boxed{2}$, $\boxed{5}$"),
    ("3", "\\boxed{12}\nSo this answer is right for all 3 cases."),
    ("1.6e-19", "3.2e-19"),
    ("1.6e-19", "0"),
    ("0", "1.6e-19"),
    ("0.0000001", "0.0000002"),
    ("(1, 0.0000001)", "(1, 0.0000002)"),
    ("2^{-100}", r"\boxed{2^{-101}}"),
    ("2^{-2024}", r"\boxed{2^{-2025}}"),
    ("5", r"\boxed{2} \boxed{5}"),
    ("5", "\\boxed{2}\n\\boxed{3}\n\\boxed{5}"),
    ("5", r"\boxed{2} OR maybe \boxed{5}"),
    ("5", "Answer: It falls to –5 degrees."),
    ("23", "Answer: There are 6.02 x 10^23 atoms."),
    ("2", r"Answer: So the side is \sqrt{2} long."),
    ("2", r"Answer: The angle comes to \frac{\pi}{2} here."),
    ("0", "Answer: So it is 1{,}000 in all."),
    ("BDAC", r"\boxed{ABCD}"),
    ("5", "The answer is not 5."),
    ("5", "Answer: It is 7, not 5."),
    ("5", "Answer: not 5"),
    ("5", "The answer can't be $5$."),
    ("5", "Answer: So x is not equal to **5**."),
    ("5", "Answer: It is neither 4 nor 5."),
    ("5", "The answer is less than 5."),
    ("2", "Answer: The area is 12 m^2."),
    ("30", "Answer: The film ends at 4:30."),
    ("5", "Answer: It is negative 5."),
    ("3", "Answer: The roots are ±3."),
    pytest.param("5", "5" + "+0" * 200, id="rambling"),
]


@pytest.mark.parametrize(("gold", "response"), RIGHT)
def test_math_accepts(gold, response):
    assert maths.compute_score("", response, gold, {})


@pytest.mark.parametrize(("gold", "response"), WRONG)
def test_math_rejects(gold, response):
    assert not maths.compute_score("", response, gold, {})


@pytest.mark.parametrize("wrapper", ["{}", r"\boxed{{{}}}", "Answer: {}", r"\boxed{{\text{{{}}}}}"])
def test_math_never_runs_a_response_as_code(wrapper, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not maths.compute_score("", wrapper.format("open('ran','w')"), "5", {})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("response", "is_right"),
    [
        ("each of the 4 boxes holds 12 pens, so next we", False),
        ("4 + 8 = 12", False),
        ("Suppose the answer is 12 pens, then we would", False),
        (r"So \boxed{12}. To check this, we", True),
        ("Answer: 12\nTo check this, we", True),
        ("12", True),
    ],
)
def test_math_counts_a_response_that_was_cut_only_if_it_gave_an_answer(response, is_right):
    assert maths.compute_score("", response, "12", {}, finish_reason="length") == is_right


def test_math_is_bounded_and_sees_an_opened_think_block_and_a_cut():
    thinking = replace(PROMPT, text="2+3?<think>\n")
    with open_grader("math", timeout_s=3) as grader:
        unclosed, closed = grade(grader, r"\boxed{5}", r"</think>\boxed{5}", prompt=thinking)
        cut = response_to(PROMPT, "Take the 5 pens and", finish_reason="length")
        cut, tower = grade(grader, cut, r"\boxed{9^{9^{9^9}}}")
    assert [result.reward for result in (unclosed, closed, cut)] == [0, 1, 0]
    assert "reward.timeout_s" in tower.error


def test_exact_ignores_only_the_space_round_a_response():
    scores = [exact.compute_score("", text, "07", {}) for text in [" 07\n", "7", "07."]]
    assert scores == [True, False, False]


@pytest.mark.parametrize("reward", [exact, maths])
def test_a_missing_gold_answer_is_an_error_not_a_wrong_response(reward):
    with pytest.raises(ValueError, match=r"data\.answer_key"):
        reward.compute_score("", "None", None, {})


@pytest.mark.slow
def test_math_accepts_every_gsm8k_solution_and_rejects_each_with_its_answer_changed():
    if "GSM8K_DIR" not in os.environ:
        pytest.skip("set GSM8K_DIR to a folder with GSM8K's train.jsonl and test.jsonl")
    files = [str(Path(os.environ["GSM8K_DIR"], f"{split}.jsonl")) for split in ("train", "test")]
    prompts = list(PromptSet(files, DataConfig(), load_tokenizer("bytes")))
    # The expected values come straight from the files: GSM8K ends each solution with `#### N`.
    solutions = [row["answer"] for file in files for row in read_rows(file)]
    steps, _, results = zip(*(text.rpartition("#### ") for text in solutions), strict=True)
    golds = [int(result.replace(",", "")) for result in results]
    assert golds[7473:7476] == [18, 3, 70000]  # The first three problems of the test split.
    boxed = [rf"\boxed{{{gold}}}" for gold in golds]
    changed = [f"{text}#### {gold + 1}" for text, gold in zip(steps, golds, strict=True)]
    with Grader(RewardConfig()) as grader:
        for responses, reward in ((solutions, 1.0), (boxed, 1.0), (changed, 0.0)):
            expected = [Grade(reward, {"marked_answer": 1})] * 8792
            assert grade(grader, *map(response_to, prompts, responses)) == expected
