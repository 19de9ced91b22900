"""Each line is `response | label`. A kind of answer has those that are right, then those that are not."""

import random
import time

import pytest

from fp4rl.tasks import grade, judge

KINDS = {
    "tiny values": (
        r"""\boxed{3^{-40}} | \frac{1}{3^{40}}
        \boxed{\sqrt{2}\cdot 10^{-30}} | \frac{\sqrt{8}}{2\cdot 10^{30}}
        \boxed{1.414213562373} | \sqrt{2}
        \boxed{\sin^2(1)+\cos^2(1)} | 1
        \boxed{0.1x} | \frac{x}{10}""",
        r"""\boxed{\frac{1}{3^{40}}} | \frac{1}{3^{41}}
        \boxed{2^{-4000}} | 2^{-4001}
        \boxed{0.0} | e^{-50}
        \boxed{0.00000000000002} | 10^{-14}
        \boxed{1+3^{-40}} | 1+3^{-41}
        \boxed{(1, \pi 10^{-30})} | (1, \pi 10^{-31})
        \boxed{x < 3^{-40}} | x < 3^{-41}
        \boxed{\frac{x}{3^{40}}} | \frac{x}{3^{41}}
        \boxed{x = 1.5 \times 10^{-20}} | 2.5e-20""",
    ),
    "variables and units": (
        r"""\boxed{5 cm} | 5
        \boxed{5cm} | 5
        \boxed{5 m} | 5
        \boxed{5\text{ m}} | 5
        \boxed{5\,\mathrm{cm}^2} | 5
        \boxed{2\sqrt{3} cm} | \sqrt{12}
        \boxed{x = 5 \text{ cm}} | 5
        \boxed{6 t} | 6t
        \boxed{12^{\text{th}}} | 12
        Answer: 5 km/h | 5
        \boxed{9.8\,\mathrm{m\,s^{-2}}} | 9.8
        \boxed{1.6\times10^{-19} J} | 1.6e-19
        Answer: 4 DVDs | 4
        Answer: 5个 | 5""",
        r"""\boxed{6t} | 6
        \boxed{6} | 6t
        \boxed{6 t} | 6
        \boxed{3m} | 3
        \boxed{3mg} | 3
        \boxed{4 \pi h} | 4\pi
        \boxed{3 m^2 n} | 3
        \boxed{4h} | 4s
        \boxed{a+2m} | a+2
        \boxed{a + 2 m} | a+2
        \boxed{5 xy} | 5
        \boxed{5 ab} | 5
        \boxed{5 abc} | 5
        \boxed{5 xyz} | 5
        \boxed{\frac{1}{2}g} | \frac{1}{2}
        \boxed{2\mathrm{i}} | 2
        \boxed{2 sin x} | 2
        \boxed{2 π} | 2
        \boxed{5!} | 5""",
    ),
    "conflicting units": (
        r"""Answer: 3 hrs | 3 hours
        Answer: 3 | 3 minutes
        Answer: 1 inch | 1 \text{ inches}
        Answer: 60 mph | 60 miles per hour
        Answer: 8 square feet | 8 \text{ ft}^2
        Answer: 5 dollars | \$5
        Answer: $5 per hour | \$5
        Answer: 9 red apples | 9 apple
        Answer: 90 degrees | 90^\circ
        Answer: 50 percent | 50\%
        \boxed{4\text{ million}} | 4,000,000
        Answer: $1.5 million | 1500000""",
        r"""Answer: 3 hours | 3 minutes
        \boxed{4\text{ million}} | 4
        Answer: 4 | 4 billion
        Answer: 4 Millions | 4
        Answer: 2 dozen eggs | 2
        Answer: 3 tenths | 3
        Answer: 5 squared | 5
        Answer: 2 and a half | 2
        \boxed{5\text{ or more}} | 5
        \boxed{5\text{ cm}} | 5\text{ m}
        \boxed{5\text{ cm}^2} | 5\text{ cm}^3
        \boxed{2\pi\text{ kg}} | 2\pi\text{ g}
        Answer: 60 miles | 60 mph
        Answer: 50 cents | \$50
        Answer: €5 | $5
        Answer: 20°C | 20°F
        Answer: 9 apples | 9 oranges
        Answer: 5 red balls | 5 blue balls
        Answer: 2 hours and a quarter | 2
        Answer: It takes 3 hours to get there | 3 minutes""",
    ),
    "reasoning": (
        r"""<think>Try \boxed{14}.</think> \boxed{16} | 16
        Try \boxed{14}.</think> 16 | 16""",
        r"""<think>Try \boxed{14}.</think> It is 16. | 14
        Try \boxed{14}.</think> Hm. | 14
        <think>Answer: 14 | 14
        <think>a</think>\boxed{14}<think>or | 14
        <think>a</think>\boxed{14}</think> | 14""",
    ),
    "letters": (
        r"""\boxed{yx} | xy
        \boxed{\text{Silent}} | silent
        Answer: new york | \text{New York}
        Answer: Cat,dog | cat, dog
        \boxed{2cba} | 2abc""",
        r"""\boxed{BCA} | ABC
        Answer: listen | silent
        Answer: York New | New York
        Answer: act, god | cat, dog
        Answer: not silent | silent""",
    ),
    "times": (
        r"""\boxed{6:4} | 3:2
        \boxed{10:20} | 1:2
        \boxed{\frac{5}{12}} | 5:12
        Answer: 6:00 PM | 6 p.m.
        Answer: 18:00 | 6 pm
        Answer: 02:30 | 2:30
        \boxed{4:30\text{ p.m.}} | \text{4:30 p.m.}
        Answer: 6 pm | 6
        Answer: She leaves at 2:30 pm. | 2:30 pm""",
        r"""\boxed{2:30} | 1:15
        Answer: 6 pm | 6 am
        Answer: 6:30 a.m. | 6:30 p.m.
        Answer: 12 am | 12:00 pm
        Answer: 14:00 | 2:00
        \boxed{1:2} | 10:20
        \boxed{2:30:10} | 2:30:20""",
    ),
    "several boxes": (
        r"""\boxed{3} and \boxed{8} | 3, 8
        $\boxed{8}$, $\boxed{1}$, and $\boxed{3}$ | 8,1,3
        x = \boxed{3} \quad\text{or}\quad x = \boxed{8} | 3, 8
        \boxed{3}. No, wait: \boxed{8} | 8
        \boxed{8} and \boxed{8} | 8
        \boxed{\boxed{8}} | 8""",
        r"""\boxed{3} or \boxed{8} | 8
        \(\boxed{3}\) or \(\boxed{8}\) | 3
        \boxed{3} \boxed{8} | 8
        \boxed{3} or maybe \boxed{8} | 8
        \boxed{1}, \boxed{200} | 1200""",
    ),
    "spaces": (
        r"""Answer: 2 1/4 | 2.25
        Answer: -2 1/4 | -2.25
        Answer: 2¼ | 2.25
        \boxed{2\frac{1}{4}} | 2 1/4
        Answer: 12 500 | 12500
        \boxed{1\,234\,567.5} | 1234567.5
        Answer: x = 12 500 | 12500
        Answer: x = 2 1/4 | 9/4
        \boxed{\log_2 128} | 7
        \boxed{\frac 1 2} | 0.5""",
        r"""Answer: 2 1/4 | 3/4
        Answer: 2 1/4 | 21/4
        Answer: 12 500 | 512
        Answer: 3 4 | 7
        Answer: 3 4 | 12
        Answer: 3 4 | 34
        Answer: 1.5 2 | 3.5""",
    ),
    "tags": (
        r"""<answer>21</answer> | 21
        <answer>20</answer> no, <ANSWER> $21$ </ANSWER> | 21
        <answer>It is \boxed{21}</answer> | 21
        Answer: <answer>21</answer> | 21
        <answer>She has 21 marbles.</answer> | 21""",
        r"""<answer>21</answer> <answer>22</answer> | 21
        <answer>21 | 21
        <answer>21</answer> Rather, \boxed{22} | 21""",
    ),
    "sentences": (
        r"""Answer: She has 21 marbles left. | 21
        Answer: 21 is the number of marbles that she has left at the end. | 21
        Answer: The total is $1,200. | 1200
        Answer: He earns **$18** a day. | 18
        Answer: The temperature is -5 degrees. | -5
        Answer: The area is $2\pi$. | 2\pi
        Answer: There are 4 million people. | 4000000
        Answer: 她还有21个 | 21
        \boxed{21} Let me check the answer: it fits both equations. | 21
        \boxed{21} Let me verify the answer: 3*7 = 21, and 21 > 4. | 21
        \boxed{21} Answer: see above | 21
        \boxed{21} #### 2. Verify the result | 21
        \boxed{20} Final answer: She has 21. | 21
        \boxed{yes} Final answer: no | no
        \boxed{\text{Answer: 21}} | 21""",
        r"""Answer: It is not 21. | 21
        Answer: She doesn't have 21 marbles. | 21
        Answer: It is 21 or 22. | 21
        Answer: Ann has 21 and Bo has 3. | 21
        Answer: It is 21, maybe twenty. | 21
        Answer: It is more than 21. | 21
        Answer: It is negative 21. | 21
        Answer: It is the square root of 21. | 21
        Answer: It is half of 21. | 21
        Answer: The area is 21x. | 21
        Answer: The area is 21 xy. | 21
        Answer: The area is x^21. | 21
        Answer: The area is x - 21. | 21
        Answer: There are 4 million people. | 4
        \boxed{21} Answer: it is not 21 | 21
        \boxed{21} Answer: twenty | 21""",
    ),
    "choices": (
        r"""\boxed{(C)\ 48} | C
        Answer: C) forty | C
        \boxed{\textbf{(C) }48} | \text{(C)}
        Answer: C. Vitamin D | C
        Answer: Option c | C
        Answer: B - Paris | B
        \boxed{A\ 48} | A
        Answer: (D) both (A) and (B) | D
        Answer: (C) A bird | C
        \boxed{48} Answer: C | C""",
        r"""\boxed{(B)\ 48} | C
        Answer: C or D | C
        Answer: C, D | C
        Answer: (C) and (D) | C
        Answer: C) 4 D) 5 | C
        Answer: (C) 48, or maybe D | C
        Answer: CD | C
        Answer: C/D | C
        Answer: C + 1 | C
        Answer: A bird | A""",
    ),
    "lists of answers": (
        r"""\boxed{12} | ["12","twelve"]
        Answer: Twelve | ['12', 'twelve']
        \boxed{[1,4]} | [1,4]
        \boxed{1,4} | ["1, 4"]""",
        r"""\boxed{13} | ["12","twelve"]
        \boxed{1} | [1,4]
        \boxed{1} | ["1, 4"]""",
    ),
    "order": (
        r"""\boxed{1.0, \frac{4}{2}, 3} | 1, 2, 3
        \boxed{(3, 1, 2)} | 3, 1, 2
        \boxed{3, 1, 2} | (3, 1, 2)
        \boxed{3 \text{ and } 1} | 3, 1
        \boxed{x = 3, y = 1} | 3, 1
        \boxed{3, 1, 2} | \{1, 2, 3\}
        \boxed{1, -1} | \pm 1
        \boxed{2, 1} | 1 \text{ or } 2
        \boxed{y = 2, x = 1} | x = 1, y = 2
        \boxed{x \in (1, 3)} | (1, 3)
        \boxed{(3, 4) \cup (1, 2)} | (1, 2) \cup (3, 4)
        Answer: 2024-3-5 | 2024-03-05""",
        r"""\boxed{pear, apple, fig} | apple, fig, pear
        \boxed{3, 1, 2} | 1, 2, 3
        \boxed{\{3, 1, 2\}} | 1, 2, 3
        \boxed{(1, 2, 3)} | 3, 1, 2
        \boxed{3, 1, 2} | [1, 2, 3]
        \boxed{3, 1} | (1, 3)
        \boxed{(1, 3)} | 3, 1
        \boxed{3; 1; 2} | 1; 2; 3
        Answer: 3 1 2 | 1 2 3
        Answer: b, a | a, b
        Answer: B, A, C | A, B, C
        Answer: fig; apple | apple; fig
        \boxed{8} and \boxed{3} | 3, 8
        \boxed{1, 2, 2} | 1, 1, 2
        \boxed{-2} | -2, -2
        \boxed{2, 1} | x = 1, y = 2
        Answer: or, and, the | and, or, the
        \boxed{(3, 4), (1, 2)} | (1, 2), (3, 4)
        Answer: 2024-05-03 | 2024-03-05
        Answer: B-C-A | B-A-C""",
    ),
    "magnitudes": (
        r"""\boxed{300\text{ K}} | 300
        \boxed{300\,\mathrm{K}} | 300
        \boxed{5\text{ A}} | 5
        \boxed{5\text{ GHz}} | 5
        \boxed{5\text{ M}} | 5\text{M}
        Answer: 5 mil | 5000000""",
        r"""\boxed{5\text{M}} | 5
        \boxed{5} | 5\text{M}
        \boxed{5\text{ B}} | 5
        \boxed{5\mathrm{T}} | 5
        \boxed{5\text{K}} | 5
        \boxed{5\text{M people}} | 5
        \boxed{\$5\text{ K}} | 5
        \boxed{\$5\text{m}} | 5
        \boxed{5\text{ mn}} | 5
        Answer: 5M | 5
        Answer: It is $5 M in all. | 5""",
    ),
    "full width": (
        r"""\boxed{7.5} | ７．５
        Answer: －７．５ | -7.5
        \boxed{1200} | １，２００
        \boxed{\frac{1}{2}} | １／２
        Answer: 50% | ５０％
        Answer: B | （Ｂ）""",
        r"""\boxed{75} | ７．５
        \boxed{7} | －７
        \boxed{52} | 5²""",
    ),
    "brackets": (
        r"""Answer: 9 (apples) | 9
        Answer: 9 | 9 (apples)
        \boxed{9\text{ (sq. cm)}} | 9""",
        r"""Answer: 9 (x+1) | 9
        Answer: 9 | 9 (xy)
        Answer: 9 (m) | 9
        Answer: 9 (million) | 9
        Answer: 9 (or 10) | 9
        Answer: 9 (hours) | 9 (minutes)""",
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_of_answer(kind):
    misjudged = [
        line.strip()
        for lines, is_right in zip(KINDS[kind], (True, False), strict=True)
        for line in lines.splitlines()
        if grade(*line.strip().split(" | ")) != is_right
    ]
    assert misjudged == []


def test_a_number_in_any_dress_equals_itself_and_no_other():
    generator = random.Random(0)
    marks = [r"\boxed{%s}", "Answer: %s.", "#### %s", "<answer>%s</answer>", "Answer: It is %s in all."]
    for _ in range(300):
        number = generator.choice([-1, 1]) * generator.randrange(10 ** generator.randrange(1, 12))
        written = f"{number:,}".replace(",", generator.choice(["", ",", " ", "\u202f"]))
        response = generator.choice(marks) % (
            written + generator.choice(["", " km", " (eggs)", r"\text{ days}"])
        )
        assert grade(response, str(number)) and not grade(response, str(number + 1)), response


@pytest.mark.parametrize(
    "filler", ["\n", " ", "1 ", "{", r"\boxed{", r"\boxed{1}, ", "<answer>", "Answer: ", r"\text{", "a "]
)
def test_time_grows_in_proportion_to_the_text(filler):
    """Quadratic growth would take minutes."""
    start = time.process_time()
    for response in ("It is 1%s1 more", r"\boxed{1%s1}"):
        assert judge(response % (filler * 40_000), "5", time_limit=0.05).verdict != "correct"
    assert time.process_time() - start < 20
