from markdown_it import MarkdownIt

from tokenloom import Trajectory
from tokenloom.storage.batches import TrajectoryScore
from tokenloom.tasks.reports.rl import samples_page
from tokenloom.tasks.rl.admission import Member, StoredGroup
from tokenloom.tasks.rl.grpo import Probe, Span, Timeline

HOSTILE = "```\n# Title\n<img src=x onerror=alert(1)>\n``````\n[link](https://example.com)\n~~~"


def test_markdown_and_html_in_a_sample_stay_text():
    member = Member(Trajectory(0, 0, (), (), (), "stop", 1.0, text=HOSTILE), HOSTILE, 0.5)
    blocks = MarkdownIt().parse(samples_page([StoredGroup(0, HOSTILE, HOSTILE, None, [member])]))
    assert [each.content.count(HOSTILE) for each in blocks if each.type == "fence"] == [2, 2, 2]
    assert not any("img" in each.content for each in blocks if each.type != "fence")


def test_idle_time_runs_from_the_first_batch_to_the_last_and_overlapping_work_counts_once():
    spans = [("rollout", None, 0, 9), ("rollout", 0, 10, 14), ("score", 0, 14, 17), ("score", None, 15, 18)]
    spans += [("train", 0, 17, 20), ("rollout", None, 20, 30)]
    timeline = Timeline([Span(*each) for each in spans]).of_batches()
    assert (timeline.seconds, *map(timeline.busy, ("rollout", "score", "train"))) == (10, 4, 4, 3)


def test_a_probe_tells_easy_problems_and_cut_off_samples_from_fitting_ones():
    def warnings(rewards, finish="stop"):
        scores = [
            TrajectoryScore(0, number, each, "passed" if each == 1 else "wrong answer")
            for number, each in enumerate(rewards)
        ]
        return " ".join(Probe.of([Trajectory(0, 0, (), (), (), finish)] * len(scores), scores).warnings)

    assert "too easy" in warnings([1, 1]) and "too hard" in warnings([0.5, 0.5])
    assert warnings([0, 0.5]) == ""
    assert "Raise rl.max_new_tokens" in warnings([0, 1], "length")
